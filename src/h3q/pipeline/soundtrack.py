"""``--soundtrack``: sound that a clip or a whole shot list is locked to."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from h3q import spec
from h3q.errors import H3QError, printable
from h3q.media.audio import load_track
from h3q.media.track import Track
from h3q.pipeline.sources import Sources

log = logging.getLogger(__name__)


def load_soundtrack(path: Path, frames: int) -> Track:
    """Return a file's sound at its own sample rate, for at least so many frames if it has that much."""
    track = load_track(path, (frames + spec.CHUNK_FRAMES) / spec.FPS, rate=None)
    if not track.samples.numel():
        raise H3QError(f"{path} has no sound that can be decoded. Give --soundtrack an audio file that plays.")
    return track


def notice_soundtrack_length(path: Path, track: Track, frames: int) -> None:
    """Say so if a soundtrack is longer or shorter than its clip."""
    seconds = frames / spec.FPS
    if abs(track.seconds - seconds) <= 1 / spec.FPS:
        return
    if track.seconds > seconds:
        log.warning("%s is cut to the clip's %.2f s", printable(path), seconds)
    else:
        log.warning("%s ends at %.2f s of %.2f, so the rest is generated", printable(path), track.seconds, seconds)


def with_soundtrack(sources: Sources, track: Track, frames_before: int) -> Sources:
    """Lock a clip's sound to a track, which starts so many frames before its output does."""
    written = sources.assembly.written
    track_frames = track.seconds * spec.FPS - frames_before
    if sources.lead and track_frames <= sources.timeline.given_frames - written.start:
        raise H3QError(
            "--soundtrack runs from the start of the output, and ends within the clip that --continue gives. "
            "Give the sound of the whole output."
        )
    covers_the_overlap = written.start - frames_before <= sources.generated.start  # a shot's own track may not
    start = -math.inf if covers_the_overlap else 0
    stop = math.inf if track_frames >= len(written) - 1 else track.seconds
    kept = start, stop
    assembly = replace(sources.assembly, track=track, track_start=written.start - frames_before, kept_audio=(kept,))
    return replace(sources, assembly=assembly, has_soundtrack=True)
