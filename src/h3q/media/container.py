"""Opening a video or audio file, choosing its tracks, and following their timestamps."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
from av.stream import Disposition

from h3q.errors import H3QError
from h3q.media.limits import MAX_PACKETS
from h3q.media.notices import Notices

_STILL_IMAGES = Disposition.attached_pic | Disposition.timed_thumbnails
# In formats that can be joined end to end, FFmpeg takes jumps beyond these for a new clock.
_RESET_BACKWARD_SECONDS = 0.1
_RESET_FORWARD_SECONDS = 10.0
# Tags needn't be UTF-8. PyAV 19 always allows that, and no longer takes this option.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open a media file, and turn FFmpeg's errors into one line.

    FFmpeg gets a file object and no protocols, so that a playlist can't make it open anything else.
    """
    options = {"protocol_whitelist": "none"}
    try:
        with path.open("rb") as file, av.open(file, "r", options=options, **_ANY_TAGS) as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise H3QError(f"{path} can't be read: {error.strerror}. Give a video or audio file that plays.") from error


def video_tracks(container: Any) -> list[Any]:
    """Return the video tracks, leaving out cover art and chapter thumbnails."""
    return [stream for stream in container.streams.video if not stream.disposition & _STILL_IMAGES]


def main_track(tracks: Sequence[Any], notices: Notices | None = None) -> Any | None:
    """Return the track that a player would choose: of those that can be decoded, the default one, or else the first."""
    playable = [track for track in tracks if track.codec_context is not None]
    if not playable:
        return None
    defaults = [track for track in playable if track.disposition & Disposition.default]
    chosen = (defaults or playable)[0]
    if notices and len(playable) > 1:
        notices.warn(f"has {len(tracks)} {chosen.type} tracks, and only number {tracks.index(chosen) + 1} is used")
    return chosen


def packets_of(path: Path, track: Any) -> Iterator[Any]:
    """Yield a track's packets, ending with the empty one that flushes a decoder."""
    for count, packet in enumerate(track.container.demux(track)):
        if count > MAX_PACKETS:
            raise H3QError(f"{path} has over {MAX_PACKETS:,} {track.type} packets, the limit. Trim or re-encode it.")
        yield packet


def decoded_frames(track: Any, decoder: Any, notices: Notices) -> Iterator[Any]:
    """Yield a track's frames. Like a player, go on past packets that can't be decoded."""
    # AVI has no presentation times. FFmpeg numbers its packets, and those numbers come out of order with B-frames.
    needs_sorting = track.type == "video" and track.container.format.name == "avi"
    unused_timestamps: list[int] = []
    for packet in packets_of(notices.path, track):
        if needs_sorting and packet.size and packet.pts is not None:
            heapq.heappush(unused_timestamps, packet.pts)
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError:
            notices.warn(f"has damaged {track.type} data, which is skipped")
            continue
        for frame in frames:
            if unused_timestamps:
                frame.pts = heapq.heappop(unused_timestamps)
            yield frame


class Timeline:
    """Turns one track's timestamps into seconds, bridging missing timestamps and restarts of the clock."""

    def __init__(self, track: Any, reordering_seconds: float = 0.0) -> None:
        """``reordering_seconds`` is how far timestamps may go back in the ordinary way, as those of packets do."""
        self._time_base = track.time_base
        self._furthest_back = _RESET_BACKWARD_SECONDS + reordering_seconds
        self._may_restart = bool(track.container.format.flags & av.format.Flags.ts_discont.value)
        self._offset = 0.0
        self._previous_start = 0.0
        self._previous_end: float | None = None

    def place(self, timestamp: int | None, duration: float) -> float:
        """Return when the next frame or packet starts, given how many seconds it lasts."""
        start = self._previous_end or 0.0
        if timestamp is not None:
            start = float(timestamp * self._time_base) + self._offset
        if self._may_restart and self._previous_end is not None:
            jump = start - self._previous_start
            if not -self._furthest_back <= jump <= _RESET_FORWARD_SECONDS:
                self._offset += self._previous_end - start
                start = self._previous_end
        self._previous_start = start
        self._previous_end = start + duration
        return start
