"""Packed formats that become rotated INT8 as each layer is used, against the rotation's closed form."""

import gguf
import pytest
import torch
from safetensors.torch import save_file

import h3q
from h3q.bench.packed_blocks import GGUF_TYPES, gguf_blocks
from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.source import open_checkpoint
from h3q.checkpoint.synthetic import random_checkpoint
from h3q.formats import codec
from h3q.formats.int8_at_use import Int8AtUse, int8_at_use
from h3q.formats.layout import Format
from h3q.loading.dit_loader import DitLoader
from h3q.models.linear import Linear
from support.checkpoint_files import save_gguf
from support.convrot import int8_weight, rotated
from support.inputs import packed_inputs, predict
from support.kitchen import is_block_weight, kitchen_tensors
from support.measures import error

CPU = torch.device("cpu")


def assert_is_int8_of(layer, dense, rotation):
    """The layer's codes are those of the dense weight, but for ties, and its product is close to the dense one."""
    codes, scale = int8_weight(dense, rotation)
    weight = layer.product(torch.float32).weight
    assert (weight.values.dtype, layer.encoding) == (torch.int8, (torch.int8, rotation))
    assert error(weight.scale, scale[:, 0]) < 1e-6
    assert (weight.values.int() - codes).abs().max() <= 1
    assert (weight.values != codes).float().mean() < 5e-3
    x = torch.randn(9, dense.shape[1], device=dense.device)
    assert error(layer(x), x @ dense.T) < 0.015


@pytest.mark.parametrize(("columns", "rotation"), [(512, 256), (192, 64)])
@pytest.mark.parametrize("name", ["fp8", "fp8_e5m2", "mxfp8", "nvfp4"])
def test_kitchens_formats(device, name, columns, rotation):
    tensors, theirs = kitchen_tensors(torch.randn(40, columns), name)
    del tensors["comfy_quant"]
    layer = Linear(tensors, int8_at_use(Format(name, full_precision=True), columns), (40, columns)).to(device)
    assert_is_int8_of(layer, theirs.dequantize().to(device), rotation)


def test_w4a4_keeps_its_codes_and_adds_no_error(device):
    tensors, theirs = kitchen_tensors(torch.randn(40, 512), "w4a4")
    del tensors["comfy_quant"]
    layer = Linear(tensors, int8_at_use(Format("w4a4", rotation=256), 512), (40, 512)).to(device)
    weight = layer.product(torch.float32).weight
    assert layer.encoding == (torch.int8, 256)
    assert error(rotated(weight.values * weight.scale[:, None], 256), theirs.dequantize()) < 1e-6


@pytest.mark.parametrize(
    ("name", "columns", "rotation"),
    [("Q4_0", 512, 256), ("Q6_K", 512, 256), ("Q4_K", 128, 64), ("IQ4_NL", 512, 256)],
    ids=["Q4_0", "Q6_K", "blocks that span two rows", "a type without a kernel"],
)
def test_gguf_types(device, name, columns, rotation):
    kind = gguf.GGMLQuantizationType[name]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randn(40 * columns // block_values, block_bytes // 2).half().view(torch.uint8)
    dense = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)).view(40, columns).to(device)
    layer = Linear({"weight": blocks}, int8_at_use(Format(name), columns), (40, columns)).to(device)
    assert_is_int8_of(layer, dense, rotation)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_the_benchmarks_gguf_blocks_are_the_gguf_packages(name):
    weight = torch.randn(8, 256)
    kind = gguf.GGMLQuantizationType[name]
    ours = gguf.dequantize(gguf_blocks(weight, name).numpy(), kind).reshape(8, 256)
    theirs = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
    assert error(torch.from_numpy(ours), torch.from_numpy(theirs)) < 1e-3


def test_formats_that_already_run_in_int8_are_left_alone():
    for fmt in (Format("int8", 256), Format("int8"), Format("w4a8", 256), Format("w6a8", 64)):
        assert int8_at_use(fmt, 512) is fmt


