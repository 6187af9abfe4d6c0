"""Writing a clip: H.264 at 24 fps with stereo AAC."""

from fractions import Fraction
from pathlib import Path

import av
import torch.nn.functional as F
from av.video.reformatter import ColorRange, Colorspace
from torch import Tensor

from h3q.pipeline.request import FPS

_BT709 = 1


def write_mp4(path: Path, frames: Tensor, sound: Tensor, sample_rate: int) -> None:
    """``frames`` is ``[count, height, width, 3]`` bytes; ``sound``, ``[2, samples]``, is cut or padded to match it."""
    sound = F.pad(sound, (0, round(len(frames) / FPS * sample_rate) - sound.shape[1])).clamp(-1, 1)
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        video = container.add_stream("libx264", rate=FPS, options={"crf": "17", "preset": "fast"})
        assert isinstance(video, av.VideoStream)
        video.height, video.width, video.pix_fmt = frames.shape[1], frames.shape[2], "yuv420p"
        # Untagged, the colours would depend on each player's guess.
        codec = video.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range, codec.thread_type = ColorRange.MPEG, "AUTO"
        audio = container.add_stream("aac", rate=sample_rate, layout="stereo")
        audio.bit_rate = 192_000

        samples = av.AudioFrame.from_ndarray(sound.contiguous().numpy(), format="fltp", layout="stereo")
        samples.sample_rate, samples.pts, samples.time_base = sample_rate, 0, Fraction(1, sample_rate)
        container.mux([*audio.encode(samples), *audio.encode()])
        for i, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels.numpy(), format="rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)
            frame.pts = i
            container.mux(video.encode(frame))
        container.mux(video.encode())
