"""An mp4 or saved latents, as frames and a sound to be compared."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import torch
from torch import Tensor

from h3q.errors import H3QError
from h3q.media.container import opened
from h3q.pipeline.latents import load_latents
from h3q.spec import MAX_SIDE

MAX_SAMPLES = 2**28  # in all channels: 46 minutes of stereo at 48 kHz


@dataclass(frozen=True)
class Signal:
    path: Path
    kind: str
    frames: Iterator[Tensor]  # each [channels, height, width]
    peak: float  # the range of their values
    sound: Tensor  # [channels, samples]; empty if there is none
    sample_rate: int


def read_signal(path: Path) -> Signal:
    if path.suffix.lower() in (".safetensors", ".sft"):
        latents = load_latents(path)[0]
        if not (latents.video.isfinite().all() and latents.audio.isfinite().all() and latents.video.numel()):
            raise H3QError(f"{path} is empty, or holds NaN or infinity. Generate it again.")
        peak = float(latents.video.max() - latents.video.min()) or 1.0
        return Signal(path, "latents", iter(latents.video[0].unbind(1)), peak, latents.audio.flatten(0, 1), 40)
    return Signal(path, "a clip", _frames(path), 255.0, *_sound(path))


def _frames(path: Path) -> Iterator[Tensor]:
    with opened(path) as container:
        if not container.streams.video:
            raise H3QError(f"{path} has no video. Give a clip or saved latents.")
        for frame in container.decode(video=0):
            if max(frame.width, frame.height) > MAX_SIDE:
                raise H3QError(f"{path} is over the limit of {MAX_SIDE} pixels a side. Compare smaller clips.")
            yield torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1).float()


def _sound(path: Path) -> tuple[Tensor, int]:
    with opened(path) as container:
        pieces, samples, rate, to_float = [], 0, 0, av.AudioResampler("fltp")
        for frame in container.decode(audio=0) if container.streams.audio else ():
            pieces += [piece.to_ndarray() for piece in to_float.resample(frame)]
            samples, rate = samples + frame.samples * frame.layout.nb_channels, frame.sample_rate
            if samples > MAX_SAMPLES:
                raise H3QError(f"{path} has over {MAX_SAMPLES:,} samples of sound, the limit. Compare shorter clips.")
    return torch.from_numpy(np.concatenate(pieces, axis=1)) if pieces else torch.empty(0, 0), rate
