"""Reading a mask, from an image or a video: white is repainted, black is kept, and grey is partly repainted."""

from collections.abc import Generator
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from h3q import spec
from h3q.digests import short_digest
from h3q.errors import H3QError
from h3q.media import resize
from h3q.media.condition import notice_distortion
from h3q.media.footage import Footage
from h3q.media.image import is_still_image, load_image
from h3q.media.notices import Notices
from h3q.media.resize import Size

# In levels of 255. Compression leaves black and white this far off, and resizing rings by as much beside an edge.
_NOISE_LEVELS = 24
_COLOURFUL_LEVELS = 48  # between a pixel's strongest and weakest channel
_COLOURFUL_SHARE = 0.01


def load_mask(path: Path | None, canvas: Size, shown_frames: int, frames: int) -> Tensor:
    """Return ``[1, 1, latent frames, height / 16, width / 16]`` from 0 to 1, for a clip of 17k+5 ``frames``.

    A cell takes its brightest pixel in any of its frames, so that everything white is repainted. With no file,
    every cell is kept.
    """
    latent_frames, _ = spec.latent_lengths(frames)
    if path is None:
        width, height = (side // spec.PIXELS_PER_LATENT for side in canvas)
        return torch.zeros(1, 1, latent_frames, height, width)

    notices = Notices(path, background="black")
    if is_still_image(path):
        image = load_image(path, notices)
        notice_distortion(path, image.size, canvas, "cropped")
        cells = _brightest_in_cells(path, np.array(resize.cover(image, canvas))).expand(latent_frames, -1, -1)
    else:
        cells = _video_cells(notices, canvas, shown_frames, frames)

    mask = cells.float() / 255
    mask[cells <= _NOISE_LEVELS] = 0
    mask[cells >= 255 - _NOISE_LEVELS] = 1
    if not mask.any():
        raise H3QError(f"{path} is black all over the clip, so --mask would repaint nothing. Paint a region in white.")
    return mask[None, None]


class PixelMask:
    """A mask at full size and without greys, as a ControlNet takes it. ``load_mask`` has checked the file."""

    def __init__(self, path: Path, canvas: Size) -> None:
        notices = Notices(path, background="black", quiet=True)
        self._canvas = canvas
        self._source: Footage | NDArray[np.uint8]
        if is_still_image(path):
            self._source = np.array(resize.cover(load_image(path, notices), canvas))
            self.digest = short_digest(self._source.data)
        else:
            self._source = Footage(notices)
            self.digest = self._source.digest

    def read(self, wanted: range) -> Generator[Tensor, None, None]:
        """Yield ``[height, width]`` for some frames, true where the video is repainted."""
        if not isinstance(self._source, Footage):
            yield from [_is_white(self._source)] * len(wanted)
            return
        with closing(self._source.read(self._canvas, wanted)) as frames:
            yield from map(_is_white, frames)


def _is_white(frame: NDArray[np.uint8]) -> Tensor:
    return torch.from_numpy(frame).amax(2) > 255 // 2


def _video_cells(notices: Notices, canvas: Size, shown_frames: int, frames: int) -> Tensor:
    video = Footage(notices)
    video.notice_cropping(canvas)
    if video.frames < shown_frames:
        notices.warn(f"has {video.frames} frames and the clip {shown_frames}, so its last frame is held")
    latent_frames, _ = spec.latent_lengths(frames)
    latents = []
    with closing(video.read(canvas, range(frames))) as pixels:
        cells = (_brightest_in_cells(notices.path, frame) for frame in pixels)
        for length in islice(cycle(spec.FRAMES_PER_LATENT), latent_frames):
            latents.append(torch.stack(list(islice(cells, length))).amax(0))
    return torch.stack(latents)


def _brightest_in_cells(path: Path, frame: NDArray[np.uint8]) -> Tensor:
    red, green, blue = torch.from_numpy(frame).unbind(2)
    strongest = torch.maximum(torch.maximum(red, green), blue)
    weakest = torch.minimum(torch.minimum(red, green), blue)
    if (strongest - weakest > _COLOURFUL_LEVELS).float().mean() > _COLOURFUL_SHARE:
        raise H3QError(f"{path} is in colour, so it can't be told what --mask should repaint. Give white on black.")
    return F.max_pool2d(strongest[None].float(), spec.PIXELS_PER_LATENT)[0].byte()
