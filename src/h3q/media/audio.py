"""Reading audio as a player would play it, in stereo."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.errors import H3QError
from h3q.media.audio_copy import copy_audio
from h3q.media.container import Timeline, decoded_frames, main_track, opened, packets_of, video_tracks
from h3q.media.limits import MAX_SECONDS, SLACK_SECONDS, check_length
from h3q.media.notices import Notices
from h3q.media.track import Track
from h3q.spec import SAMPLE_RATE

_JITTER_SECONDS = 0.02  # containers round timestamps; anything more is a gap or an overlap
_BEYOND_SECONDS = 1  # read past what is wanted, to know that a file is longer
_REORDERED_FRAMES = 16  # the most that a video codec stores out of order
_MAX_OVERLAPPING_SECONDS = 45  # of frames that are held although they overlap others
_WRITABLE_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 64000, 88200, 96000)  # by AAC too
_USUAL_RATE = 48000


@dataclass
class _Segment:
    """Frames of one format that follow one another without a break."""

    start: float
    frames: list[Any]


def load_audio(path: Path) -> Tensor:
    """Return a reference's audio as ``[2, samples]``, or refuse one that is too short or too long."""
    audio = read_audio(path)
    check_length(path, audio.shape[1] / SAMPLE_RATE)
    return audio


def read_audio(path: Path) -> Tensor:
    """Return about the first 16 s of a file's audio, at 32 kHz."""
    return load_track(path, MAX_SECONDS, SAMPLE_RATE).samples


def load_track(path: Path, seconds: float, rate: int | None) -> Track:
    """Return a file's audio until a little after ``seconds``, at a sample rate or else at its own.

    If it starts after the file's video, it keeps that delay. A lead-in before both the video and time 0 is left out.
    """
    notices = Notices(path)
    with opened(path) as container:
        if not container.streams.audio:
            raise H3QError(f"{path} has no sound. Give an audio file, or a video with a soundtrack.")
        track = main_track(container.streams.audio, notices)
        if track is None:
            raise H3QError(f"{path} has sound in a format that FFmpeg can't decode. Export it as WAV or AAC.")
        segments = _segments(list(_timed_frames(track, None, seconds, notices)))
        if rate is None:
            _notice_surround(segments, notices)
        origin = segments[0].start if segments else 0.0
        video_start = _video_start(path)
        if video_start is not None:
            starts_late = origin - video_start > _JITTER_SECONDS
            origin = video_start if starts_late else max(origin, min(video_start, 0))
        return _join(segments, origin, seconds, rate, notices)


def load_video_track(
    start: float, seconds: float, notices: Notices, rate: int | None = SAMPLE_RATE, copy_into: str | None = None
) -> Track | None:
    """Return the audio that plays during a video that begins at ``start``, or None if there is none.

    If ``copy_into`` names a container that can hold its packets, the track has a copy of those too.
    """
    with opened(notices.path) as container:
        track = main_track(container.streams.audio, notices)
        if track is None:
            if container.streams.audio:
                notices.warn("has sound in a format that FFmpeg can't decode, so it is used without sound")
            return None
        segments = _segments(list(_timed_frames(track, start, seconds, notices)))
        audio = _join(segments, start, seconds, rate, notices)
    if audio.seconds > seconds + SLACK_SECONDS:
        notices.warn("has sound after its last frame, which is cut")
    samples = audio.samples[:, : round(seconds * audio.rate)]
    if not samples.numel():
        return None
    copy = None
    if copy_into and len(segments) == 1:  # containers and players differ on gaps, overlaps and changes of format
        copy = copy_audio(notices.path, start, samples.shape[1] / audio.rate, copy_into)
    if rate is None and not copy:
        _notice_surround(segments, notices)
    return Track(samples, audio.rate, copy)


def _notice_surround(segments: list[_Segment], notices: Notices) -> None:
    if segments and segments[0].frames[0].layout.nb_channels > 2:
        notices.warn("has surround sound, which is mixed down to stereo")


