"""One transformer block, as a function of its weights, modulation and layout, so that any host can drive it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from h3q.kernels import steps
from h3q.kernels.attention import check_kind, exact_attention
from h3q.kernels.attention8 import int8_attention
from h3q.kernels.encode import Operand, encode
from h3q.kernels.matmul import ROW_TILE
from h3q.kernels.rope import NormRope, Rotary, norm_rope_, norm_rope_torch_
from h3q.kernels.steps import Norm, Residual, spans
from h3q.model.budget import DEFAULT_BUDGET, check_budget, heads_per_group, rows_per_chunk
from h3q.model.linear import Linear, Product


@dataclass(eq=False, repr=False)
class BlockWeights(nn.Module):
    norm1: Tensor
    qkv_proj: Linear
    q_norm: Tensor
    k_norm: Tensor
    out_proj: Linear
    norm2: Tensor
    fc1: Linear
    fc2: Linear
    norm_eps: float = 1e-5
    qk_norm_eps: float = 1e-5

    def __new__(cls, *args: object, **kwargs: object) -> "BlockWeights":
        self = super().__new__(cls)
        nn.Module.__init__(self)  # before the dataclass assigns its fields
        return self


@dataclass(frozen=True)
class Layout:
    """How rows form sequences: ``batch`` of equal length, one after another."""

    rotary: Rotary
    batch: int = 1


@dataclass(frozen=True)
class Execution:
    """How a block is run. Only the kind of attention changes its output."""

    attn_chunk_budget: float = DEFAULT_BUDGET
    fuse: bool = True
    attention: str = "exact"

    def __post_init__(self) -> None:
        check_budget(self.attn_chunk_budget)
        check_kind(self.attention)


def run_block_(
    x: Tensor, weights: BlockWeights, modulation: Tensor, index: Tensor, layout: Layout, execution: Execution
) -> Tensor:
    """Update the residual stream in place.

    Args:
        x: ``[rows, hidden]``, contiguous.
        modulation: ``[entries, 6, hidden]``: shift, scale and gate for attention, then for the MLP. Its dtype is that
            of every activation but x.
        index: ``[rows]``, int32: each row's entry of ``modulation``.
    """
    w, fuse, dtype = weights, execution.fuse, modulation.dtype
    shift1, scale1, gate1, shift2, scale2, gate2 = modulation.unbind(1)

    def chunks(widest_row_bytes: int) -> Iterator[slice]:
        return spans(len(x), rows_per_chunk(execution.attn_chunk_budget, len(x), widest_row_bytes, ROW_TILE))

    attended = _attention(x, w, Norm.modulated(w.norm1, shift1, scale1, index, w.norm_eps), layout, execution)
    out_proj = w.out_proj.product(dtype)
    for rows in chunks(w.out_proj.shape[1] * out_proj.weight.values.element_size()):
        _add_product(encode(attended[rows], w.out_proj.encoding), out_proj, Residual(x[rows], gate1, index[rows]), fuse)
    del attended, out_proj

    norm = Norm.modulated(w.norm2, shift2, scale2, index, w.norm_eps)
    fc1, fc2 = w.fc1.product(dtype), w.fc2.product(dtype)
    widest = w.fc2.shape[1] if fuse and fc1.lora_up is None else w.fc1.shape[0]
    for rows in chunks(widest * dtype.itemsize):
        h = fc1(_normed_input(x[rows], norm.rows(rows), w.fc1, fuse), swiglu=fuse)
        h = h if fuse else steps.swiglu(h)
        _add_product(encode(h, w.fc2.encoding), fc2, Residual(x[rows], gate2, index[rows]), fuse)
        del h
    return x


def _attention(x: Tensor, w: BlockWeights, norm: Norm, layout: Layout, execution: Execution) -> Tensor:
    """Attention's output, ``[rows, heads * head_dim]``. Q, K and V exist for one group of heads at a time."""
    head_dim, tokens = len(w.q_norm), len(x) // layout.batch
    heads = w.out_proj.shape[1] // head_dim
    h = _normed_input(x, norm, w.qkv_proj, execution.fuse)
    qkv_proj = w.qkv_proj.product(norm.shift.dtype)
    turn, lowered = NormRope(w.q_norm, w.k_norm, w.qk_norm_eps, layout.rotary), qkv_proj.lowered(h)

    def attend(group: slice, out: Tensor | None) -> Tensor:
        """``[batch, heads, tokens, head_dim]``, in ``out`` if there is one."""
        qkv = qkv_proj.heads(group, head_dim)(h, lowered).view(len(x), 3, -1, head_dim)
        q, k, v = qkv.unflatten(0, (layout.batch, tokens)).permute(2, 0, 3, 1, 4)
        if not execution.fuse:
            norm_rope_torch_(qkv, turn)
        if execution.attention == "int8":
            # Its inputs are quantized by the time it writes, so Q's rows can take the result.
            return int8_attention(q, k, v, q if out is None else out, turn if execution.fuse else None)
        if execution.fuse:
            norm_rope_(qkv, turn)
        return exact_attention(q, k, v) if out is None else _copy_rows(out, exact_attention(q, k, v))

    group_size = heads_per_group(execution.attn_chunk_budget, heads, head_dim, tokens, layout.batch)
    if group_size == heads:
        attended = attend(slice(heads), None)
    else:
        attended = norm.shift.new_empty((layout.batch, tokens, heads, head_dim)).transpose(1, 2)
        for group in spans(heads, group_size):
            attend(group, attended[:, group])
    return attended.transpose(1, 2).reshape(len(x), -1)


def _copy_rows(target: Tensor, source: Tensor) -> Tensor:
    """PyTorch copies strided tensors an element at a time, so wide elements go twice as fast."""
    wide = torch.int64 if source.stride(-1) == 1 and source.shape[-1] % 4 == 0 else source.dtype
    target.view(wide).copy_(source.view(wide))
    return target


def _normed_input(x: Tensor, norm: Norm, layer: Linear, fuse: bool) -> Operand:
    return encode(x, layer.encoding, norm=norm) if fuse else encode(steps.modulated_norm(x, norm), layer.encoding)


def _add_product(x: Operand, product: Product, residual: Residual, fuse: bool) -> None:
    if fuse:
        product(x, residual=residual)
    else:
        steps.add_gated(product(x), residual)
