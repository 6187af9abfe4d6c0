"""Copying a video's audio into an output as it is encoded, so that it keeps its channels and loses nothing.

The packets wait in memory, as a file in the output's container. Making that shows whether the container takes them.
"""

import io
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import av

from h3q.media.container import main_track, opened, packets_of

# By FFmpeg's names for the container and the codecs. It would put more in an MP4 or MOV than players take.
# Browsers play an MP4 with AC-3 or ALAC in silence.
_HOLDS = {
    "mp4": ("aac", "mp3", "flac", "opus"),
    "mov": ("aac", "ac3", "eac3", "mp3", "alac", "pcm_[suf][0-9]*"),
    "webm": ("opus", "vorbis"),
    "matroska": ("*",),
}
_LEAD_IN_SECONDS = 0.1  # of packets before the first frame, which a decoder needs to settle
_END_SLACK_SECONDS = 0.25  # between the end of the last packet and that of the sound


def copy_audio(path: Path, start: float, seconds: float, container: str) -> bytes | None:
    """Return a file with the packets of so many seconds from ``start``, or None if a container can't keep them so.

    The copy's clock begins at ``start``.
    """
    file = io.BytesIO()
    with opened(path) as source:
        track = main_track(source.streams.audio)
        if track is None or not _holds(container, track.codec_context.codec.canonical_name):
            return None
        try:
            with av.open(file, "w", format=container) as target:
                end = _copy_packets(path, track, _add_stream(target, track), start, seconds)
        except (av.FFmpegError, ValueError):  # the container doesn't take this stream, or its timestamps
            return None
    is_whole = end > 0 and abs(end - seconds) <= _END_SLACK_SECONDS  # a clock that jumps would have cut it short
    return file.getvalue() if is_whole else None


def add_copied_audio(container: Any, copy: bytes) -> Callable[[], None]:
    """Add the stream of what ``copy_audio`` returned to an output, and return a function that writes its packets."""
    with av.open(io.BytesIO(copy), "r") as source:
        stream = _add_stream(container, source.streams.audio[0])

    def write() -> None:
        with av.open(io.BytesIO(copy), "r") as source:
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    container.mux(packet)

    return write


def _holds(container: str, codec: str) -> bool:
    return any(fnmatch(codec, pattern) for pattern in _HOLDS.get(container, ()))


def _add_stream(container: Any, template: Any) -> Any:
    """Add a stream like another. Its packets may start before 0, which by default would delay the whole file."""
    container.container_options["avoid_negative_ts"] = "disabled"
    return container.add_stream_from_template(template, opaque=True)


def _copy_packets(path: Path, source: Any, target: Any, start: float, seconds: float) -> float:
    """Copy the packets of so many seconds, and return when the last of them ends."""
    shift = round(start / source.time_base)
    end = 0.0
    for packet in packets_of(path, source):
        if not packet.size:
            continue
        if packet.pts is None:
            raise ValueError("a packet has no timestamp")
        packet.pts -= shift
        packet.dts = packet.pts
        begin = float(packet.pts * source.time_base)
        if begin >= seconds:
            break
        end = begin + float((packet.duration or 0) * source.time_base)
        if end > -_LEAD_IN_SECONDS:
            packet.stream = target
            target.container.mux(packet)
    return end
