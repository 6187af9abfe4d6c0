"""Opening media files, and writing a clip: H.264 at 24 fps with stereo AAC."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from itertools import count
from pathlib import Path

import av
import torch.nn.functional as F
from av.video.reformatter import ColorRange, Colorspace
from torch import Tensor

from h3q.spec import FPS

_BT709 = 1


def write_mp4(
    path: Path, runs: Iterable[Tensor], shape: tuple[int, int, int], sound: Tensor, sample_rate: int, comment: str = ""
) -> None:
    """Each of ``runs`` is ``[frames, height, width, 3]`` bytes, and ``shape`` is their total frames, height and width.

    ``sound``, ``[2, samples]``, is cut or padded to the same length.
    """
    sound = F.pad(sound, (0, round(shape[0] / FPS * sample_rate) - sound.shape[1])).clamp(-1, 1)
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        container.metadata["comment"] = comment
        video = container.add_stream("libx264", rate=FPS, options={"crf": "14", "preset": "veryfast"})
        assert isinstance(video, av.VideoStream)
        codec = video.codec_context
        codec.height, codec.width, codec.pix_fmt = shape[1], shape[2], "yuv420p"
        # Untagged, the colours would depend on each player's guess.
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range, codec.thread_type = ColorRange.MPEG, "AUTO"
        audio = container.add_stream("aac", rate=sample_rate, layout="stereo")
        audio.codec_context.bit_rate = 192_000

        samples = av.AudioFrame.from_ndarray(sound.contiguous().numpy(), format="fltp", layout="stereo")
        samples.sample_rate, samples.pts, samples.time_base = sample_rate, 0, Fraction(1, sample_rate)
        container.mux([*audio.encode(samples), *audio.encode()])
        times = count()

        def encode(run: Tensor) -> None:
            for pixels in run:
                frame = av.VideoFrame.from_ndarray(pixels.numpy(), format="rgb24")
                frame = frame.reformat(
                    format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
                )
                frame.pts = next(times)
                container.mux(video.encode(frame))

        with ThreadPoolExecutor(1) as encoder:  # one run is encoded while the next is decoded
            pending: Future[None] = encoder.submit(lambda: None)
            for run in runs:
                pending.result()
                pending = encoder.submit(encode, run)
            pending.result()
        container.mux(video.encode())
