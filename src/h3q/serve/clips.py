"""The little that the server itself does with media files. They are opened only through ``h3q.media``."""

import io
from contextlib import closing
from pathlib import Path

import av

from h3q import spec
from h3q.errors import H3QError
from h3q.media.audio import read_audio
from h3q.media.container import main_track, opened, video_tracks
from h3q.media.frames import video_frames
from h3q.media.guides import is_video
from h3q.media.image import is_still_image
from h3q.media.limits import MAX_PACKETS, MAX_SECONDS
from h3q.media.notices import Notices

_THUMBNAIL_SIDE = 640
_REORDERING_SECONDS = 0.25  # how much later than it is decoded a frame may be shown


def kind_of(path: Path) -> str:
    """Return ``image``, ``video`` or ``audio`` by a file's contents, since clients often send no true MIME type."""
    if is_still_image(path):
        return "image"
    return "video" if is_video(path) else "audio"


def audio_seconds(path: Path) -> float:
    """Return how long a reference's sound lasts, or 0 if it has none."""
    try:
        return read_audio(path).shape[1] / spec.SAMPLE_RATE
    except H3QError:  # if the file is at fault, the pipeline says so
        return 0


def thumbnail(clip: Path) -> bytes:
    """Return a clip's first frame as a small WebP."""
    with closing(video_frames(Notices(clip))) as frames:
        first = next(frames)
        image = first.render((round(first.displayed_size[0]), round(first.displayed_size[1])))
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    file = io.BytesIO()
    image.save(file, "WEBP", quality=80)
    return file.getvalue()


def skip_start_(path: Path, seconds: float) -> None:
    """Make a video start so many seconds in, and run no longer than a reference may. No frame is encoded again.

    The packets are copied with earlier timestamps, and the MP4's edit list hides those that then come before 0.
    """
    copy = path.with_suffix(".partial")
    with opened(path) as source:
        video = main_track(video_tracks(source))
        tracks = [track for track in (video, main_track(source.streams.audio)) if track is not None]
        if video is None or "mov" not in source.format.name.split(","):
            raise H3QError(f"{path} is not an MP4 or MOV video, which start_time_seconds needs. Trim it first.")
        origin = float((video.start_time or 0) * video.time_base) + seconds
        if video.duration is not None and seconds >= video.duration * video.time_base:
            raise H3QError(f"{path} ends before its start_time_seconds, {seconds:g}. Give an earlier one.")
        try:
            _copy_packets(source, tracks, copy, origin)
        except (ValueError, TypeError):
            raise H3QError(f"{path} can't be cut at its start_time_seconds. Trim it first.") from None
    copy.replace(path)


def _copy_packets(source: av.container.InputContainer, tracks: list[av.stream.Stream], to: Path, origin: float) -> None:
    with av.open(str(to), "w", format="mp4", options={"avoid_negative_ts": "disabled", "strict": "-2"}) as target:
        copies = {track.index: target.add_stream_from_template(track, opaque=True) for track in tracks}
        for count, packet in enumerate(source.demux(tracks)):
            if count > len(tracks) * MAX_PACKETS:
                raise ValueError("too many packets")
            if packet.dts is None or packet.pts is None:
                continue
            shift = round(origin / packet.time_base)
            packet.pts -= shift
            packet.dts -= shift
            if packet.dts * packet.time_base < MAX_SECONDS - _REORDERING_SECONDS:
                packet.stream = copies[packet.stream.index]
                target.mux(packet)
