"""One keyframe, guide or reference, as pixels and samples."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from torch import Tensor

from h3q import spec
from h3q.digests import short_digest
from h3q.errors import printable
from h3q.media.resize import Size, distortion

log = logging.getLogger(__name__)

_UNNOTICED_DISTORTION = 0.02  # H3's own 16:9 canvas, 1344x768, is 1.6% off


@dataclass(frozen=True, eq=False)
class Condition:
    """A keyframe, a guide or a reference, as the models will see it."""

    role: Literal["first", "last", "guide", "reference"]
    frames: np.ndarray | None = None  # [frames, height, width, 3] bytes; one frame for an image
    audio: Tensor | None = None  # [2, samples]
    start_frame: int = 0  # where a guide is pinned
    most_audio_latents: int | None = None  # that fit between there and the output's end
    rounds_to_bf16: bool = False  # its latents, as Pika H3 Flex does a keyframe's
    is_for_image: bool = False  # H3-Image labels its references differently

    @property
    def is_image(self) -> bool:
        return self.frames is not None and len(self.frames) == 1

    @property
    def encoded_frames(self) -> int:
        """How many of the frames the VAE encodes. The text encoder sees all of a reference video's."""
        count = 0 if self.frames is None else len(self.frames)
        return spec.encoded_frames(count) if self.role == "reference" and count > 1 else count

    @cached_property
    def digest(self) -> str:
        """A hash of the pixels and samples rather than of the file, which may change once it is read."""
        parts: list[str | memoryview] = [f"{self.role} {self.start_frame} {self.most_audio_latents}"]
        if self.rounds_to_bf16 or self.is_for_image:
            parts.append(f"{self.rounds_to_bf16} {self.is_for_image}")
        samples = None if self.audio is None else self.audio.numpy()
        for values in (self.frames, samples):
            if values is not None:
                parts += [str(values.shape), np.ascontiguousarray(values).data]
        return short_digest(*parts)


def notice_distortion(path: Path, before: tuple[float, float], after: Size, verb: str, remedy: str = "") -> None:
    """Say that a file is stretched or cropped, if its shape changes enough to be seen."""
    amount = distortion(before, after)
    if amount > _UNNOTICED_DISTORTION:
        sizes = f"from {before[0]:.0f}x{before[1]:.0f} to fit {after[0]}x{after[1]}"
        log.warning("%s is %s by %.0f%%, %s%s", printable(path), verb, 100 * amount, sizes, remedy)
