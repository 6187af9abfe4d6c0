"""The device memory that a block's activations take, mirroring ``block.run_block_`` tensor for tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from h3q.checkpoint.inventory import Layer
from h3q.formats.codec import activation_encoding, requantizing_bytes
from h3q.formats.int8_at_use import Int8AtUse
from h3q.formats.layout import Format
from h3q.kernels.attention8 import KEY_TILE
from h3q.kernels.backend import backend_for
from h3q.kernels.matmul import ROW_TILE
from h3q.kernels.routing import SOL_TILE, UNIT
from h3q.models.dit.budget import heads_per_group, rows_per_chunk
from h3q.models.dit.execution import ExecutionConfig

_VSA_PADDING = {64: 1.25, 128: 1.45, 256: 1.45}  # slots for each token, in the worst of the usual video sizes
_TILE_SUMMARY_BYTES = 28  # for each channel of a tile: its means, range and pooled output
_TWIN_SCRATCH_BYTES = 24 * 1024  # for each of fc1's outputs: the FP32 temporaries of the PyTorch twins


class _LayerCost(NamedTuple):
    """What one linear layer adds, in bytes unless stated."""

    inputs: int  # values in a row
    outputs: int
    operand_row: int  # a row of its input, as the product reads it
    quantized_row: int  # the same if that is a quantized copy, and otherwise 0
    lora_row: int  # a row of a LoRA's output, or 0
    unpacked: int  # the part of its weight that exists only while it runs
    scratch: int  # temporaries while that part is made


def _layer_cost(layer: Layer, fmt: Format | None, dtype: torch.dtype, device: torch.device) -> _LayerCost:
    outputs, inputs = layer.shape
    quantizes_input = fmt is not None and activation_encoding(fmt, device) is not None
    value_bytes = 1 if quantizes_input else dtype.itemsize
    is_requantized = isinstance(fmt, Int8AtUse) and fmt.is_requantized
    runs_as_stored = fmt is None or (quantizes_input and fmt.name in ("int8", "fp8") and not is_requantized)
    weights = outputs * inputs
    return _LayerCost(
        inputs,
        outputs,
        operand_row=inputs * value_bytes,
        quantized_row=inputs if quantizes_input else 0,
        lora_row=outputs * dtype.itemsize if "lora_up" in layer.tensors else 0,
        unpacked=0 if runs_as_stored else weights * value_bytes + weights // 4,
        scratch=requantizing_bytes(fmt, layer.shape, device) if fmt else 0,
    )


@dataclass(frozen=True)
class BlockFootprint:
    """The sizes that decide one block's peak."""

    costs: dict[str, _LayerCost]
    head_dim: int
    value_bytes: int  # of an activation
    scratch: int

    @staticmethod
    def of(
        layers: Mapping[str, Layer],
        formats: Mapping[str, Format],
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "BlockFootprint":
        """Measure layers that are keyed as in ``BlockWeights``. ``formats`` are those that they get as they load."""
        costs = {
            key: _layer_cost(layer, formats.get(layer.name, layer.format), dtype, device)
            for key, layer in layers.items()
        }
        scratch = 0 if backend_for(device).triton else _TWIN_SCRATCH_BYTES * costs["fc1"].outputs
        scratch += max(cost.scratch for cost in costs.values())
        return BlockFootprint(costs, head_dim, dtype.itemsize, scratch)

    def peak(self, tokens: int, execution: ExecutionConfig, batch: int = 1) -> int:
        """Return the most bytes alive at once, beyond the weights and the residual stream."""
        heads = self.costs["out_proj"].inputs // self.head_dim
        group = heads_per_group(execution.attn_chunk_budget, heads, self.head_dim, tokens, batch)
        rows = tokens * batch
        attention = self._attention_peak(tokens, batch, group, heads, execution)
        projection = self._projection_peak(rows, group == heads, execution)
        return max(attention, projection, self._mlp_peak(rows, execution)) + self.scratch

    def _attention_peak(self, tokens: int, batch: int, group: int, heads: int, execution: ExecutionConfig) -> int:
        qkv_proj = self.costs["qkv_proj"]
        rows = tokens * batch
        head_bytes = rows * self.head_dim * self.value_bytes
        qkv = 3 * group * head_bytes
        lora = qkv if qkv_proj.lora_row else 0
        output = heads * head_bytes if group < heads else 0
        beside_qkv = max(lora, self._attention_kernel_bytes(tokens, group * batch, execution))
        return rows * qkv_proj.operand_row + qkv_proj.unpacked + qkv + beside_qkv + output

    def _attention_kernel_bytes(self, tokens: int, heads: int, execution: ExecutionConfig) -> int:
        """Return the size of exact attention's output; or of h3q's copies of Q, K and V, their means and routes."""
        if execution.attention == "exact":
            return heads * tokens * self.head_dim * self.value_bytes
        tile = {"vsa": execution.vsa.tile, "sol": SOL_TILE, None: KEY_TILE}[execution.router]
        tiles = tokens / tile
        if execution.router == "vsa":
            tiles *= _VSA_PADDING[tile]
        copy_bytes = 3 if execution.int8 else 2 * self.value_bytes  # a float Q isn't copied
        copies = tiles * self.head_dim * (tile * copy_bytes + _TILE_SUMMARY_BYTES)
        routes = 4 * tiles**2 * (1 + tile // UNIT) if execution.router else 0
        return int(heads * (copies + routes))

    def _projection_peak(self, rows: int, one_group: bool, execution: ExecutionConfig) -> int:
        out_proj = self.costs["out_proj"]
        attended = rows * out_proj.inputs * self.value_bytes
        if one_group and execution.attention != "exact":  # the result is in Q's rows, which keep K's and V's alive
            attended *= 3
        chunk = _chunk_rows(execution, rows, out_proj.operand_row)
        return attended + out_proj.unpacked + chunk * (out_proj.quantized_row + out_proj.lora_row)

    def _mlp_peak(self, rows: int, execution: ExecutionConfig) -> int:
        fc1 = self.costs["fc1"]
        fc2 = self.costs["fc2"]
        hidden_row = fc2.inputs * self.value_bytes
        both_halves_row = fc1.outputs * self.value_bytes
        unfused_row = 0 if execution.fuse else both_halves_row
        chunk = _chunk_rows(execution, rows, both_halves_row if fc1.lora_row or unfused_row else hidden_row)
        during_fc1 = fc1.operand_row + fc1.lora_row + unfused_row
        during_fc2 = fc2.quantized_row + fc2.lora_row
        return fc1.unpacked + fc2.unpacked + chunk * (hidden_row + max(during_fc1, during_fc2))


def _chunk_rows(execution: ExecutionConfig, rows: int, widest_row_bytes: int) -> int:
    return min(rows, rows_per_chunk(execution.attn_chunk_budget, rows, widest_row_bytes, ROW_TILE))
