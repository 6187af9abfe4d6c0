"""Pictures, videos and sound as people have them, brought to what H3 takes: upright RGB, 24 fps, stereo at 32 kHz."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffusers.modular_pipelines.minimax_h3 import references
from PIL import Image

from h3q.errors import H3QError
from h3q.media.audio import load_audio
from h3q.media.image import load_image
from h3q.media.limits import MAX_SECONDS, SLACK_SECONDS
from h3q.media.resize import canvas_for
from h3q.media.video import load_video
from h3q.paths import PathLike
from h3q.spec import DEFAULT_HEIGHT, DEFAULT_WIDTH, FPS, SAMPLE_RATE

log = logging.getLogger(__name__)

_MOST = {"images": 9, "videos": 3, "audio clips": 3}
_MOST_IN_ALL = 12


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
    clips, waves = [load_video(Path(path)) for path in videos], [load_audio(Path(path)) for path in sounds]
    for paths, lengths in (
        (videos, [len(c.frames) / FPS for c in clips]),
        (sounds, [w.shape[1] / SAMPLE_RATE for w in waves]),
    ):
        if sum(lengths) > MAX_SECONDS + SLACK_SECONDS:
            raise H3QError(
                f"{', '.join(map(str, paths))} run {sum(lengths):.1f} s in all; H3 takes {MAX_SECONDS:g}. Trim them."
            )
    found = [references.MiniMaxH3ImageReference(load_image(Path(path))) for path in images]
    found += [references.MiniMaxH3VideoReference(c.frames, float(FPS), c.audio, SAMPLE_RATE) for c in clips]
    found += [references.MiniMaxH3AudioReference(wave, SAMPLE_RATE) for wave in waves]
    start, end = (load_image(Path(path)) if path else None for path in (first, last))
    return Media(start, end, found)
