"""The matrix product of two operands, with SwiGLU or a gated residual as its epilogue."""

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.kernels import elementwise
from h3q.kernels.activations import Operand
from h3q.kernels.backend import kernel_for
from h3q.kernels.elementwise import Residual, chunk_slices

ROW_TILE = 256  # callers that split rows do so at multiples of this; see `_float_product`
_EXACT_DEPTH = 1024  # this many INT8 products sum to at most 2**24, which FP32 holds exactly
_TWIN_ROWS = 4 * ROW_TILE


def matmul(
    x: Operand,
    w: Operand,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    swiglu: bool = False,
    residual: Residual | None = None,
) -> Tensor:
    """Return ``x @ w.T + bias + addend``, rounded to ``dtype`` and then passed through SwiGLU or the residual.

    ``addend`` is a contiguous ``[M, N]``.
    ``w`` is ``[N, K]``, or ``[parts, heads, head_dim, K]`` for a slice of heads out of each part of a stacked weight.
    Neither that slice nor a split of the rows at multiples of ``ROW_TILE`` changes any bit of the result.
    """
    variant = kernel_for("matmul", x.values.device)
    if variant and x.values.numel() and w.values.numel():
        from h3q.kernels.triton import matmul as kernel

        return kernel.matmul(x, w, dtype, variant=variant, bias=bias, addend=addend, swiglu=swiglu, residual=residual)
    return matmul_torch(x, w, dtype, bias=bias, addend=addend, swiglu=swiglu, residual=residual)


def matmul_torch(
    x: Operand,
    w: Operand,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    swiglu: bool = False,
    residual: Residual | None = None,
) -> Tensor:
    """The twin of ``matmul``."""
    columns = w.values.shape[:-1].numel() // (2 if swiglu else 1)
    out = residual.stream if residual else x.values.new_empty((len(x.values), columns), dtype=dtype)
    if addend is not None and w.scale is None:  # the sum is rounded once, so the product must stay in FP32
        w = Operand(w.values.float())
        bias = None if bias is None else bias.float()
    for rows in chunk_slices(len(out), _TWIN_ROWS):
        if x.scale is None or w.scale is None:
            y = _float_product(x.values[rows].to(w.values.dtype), w.values, bias)
        else:
            y = _code_product(x.values[rows], w.values) * (x.scale[rows, None] * w.scale.flatten())
            if bias is not None:
                y = y + bias.float()
        if addend is not None:
            y = y.float() + addend[rows]
        y = y.to(dtype)
        if swiglu:
            y = elementwise.swiglu(y)
        if residual:
            elementwise.add_gated(y, Residual(out[rows], residual.gate, residual.entry[rows]))
        else:
            out[rows] = y
    return out


def _code_product(x: Tensor, w: Tensor) -> Tensor:
    """Multiply 8-bit codes by way of FP32, which every device has. For INT8 the sums are exact."""
    if x.dtype != torch.int8:
        return _float_product(x.float(), w.float())
    total = x.new_zeros((len(x), w.shape[:-1].numel()), dtype=torch.int32)
    for depth in chunk_slices(x.shape[1], _EXACT_DEPTH):
        total += F.linear(x[:, depth].float(), w[..., depth].float().flatten(0, -2)).int()
    return total.float()


def _float_product(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply floats in shapes that no chunk budget changes, since a library orders its sums by shape."""
    bias = None if bias is None else bias.to(x.dtype)
    if w.ndim == 4:
        heads = [head for part in w for head in part]
        biases = [None] * len(heads) if bias is None else bias.chunk(len(heads))
        return torch.cat([F.linear(x, *pair) for pair in zip(heads, biases, strict=True)], dim=1)
    return torch.cat([F.linear(tile, w, bias) for tile in x.split(ROW_TILE)])
