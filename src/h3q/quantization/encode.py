"""Choosing a format for each float layer, and encoding its weight. The writer and the loader share this."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from h3q.checkpoint.architecture import BLOCK_LINEAR
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layer import Layer
from h3q.errors import H3QError
from h3q.formats import codec
from h3q.formats.layout import WRITABLE, Format, format_to_write

_ENCODING_DEVICES = ("cpu", "cuda")  # others, such as MPS, lack FP64 or the 8-bit float types


def plan_formats(
    layers: Mapping[str, Layer], format: str, pattern: re.Pattern[str] = BLOCK_LINEAR
) -> dict[str, Format]:
    """Return the format for each float layer whose name matches."""
    if format not in WRITABLE:
        raise H3QError(f"'{format}' is not a format that h3q writes. Choose from {', '.join(WRITABLE)}.")
    formats = {}
    for name, layer in layers.items():
        if layer.format or not pattern.fullmatch(name):
            continue
        if format == "w4a8" and layer.shape[1] % 16:
            raise H3QError(f"w4a8 needs inputs in groups of 16, which {name} doesn't have. Choose another format.")
        formats[name] = format_to_write(format, name, layer.shape[1])
    return formats


def written_tensors(layer: Layer, fmt: Format) -> dict[str, Stored]:
    """Return the dtype and shape of each tensor that encoding a layer gives."""
    return {suffix: Stored(slot.dtypes[0], slot.shapes[0]) for suffix, slot in fmt.written(*layer.shape).items()}


def encoding_device(device: torch.device) -> torch.device:
    """Return where to encode weights that are wanted on a device: there if it can, or else on the CPU."""
    return device if device.type in _ENCODING_DEVICES else torch.device("cpu")


def encode_weight(
    path: Path, layer: str, weight: Tensor, fmt: Format, largest: Tensor | None = None
) -> dict[str, Tensor]:
    """Quantize a weight, or some of its rows given the ``largest`` magnitude in all of it.

    The results are on the weight's device. Where that has no 8-bit floats, those come as bytes.
    """
    device = weight.device
    workplace = encoding_device(device)
    weight = weight.to(workplace)
    largest = codec.largest_of(weight) if largest is None else largest.to(workplace)
    if not largest.isfinite():
        raise H3QError(f"{path} is damaged: {layer} holds NaN or infinity. Download it again.")
    tensors = codec.encode(weight, fmt, largest)
    if workplace == device:
        return tensors
    return {suffix: _portable(tensor).to(device) for suffix, tensor in tensors.items()}


def _portable(tensor: Tensor) -> Tensor:
    is_fp8 = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.view(torch.uint8) if is_fp8 else tensor
