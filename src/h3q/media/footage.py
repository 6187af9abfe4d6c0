"""A video of up to five minutes, which is read again whenever its frames are needed, so that none are held."""

from collections.abc import Generator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from h3q.digests import short_file_digest
from h3q.errors import H3QError
from h3q.file_status import file_status
from h3q.media.audio import load_video_track
from h3q.media.condition import notice_distortion
from h3q.media.frames import TimedFrame, animation_frames, estimate_seconds, is_animation, video_frames
from h3q.media.limits import MAX_FOOTAGE_SECONDS, check_not_too_long
from h3q.media.notices import Notices
from h3q.media.resize import Size, covering_size
from h3q.media.track import Track
from h3q.media.video import FrameFitter, at_clip_rate
from h3q.spec import FPS


class Footage:
    """A video file as a player would show it, at 24 fps."""

    def __init__(self, notices: Notices) -> None:
        """Decode the file once, to count its frames and to refuse it now if it is damaged."""
        self.path = path = notices.path
        self._notices = notices
        self._is_animation = is_animation(path)
        if not self._is_animation:
            estimate_seconds(path, MAX_FOOTAGE_SECONDS)
        self._status = file_status(path)
        with closing(self._timed_frames()) as source:
            for index, (frame, count) in enumerate(at_clip_rate(source, path)):
                check_not_too_long(path, count / FPS, MAX_FOOTAGE_SECONDS)
                if index == 0:
                    self.size = frame.displayed_size
                    self._start = frame.start
        self.frames = count
        self.digest = short_file_digest(path)

    def notice_cropping(self, canvas: Size) -> None:
        """Say so if a canvas of another shape cuts a visible part off."""
        notice_distortion(self.path, self.size, canvas, "cropped")

    def read(self, canvas: Size, wanted: range, *, crop: bool = True) -> Generator[NDArray[np.uint8], None, None]:
        """Yield some frames, each ``[height, width, 3]``, cropped or stretched to a canvas. The last one is held."""
        self._check_unchanged()
        width, height = canvas
        size = covering_size(self.size, canvas) if crop else canvas
        left = (size[0] - width) // 2
        top = (size[1] - height) // 2
        fitter = FrameFitter(self.size, size, self._notices)
        position = wanted.start
        with closing(self._timed_frames()) as source:
            for frame, count in at_clip_rate(source, self.path):
                stop = wanted.stop if count >= self.frames else min(count, wanted.stop)
                if stop > position:
                    pixels = np.array(fitter.render(frame).crop((left, top, left + width, top + height)))
                    yield from [pixels] * (stop - position)
                    position = stop
                if position >= wanted.stop:
                    break
        self._check_unchanged()

    def load_track(self, copy_into: str | None = None) -> Track | None:
        """Return the sound that plays during the frames, at its own sample rate, or None if there is none.

        ``copy_into`` is the container of an output that keeps all of it.
        """
        if self._is_animation:
            return None
        return load_video_track(self._start, self.frames / FPS, self._notices, rate=None, copy_into=copy_into)

    def _timed_frames(self) -> Generator[TimedFrame, None, None]:
        return animation_frames(self._notices) if self._is_animation else video_frames(self._notices)

    def _check_unchanged(self) -> None:
        if not file_status(self.path).has_contents_of(self._status):
            raise H3QError(f"{self.path} changed while it was in use. Leave it alone until the run ends.")
