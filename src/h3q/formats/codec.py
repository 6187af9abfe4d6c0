"""Encoding, decoding and running a weight in any format."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from h3q.formats import fp8, int4, int8, nvfp4
from h3q.formats.layout import Format, Shape
from h3q.kernels.activations import Encoding, Operand
from h3q.kernels.backend import backend_for
from h3q.kernels.elementwise import row_batches
from h3q.kernels.rotation import rotate
from h3q.kernels.unpack import Packed, unpack, unpack_torch

Tensors = Mapping[str, Tensor]

_ENCODERS = {"int8": int8.encode, "fp8": fp8.encode, "nvfp4": nvfp4.encode, "w4a8": int4.encode}
_VIEWS = {
    "int8": int8.packed,
    "nvfp4": nvfp4.packed,
    **dict.fromkeys(("fp8", "fp8_e5m2", "mxfp8"), fp8.packed),
    **dict.fromkeys(("w4a4", "w4a8", "w6a8"), int4.packed),
}
ROW_MULTIPLE = 128  # a tile of swizzled scales
ONE_SCALE = ("fp8", "nvfp4")
SHARED = {"fp8": "weight_scale", "nvfp4": "weight_scale_2", "w4a8": "weight_codebook"}
_THROUGH_INT8 = ("w4a8", "w6a8")


def largest_of(weight: Tensor) -> Tensor:
    """The largest magnitude; not finite if any value isn't."""
    return torch.stack(weight.aminmax()).abs().max().float()


def encode(weight: Tensor, fmt: Format, largest: Tensor | None = None) -> dict[str, Tensor]:
    """The tensors of ``fmt.written`` for a float weight. They are the same on any device.

    A weight can also be encoded ``ROW_MULTIPLE`` rows at a time, given the ``largest`` of the whole where the format
    has ``ONE_SCALE``. The pieces of each tensor then follow one another, and those in ``SHARED`` repeat.
    """
    weight = weight.float() if weight.dtype == torch.float64 else weight
    return _ENCODERS[fmt.name](weight, fmt, largest_of(weight) if largest is None else largest)


def packed(tensors: Tensors, fmt: Format, shape: Shape) -> Packed:
    """Codes and scales of any format but GGUF's. W4A8's and W6A8's stand for INT8 codes, not yet for weights."""
    return _VIEWS[fmt.name](tensors, fmt, shape)


def activation_encoding(fmt: Format, device: torch.device) -> Encoding | None:
    """How the layer's input is quantized; None where the weight is dequantized instead."""
    if fmt.full_precision:
        return None
    if fmt.name in ("int8", *_THROUGH_INT8):
        return Encoding(torch.int8, fmt.rotation)
    return Encoding(torch.float8_e4m3fn) if fmt.name == "fp8" and backend_for(device).fp8 else None


def operand(tensors: Tensors, fmt: Format, shape: Shape) -> Operand:
    """The 8-bit weight that multiplies an input in ``activation_encoding``."""
    view = packed(tensors, fmt, shape)
    if fmt.name in _THROUGH_INT8:
        return Operand(unpack(view, torch.int8), tensors["weight_s_channel"].float())
    return Operand(
        view.codes.view(torch.int8 if fmt.name == "int8" else torch.float8_e4m3fn), view.scale[:, 0].contiguous()
    )


def stored_rows(tensors: Tensors, fmt: Format, shape: Shape) -> Callable[[slice], Tensor]:
    """A function that gives rows of the weight in FP32, still rotated."""
    if fmt.is_gguf:
        from h3q.formats import ggml

        return lambda rows: ggml.decode_rows(tensors["weight"], fmt.name, rows, shape[1])
    view = packed(tensors, fmt, shape)
    expand = unpack if view.codes.is_cuda else unpack_torch  # spares the validator a notice about the slow path
    if fmt.name in _THROUGH_INT8:
        return lambda rows: expand(view.rows(rows), torch.int8) * tensors["weight_s_channel"][rows, None].float()
    return lambda rows: expand(view.rows(rows), torch.float32)


def decode(tensors: Tensors, fmt: Format, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
    """The float weight that the layer stands for: rotated back, and with any ``pre_quant_scale`` folded in."""
    if fmt.rotation == 1 and not fmt.is_gguf and fmt.name not in _THROUGH_INT8:
        return unpack(packed(tensors, fmt, shape), dtype)
    weight, read = tensors["weight"].new_empty(shape, dtype=dtype), stored_rows(tensors, fmt, shape)
    for rows in row_batches(weight):
        weight[rows] = rotate(read(rows), fmt.rotation)
    return weight
