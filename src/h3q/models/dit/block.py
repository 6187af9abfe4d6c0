"""One transformer block, as a function of its weights, modulation and layout, so that any host can drive it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from h3q.kernels import elementwise
from h3q.kernels.activations import Operand, quantize_activations
from h3q.kernels.attention import exact_attention
from h3q.kernels.attention8 import int8_attention
from h3q.kernels.elementwise import Norm, Residual, chunk_slices
from h3q.kernels.matmul import ROW_TILE
from h3q.kernels.rope import NormRope, Rotary, norm_rope_, norm_rope_torch_
from h3q.kernels.routing import Pattern
from h3q.kernels.sparse import sparse_attention
from h3q.models.dit.budget import heads_per_group, rows_per_chunk
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.linear import Linear, PreparedLinear
from h3q.runtime.distributed import Shard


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
    to_gate_compress: Linear | None = field(default_factory=lambda: None)  # a plain default would hide the module
    norm_eps: float = 1e-5
    qk_norm_eps: float = 1e-5

    def __new__(cls, *args: object, **kwargs: object) -> "BlockWeights":
        self = super().__new__(cls)
        nn.Module.__init__(self)  # before the dataclass assigns its fields
        return self


@dataclass(frozen=True)
class AttentionMetadata:
    """How rows form sequences: ``batch`` of equal length, one after another."""

    rotary: Rotary
    batch: int = 1
    pattern: Pattern | None = None  # for sparse attention
    shard: Shard | None = None  # if this process has only some of the rows; the other fields still cover them all


def run_block_(
    x: Tensor,
    weights: BlockWeights,
    modulation: Tensor,
    index: Tensor,
    layout: AttentionMetadata,
    execution: ExecutionConfig,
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
    chunks = partial(_chunks, execution, len(x))

    attended = _attention(x, w, Norm.modulated(w.norm1, shift1, scale1, index, w.norm_eps), layout, execution)
    out_proj = w.out_proj.product(dtype)
    for rows in chunks(w.out_proj.shape[1] * out_proj.weight.values.element_size()):
        _add_product(
            quantize_activations(attended[rows], w.out_proj.encoding),
            out_proj,
            Residual(x[rows], gate1, index[rows]),
            fuse,
        )
    del attended, out_proj

    norm = Norm.modulated(w.norm2, shift2, scale2, index, w.norm_eps)
    fc1, fc2 = w.fc1.product(dtype), w.fc2.product(dtype)
    widest = w.fc2.shape[1] if fuse and fc1.lora_up is None else w.fc1.shape[0]
    for rows in chunks(widest * dtype.itemsize):
        h = fc1(_normed_input(x[rows], norm.rows(rows), w.fc1, fuse), swiglu=fuse)
        h = h if fuse else elementwise.swiglu(h)
        _add_product(quantize_activations(h, w.fc2.encoding), fc2, Residual(x[rows], gate2, index[rows]), fuse)
        del h
    return x


def _chunks(execution: ExecutionConfig, rows: int, widest_row_bytes: int) -> Iterator[slice]:
    return chunk_slices(rows, rows_per_chunk(execution.attn_chunk_budget, rows, widest_row_bytes, ROW_TILE))


def _attention(x: Tensor, w: BlockWeights, norm: Norm, layout: AttentionMetadata, execution: ExecutionConfig) -> Tensor:
    """Attention's output, ``[rows, heads * head_dim]``, with VSA's gated coarse branch if there is one."""
    h = _normed_input(x, norm, w.qkv_proj, execution.fuse)
    attended, coarse = _attend_in_groups(h, w, layout, execution, norm.shift.dtype)
    if (gate := w.to_gate_compress) and layout.pattern and execution.router == "vsa":
        # Each row adds its tile's coarse output times its own gate, which is a gated residual with the roles swapped.
        product, (table, entry) = gate.product(attended.dtype), _by_tile(attended, coarse, len(w.q_norm), layout)
        h = h if gate.encoding == w.qkv_proj.encoding else _normed_input(x, norm, gate, execution.fuse)
        for rows in _chunks(execution, len(x), gate.shape[0] * attended.element_size()):
            _add_product(h.rows(rows), product, Residual(attended[rows], table, entry[rows]), execution.fuse)
    return attended


def _by_tile(attended: Tensor, coarse: list[Tensor], head_dim: int, layout: AttentionMetadata) -> tuple[Tensor, Tensor]:
    """The coarse branch for all heads, ``[tiles, heads * head_dim]``, and each row's tile."""
    assert layout.pattern is not None
    tiles = len(layout.pattern.tiles.sizes)
    entry = torch.cat([layout.pattern.tile_of_row + i * tiles for i in range(layout.batch)])
    table = torch.cat([attended.new_empty((0, layout.batch * tiles, head_dim)), *coarse])  # a rank may have no head
    if shard := layout.shard:
        entry = entry[shard.own]
        table = shard.ranks.gathered(table, shard.ranks.partition(attended.shape[1] // head_dim))
    return table.transpose(0, 1).flatten(1), entry


def _attend_in_groups(
    h: Operand, w: BlockWeights, layout: AttentionMetadata, execution: ExecutionConfig, dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    """Q, K and V exist for one group of heads at a time. Also returns each group's coarse branch."""
    head_dim, tokens = len(w.q_norm), len(layout.rotary.cos) // layout.batch
    heads, qkv_proj = w.out_proj.shape[1] // head_dim, w.qkv_proj.product(dtype)
    turn, lowered = NormRope(w.q_norm, w.k_norm, w.qk_norm_eps, layout.rotary), qkv_proj.lowered(h)
    coarse: list[Tensor] = []

    def project(group: slice) -> Tensor:
        return qkv_proj.heads(group, head_dim)(h, lowered).view(len(h.values), 3, group.stop - group.start, head_dim)

    def attend(qkv: Tensor, out: Tensor | None = None) -> Tensor:
        """``[rows, heads, head_dim]``, in ``out`` if there is one."""
        (norm_rope_ if execution.fuse else norm_rope_torch_)(qkv, turn)
        q, k, v = qkv.unflatten(0, (layout.batch, tokens)).permute(2, 0, 3, 1, 4)
        # h3q's own kernels have copied their inputs by the time they write, so Q's rows can take the result.
        result: Tensor = q if out is None else out.unflatten(0, (layout.batch, tokens)).transpose(1, 2)
        if layout.pattern:
            pooled = sparse_attention(q, k, v, result, layout.pattern, int8=execution.int8)
            coarse.append(pooled.transpose(0, 1).flatten(1, 2).to(dtype))
        elif execution.int8:
            int8_attention(q, k, v, result)
        else:
            result = exact_attention(q, k, v) if out is None else _copy_rows(result, exact_attention(q, k, v))
        return result.transpose(1, 2).flatten(0, 1)

    group_size = heads_per_group(execution.attn_chunk_budget, heads, head_dim, tokens, layout.batch)
    if group_size == heads and not layout.shard:
        return attend(project(slice(0, heads))).flatten(1), coarse
    attended = h.values.new_empty((len(h.values), heads, head_dim), dtype=dtype)
    if layout.shard:
        layout.shard.attend_(attended, project, attend, group_size)
    else:
        for group in chunk_slices(heads, group_size):
            attend(project(group), attended[:, group])
    return attended.flatten(1), coarse


def _copy_rows(target: Tensor, source: Tensor) -> Tensor:
    """PyTorch copies strided tensors an element at a time, so wide elements go twice as fast."""
    wide = torch.int64 if source.stride(-1) == 1 and source.shape[-1] % 4 == 0 else source.dtype
    target.view(wide).copy_(source.view(wide))
    return target


def _normed_input(x: Tensor, norm: Norm, layer: Linear, fuse: bool) -> Operand:
    return (
        quantize_activations(x, layer.encoding, norm=norm)
        if fuse
        else quantize_activations(elementwise.modulated_norm(x, norm), layer.encoding)
    )


def _add_product(x: Operand, product: PreparedLinear, residual: Residual, fuse: bool) -> None:
    if fuse:
        product(x, residual=residual)
    else:
        elementwise.add_gated(product(x), residual)
