"""Stereo sound at any sample rate: resampling, cutting and splicing it."""

from collections.abc import Sequence
from typing import NamedTuple

import av
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.spec import FPS, SAMPLE_RATE

Interval = tuple[float, float]  # in seconds

_FADE_SECONDS = 0.02


class Track(NamedTuple):
    """Samples and their rate."""

    samples: Tensor  # [2, samples]
    rate: int = SAMPLE_RATE
    copy: bytes | None = None  # the same sound as its file encodes it, for the output; see ``audio_copy``

    @property
    def seconds(self) -> float:
        return self.samples.shape[1] / self.rate

    @property
    def nbytes(self) -> int:
        return self.samples.nbytes + len(self.copy or b"")

    def at_rate(self, rate: int) -> "Track":
        """Return the same sound at another sample rate."""
        if rate == self.rate or not self.samples.numel():
            return Track(self.samples, rate)
        frame = av.AudioFrame.from_ndarray(self.samples.contiguous().numpy(), format="fltp", layout="stereo")
        frame.sample_rate = self.rate
        resampler = av.AudioResampler("fltp", "stereo", rate)
        pieces = [piece.to_ndarray() for piece in (*resampler.resample(frame), *resampler.resample(None))]
        return Track(torch.from_numpy(np.concatenate([np.zeros((2, 0), np.float32), *pieces], axis=1)), rate)

    def cut(self, start: int, stop: int) -> "Track":
        """Return the samples from one place to another, with silence wherever the track has none."""
        before = min(max(0, -start), stop - start)
        inside = self.samples[:, max(0, start) : max(0, stop)]
        return Track(F.pad(inside, (before, stop - start - before - inside.shape[1])), self.rate)

    def during(self, first_frame: float, stop_frame: float) -> "Track":
        """Return what plays from one video frame to another, if the track begins with frame 0."""
        return self.cut(round(first_frame * self.rate / FPS), round(stop_frame * self.rate / FPS))


def silence(rate: int = SAMPLE_RATE) -> Track:
    """Return a track that is silent wherever it is cut."""
    return Track(torch.zeros(2, 0), rate)


def splice(base: Track, original: Track, kept: Sequence[Interval]) -> Track:
    """Return ``base``, with ``original``'s samples during some intervals. The tracks have the same rate and length.

    Where an interval ends inside the track, its last 20 ms fade, so that there is no click.
    """
    length = base.samples.shape[1]
    weights = torch.zeros(length)
    for start, stop in kept:
        first = round(max(start * base.rate, 0))
        last = round(min(stop * base.rate, length))
        if first >= last:
            continue
        weights[first:last] = 1
        fade = min(round(_FADE_SECONDS * base.rate), (last - first) // 2)
        if first > 0:
            weights[first : first + fade] = torch.linspace(0, 1, fade)
        if last < length:
            weights[last - fade : last] = torch.linspace(1, 0, fade)
    return Track(torch.lerp(base.samples, original.samples, weights), base.rate)
