"""Writing a clip's frames at 24 fps and its audio into one file."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import ColorRange, Colorspace
from torch import Tensor

from h3q.errors import H3QError
from h3q.media.audio_copy import add_copied_audio
from h3q.media.clip_formats import MP4, WAV, AudioCodec, ClipFormat, VideoCodec
from h3q.media.container import opened
from h3q.media.track import Track
from h3q.spec import FPS

ChunkWriter = Callable[[Tensor], None]  # takes the next [frames, height, width, 3] bytes

QUEUED_CHUNKS = 2  # of frames, waiting for the encoder or in it

_BT709 = 1
_REORDERED_FRAMES = 2  # how far x264 decodes ahead of what is shown


@contextmanager
def writing_video(
    path: Path, width: int, height: int, audio: Track | None, comment: str = "", clip_format: ClipFormat = MP4
) -> Iterator[ChunkWriter]:
    """Yield a function that takes the next chunk of frames, and encodes it on another thread."""
    codec = clip_format.video
    assert codec is not None
    with _open(path, clip_format, comment) as container:
        video = _add_video_stream(container, codec, width, height)
        encode_audio = _add_any_audio(container, clip_format.audio, audio)
        frame_numbers = count()

        def encode(chunk: Tensor) -> None:
            for pixels in chunk:
                frame = av.VideoFrame.from_numpy_buffer(pixels.contiguous().numpy(), format="rgb24")  # not a copy
                frame = frame.reformat(
                    format=codec.pixel_format, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
                )
                frame.pts = next(frame_numbers)
                container.mux(video.encode(frame))

        with in_background(encode, first=encode_audio) as write:
            yield write
        container.mux(video.encode())


def join_videos(path: Path, parts: Sequence[Path], audio: Track, comment: str, clip_format: ClipFormat) -> None:
    """Write clips of one size and format one after another, with new audio. Their frames aren't encoded again."""
    with _open(path, clip_format, comment) as container:
        with opened(parts[0]) as first:
            video = container.add_stream_from_template(first.streams.video[0])
            encoding = _encoding_of(first.streams.video[0])
        video.time_base = Fraction(1, FPS)
        encode_audio = _add_audio(container, clip_format.audio, audio)
        encode_audio()
        frames = 0
        for part in parts:
            with opened(part) as clip:
                if _encoding_of(clip.streams.video[0]) != encoding:
                    raise H3QError(f"{parts[0]} or {part} has been encoded again since h3q wrote it. Move it away.")
                frames += _copy_packets(clip.streams.video[0], video, frames)


def _encoding_of(track: Any) -> tuple[object, ...]:
    """Return what two video tracks must share for one decoder to read both."""
    codec = track.codec_context
    return codec.name, codec.width, codec.height, codec.pix_fmt, codec.extradata


def _copy_packets(source: Any, target: Any, first_frame: int) -> int:
    """Copy a video track so that it starts at a frame, and return its number of frames."""
    delay = _REORDERED_FRAMES if source.codec_context.name == "h264" else 0
    copied = 0
    for packet in source.container.demux(source):
        if packet.size:
            packet.pts = first_frame + round((packet.pts - source.start_time) * source.time_base * FPS)
            packet.dts = first_frame + copied - delay
            packet.duration = 1
            packet.time_base = Fraction(1, FPS)
            packet.stream = target
            target.container.mux(packet)
            copied += 1
    return copied


def write_audio(path: Path, audio: Track, comment: str = "", clip_format: ClipFormat = WAV) -> None:
    """Write audio alone."""
    with _open(path, clip_format, comment) as container:
        encode_audio = _add_audio(container, clip_format.audio, audio)
        encode_audio()


@contextmanager
def in_background(encode: ChunkWriter, first: Callable[[], None] = lambda: None) -> Iterator[ChunkWriter]:
    """Yield a function that hands chunks to ``encode`` on another thread, and waits when too many are queued.

    That thread calls ``first`` while the first chunk is being made.
    """
    queue: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1) as encoder:
        queue.append(encoder.submit(first))

        def write(chunk: Tensor) -> None:
            if len(queue) == QUEUED_CHUNKS:
                queue.popleft().result()
            queue.append(encoder.submit(encode, chunk))

        yield write
    for encoded in queue:
        encoded.result()


def _open(path: Path, clip_format: ClipFormat, comment: str) -> Any:
    # The audio comes first, and waits in FFmpeg's queue until the frames of its time arrive, however long that is.
    options = {**clip_format.options, "max_interleave_delta": "0"}
    container = av.open(str(path), "w", format=clip_format.container, container_options=options)
    container.metadata["comment"] = comment
    return container


def _add_video_stream(container: Any, codec: VideoCodec, width: int, height: int) -> Any:
    quality = {} if codec.crf is None else {"crf": str(codec.crf)}
    stream = container.add_stream(codec.name, rate=FPS, options={**codec.options, **quality})
    context = stream.codec_context
    context.width = width
    context.height = height
    context.pix_fmt = codec.pixel_format
    context.thread_type = "AUTO"
    # Untagged, the colours would depend on each player's guess.
    context.colorspace = context.color_primaries = context.color_trc = _BT709
    context.color_range = ColorRange.MPEG
    return stream


def _add_any_audio(container: Any, codec: AudioCodec, audio: Track | None) -> Callable[[], None]:
    """Add a video's audio, if it has any, and return a function that writes it: its own packets if it has those."""
    if audio is None:
        return lambda: None
    return add_copied_audio(container, audio.copy) if audio.copy else _add_audio(container, codec, audio)


def _add_audio(container: Any, codec: AudioCodec, audio: Track) -> Callable[[], None]:
    """Add the audio's stream, and return a function that encodes all of it."""
    rate = codec.sample_rate or audio.rate
    stream = container.add_stream(codec.name, rate=rate, layout="stereo", options=dict(codec.options))
    if codec.bit_rate:
        stream.codec_context.bit_rate = codec.bit_rate
    samples = av.AudioFrame.from_ndarray(audio.samples.contiguous().numpy(), format="fltp", layout="stereo")
    samples.sample_rate = audio.rate
    samples.time_base = Fraction(1, audio.rate)
    samples.pts = 0
    return lambda: container.mux([*stream.encode(samples), *stream.encode()])