@pytest.fixture(scope="module")
def tensors():
    """A two-block transformer's tensors, in BF16."""
    small = Architecture(2, 1, 256, num_attention_heads=2, ffn_hidden_size=512, text_dim=32, time_embed_dim=16)
    return {name: tensor.load() for name, tensor in random_checkpoint(small).tensors.items()}


@pytest.fixture(scope="module", params=["nvfp4", "fp8", "gguf"])
def packed_file(request, tensors, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "gguf":
        save_gguf(tensors, folder / "model.gguf", packed=is_block_weight)
        return folder / "model.gguf"
    save_file(tensors, folder / "bf16.safetensors")
    output = folder / "model.safetensors"
    return h3q.quantize(folder / "bf16.safetensors", output, format=request.param, device="cpu", progress=False)


def test_a_packed_model_stays_packed_and_runs_as_int8(packed_file, device, caplog):
    inputs = packed_inputs(64, device=device)
    model = h3q.load_transformer(packed_file, device=device, quantize="int8")
    assert "dequantized" not in caplog.text
    own = h3q.load_transformer(packed_file, device=device)
    assert not any(isinstance(module.format, Int8AtUse) for module in own.modules() if isinstance(module, Linear))
    for name, stored in own.state_dict().items():
        assert torch.equal(model.state_dict()[name].flatten().view(torch.uint8), stored.flatten().view(torch.uint8))
    assert {block.fc2.encoding for block in model.blocks} == {(torch.int8, 256)}

    result = predict(model, inputs)
    assert 0 < error(result, predict(own, inputs)) < 0.04
    lean = {"attn_chunk_budget": 1e-6, "offload_to_cpu": True, "fuse": False}
    assert torch.equal(
        predict(h3q.load_transformer(packed_file, device=device, quantize="int8", **lean), inputs), result
    )


def test_a_lora_runs_beside_the_packed_weight(packed_file, device, tmp_path):
    down = torch.randn(8, 512) / 16
    up = torch.randn(256, 8) / 4
    prefix = "diffusion_model.blocks.1.mlp.fc2"
    save_file({f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}, tmp_path / "lora.safetensors")
    options = {"device": device, "quantize": "int8", "dtype": torch.float32}
    base = list(h3q.load_transformer(packed_file, **options).blocks)[1].fc2
    adapted = list(h3q.load_transformer(packed_file, loras=[tmp_path / "lora.safetensors"], **options).blocks)[1].fc2
    x = torch.randn(9, 512)
    assert error(adapted(x.to(device)) - base(x.to(device)), x @ down.T @ up.T) < 0.015


def test_the_plan_counts_the_int8_copy(packed_file):
    loader = DitLoader.plan(open_checkpoint(packed_file), quantize="int8")
    assert loader.describe().endswith("run as INT8")
    for footprint in loader.memory_estimator(CPU).footprints:
        fc1 = footprint.costs["fc1"]
        assert fc1.operand_row == fc1.inputs
        assert fc1.inputs * fc1.outputs <= fc1.unpacked < 2 * fc1.inputs * fc1.outputs


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nvfp4", "fp8", "Q4_0", "IQ4_NL"])
def test_requantizing_stays_within_its_planned_memory(name):
    shape = (28672, 5376)
    weights = shape[0] * shape[1]
    fmt = int8_at_use(Format(name), shape[1])
    if fmt.is_gguf:
        stored = {"weight": torch.randn(weights // 32, 9, device="cuda").half().view(torch.uint8)}
    else:
        stored = codec.encode(torch.randn(shape, device="cuda", dtype=torch.bfloat16), fmt)
    device = stored["weight"].device
    codec.operand(stored, fmt, shape)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    codec.operand(stored, fmt, shape)
    planned = weights + weights // 4 + codec.requantizing_bytes(fmt, shape, device)
    assert torch.cuda.max_memory_allocated() - before <= 1.01 * planned
