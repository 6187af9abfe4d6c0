"""Pictures, videos and sound as people have them, brought to what H3 takes: upright RGB, 24 fps, stereo at 32 kHz."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from diffusers.modular_pipelines.minimax_h3 import references
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import resolve_canvas_size
from PIL import Image, ImageOps
from torch import Tensor

from h3q.checkpoint.source import PathLike
from h3q.errors import H3QError, printable
from h3q.pipeline.mp4 import opened
from h3q.pipeline.request import DEFAULT_HEIGHT, DEFAULT_WIDTH, FPS, GRID

log = logging.getLogger(__name__)

SAMPLE_RATE = 32000
MAX_PIXELS = 150_000_000
_MOST = {"images": 9, "videos": 3, "audio clips": 3}
_MOST_IN_ALL = 12
_SHORTEST, _LONGEST = 2.0, 15.0
_SLACK = 0.15  # seconds: H3's own 15 s clips are 362 frames, and encoders pad sound


@dataclass(frozen=True)
class Media:
    first: Image.Image | None = None
    last: Image.Image | None = None
    references: list[Any] = field(default_factory=list)  # diffusers' own kinds: images, then videos, then sounds

    @property
    def task(self) -> str:
        return "ref2va" if self.references else "fl2va" if self.first or self.last else "t2va"

    def canvas(self) -> tuple[int, int]:
        """The default width and height: a keyframe's shape, at the size that H3 was trained on."""
        return canvas_for(*picture.size) if (picture := self.first or self.last) else (DEFAULT_WIDTH, DEFAULT_HEIGHT)


def canvas_for(width: float, height: float) -> tuple[int, int]:
    rows, columns = resolve_canvas_size(width, height, GRID, DEFAULT_HEIGHT, DEFAULT_WIDTH * DEFAULT_HEIGHT)
    return columns, rows


def load_media(
    first: PathLike | None,
    last: PathLike | None,
    images: Sequence[PathLike],
    videos: Sequence[PathLike],
    sounds: Sequence[PathLike],
) -> Media:
    counts = dict(zip(_MOST, map(len, (images, videos, sounds)), strict=True))
    for kind, count in counts.items():
        if count > _MOST[kind]:
            raise H3QError(f"H3 takes at most {_MOST[kind]} reference {kind}, not {count}. Leave some out.")
    if sum(counts.values()) > _MOST_IN_ALL:
        raise H3QError(
            f"H3 takes at most {_MOST_IN_ALL} references in all, not {sum(counts.values())}. Leave some out."
        )
    if sounds and not (images or videos):
        raise H3QError("H3 takes reference audio only beside a picture or video. Add --ref-image or --ref-video.")
    if (first or last) and any(counts.values()):
        raise H3QError("keyframes and references are for different H3 models. Give one kind or the other.")
    clips, waves = [load_video(Path(path)) for path in videos], [load_sound(Path(path)) for path in sounds]
    for paths, lengths in (
        (videos, [len(c.frames) / FPS for c in clips]),
        (sounds, [w.shape[1] / SAMPLE_RATE for w in waves]),
    ):
        if sum(lengths) > _LONGEST + _SLACK:
            raise H3QError(
                f"{', '.join(map(str, paths))} run {sum(lengths):.1f} s in all; H3 takes {_LONGEST:g}. Trim them."
            )
    found = [references.MiniMaxH3ImageReference(load_image(Path(path))) for path in images]
    found += clips + [references.MiniMaxH3AudioReference(wave, SAMPLE_RATE) for wave in waves]
    start, end = (load_image(Path(path)) if path else None for path in (first, last))
    return Media(start, end, found)


