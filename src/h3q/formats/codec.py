"""Encoding, decoding and running a weight in any format."""

from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor

from h3q.formats import fp8, int4, int8, nvfp4
from h3q.formats.int8_at_use import Int8AtUse
from h3q.formats.layout import Format, Shape
from h3q.formats.tables import TILE_ROWS
from h3q.kernels.activations import Encoding, Operand
from h3q.kernels.backend import backend_for
from h3q.kernels.elementwise import row_batches
from h3q.kernels.gguf_blocks import BLOCK_VALUES
from h3q.kernels.matmul import matmul
from h3q.kernels.requantize import to_rotated_int8
from h3q.kernels.rotation import rotate
from h3q.kernels.unpack import Packed, unpack, unpack_torch

Tensors = Mapping[str, Tensor]

ROW_MULTIPLE = TILE_ROWS  # a weight can be encoded this many rows at a time
ONE_SCALE = ("fp8", "nvfp4")  # the formats with a scale that depends on the whole weight
SHARED = {"fp8": "weight_scale", "nvfp4": "weight_scale_2", "w4a8": "weight_codebook"}  # the same for every row

_ENCODERS = {"int8": int8.encode, "fp8": fp8.encode, "nvfp4": nvfp4.encode, "w4a8": int4.encode}
_PACKED_VIEWS = {
    "int8": int8.packed,
    "fp8": fp8.packed,
    "fp8_e5m2": fp8.packed,
    "mxfp8": fp8.packed,
    "nvfp4": nvfp4.packed,
    "w4a4": int4.packed,
    "w4a8": int4.packed,
    "w6a8": int4.packed,
}
_THROUGH_INT8 = ("w4a8", "w6a8")  # these unpack to INT8 codes with a scale for each row
_LARGEST_ROTATION_MATRIX = 256  # larger groups are rotated by butterflies
_BATCH_VALUES = 2**24  # the most in one of `row_batches`
_REQUANTIZING_BYTES_PER_VALUE = 24  # a batch in FP32, and the rotation's and quantization's copies of it
_BATCH_BYTES_PER_VALUE = 20  # a bound on PyTorch's temporaries for a batch: five of FP32 or INT32


def largest_of(weight: Tensor) -> Tensor:
    """Return a weight's largest magnitude, which is not finite if any value isn't."""
    return torch.stack(weight.aminmax()).abs().max().float()


def encode(weight: Tensor, fmt: Format, largest: Tensor | None = None) -> dict[str, Tensor]:
    """Quantize a float weight into the tensors of ``fmt.written``. They are the same on any device.

    A weight can also be encoded ``ROW_MULTIPLE`` rows at a time, given the ``largest`` of the whole where the format
    has ``ONE_SCALE``. The pieces of each tensor then follow one another, and those in ``SHARED`` repeat.
    """
    if weight.dtype == torch.float64:
        weight = weight.float()
    if largest is None:
        largest = largest_of(weight)
    return _ENCODERS[fmt.name](weight, fmt, largest)


def packed(tensors: Tensors, fmt: Format, shape: Shape) -> Packed:
    """Return the codes and scales of any format but GGUF's. W4A8's and W6A8's stand for INT8 codes, not weights."""
    return _PACKED_VIEWS[fmt.name](tensors, fmt, shape)


def activation_encoding(fmt: Format, device: torch.device) -> Encoding | None:
    """Return how a layer's input is quantized, or None if its weight is dequantized instead."""
    if isinstance(fmt, Int8AtUse):
        return Encoding(torch.int8, fmt.int8_rotation)
    if fmt.full_precision:
        return None
    if fmt.name in ("int8", *_THROUGH_INT8):
        return Encoding(torch.int8, fmt.rotation)
    if fmt.name == "fp8" and backend_for(device).fp8:
        return Encoding(torch.float8_e4m3fn)
    return None


def operand(tensors: Tensors, fmt: Format, shape: Shape) -> Operand:
    """Return a weight as 8-bit codes with a scale for each row, to multiply an input in ``activation_encoding``."""
    if isinstance(fmt, Int8AtUse) and fmt.is_requantized:
        return _requantized(tensors, fmt, shape)
    view = packed(tensors, fmt, shape)
    if fmt.name in _THROUGH_INT8:
        return Operand(_unpack(view, torch.int8), tensors["weight_s_channel"].float())
    row_scale = view.scale[:, 0].contiguous()
    if fmt.name == "w4a4":
        return Operand(_unpack(view._replace(scale=torch.ones_like(view.scale)), torch.int8), row_scale)
    return Operand(view.codes.view(torch.int8 if fmt.name == "int8" else torch.float8_e4m3fn), row_scale)


