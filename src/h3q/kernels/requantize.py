"""Turning a packed weight of any format into rotated INT8, so that its product runs on the INT8 tensor cores."""

from collections.abc import Callable

import torch
from torch import Tensor

from h3q.kernels.activations import Encoding, Operand, quantize_activations, quantize_activations_torch
from h3q.kernels.backend import kernel_for
from h3q.kernels.elementwise import row_batches
from h3q.kernels.gguf_blocks import GgufBlocks, unpack_gguf, unpack_gguf_torch
from h3q.kernels.unpack import Packed, unpack, unpack_torch

Source = Packed | GgufBlocks


def to_rotated_int8(source: Source, rotation: int) -> Operand:
    """Return a weight's ConvRot INT8 codes and row scales. ``rotation`` is a power of 4 that divides its columns."""
    stored = _stored(source)
    operations = ["requantize"] if isinstance(source, Packed) else ["unpack_gguf", "requantize_gguf"]
    if stored.numel() and all(kernel_for(operation, stored.device) for operation in operations):
        from h3q.kernels.triton import requantize as kernel

        if kernel.accepts(source):
            return kernel.to_rotated_int8(source, rotation)

    def read(rows: slice) -> Tensor:
        part = source.rows(rows)
        return unpack(part, torch.float32) if isinstance(part, Packed) else unpack_gguf(part)

    return quantize_rows(read, (len(stored), source.columns), stored.device, rotation)


def to_rotated_int8_torch(source: Source, rotation: int) -> Operand:
    """The twin of ``to_rotated_int8``."""
    weight = unpack_torch(source, torch.float32) if isinstance(source, Packed) else unpack_gguf_torch(source)
    return quantize_activations_torch(weight, Encoding(torch.int8, rotation))


def quantize_rows(
    read: Callable[[slice], Tensor], shape: tuple[int, ...], device: torch.device, rotation: int
) -> Operand:
    """Rotate and quantize a weight that ``read`` gives in FP32, a batch of rows at a time to bound the memory."""
    codes = torch.empty(shape, dtype=torch.int8, device=device)
    scale = torch.empty(shape[0], dtype=torch.float32, device=device)
    for rows in row_batches(codes):
        batch = quantize_activations(read(rows), Encoding(torch.int8, rotation))
        assert batch.scale is not None
        codes[rows] = batch.values
        scale[rows] = batch.scale
    return Operand(codes, scale)


def _stored(source: Source) -> Tensor:
    return source.codes if isinstance(source, Packed) else source.blocks
