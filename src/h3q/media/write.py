"""Writing a clip's frames at 24 fps and its stereo audio into one file."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

import av
import torch.nn.functional as F
from av.video.reformatter import ColorRange, Colorspace
from torch import Tensor

from h3q.media.clip_formats import MP4, WAV, AudioCodec, ClipFormat, VideoCodec
from h3q.spec import FPS, SAMPLE_RATE

ChunkWriter = Callable[[Tensor], None]  # takes the next [frames, height, width, 3] bytes

QUEUED_CHUNKS = 2  # of frames, waiting for the encoder or in it

_BT709 = 1


def fit_audio(audio: Tensor, frames: int) -> Tensor:
    """Cut or pad ``[2, samples]`` to the length of so many frames, and clip it to full scale."""
    return F.pad(audio, (0, round(frames / FPS * SAMPLE_RATE) - audio.shape[1])).clamp(-1, 1)


@contextmanager
def writing_video(
    path: Path, width: int, height: int, audio: Tensor | None, comment: str = "", clip_format: ClipFormat = MP4
) -> Iterator[ChunkWriter]:
    """Yield a function that takes the next chunk of frames, and encodes it on another thread."""
    codec = clip_format.video
    assert codec is not None
    with _open(path, clip_format, comment) as container:
        video = _add_video_stream(container, codec, width, height)
        if audio is not None:
            _add_audio(container, clip_format.audio, audio)
        frame_numbers = count()

        def encode(chunk: Tensor) -> None:
            for pixels in chunk:
                frame = av.VideoFrame.from_ndarray(pixels.numpy(), format="rgb24")
                frame = frame.reformat(
                    format=codec.pixel_format, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
                )
                frame.pts = next(frame_numbers)
                container.mux(video.encode(frame))

        with in_background(encode) as write:
            yield write
        container.mux(video.encode())


def write_audio(path: Path, audio: Tensor, comment: str = "", clip_format: ClipFormat = WAV) -> None:
    """Write ``[2, samples]`` alone."""
    with _open(path, clip_format, comment) as container:
        _add_audio(container, clip_format.audio, audio)


@contextmanager
def in_background(encode: ChunkWriter) -> Iterator[ChunkWriter]:
    """Yield a function that hands chunks to ``encode`` on another thread, and waits when too many are queued."""
    queue: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1) as encoder:

        def write(chunk: Tensor) -> None:
            if len(queue) == QUEUED_CHUNKS:
                queue.popleft().result()
            queue.append(encoder.submit(encode, chunk))

        yield write
    for encoded in queue:
        encoded.result()


def _open(path: Path, clip_format: ClipFormat, comment: str) -> Any:
    container = av.open(str(path), "w", format=clip_format.container, container_options=dict(clip_format.options))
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


def _add_audio(container: Any, codec: AudioCodec, audio: Tensor) -> None:
    stream = container.add_stream(codec.name, rate=codec.sample_rate, layout="stereo", options=dict(codec.options))
    if codec.bit_rate:
        stream.codec_context.bit_rate = codec.bit_rate
    samples = av.AudioFrame.from_ndarray(audio.contiguous().numpy(), format="fltp", layout="stereo")
    samples.sample_rate = SAMPLE_RATE
    samples.time_base = Fraction(1, SAMPLE_RATE)
    samples.pts = 0
    container.mux([*stream.encode(samples), *stream.encode()])
