"""Selecting and stacking rows in every format, and rotating codes back, against comfy-kitchen's float weights."""

import json

import pytest
import torch

from h3q.checkpoint.io.container import read_file
from h3q.checkpoint.layer import Layer
from h3q.checkpoint.layouts.component_rows import dequantized, select_rows, stack_layers
from h3q.formats import codec
from h3q.formats.layout import Format, parse_marker
from h3q.kernels.activations import Operand
from h3q.models.embedding import StoredEmbedding
from support.checkpoint_files import save
from support.component_files import GGUF_TYPES, as_gguf_values, kitchen_layer, write_gguf
from support.convrot import rotation_matrix
from support.kitchen import KITCHEN_FORMATS
from support.measures import error, raw


def stored_layer(path, format_name, shape):
    """Return a random layer in a file, and its float weight."""
    weight = torch.randn(shape) * torch.rand(())
    if format_name.startswith("Q"):
        tensors = read_file(write_gguf({"weight": weight}, path, GGUF_TYPES[format_name])).tensors
        return Layer("a", shape, Format(format_name), tensors), as_gguf_values(weight, GGUF_TYPES[format_name])
    tensors, dense = kitchen_layer(weight, format_name)
    fmt = parse_marker(json.loads(raw(tensors.pop("comfy_quant"))))
    return Layer("a", shape, fmt, read_file(save(tensors, path)).tensors), dense


def float_weight(layer):
    return dequantized(layer).tensors["weight"].load()


@pytest.mark.parametrize("format_name", [*KITCHEN_FORMATS, "Q4_0"])
def test_selected_rows_stay_packed_and_keep_their_values(format_name, tmp_path):
    layer, dense = stored_layer(tmp_path / "a", format_name, (300, 64))
    ranges = [range(290, 300), range(5, 6), range(100, 260)]
    selected = select_rows(layer, ranges)
    assert selected.format == layer.format
    assert error(float_weight(selected), dense[[row for rows in ranges for row in rows]]) < 3e-7


@pytest.mark.parametrize("format_name", [*KITCHEN_FORMATS, "Q4_0"])
def test_layers_that_were_quantized_apart_stack(format_name, tmp_path):
    layers, weights = zip(*(stored_layer(tmp_path / name, format_name, (80, 64)) for name in "qkv"), strict=True)
    stacked = stack_layers(layers)
    assert error(float_weight(stacked), torch.cat(weights)) < 3e-7
    if format_name != "w4a8":  # each may have a codebook of its own
        assert stacked.format == layers[0].format


def test_layers_of_different_formats_stack_as_floats(tmp_path):
    formats = ("int8", "nvfp4", "Q8_0")
    layers, weights = zip(*(stored_layer(tmp_path / name, name, (32, 64)) for name in formats), strict=True)
    stacked = stack_layers(layers)
    assert stacked.format is None
    assert error(stacked.tensors["weight"].load(), torch.cat(weights)) < 3e-7


@pytest.mark.parametrize(("format_name", "width"), [("nvfp4", 64), ("w4a8", 64), ("Q4_0", 64), ("Q8_0", 48)])
def test_an_embedding_reads_little_more_than_its_tokens_rows(format_name, width, tmp_path, monkeypatch, device):
    table, dense = stored_layer(tmp_path / "a", format_name, (2048, width))
    file = table.tensors["weight"].spans[0].source
    read_into = file.read_into
    sizes = []

    def counting(offset, buffer):
        sizes.append(len(buffer))
        read_into(offset, buffer)

    monkeypatch.setattr(file, "read_into", counting)
    ids = torch.tensor([[2047, 3, 700, 3]])
    assert error(StoredEmbedding(table, torch.float32)(ids.to(device)), dense[ids]) < 3e-7
    assert sum(sizes) < file.size / 30


@pytest.mark.parametrize("group", [16, 64, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_both_ways_of_rotating_back_give_the_same_bits(group, dtype, device):
    codes = torch.randint(-128, 128, (37, 512), dtype=torch.int8)
    scale = torch.rand(37)
    sums = (codes.double().view(-1, group) @ rotation_matrix(group).double()).view(37, 512)
    expected = (sums * scale[:, None]).float().to(dtype)
    operand = Operand(codes.to(device), scale.to(device))
    assert torch.equal(codec.rotate_back_by_product(operand, group, dtype).cpu(), expected)
    assert torch.equal(codec.rotate_back_by_butterflies(operand, group, dtype).cpu(), expected)


def test_fp8_with_a_scale_for_each_square_block(device):
    codes = torch.randn(200, 300).to(torch.float8_e4m3fn)
    scale = torch.rand(2, 3)
    expected = codes.float() * torch.kron(scale, torch.ones(128, 128))[:200, :300]
    tensors = {"weight": codes.to(device), "weight_scale": scale.to(device)}
    assert torch.equal(codec.decode(tensors, Format("fp8"), (200, 300)).cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format_name", ["int8", "w4a8", "nvfp4", "fp8"])
def test_decoding_stays_within_its_stated_memory(format_name):
    shape = (25600, 5120)
    fmt = Format(format_name, 256 if format_name in ("int8", "w4a8") else 1, full_precision=True)
    tensors = codec.encode(torch.randn(shape, device="cuda", dtype=torch.bfloat16), fmt)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    codec.decode(tensors, fmt, shape, torch.bfloat16)
    assert torch.cuda.max_memory_allocated() - before <= codec.decode_bytes(fmt, shape, torch.bfloat16)
