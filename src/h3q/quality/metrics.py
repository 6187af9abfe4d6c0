"""PSNR, SSIM and SNR."""

import math

import torch
from torch import Tensor

CEILING = 100.0  # dB, for frames that are identical, so that a mean over frames is finite

_SSIM_WINDOW = 11
_SSIM_DEVIATION = 1.5


def decibels(signal_power: float, noise_power: float) -> float:
    """Return a ratio of powers in dB, kept within the ceiling either way."""
    if not noise_power:
        return CEILING
    ratio = 10 * math.log10(max(signal_power, 1e-300) / noise_power)
    return max(-CEILING, min(CEILING, ratio))


def psnr(a: Tensor, b: Tensor, peak: float) -> float:
    """Return the peak signal-to-noise ratio of two frames whose values span ``peak``."""
    mean_squared_error = float((a - b).double().square().mean())
    return decibels(peak**2, mean_squared_error)


def snr(signal: Tensor, other: Tensor) -> float:
    """Return the ratio of a signal to its difference from another."""
    signal = signal.double()
    return decibels(float(signal.square().sum()), float((signal - other).square().sum()))


def ssim(a: Tensor, b: Tensor, peak: float) -> float:
    """Return Wang et al.'s structural similarity of two ``[channels, height, width]`` frames."""
    luminance_floor = (0.01 * peak) ** 2
    contrast_floor = (0.03 * peak) ** 2

    offset = a.mean()  # variances are differences of large sums unless this is taken off
    a = a - offset
    b = b - offset
    mean_a = _blur(a)
    mean_b = _blur(b)
    covariance = _blur(a * b) - mean_a * mean_b
    summed_variances = _blur(a * a + b * b) - mean_a * mean_a - mean_b * mean_b
    structure = (2 * covariance + contrast_floor) / (summed_variances + contrast_floor)

    mean_a += offset
    mean_b += offset
    luminance = (2 * mean_a * mean_b + luminance_floor) / (mean_a * mean_a + mean_b * mean_b + luminance_floor)
    return float((structure * luminance).mean())


def _blur(x: Tensor) -> Tensor:
    """Return the Gaussian-weighted mean of every window that lies wholly inside a frame."""
    for dim in (1, 2):
        size = min(_SSIM_WINDOW, x.shape[dim])
        distances = torch.arange(size) - (size - 1) / 2
        weights = (-(distances**2) / (2 * _SSIM_DEVIATION**2)).softmax(0).tolist()
        length = x.shape[dim] - size + 1
        total = torch.zeros_like(x.narrow(dim, 0, length))
        for start, weight in enumerate(weights):
            total.add_(x.narrow(dim, start, length), alpha=weight)
        x = total
    return x
