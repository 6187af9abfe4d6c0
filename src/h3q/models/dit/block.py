"""One transformer block, as a function of its weights, modulation and metadata, so that any host can drive it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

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

MODULATIONS = 6  # a shift, a scale and a gate for attention, then for the MLP


@dataclass(eq=False, repr=False)
class BlockWeights(nn.Module):
    """The weights of one block."""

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

    @property
    def head_dim(self) -> int:
        return len(self.q_norm)


@dataclass(frozen=True)
class AttentionMetadata:
    """How rows form sequences: ``batch`` of equal length, one after another."""

    rotary: Rotary
    batch: int = 1
    pattern: Pattern | None = None  # for sparse attention
    shard: Shard | None = None  # if this process has only some of the rows; the other fields still cover them all
    is_prompt: bool = False  # the rows are a prompt's alone, so their number is seldom the same twice


def run_block_(
    x: Tensor,
    weights: BlockWeights,
    modulation: Tensor,
    entries: Tensor,
    metadata: AttentionMetadata,
    execution: ExecutionConfig,
) -> Tensor:
    """Update the residual stream in place, and return it.

    Args:
        x: ``[rows, hidden]``, contiguous.
        modulation: ``[entries, MODULATIONS, hidden]``. Its dtype is that of every activation but x.
        entries: ``[rows]``, int32: each row's entry of ``modulation``.
    """
    shift1, scale1, gate1, shift2, scale2, gate2 = modulation.unbind(1)
    norm1 = Norm.modulated(weights.norm1, shift1, scale1, entries, weights.norm_eps)
    _add_attention_(Residual(x, gate1, entries), weights, norm1, metadata, execution)
    norm2 = Norm.modulated(weights.norm2, shift2, scale2, entries, weights.norm_eps)
    _add_mlp_(Residual(x, gate2, entries), weights, norm2, execution)
    return x


def _add_attention_(
    residual: Residual, weights: BlockWeights, norm: Norm, metadata: AttentionMetadata, execution: ExecutionConfig
) -> None:
    attended = _attention(residual.stream, weights, norm, metadata, execution)
    add_projection_(attended, weights.out_proj, residual, execution)


def add_projection_(x: Tensor, layer: Linear, residual: Residual, execution: ExecutionConfig) -> None:
    """Add a layer's gated output for ``x`` to a residual stream, a chunk of rows at a time."""
    product = layer.product(x.dtype)
    row_bytes = layer.shape[1] * product.weight.values.element_size()
    for rows in _row_chunks(execution, len(x), row_bytes):
        inputs = quantize_activations(x[rows], layer.encoding)
        _add_product_(inputs, product, _rows_of(residual, rows), execution.fuse)
        del inputs


def _add_mlp_(residual: Residual, weights: BlockWeights, norm: Norm, execution: ExecutionConfig) -> None:
    x = residual.stream
    dtype = norm.shift.dtype
    fc1 = weights.fc1.product(dtype)
    fc2 = weights.fc2.product(dtype)
    # The fused product stores only SwiGLU's result, unless a LoRA has to be added to both halves first.
    widest = weights.fc2.shape[1] if execution.fuse and fc1.lora_up is None else weights.fc1.shape[0]
    for rows in _row_chunks(execution, len(x), widest * dtype.itemsize):
        hidden = fc1(_normed_input(x[rows], norm.rows(rows), weights.fc1, execution.fuse), swiglu=execution.fuse)
        if not execution.fuse:
            hidden = elementwise.swiglu(hidden)
        inputs = quantize_activations(hidden, weights.fc2.encoding)
        _add_product_(inputs, fc2, _rows_of(residual, rows), execution.fuse)
        del hidden, inputs


def _attention(
    x: Tensor, weights: BlockWeights, norm: Norm, metadata: AttentionMetadata, execution: ExecutionConfig
) -> Tensor:
    """Return attention's output, ``[rows, heads * head_dim]``, with VSA's gated coarse branch if there is one."""
    inputs = _normed_input(x, norm, weights.qkv_proj, execution.fuse)
    attended, coarse = _attend_in_groups(inputs, weights, metadata, execution, norm.shift.dtype)
    gate_proj = weights.to_gate_compress
    if gate_proj is None or metadata.pattern is None or execution.router != "vsa":
        return attended

    # Each row adds its tile's coarse output times its own gate, which is a gated residual with the roles swapped.
    gate = gate_proj.product(attended.dtype)
    coarse_branch = Residual(attended, *_coarse_by_tile(attended, coarse, weights.head_dim, metadata))
    if gate_proj.encoding != weights.qkv_proj.encoding:
        inputs = _normed_input(x, norm, gate_proj, execution.fuse)
    for rows in _row_chunks(execution, len(x), gate_proj.shape[0] * attended.element_size()):
        _add_product_(inputs.rows(rows), gate, _rows_of(coarse_branch, rows), execution.fuse)
    return attended