def requantizing_bytes(fmt: Format, shape: Shape, device: torch.device) -> int:
    """Return a bound on the temporaries of ``operand`` where no kernel turns the weight into INT8 in one pass."""
    if not (isinstance(fmt, Int8AtUse) and fmt.is_requantized):
        return 0
    if backend_for(device).triton and (not fmt.is_gguf or fmt.name in BLOCK_VALUES):
        return 0
    first_batch = next(row_batches(shape if device.type == "cpu" else torch.empty(shape, device="meta")))
    return int(first_batch.stop) * shape[1] * _REQUANTIZING_BYTES_PER_VALUE


def _requantized(tensors: Tensors, fmt: Int8AtUse, shape: Shape) -> Operand:
    if fmt.is_gguf:
        from h3q.formats import ggml

        return ggml.to_rotated_int8(tensors["weight"], fmt.name, shape, fmt.int8_rotation)
    return to_rotated_int8(packed(tensors, fmt, shape), fmt.int8_rotation)


def stored_rows(tensors: Tensors, fmt: Format, shape: Shape) -> Callable[[slice], Tensor]:
    """Return a function that gives rows of the weight in FP32, still rotated."""
    if fmt.is_gguf:
        from h3q.formats import ggml

        return lambda rows: ggml.decode_rows(tensors["weight"], fmt.name, rows, shape[1])
    view = packed(tensors, fmt, shape)
    if fmt.name in _THROUGH_INT8:
        return lambda rows: _unpack(view.rows(rows), torch.int8) * tensors["weight_s_channel"][rows, None].float()
    return lambda rows: _unpack(view.rows(rows), torch.float32)


def decode(tensors: Tensors, fmt: Format, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the float weight that a layer stands for: rotated back, and with any ``pre_quant_scale`` folded in."""
    if fmt.is_gguf:
        read_rows = stored_rows(tensors, fmt, shape)
        weight = tensors["weight"].new_empty(shape, dtype=dtype)
        for rows in row_batches(weight):
            weight[rows] = read_rows(rows)
        return weight
    if fmt.rotation == 1 and fmt.name not in _THROUGH_INT8:
        return unpack(packed(tensors, fmt, shape), dtype)

    codes = operand(tensors, fmt, shape)
    device = codes.values.device
    if device.type == "cuda" and 16 <= fmt.rotation <= _LARGEST_ROTATION_MATRIX and backend_for(device).triton:
        return rotate_back_by_product(codes, fmt.rotation, dtype)
    return rotate_back_by_butterflies(codes, fmt.rotation, dtype)


def decode_bytes(fmt: Format, shape: Shape, dtype: torch.dtype) -> int:
    """Return a bound on the memory that ``decode`` allocates, its result included."""
    count = shape[0] * shape[1]
    total = count * dtype.itemsize
    total += min(count, _BATCH_VALUES) * _BATCH_BYTES_PER_VALUE  # for GGUF, and wherever Triton doesn't run
    if fmt.name in ("w4a4", *_THROUGH_INT8):
        total += count  # the INT8 codes
    if fmt.name in ("nvfp4", "mxfp8", *_THROUGH_INT8):
        total += 4 * count // fmt.group  # the block scales, in FP32
    return total


def rotate_back_by_product(codes: Operand, group: int, dtype: torch.dtype) -> Tensor:
    """Dequantize rotated INT8 codes in one INT8 product, by the signs of the rotation's matrix.

    The sums are whole numbers, so they are exact, and the bits are those of ``rotate_back_by_butterflies``.
    """
    assert codes.scale is not None
    rows, columns = codes.values.shape
    groups = Operand(codes.values.reshape(-1, group), codes.scale.repeat_interleave(columns // group))
    # Nothing is cached on the device: within ComfyUI, no allocation may outlast its block.
    signs = _rotation_signs(group).to(codes.values.device, non_blocking=True)
    rotation = Operand(signs, codes.scale.new_full((group,), group**-0.5))
    return matmul(groups, rotation, dtype).view(rows, columns)


def rotate_back_by_butterflies(codes: Operand, group: int, dtype: torch.dtype) -> Tensor:
    """Dequantize rotated INT8 codes in plain PyTorch."""
    assert codes.scale is not None
    weight = torch.empty_like(codes.values, dtype=dtype)
    for rows in row_batches(weight):
        weight[rows] = rotate(codes.values[rows], group) * codes.scale[rows, None]
    return weight


@cache
def _rotation_signs(group: int) -> Tensor:
    return rotate(torch.eye(group, device="cpu"), group).sign().to(torch.int8)


def _unpack(view: Packed, dtype: torch.dtype) -> Tensor:
    """Unpack codes. On a CPU this doesn't ask for the backend, which spares the validator a notice about speed."""
    return unpack(view, dtype) if view.codes.is_cuda else unpack_torch(view, dtype)