def load_image(path: Path) -> Image.Image:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as file,
        ):
            _check_shape(path, *file.size)
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large or not a picture"
        raise H3QError(f"{path} can't be read: {cause}. Give a picture such as a PNG or JPEG.") from error
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these to 255 rather than scale them
        image = Image.fromarray(
            (np.asarray(image) * (255 if image.mode == "F" else 1 / 257)).round().clip(0, 255).astype(np.uint8)
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema()[0] != 255:
            log.warning("%s is partly transparent, so it is laid over white", printable(path))
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


def load_video(path: Path) -> Any:
    """Each frame is held for as long as its timestamps say, so a variable frame rate keeps its timing."""
    frames: list[Any] = []
    with opened(path) as container:
        if not container.streams.video:
            raise H3QError(f"{path} has no video. Give it as --ref-audio if it is sound.")
        stream, start, end, shown = container.streams.video[0], None, 0.0, None
        stream.thread_type, interval = "AUTO", 1 / float(stream.guessed_rate or FPS)

        def hold_until(seconds: float) -> None:
            _check_length(path, seconds, finished=False)
            if shown is not None and (count := math.floor(seconds * FPS + 0.5 + 1e-6) - len(frames)) > 0:
                frames.extend([_upright(path, shown, float(stream.sample_aspect_ratio or 1))] * count)

        for frame in container.decode(stream):
            start = (frame.time or 0.0) if start is None else start
            hold_until(now := end if frame.time is None else frame.time - start)
            shown, end = frame, now + interval
        hold_until(end)
        has_sound = bool(container.streams.audio)
    _check_length(path, len(frames) / FPS)
    sound = _decode_sound(path, start or 0.0)[:, : round(len(frames) / FPS * SAMPLE_RATE)] if has_sound else None
    sound = sound if sound is not None and sound.numel() else None
    return references.MiniMaxH3VideoReference(np.stack(frames), float(FPS), sound, SAMPLE_RATE)


def _upright(path: Path, frame: av.VideoFrame, pixel_aspect: float) -> Any:
    _check_shape(path, frame.width * pixel_aspect, frame.height)
    turns = round(frame.rotation / 90) % 4  # anticlockwise
    shown = (frame.width * pixel_aspect, frame.height)[:: -1 if turns % 2 else 1]
    picture = Image.fromarray(np.rot90(frame.to_ndarray(format="rgb24"), turns))
    return np.asarray(picture.resize(canvas_for(*shown), Image.Resampling.LANCZOS))


def load_sound(path: Path) -> Tensor:
    sound = _decode_sound(path, None)
    _check_length(path, sound.shape[1] / SAMPLE_RATE)
    return sound


def _decode_sound(path: Path, start: float | None) -> Tensor:
    """``[2, samples]``, lined up with a video that begins at ``start`` seconds."""
    with opened(path) as container:
        if not container.streams.audio:
            raise H3QError(f"{path} has no sound. Give an audio file, or a video with a soundtrack.")
        stream = container.streams.audio[0]
        # A mono track goes to both sides whole; the resampler would lower it by 3 dB.
        resampler = av.AudioResampler("fltp", "mono" if stream.channels == 1 else "stereo", SAMPLE_RATE)
        pieces, delay, samples = [np.zeros((min(stream.channels, 2), 0), np.float32)], None, 0
        for frame in container.decode(stream):
            if delay is None:
                delay = 0 if start is None else round(min((frame.time or 0.0) - start, _LONGEST) * SAMPLE_RATE)
            pieces += [piece.to_ndarray() for piece in resampler.resample(frame)]
            if (samples := samples + frame.samples) > (_LONGEST + 1) * frame.sample_rate:
                break
        pieces += [piece.to_ndarray() for piece in resampler.resample(None)]
    sound = torch.from_numpy(np.concatenate(pieces, axis=1)).nan_to_num(0, 0, 0).expand(2, -1)
    sound = (
        sound / max(1.0, float(sound.abs().max())) if stream.channels > 2 and sound.numel() else sound
    )  # a downmix adds up
    return torch.nn.functional.pad(sound, (max(delay or 0, -sound.shape[1]), 0))


def _check_shape(path: Path, width: float, height: float) -> None:
    if width * height > MAX_PIXELS:
        raise H3QError(
            f"{path} is {width:.0f}x{height:.0f}, over the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it."
        )
    if not height / 4 <= width <= 4 * height:
        raise H3QError(f"{path} is {width:.0f}x{height:.0f}, but H3 takes shapes from 1:4 to 4:1. Crop it.")


def _check_length(path: Path, seconds: float, finished: bool = True) -> None:
    if seconds > _LONGEST + _SLACK:
        raise H3QError(f"{path} runs over {_LONGEST:g} s, the longest reference that H3 takes. Trim it.")
    if finished and seconds < _SHORTEST - _SLACK:
        raise H3QError(
            f"{path} runs {seconds:.1f} s, but H3 needs references of {_SHORTEST:g} s or more. Use a longer one."
        )
