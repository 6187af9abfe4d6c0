"""Reading audio as stereo at 32 kHz."""

from pathlib import Path

import av
import numpy as np
import torch
from torch import Tensor

from h3q.errors import H3QError
from h3q.media.container import opened
from h3q.media.limits import MAX_SECONDS, check_length
from h3q.spec import SAMPLE_RATE


def load_audio(path: Path) -> Tensor:
    sound = decode_audio(path, None)
    check_length(path, sound.shape[1] / SAMPLE_RATE)
    return sound


def decode_audio(path: Path, start: float | None) -> Tensor:
    """``[2, samples]``, lined up with a video that begins at ``start`` seconds."""
    with opened(path) as container:
        if not container.streams.audio:
            raise H3QError(f"{path} has no sound. Give an audio file, or a video with a soundtrack.")
        stream = container.streams.audio[0]
        # A mono track goes to both sides whole; the resampler would lower it by 3 dB.
        resampler = av.AudioResampler("fltp", "mono" if stream.channels == 1 else "stereo", SAMPLE_RATE)
        pieces, delay, samples = [np.zeros((min(stream.channels, 2), 0), np.float32)], None, 0
        for frame in container.decode(stream):
            if delay is None:
                delay = 0 if start is None else round(min((frame.time or 0.0) - start, MAX_SECONDS) * SAMPLE_RATE)
            pieces += [piece.to_ndarray() for piece in resampler.resample(frame)]
            if (samples := samples + frame.samples) > (MAX_SECONDS + 1) * frame.sample_rate:
                break
        pieces += [piece.to_ndarray() for piece in resampler.resample(None)]
    sound = torch.from_numpy(np.concatenate(pieces, axis=1)).nan_to_num(0, 0, 0).expand(2, -1)
    sound = (
        sound / max(1.0, float(sound.abs().max())) if stream.channels > 2 and sound.numel() else sound
    )  # a downmix adds up
    return torch.nn.functional.pad(sound, (max(delay or 0, -sound.shape[1]), 0))
