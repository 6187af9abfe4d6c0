"""Small transformers in the forms that people publish, and ways to damage them. Nothing here uses h3q's readers."""

import json

import gguf
import torch
from safetensors.torch import load_file, save_file

from h3q.checkpoint.architecture import Architecture

FORMATS = ["int8", "fp8", "nvfp4", "w4a8"]
FC1 = "blocks.1.mlp.fc1"
NORM = "blocks.0.norm1.weight"


def small_model(blocks=2, heads=2, head_dim=128):
    """Return a native BF16 transformer of random weights."""
    arch = Architecture(
        num_layers=blocks,
        token_refiner_num_layers=1,
        hidden_size=256,
        attention_head_dim=head_dim,
        num_attention_heads=heads,
        ffn_hidden_size=256,
        text_dim=32,
        time_embed_hidden_size=64,
        time_embed_dim=32,
    )
    tensors = {f"{name}.weight": torch.randn(shape) / shape[1] ** 0.5 for name, shape in arch.linears().items()}
    for name, shape in arch.other_tensors().items():
        tensors[name] = torch.normal(1.0 if "norm" in name else 0.0, 0.1, shape)
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    return tensors | {"rope.inv_freq": 1 / 10000 ** (torch.arange(16) / 16)}


def save(tensors, path, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def save_gguf(tensors, path, packed=lambda name: False, fields=None):
    """Write a GGUF file with some tensors in Q8_0, and return the values that it stands for."""
    kind = gguf.GGMLQuantizationType.Q8_0
    writer = gguf.GGUFWriter(path, "wan")
    for key, value in (fields or {}).items():
        writer.add_string(key, json.dumps(value))
    values = {}
    for name, tensor in tensors.items():
        array = tensor.float().numpy() if tensor.is_floating_point() else tensor.numpy()
        if packed(name) and array.shape[-1] % 32 == 0:
            blocks = gguf.quantize(array, kind)
            writer.add_tensor(name, blocks, raw_dtype=kind)
            array = gguf.dequantize(blocks, kind)
        else:
            writer.add_tensor(name, array)
        values[name] = torch.from_numpy(array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def punch_hole(path, name, start, stop):
    """Zero a range of one tensor's bytes in a safetensors file."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        offset, _ = json.loads(file.read(length))[name]["data_offsets"]
        file.seek(8 + length + offset + start)
        file.write(bytes(stop - start))
    return path


def put(name, value):
    """Return an edit that sets a tensor. ``value`` may be a function of all the tensors."""
    return lambda tensors: tensors | {name: value(tensors) if callable(value) else value}


def drop(*names):
    """Return an edit that removes tensors."""
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if name not in names}


def fill(name, value, where=slice(0, 1), as_bytes=False):
    """Return an edit that overwrites some of a tensor's values or bytes."""

    def edit(tensors):
        tensor = tensors[name].view(torch.uint8) if as_bytes else tensors[name]
        tensor.view(-1)[where] = value

    return edit


def assert_only(result, name, words):
    """Assert that a validation blames nothing but ``name``, and in these words."""
    assert result.errors
    assert all(error.startswith(name) for error in result.errors), result.errors
    assert any(words in error for error in result.errors), result.errors


def convert_to_gguf(source, target, block_type, is_packed):
    """Write a transformer as GGUF, under an architecture that ComfyUI-GGUF knows. ``is_packed`` picks the matrices."""
    writer = gguf.GGUFWriter(target, "wan")
    for name, tensor in load_file(source).items():
        values = tensor.float().numpy()
        if values.ndim == 2 and values.shape[1] % 32 == 0 and is_packed(name):
            writer.add_tensor(name, gguf.quantize(values, block_type), raw_dtype=block_type)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
