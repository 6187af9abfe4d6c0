"""The ConvRot rotation: a Kronecker power of the 4x4 matrix with -1 on its anti-diagonal, scaled to be orthogonal."""

from functools import cache

import torch
from torch import Tensor

_LARGEST_MATRIX = 16


def rotate(x: Tensor, group: int) -> Tensor:
    """Rotate each group of ``group`` columns, in FP32. The rotation is its own inverse; a group of 1 leaves x alone.

    Butterflies fix the order of every sum, so the bits are the same on any device and for any slice of rows.
    """
    if group == 1:
        return x.float()
    # With the groups along the last axis, every butterfly below works on contiguous memory.
    v = x.reshape(-1, group).T.contiguous().to(torch.float32, copy=True)
    spare = torch.empty_like(v)
    stride = 1
    while stride < group:
        shape = (group // (4 * stride), 4, stride * v.shape[1])
        x0, x1, x2, x3 = v.view(shape).unbind(1)
        a, b, c, d = spare.view(shape).unbind(1)
        torch.add(x0, x1, out=a)
        torch.sub(x0, x1, out=b)
        torch.add(x2, x3, out=c)
        torch.sub(x2, x3, out=d)
        torch.add(a, d, out=x0)
        torch.sub(a, d, out=x1)
        torch.add(c, b, out=x2)
        torch.sub(c, b, out=x3)
        stride *= 4
    return v.mul_(group**-0.5).T.contiguous().view(x.shape)


def rotate_weight(x: Tensor, group: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """Rotate as ``rotate`` does, but by small matrix products, which a CPU does several times faster.

    In FP64 the sums of 16-bit weights are exact, so the order in which a library takes them doesn't matter.
    """
    v = x.to(dtype, copy=True)
    stride = 1
    while stride < group:
        size = min(_LARGEST_MATRIX, group // stride)
        matrix = _matrix(size, dtype, x.device)
        v = v.reshape(-1, size) @ matrix if stride == 1 else matrix @ v.view(-1, size, stride)
        stride *= size
    return v.view(x.shape)


@cache
def _matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the rotation of one group as a matrix."""
    return rotate(torch.eye(size, device=device), size).to(dtype)
