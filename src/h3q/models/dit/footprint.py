"""The device memory that a block's activations take, mirroring ``block.run_block_`` tensor for tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from h3q.checkpoint.inventory import Layer
from h3q.formats.codec import activation_encoding
from h3q.formats.layout import Format
from h3q.kernels.attention8 import KEY_TILE
from h3q.kernels.backend import backend_for
from h3q.kernels.matmul import ROW_TILE
from h3q.kernels.routing import SOL_TILE, UNIT
from h3q.models.dit.budget import heads_per_group, rows_per_chunk
from h3q.models.dit.execution import ExecutionConfig

_PADDING = {64: 1.25, 128: 1.45, 256: 1.45}  # slots for each token, in the worst of the usual video sizes


class _Cost(NamedTuple):
    outputs: int
    inputs: int
    operand_size: int  # bytes for each value of its input
    unpacked: int  # bytes of its weight that exist only while it runs
    lora: bool


@dataclass(frozen=True)
class BlockFootprint:
    costs: dict[str, _Cost]
    head_dim: int
    size: int  # bytes of an activation
    scratch: int  # the twins' FP32 temporaries

    @staticmethod
    def of(
        layers: Mapping[str, Layer],
        formats: Mapping[str, Format],
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "BlockFootprint":
        """``layers`` are keyed as ``BlockWeights`` names them."""
        costs = {}
        for key, layer in layers.items():
            fmt, (n, k) = formats.get(layer.name, layer.format), layer.shape
            quantized = fmt is not None and activation_encoding(fmt, device) is not None
            size = 1 if quantized else dtype.itemsize
            as_stored = fmt is None or (quantized and fmt.name in ("int8", "fp8"))
            costs[key] = _Cost(n, k, size, 0 if as_stored else n * k * size + n * k // 4, "lora_up" in layer.tensors)
        scratch = 0 if backend_for(device).triton else 24 * 1024 * costs["fc1"].outputs
        return BlockFootprint(costs, head_dim, dtype.itemsize, scratch)

    def peak(self, tokens: int, execution: ExecutionConfig, batch: int = 1) -> int:
        """Beyond the weights and the residual stream."""
        qkv, out, fc1, fc2 = (self.costs[key] for key in ("qkv_proj", "out_proj", "fc1", "fc2"))
        rows, size, budget = tokens * batch, self.size, execution.attn_chunk_budget
        heads = out.inputs // self.head_dim
        group = heads_per_group(budget, heads, self.head_dim, tokens, batch)
        part, whole = rows * group * self.head_dim * size, rows * out.inputs * size
        beside_qkv = max(3 * part * qkv.lora, self._attention(tokens, group * batch, execution))
        attention = (
            rows * qkv.inputs * qkv.operand_size + qkv.unpacked + 3 * part + beside_qkv + whole * (group < heads)
        )

        chunk = min(rows, rows_per_chunk(budget, rows, out.inputs * out.operand_size, ROW_TILE))
        attended = 3 * whole if group == heads and execution.attention != "exact" else whole
        projection = (
            attended + out.unpacked + chunk * (out.inputs * (out.operand_size == 1) + out.outputs * size * out.lora)
        )

        wide = fc1.lora or not execution.fuse
        chunk = min(rows, rows_per_chunk(budget, rows, (fc1.outputs if wide else fc2.inputs) * size, ROW_TILE))
        first = fc1.inputs * fc1.operand_size + fc1.outputs * size * (fc1.lora + (not execution.fuse))
        second = fc2.inputs * (fc2.operand_size == 1) + fc2.outputs * size * fc2.lora
        mlp = fc1.unpacked + fc2.unpacked + chunk * (fc2.inputs * size + max(first, second))
        return max(attention, projection, mlp) + self.scratch

    def _attention(self, tokens: int, heads: int, execution: ExecutionConfig) -> int:
        """The output of exact attention; or h3q's copies of Q, K and V, their tiles' means, and the routes."""
        if execution.attention == "exact":
            return heads * tokens * self.head_dim * self.size
        tile = {"vsa": execution.vsa.tile, "sol": SOL_TILE, None: KEY_TILE}[execution.router]
        tiles = tokens / tile * (_PADDING[tile] if execution.router == "vsa" else 1)
        copies = tiles * self.head_dim * (3 * tile * (1 if execution.int8 else self.size) + 28)
        return int(heads * (copies + 4 * tiles**2 * (1 + tile // UNIT) * bool(execution.router)))
