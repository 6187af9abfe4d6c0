"""Weights as comfy-kitchen quantizes them."""

import pytest
import torch

from support.files import edited, marker

KITCHEN_FORMATS = {
    "int8": (
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True},
        {"format": "int8_tensorwise", "convrot": True},
    ),
    "int8 plain": ("TensorWiseINT8Layout", {"per_channel": True}, {"format": "int8_tensorwise"}),
    "int8 one scale": ("TensorWiseINT8Layout", {}, {"format": "int8_tensorwise"}),
    "fp8": ("TensorCoreFP8Layout", {}, {"format": "float8_e4m3fn"}),
    "fp8_e5m2": ("TensorCoreFP8Layout", {"dtype": torch.float8_e5m2}, {"format": "float8_e5m2"}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}, {"format": "mxfp8"}),
    "w4a4": ("TensorCoreConvRotW4A4Layout", {}, {"format": "convrot_w4a4"}),
    "w4a8": ("AsymW4A8Int8Layout", {}, {"format": "asym_w4a8_int8", "params": {"group_size": 16}}),
    "w4a8 uniform": (
        "AsymW4A8Int8Layout",
        {"codebook": False, "group_size": 32},
        {"format": "asym_w4a8_int8", "group_size": 32},
    ),
    "w6a8": ("AsymW4A8Int8Layout", {"bits": 6}, {"format": "w6a8_int8"}),
}


def kitchen_tensors(weight, name):
    """Quantize a weight with comfy-kitchen. Return its tensors by suffix, and the quantized tensor itself."""
    layout, options, fields = KITCHEN_FORMATS[name]
    if name == "fp8":  # ComfyUI works the scale out in FP32
        options = {"scale": weight.abs().max().float() / 448}
    packed = pytest.importorskip("comfy_kitchen.tensor").QuantizedTensor.from_float(weight, layout, **options)
    return packed.state_dict("weight") | {"comfy_quant": marker(**fields)}, packed


def is_block_weight(name):
    return name.startswith("blocks.") and name.endswith(("_proj.weight", "fc1.weight", "fc2.weight", "compress.weight"))


def write_with_kitchen(source, target, name):
    """Write a copy of a transformer whose blocks comfy-kitchen has quantized."""

    def convert(tensors):
        for key in list(filter(is_block_weight, tensors)):
            layer = key.removesuffix("weight")
            tensors |= {layer + suffix: t for suffix, t in kitchen_tensors(tensors[key], name)[0].items()}

    return edited(source, target, convert)
