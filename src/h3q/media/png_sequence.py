"""A clip as numbered PNG files, such as ``frames/%05d.png``, with its audio beside them."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from h3q.errors import H3QError
from h3q.media.comment import png_texts
from h3q.media.image import load_image
from h3q.media.png import encode_png
from h3q.media.track import Track
from h3q.media.write import ChunkWriter, in_background, write_audio
from h3q.outputs import check_output
from h3q.spec import MAX_FRAMES

_NUMBER = re.compile(r"%(0[1-9])?d")
_SOFTWARE = "h3q"


@dataclass(frozen=True)
class PngSequence:
    """The files that a pattern names. Frames count from 1, as in FFmpeg."""

    pattern: Path

    def __post_init__(self) -> None:
        if len(_NUMBER.findall(self.pattern.name)) != 1:
            raise H3QError(f"{self.pattern} needs one place for each frame's number. Name it like frames/%05d.png.")

    def frame(self, number: int) -> Path:
        """Return the file of one frame."""
        return self.pattern.with_name(_NUMBER.sub(lambda place: place[0] % number, self.pattern.name))

    @property
    def audio(self) -> Path:
        """The WAV file, which has "audio" in the number's place."""
        return self.pattern.with_name(_NUMBER.sub("audio", self.pattern.name)).with_suffix(".wav")

    def check_writable(self, *, force: bool, inputs: list[Path]) -> None:
        """Refuse the pattern if any file that it could name mustn't be written."""
        for path in (self.frame(1), self.audio):
            check_output(path, force=force, inputs=inputs)
        for path in map(self.frame, range(2, MAX_FRAMES + 1)):
            if path.exists():
                check_output(path, force=force, inputs=inputs)

    @contextmanager
    def writing(self, audio: Track | None, comment: str, *, force: bool) -> Iterator[ChunkWriter]:
        """Yield a function that takes the next chunk of frames. The files get their names only once all are written."""
        texts = {"Software": _SOFTWARE, "Comment": comment}
        try:
            self.pattern.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(".partial", ".", self.pattern.parent) as name:
                staging = Path(name)
                frames: list[Path] = []

                def save(chunk: Tensor) -> None:
                    for pixels in chunk:
                        frames.append(self.frame(len(frames) + 1))
                        (staging / frames[-1].name).write_bytes(encode_png(pixels.numpy(), texts))

                with in_background(save) as write:
                    yield write
                if audio is not None:
                    write_audio(staging / self.audio.name, audio, comment)
                self._publish(staging, frames, has_audio=audio is not None, force=force)
        except OSError as error:
            remedy = "Check the disk and its space"
            raise H3QError(f"{self.pattern} was not written: {error.strerror or error}. {remedy}.") from error

    def _publish(self, staging: Path, frames: list[Path], *, has_audio: bool, force: bool) -> None:
        """Move the files to their names. The first frame comes last, so that it marks a whole clip."""
        files = [*frames, self.audio] if has_audio else frames
        for path in files:
            check_output(path, force=force)
        frames[0].unlink(missing_ok=True)
        if force:
            self._remove_frames_after(len(frames))
        for path in reversed(files):
            (staging / path.name).replace(path)

    def _remove_frames_after(self, last: int) -> None:
        """Remove the end of a longer clip that h3q wrote here, which would otherwise pass for part of this one."""
        for path in map(self.frame, count(last + 1)):
            if png_texts(path).get("Software") != _SOFTWARE:
                return
            path.unlink()

    def files(self) -> list[Path]:
        """Return the frames' files, until one is missing."""
        return list(takewhile(Path.exists, map(self.frame, count(1))))

    def read(self) -> Iterator[Tensor]:
        """Yield each frame as a chunk of its own."""
        for path in self.files():
            yield torch.from_numpy(np.array(load_image(path)))[None]
