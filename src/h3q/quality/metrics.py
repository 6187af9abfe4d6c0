"""PSNR, SSIM and SNR."""

import math

import torch
from torch import Tensor

CEILING = 100.0  # dB, for parts that are identical, so that a mean over them is finite


def decibels(signal: float, noise: float) -> float:
    return max(-CEILING, min(CEILING, 10 * math.log10(max(signal, 1e-300) / noise))) if noise else CEILING


def psnr(a: Tensor, b: Tensor, peak: float) -> float:
    return decibels(peak**2, float((a - b).double().square().mean()))


def snr(a: Tensor, b: Tensor) -> float:
    """``a`` is the signal."""
    return decibels(float(a.double().square().sum()), float((a.double() - b).square().sum()))


def ssim(a: Tensor, b: Tensor, peak: float) -> float:
    """Wang et al.'s, with a Gaussian window of 11 and deviation 1.5, averaged over ``[channels, height, width]``."""
    level = a.mean()  # variances are differences of large sums unless it is taken off
    a, b = a - level, b - level
    mean_a, mean_b, squares, products = (_blurred(x) for x in (a, b, a * a + b * b, a * b))
    structure = 2 * (products - mean_a * mean_b) + (0.03 * peak) ** 2
    structure /= squares - mean_a * mean_a - mean_b * mean_b + (0.03 * peak) ** 2
    mean_a, mean_b, floor = mean_a + level, mean_b + level, (0.01 * peak) ** 2
    return float((structure * (2 * mean_a * mean_b + floor) / (mean_a * mean_a + mean_b * mean_b + floor)).mean())


def _blurred(x: Tensor) -> Tensor:
    for dim in (1, 2):
        size = min(11, x.shape[dim])
        window = (-((torch.arange(size) - (size - 1) / 2) ** 2) / 4.5).softmax(0).tolist()
        total = torch.zeros_like(x.narrow(dim, 0, x.shape[dim] - size + 1))
        for start, weight in enumerate(window):
            total.add_(x.narrow(dim, start, total.shape[dim]), alpha=weight)
        x = total
    return x