def _coarse_by_tile(
    attended: Tensor, coarse: list[Tensor], head_dim: int, metadata: AttentionMetadata
) -> tuple[Tensor, Tensor]:
    """Return the coarse branch for all heads, ``[tiles, heads * head_dim]``, and each row's tile."""
    assert metadata.pattern is not None
    tiles = len(metadata.pattern.tiles.sizes)
    tile_of_row = torch.cat([metadata.pattern.tile_of_row + i * tiles for i in range(metadata.batch)])
    no_heads = attended.new_empty((0, metadata.batch * tiles, head_dim))  # a rank may have none
    by_head = torch.cat([no_heads, *coarse])
    if metadata.shard:
        ranks = metadata.shard.ranks
        tile_of_row = tile_of_row[metadata.shard.own]
        by_head = ranks.gather_rows(by_head, ranks.partition(attended.shape[1] // head_dim))
    return by_head.transpose(0, 1).flatten(1), tile_of_row


def _attend_in_groups(
    inputs: Operand, weights: BlockWeights, metadata: AttentionMetadata, execution: ExecutionConfig, dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    """Project and attend one group of heads at a time. Return the output, and each group's coarse branch."""
    head_dim = weights.head_dim
    heads = weights.out_proj.shape[1] // head_dim
    rows = len(inputs.values)
    sequences = metadata.batch, len(metadata.rotary.cos) // metadata.batch
    qkv_proj = weights.qkv_proj.product(dtype)
    lora_inputs = qkv_proj.lowered(inputs)
    norm_rope = NormRope(weights.q_norm, weights.k_norm, weights.qk_norm_eps, metadata.rotary)
    apply_norm_rope_ = norm_rope_ if execution.fuse else norm_rope_torch_
    coarse: list[Tensor] = []

    def project(group: slice) -> Tensor:
        """Return ``[rows, 3, heads, head_dim]`` for a group of heads."""
        qkv = qkv_proj.heads(group, head_dim)(inputs, lora_inputs)
        return qkv.view(rows, 3, group.stop - group.start, head_dim)

    def attend(qkv: Tensor, out: Tensor | None = None) -> Tensor:
        """Return ``[rows, heads, head_dim]``, in ``out`` if there is one."""
        apply_norm_rope_(qkv, norm_rope)
        q, k, v = qkv.unflatten(0, sequences).permute(2, 0, 3, 1, 4)
        # h3q's own kernels have read a query by the time they write its row, so Q's rows can take the result.
        result: Tensor = q if out is None else out.unflatten(0, sequences).transpose(1, 2)
        if metadata.pattern:
            pooled = sparse_attention(q, k, v, result, metadata.pattern, int8=execution.int8)
            coarse.append(pooled.transpose(0, 1).flatten(1, 2).to(dtype))
        elif execution.int8:
            int8_attention(q, k, v, result)
        elif out is None:
            result = exact_attention(q, k, v, is_prompt=metadata.is_prompt)
        else:
            _copy_strided_(result, exact_attention(q, k, v, is_prompt=metadata.is_prompt))
        return result.transpose(1, 2).flatten(0, 1)

    group_size = heads_per_group(execution.attn_chunk_budget, heads, head_dim, sequences[1], metadata.batch)
    if group_size == heads and not metadata.shard:
        return attend(project(slice(0, heads))).flatten(1), coarse
    attended = inputs.values.new_empty((rows, heads, head_dim), dtype=dtype)
    if metadata.shard:
        metadata.shard.attend_(attended, project, attend, group_size)
    else:
        for group in chunk_slices(heads, group_size):
            attend(project(group), attended[:, group])
    return attended.flatten(1), coarse


def _row_chunks(execution: ExecutionConfig, rows: int, widest_row_bytes: int) -> Iterator[slice]:
    """Cut rows into chunks whose widest tensor fits the budget."""
    return chunk_slices(rows, rows_per_chunk(execution.attn_chunk_budget, rows, widest_row_bytes, ROW_TILE))


def _rows_of(residual: Residual, rows: slice) -> Residual:
    return Residual(residual.stream[rows], residual.gate, residual.entry[rows])


def _copy_strided_(target: Tensor, source: Tensor) -> None:
    """Copy in the widest elements that fit, since PyTorch copies strided tensors an element at a time."""
    can_widen = source.stride(-1) == 1 and source.shape[-1] % 4 == 0
    element = torch.int64 if can_widen else source.dtype
    target.view(element).copy_(source.view(element))


def _normed_input(x: Tensor, norm: Norm, layer: Linear, fuse: bool) -> Operand:
    """Return x normalised, modulated, and quantized as a layer needs it."""
    if fuse:
        return quantize_activations(x, layer.encoding, norm=norm)
    return quantize_activations(elementwise.modulated_norm(x, norm), layer.encoding)


def _add_product_(x: Operand, layer: PreparedLinear, residual: Residual, fuse: bool) -> None:
    """Add a layer's gated output to the residual stream."""
    if fuse:
        layer(x, residual=residual)
    else:
        elementwise.add_gated(layer(x), residual)
