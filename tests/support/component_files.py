"""Writing text encoders and VAEs as other programs do, along with the float weights that each file stands for."""

import gguf
import pytest
import torch

from support.files import marker
from support.kitchen import KITCHEN_FORMATS

GGUF_TYPES = gguf.GGMLQuantizationType


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def kitchen_layer(weight, format_name, rotation=64):
    """Quantize a weight with comfy-kitchen. Return its tensors by suffix, and the float weight that they stand for."""
    layout, options, fields = KITCHEN_FORMATS[format_name]
    if format_name == "int8" or format_name.startswith("w"):
        options = options | {"convrot_groupsize": rotation}
        fields = fields | {"convrot_groupsize": rotation}
    packed = pytest.importorskip("comfy_kitchen.tensor").QuantizedTensor.from_float(weight.float(), layout, **options)
    return packed.state_dict("weight") | {"comfy_quant": marker(**fields)}, packed.dequantize()


def quantized_with_kitchen(tensors, is_chosen, format_name):
    """Return a file's tensors with the chosen matrices quantized, and the float tensors that they stand for."""
    stored = dict(tensors)
    dense = dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2 and is_chosen(name):
            layer, dense[name] = kitchen_layer(weight, format_name)
            stored |= prefixed(name.removesuffix("weight"), layer)
    return stored, dense


def as_gguf_values(tensor, kind):
    """Return the values that ``write_gguf`` stores for a tensor."""
    if tensor.numel() % 32:
        return tensor
    blocks = gguf.quantize(tensor.float().reshape(-1, 32).numpy(), kind)
    return torch.from_numpy(gguf.dequantize(blocks, kind)).view(tensor.shape)


def write_gguf(tensors, path, kind, architecture="qwen3vl"):
    """Pack every tensor that fills whole blocks, as a flat list if its rows don't. Five axes are folded into four."""
    writer = gguf.GGUFWriter(path, architecture)
    for name, tensor in tensors.items():
        values = tensor.float().flatten(0, 1).numpy() if tensor.ndim == 5 else tensor.float().numpy()
        if values.size % 32:
            writer.add_tensor(name, values)
            continue
        if values.shape[-1] % 32:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(values.shape))
            values = values.reshape(-1, 32)
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def with_hole(tensor):
    """Return a tensor with zeros over about its middle half, starting and ending within rows."""
    values = tensor.clone()
    values.view(-1)[tensor.numel() // 4 + 21 : 3 * tensor.numel() // 4 + 21] = 0
    return values
