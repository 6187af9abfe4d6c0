"""Rotated INT8, written from the format's description and sharing no code with h3q."""

import torch


def rotation_matrix(size):
    """Return ConvRot's matrix: the sign flips for each base-4 digit of i XOR j that is 3."""
    xor = torch.arange(size)[:, None] ^ torch.arange(size)
    threes = sum((xor >> shift & 3) == 3 for shift in range(0, 16, 2))
    return (-1.0) ** threes.double() / size**0.5


def rotated(x, size):
    """Rotate each group of ``size`` values, in FP64."""
    return (x.double().unflatten(-1, (-1, size)) @ rotation_matrix(size).to(x.device)).flatten(-2)


def int8_weight(weight, group=256):
    """Return a weight's rotated INT8 codes, and a scale for each row."""
    v = rotated(weight, group)
    scale = v.abs().amax(1, keepdim=True) / 127
    return (v / scale).round().to(torch.int8), scale.float()


def outlier_heavy(rows, width, device="cpu"):
    """Return activations with a few very large rows and columns, as H3 has."""
    x = torch.randn(rows, width, device=device)
    x[:, :: width // 5] *= 70
    x[:: max(1, rows // 3)] *= 1000
    return x
