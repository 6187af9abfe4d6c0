"""Reading a video as a player would show it, at 24 fps."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from h3q.errors import H3QError
from h3q.media.audio import load_soundtrack
from h3q.media.frames import TimedFrame, animation_frames, estimate_seconds, is_animation, video_frames
from h3q.media.limits import MAX_SECONDS, MIN_SECONDS, check_length, check_not_too_long
from h3q.media.notices import Notices
from h3q.media.render import Size
from h3q.media.resize import canvas_for
from h3q.spec import FPS, GRID

CanvasRule = Callable[[float, float], Size]

_SAME_SHAPE = 0.02  # the relative difference in aspect ratio that encoders' rounding explains


class Video(NamedTuple):
    frames: NDArray[np.uint8]  # [frames, height, width, 3]
    audio: Tensor | None  # [2, samples]


def load_video(path: Path, canvas: CanvasRule | None = None, shortest_seconds: float = MIN_SECONDS) -> Video:
    """Return a video's frames at 24 fps, upright and in SDR, with the audio that plays during them.

    ``canvas`` maps the displayed width and height to the size to resize to, and is ``canvas_for`` by default.
    """
    notices = Notices(path)
    if is_animation(path):
        with closing(animation_frames(notices)) as source:
            frames, _ = _resample(source, MIN_SECONDS, canvas or canvas_for, notices)
        check_length(path, len(frames) / FPS, shortest_seconds)
        return Video(frames, None)
    expected_seconds = estimate_seconds(path)
    with closing(video_frames(notices)) as source:
        frames, start = _resample(source, expected_seconds, canvas or canvas_for, notices)
    check_length(path, len(frames) / FPS, shortest_seconds)
    return Video(frames, load_soundtrack(start, len(frames) / FPS, notices))


def _resample(
    source: Iterator[TimedFrame], expected_seconds: float, canvas: CanvasRule, notices: Notices
) -> tuple[NDArray[np.uint8], float]:
    """Return the frames at 24 fps, and the time of the first. Each is held until the next one's timestamp."""
    shown = next(source, None)
    if shown is None:
        raise H3QError(f"{notices.path} has no frames that can be decoded. Give a video that plays.")
    start = shown.start
    output = _OutputFrames(shown.displayed_size, canvas(*shown.displayed_size), expected_seconds, notices)
    for frame in source:
        output.hold(shown, until=frame.start - start)
        shown = frame
    output.hold(shown, until=max(shown.start - start + shown.duration, 1 / FPS))
    return output.finish(), start


class _OutputFrames:
    """One array that frames are written into as they are decoded, so that no frame is held twice or at its own size."""

    def __init__(
        self, displayed_size: tuple[float, float], size: Size, expected_seconds: float, notices: Notices
    ) -> None:
        self._aspect = displayed_size[0] / displayed_size[1]
        self._size = size
        self._notices = notices
        self._count = 0
        width, height = size
        capacity = math.ceil(min(expected_seconds, MAX_SECONDS) * FPS) + 4
        self._frames = np.empty((capacity, height, width, 3), np.uint8)
        if abs(width - height * self._aspect) > GRID * (1 + self._aspect) / 2:  # more than rounding both sides does
            notices.warn(f"is stretched from {displayed_size[0]:.0f}x{displayed_size[1]:.0f} to {width}x{height}")

    def hold(self, frame: TimedFrame, until: float) -> None:
        """Show a frame until so many seconds have passed in all. It is rendered only if it gets a turn."""
        check_not_too_long(self._notices.path, until)
        count = math.floor(until * FPS + 0.5 + 1e-6)
        if count <= self._count:
            return
        if count > len(self._frames):
            self._grow(count + FPS)
        self._frames[self._count : count] = np.asarray(self._fitted(frame))
        self._count = count

    def finish(self) -> NDArray[np.uint8]:
        """Return the frames."""
        return self._frames[: self._count]

    def _grow(self, capacity: int) -> None:
        self._frames.resize((capacity, *self._frames.shape[1:]), refcheck=False)  # in place; no view of it exists yet

    def _fitted(self, frame: TimedFrame) -> Image.Image:
        """Render a frame on the canvas, between black bars if its shape isn't that of the first frame."""
        relative_aspect = frame.displayed_size[0] / frame.displayed_size[1] / self._aspect
        if abs(relative_aspect - 1) <= _SAME_SHAPE:
            return frame.render(self._size).resize(self._size, Image.Resampling.LANCZOS)
        self._notices.warn("changes shape part of the way through, so later frames get black bars")
        width, height = self._size
        inner_width = max(1, round(width * min(1, relative_aspect)))
        inner_height = max(1, round(height / max(1, relative_aspect)))
        inner = frame.render((inner_width, inner_height)).resize((inner_width, inner_height), Image.Resampling.LANCZOS)
        image = Image.new("RGB", self._size)
        image.paste(inner, ((width - inner_width) // 2, (height - inner_height) // 2))
        return image