def _video_start(path: Path) -> float | None:
    """Return when a file's video starts, if it has any. The track's own ``start_time`` is sometimes a guess."""
    with opened(path) as container:
        track = main_track(video_tracks(container))
        if track is None:
            return None
        shown = (packet for packet in packets_of(path, track) if packet.size and not packet.is_discard)
        timestamps = [packet.pts for packet in islice(shown, _REORDERED_FRAMES) if packet.pts is not None]
        return float(min(timestamps) * track.time_base) if timestamps else None


def _timed_frames(track: Any, origin: float | None, seconds: float, notices: Notices) -> Iterator[tuple[float, Any]]:
    """Yield each frame with its start, from ``origin`` or the first frame until a little after ``seconds``."""
    timeline = Timeline(track)
    held_seconds = 0.0
    for frame in decoded_frames(track, track.codec_context, notices):
        start = timeline.place(frame.pts, _seconds_of(frame))
        if origin is None:
            origin = start
        if start < origin - SLACK_SECONDS:
            notices.warn("has sound before its first frame, which is cut")
        if start + _seconds_of(frame) < origin - 1:
            continue
        yield start, frame
        if start + _seconds_of(frame) - origin > seconds + _BEYOND_SECONDS:
            return
        held_seconds += _seconds_of(frame)
        if held_seconds > seconds + _MAX_OVERLAPPING_SECONDS:
            raise H3QError(f"{notices.path} has sound whose timestamps don't advance. Re-encode it.")


def _segments(timed_frames: list[tuple[float, Any]]) -> list[_Segment]:
    """Split frames at each gap, overlap and change of format."""
    segments: list[_Segment] = []
    expected = 0.0  # where the next frame starts if nothing breaks the segment
    for index, (start, frame) in enumerate(timed_frames):
        has_jumped = abs(start - expected) > _JITTER_SECONDS
        if has_jumped and index + 1 < len(timed_frames):  # one stray timestamp is no break
            next_start = timed_frames[index + 1][0]
            has_jumped = abs(next_start - expected - _seconds_of(frame)) > _JITTER_SECONDS
        if has_jumped or not segments:
            expected = start
            segments.append(_Segment(start, []))
        elif _format_of(frame) != _format_of(segments[-1].frames[0]):
            segments.append(_Segment(expected, []))
        segments[-1].frames.append(frame)
        expected += _seconds_of(frame)
    return segments


def _join(segments: list[_Segment], origin: float, seconds: float, rate: int | None, notices: Notices) -> Track:
    """Lay segments on one timeline. A gap becomes silence, and where two overlap the earlier one is heard."""
    if rate is None:
        own_rate = segments[0].frames[0].sample_rate if segments else SAMPLE_RATE
        rate = own_rate if own_rate in _WRITABLE_RATES else _USUAL_RATE
    pieces = [torch.zeros(2, 0)]
    length = 0
    for segment in segments:
        audio = _resample(segment, rate)
        gap = round(min(segment.start - origin, seconds + _BEYOND_SECONDS) * rate) - length
        if length and gap < -_JITTER_SECONDS * rate:
            notices.warn("has sound that overlaps itself, and the later part of each overlap is cut")
        pieces.append(F.pad(audio, (gap, 0)) if gap >= 0 else audio[:, -gap:])
        length += pieces[-1].shape[1]
    return Track(torch.cat(pieces, dim=1), rate)


def _resample(segment: _Segment, rate: int) -> Tensor:
    """Return a segment as ``[2, samples]`` at a sample rate."""
    channels = segment.frames[0].layout.nb_channels
    # A mono track goes to both sides whole; the resampler would lower it by 3 dB.
    resampler = av.AudioResampler("fltp", "mono" if channels == 1 else "stereo", rate)
    pieces = [np.zeros((min(channels, 2), 0), np.float32)]
    for frame in [*segment.frames, None]:
        pieces += [piece.to_ndarray() for piece in resampler.resample(frame)]
    audio = torch.from_numpy(np.concatenate(pieces, axis=1)).nan_to_num(0, 0, 0).expand(2, -1)
    if channels > 2 and audio.numel():  # a downmix adds channels up, and may pass full scale
        audio = audio / max(1.0, float(audio.abs().max()))
    return audio


def _seconds_of(frame: Any) -> float:
    return float(frame.samples / frame.sample_rate)


def _format_of(frame: Any) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate
