"""Writing a clip as H.264 at 24 fps with stereo AAC, or its audio alone as WAV."""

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

from h3q.spec import FPS, SAMPLE_RATE

QUEUED_CHUNKS = 2  # of frames, waiting for the encoder or in it

_BT709 = 1
_AUDIO_BIT_RATE = 192_000
# Without cpu-independent, x264's AVX-512 code lets uninitialized memory change the result.
_X264_OPTIONS = {"crf": "14", "preset": "veryfast", "x264-params": "cpu-independent=1"}


def fit_audio(audio: Tensor, frames: int) -> Tensor:
    """Cut or pad ``[2, samples]`` to the length of so many frames, and clip it to full scale."""
    return F.pad(audio, (0, round(frames / FPS * SAMPLE_RATE) - audio.shape[1])).clamp(-1, 1)


@contextmanager
def writing_mp4(
    path: Path, width: int, height: int, audio: Tensor | None, comment: str = ""
) -> Iterator[Callable[[Tensor], None]]:
    """Yield a function that takes the next ``[frames, height, width, 3]`` bytes and encodes them on another thread."""
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        container.metadata["comment"] = comment
        video = _add_video_stream(container, width, height)
        if audio is not None:
            stream = container.add_stream("aac", rate=SAMPLE_RATE, layout="stereo")
            stream.codec_context.bit_rate = _AUDIO_BIT_RATE
            _encode_audio(container, stream, audio)
        frame_numbers = count()

        def encode(chunk: Tensor) -> None:
            for pixels in chunk:
                frame = av.VideoFrame.from_ndarray(pixels.numpy(), format="rgb24")
                frame = frame.reformat(
                    format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
                )
                frame.pts = next(frame_numbers)
                container.mux(video.encode(frame))

        queue: deque[Future[None]] = deque()
        with ThreadPoolExecutor(1) as encoder:

            def write(chunk: Tensor) -> None:
                if len(queue) == QUEUED_CHUNKS:
                    queue.popleft().result()
                queue.append(encoder.submit(encode, chunk))

            yield write
        for encoded in queue:
            encoded.result()
        container.mux(video.encode())


def write_wav(path: Path, audio: Tensor) -> None:
    """Write ``[2, samples]`` as 16-bit PCM."""
    with av.open(str(path), "w", format="wav") as container:
        _encode_audio(container, container.add_stream("pcm_s16le", rate=SAMPLE_RATE, layout="stereo"), audio)


def _add_video_stream(container: Any, width: int, height: int) -> Any:
    stream = container.add_stream("libx264", rate=FPS, options=dict(_X264_OPTIONS))
    codec = stream.codec_context
    codec.width = width
    codec.height = height
    codec.pix_fmt = "yuv420p"
    codec.thread_type = "AUTO"
    # Untagged, the colours would depend on each player's guess.
    codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
    codec.color_range = ColorRange.MPEG
    return stream


def _encode_audio(container: Any, stream: Any, audio: Tensor) -> None:
    samples = av.AudioFrame.from_ndarray(audio.contiguous().numpy(), format="fltp", layout="stereo")
    samples.sample_rate = SAMPLE_RATE
    samples.time_base = Fraction(1, SAMPLE_RATE)
    samples.pts = 0
    container.mux([*stream.encode(samples), *stream.encode()])
