"""A model that runs with adapters, against a float file with the same adapters merged by hand."""

import functools

import pytest
import torch
from safetensors.torch import load_file

import h3q
from h3q.checkpoint.io.stored import OpenFile
from h3q.checkpoint.source import open_checkpoint
from h3q.loading.dit_loader import DitLoader
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.placement import TransformerPlacement
from h3q.runtime.offload import Placement
from support.adapters import HEAD_DIM, KINDS, SIGNS, adapter_for, keyed, pruned, save, small_model
from support.convrot import rotated
from support.inputs import packed_inputs, predict
from support.measures import error

LINEARS = [
    f"{block}.{layer}"
    for block in ("blocks.0", "blocks.1", "token_refiner.blocks.0")
    for layer in ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")
]
ADAPTED = [*LINEARS, "blocks.0.adaln_proj.linear", "condition_proj", "final_layer.video_out"]
RESIDENT = TransformerPlacement(Placement(2), Placement(1))
STREAMED = [TransformerPlacement(Placement(*counts), Placement()) for counts in ((0, 2), (0, 0), (1, 0))]
MOVED = (RESIDENT, STREAMED[0])


def quick(cases, *kept):
    """Mark all the cases as slow but a few."""
    return [pytest.param(case, marks=() if case in kept else pytest.mark.slow) for case in cases]


@pytest.fixture(scope="module")
def base():
    return small_model()


@pytest.fixture(scope="module")
def model_in(base, tmp_path_factory):
    """A function from a format, or None for FP32, to the small model's file in it."""
    source = save(base, tmp_path_factory.mktemp("lora") / "base.safetensors")

    @functools.cache
    def make(format):
        return quantize(source, source.with_name(f"{format}.safetensors"), format=format) if format else source

    return make


@pytest.fixture
def write(tmp_path):
    return lambda tensors, name, metadata=None: save(tensors, tmp_path / f"{name}.safetensors", metadata)


def quantize(source, target, **options):
    return h3q.quantize(source, target, qkv_order="native", device="cpu", progress=False, **options)


def output(model):
    return predict(model, packed_inputs(tokens=40, device=model.device))


def run(path, device="cpu", dtype=torch.float32, **options):
    return output(h3q.load_transformer(path, device=device, dtype=dtype, **options))


def load(path, device, loras=(), placement=RESIDENT, reuse=None, **options):
    loader = DitLoader.plan(open_checkpoint(path), loras=loras, **options)
    return loader.transformer(device, ExecutionConfig(), placement, reuse=reuse)


def native_modules(layer, up):
    return {layer: up}


def kohya_modules(layer, up):
    return {layer.replace(".", "_"): up}


def diffsynth_modules(layer, up):
    if "qkv" in layer:
        up = up.unflatten(0, (3, -1, HEAD_DIM)).transpose(0, 1).flatten(0, 2)
    return {layer: up}


def diffusers_modules(layer, up):
    name = layer.replace("refiner.blocks", "refiner.refiner_blocks")
    name = f"transformer_{name}" if name.startswith("blocks") else name
    name = name.replace("out_proj", "to_out.0").replace("mlp.fc2", "ff.net.2")
    if "qkv" in name:
        return {name.replace("qkv_proj", f"to_{part}"): rows for part, rows in zip("qkv", up.chunk(3), strict=True)}
    if "fc1" in name:
        return {name.replace("mlp.fc1", "ff.net.0.proj"): torch.cat(up.chunk(2)[::-1])}
    return {name: up}


A_B = ("lora_A.weight", "lora_B.weight")
DOWN_UP = ("lora_down.weight", "lora_up.weight")
PEFT = ("lora_A.default.weight", "lora_B.default.weight")
LAYOUTS = {
    "comfyui": ("diffusion_model.", A_B, native_modules),
    "bare": ("", A_B, native_modules),
    "kohya": ("lora_unet_", DOWN_UP, kohya_modules),
    "diffsynth": ("", PEFT, diffsynth_modules),
    "diffusers": ("transformer.", A_B, diffusers_modules),
    "diffusers ref": ("transformer_ref.", A_B, diffusers_modules),
    "peft": ("", PEFT, diffusers_modules),
    "alibaba": ("", DOWN_UP, diffusers_modules),
}


@pytest.fixture
def factors(base):
    shapes = {layer: base[f"{layer}.weight"].shape for layer in [*LINEARS, "blocks.0.adaln_proj.linear"]}
    return {layer: (torch.randn(8, k) / k**0.5, torch.randn(n, 8) / 8) for layer, (n, k) in shapes.items()}


def in_layout(factors, layout="comfyui", alpha=None):
    prefix, (down_key, up_key), modules_of = LAYOUTS[layout]
    tensors = {}
    for layer, (down, up) in factors.items():
        for module, rows in modules_of(layer, up).items():
            tensors |= keyed(prefix + module, {down_key: down, up_key: rows})
            if alpha:
                tensors[f"{prefix}{module}.alpha"] = torch.tensor(alpha)
    return tensors


def merged(base, factors, scale):
    weights = {f"{name}.weight": base[f"{name}.weight"] + scale * up @ down for name, (down, up) in factors.items()}
    return base | weights


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(base, model_in, factors, write, layout):
    expected = run(write(merged(base, factors, 0.7), "merged"))
    assert error(run(model_in(None)), expected) > 0.02
    assert error(run(model_in(None), loras=[(write(in_layout(factors, layout), "lora"), 0.7)]), expected) < 1e-5


@pytest.mark.parametrize(
    ("alpha", "metadata", "override", "scale", "source"),
    [
        (None, None, None, 1, "the rank"),
        (None, {"alpha": "4"}, None, 0.5, "its metadata"),
        (2.0, {"alpha": "4"}, None, 0.25, "its tensors"),
        (2.0, None, 16, 2, "the command"),
    ],
)
def test_alpha(base, model_in, factors, write, caplog, alpha, metadata, override, scale, source):
    lora = write(in_layout(factors, alpha=alpha), "lora", metadata)
    expected = run(write(merged(base, factors, scale), "merged"))
    assert error(run(model_in(None), loras=[(lora, 1.0, override)]), expected) < 1e-5
    assert f"13 layers matched, strength 1, effective scale {scale}, alpha from {source}" in caplog.text


def test_several_add_up(base, model_in, factors, write):
    loras = [(write(in_layout(factors, "kohya"), "a"), 1.0), (write(in_layout(factors, "peft"), "b"), -0.25)]
    assert error(run(model_in(None), loras=loras), run(write(merged(base, factors, 0.75), "merged"))) < 1e-5


@pytest.mark.parametrize("kind", quick(KINDS, "lokr whole", "boft", "dora columns"))
def test_every_kind_on_float_and_int8_weights(base, model_in, write, device, kind):
    adapter, tensors = adapter_for(base, ADAPTED, KINDS[kind])
    loras = [write(adapter, "adapter")]
    expected = run(write(tensors, "merged"))
    assert error(run(model_in(None), loras=loras), expected) < 1e-5
    rounding = error(run(model_in("int8"), device), run(model_in(None)))
    assert error(run(model_in("int8"), device, loras=loras), expected) < 2 * rounding
    assert error(run(model_in("int8"), device), expected) > 4 * rounding


@pytest.mark.parametrize("kind", ["lora", "dora rows"])
@pytest.mark.parametrize("format", quick(["int8", "fp8", "w4a8", "nvfp4"], "int8"))
def test_quantized_fused_chunked_and_streamed(base, model_in, write, device, format, kind):
    adapter, tensors = adapter_for(base, ADAPTED, KINDS[kind])
    path = model_in(format)
    loras = [write(adapter, "adapter")]
    rounding = error(run(path, device, torch.bfloat16), run(model_in(None)))
    adapted = run(path, device, torch.bfloat16, loras=loras)
    assert error(adapted, run(write(tensors, "merged"))) < 2 * rounding
    for way in ({"fuse": False}, {"attn_chunk_budget": 1e-5}):
        assert torch.equal(run(path, device, torch.bfloat16, loras=loras, **way), adapted), way
    for placement in STREAMED:
        assert torch.equal(output(load(path, device, loras, placement)), adapted), placement


def test_a_patch_far_below_an_int8_step_is_not_rounded_away(model_in, write, device, caplog):
    def weight(model):
        tensors = model.blocks[0].qkv_proj.tensors
        return rotated(tensors["weight"] * tensors["weight_scale"], 64).cpu()

    step = load_file(model_in("int8"))["blocks.0.attn.qkv_proj.weight_scale"]
    change = 0.1 * step * torch.randn(768, 64)
    patched = load(model_in("int8"), device, [write({"blocks.0.attn.qkv_proj.diff": change}, "diff")])
    effect = weight(patched) - weight(load(model_in("int8"), device))
    assert float((effect * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.1)
    assert "1 quantized layers take an adapter" in caplog.text


@pytest.mark.parametrize("kind", ["lora", "lokr factored", "boft"])
def test_quantize_merges_in_float_first(base, model_in, write, tmp_path, kind):
    adapter, tensors = adapter_for(base, ADAPTED, KINDS[kind])
    loras = [write(adapter, "adapter")]
    ours = quantize(model_in(None), tmp_path / "ours.safetensors", loras=loras)
    by_hand = quantize(write(tensors, "merged"), tmp_path / "by_hand.safetensors")
    our_tensors = load_file(ours)
    for name, expected in load_file(by_hand).items():
        assert error(our_tensors[name], expected) < 1e-3, name
    if kind != "lora":  # which runs beside the weights instead
        assert torch.equal(run(model_in(None), loras=loras, quantize="int8"), run(ours))


def test_an_adaln_lora_on_a_pruned_model_needs_the_unpruned_file(base, model_in, factors, write):
    path = write(pruned(base, SIGNS["fl2va"]), "pruned")
    loras = [write(in_layout(factors), "lora")]
    with pytest.raises(h3q.H3QError, match="--unpruned"):
        run(path, loras=loras)
    assert error(run(path, loras=loras, unpruned=model_in(None)), run(write(merged(base, factors, 1), "merged"))) < 1e-5


def test_a_narrow_lora_runs_on_an_unpruned_model(base, model_in, write):
    adapter, tensors = adapter_for(pruned(base, SIGNS["fl2va"]), ["blocks.0.adaln_proj.linear"])
    expected = run(write(tensors, "merged"))
    assert error(run(model_in(None)), expected) > 1e-3
    assert error(run(model_in(None), loras=[write(adapter, "lora")]), expected) < 1e-5


def gates_and_norms():
    gates = {f"blocks.{i}.attn.to_gate_compress.set_weight": torch.randn(256, 64) / 8 for i in range(2)}
    return gates | {"blocks.1.norm1.diff": 0.2 * torch.randn(64)}


def test_new_gates_and_norms_run_as_if_built_in(base, model_in, write, device):
    adapter = gates_and_norms()
    tensors = base | {key.replace("set_", ""): gate for key, gate in adapter.items() if "gate" in key}
    tensors["blocks.1.norm1.weight"] = base["blocks.1.norm1.weight"] + adapter["blocks.1.norm1.diff"]
    expected = load(write(tensors, "merged"), device, quantize="int8").state_dict()
    state = load(model_in(None), device, [write(adapter, "vsa")], quantize="int8").state_dict()
    assert state.keys() == expected.keys()
    assert all(torch.equal(state[name], expected[name]) for name in expected)


@pytest.mark.parametrize("placements", quick([MOVED, (RESIDENT, RESIDENT), (STREAMED[0], STREAMED[0])], MOVED))
def test_adapters_change_without_reading_the_blocks_again(base, model_in, write, device, monkeypatch, placements):
    path = model_in("int8")
    first, second = (write(adapter_for(base, ADAPTED)[0], name) for name in "ab")
    lokr = write(adapter_for(base, ["blocks.1.mlp.fc1"], KINDS["lokr whole"])[0], "lokr")
    block_offset = open_checkpoint(path).tensors["blocks.0.mlp.fc1.weight"].spans[0].offset
    offsets_read = []
    read_into = OpenFile.read_into

    def logged_read(file, offset, buffer):
        if file.path == path:
            offsets_read.append(offset)
        read_into(file, offset, buffer)

    monkeypatch.setattr(OpenFile, "read_into", logged_read)
    changes = [([first], False), ([second, write(gates_and_norms(), "vsa")], False), ([lokr], True), ([], True)]
    model = load(path, device, placement=placements[1])
    for turn, (loras, reloads) in enumerate([*changes, ([first], False), ([], False)]):
        offsets_read.clear()
        model = load(path, device, loras, placements[turn % 2], reuse=model)
        assert (block_offset in offsets_read) == reloads, turn
        assert torch.equal(output(model), output(load(path, device, loras))), turn


def test_a_refused_lora_leaves_the_loaded_model_whole(base, model_in, write, device):
    adapter, _ = adapter_for(base, LINEARS)
    adapter["diffusion_model.blocks.1.mlp.fc1.lora_up.weight"][0] = torch.nan
    model = load(model_in("int8"), device)
    expected = output(model)
    with pytest.raises(h3q.H3QError, match=r"bad\.safetensors holds NaN"):
        load(model_in("int8"), device, [write(adapter, "bad")], reuse=model)
    assert torch.equal(output(model), expected)


def test_a_cancelled_change_keeps_the_blocks_for_the_next(base, model_in, write, device):
    def cancel(blocks):
        raise KeyboardInterrupt

    loras = [write(adapter_for(base, LINEARS)[0], "lora")]
    loader = DitLoader.plan(open_checkpoint(model_in("int8")), loras=loras)
    old = load(model_in("int8"), device)
    weight = old.blocks[0].fc1.weight
    with pytest.raises(KeyboardInterrupt):
        loader.transformer(device, ExecutionConfig(), advance=cancel, reuse=old)
    model = loader.transformer(device, ExecutionConfig(), reuse=old)
    assert model.blocks[0].fc1.weight is weight
    assert torch.equal(output(model), output(load(model_in("int8"), device, loras)))


def test_the_plan_counts_factors_gates_and_merging(base, model_in, write):
    def needs(adapter):
        loras = [write(adapter, "adapter")] if adapter else []
        return DitLoader.plan(open_checkpoint(model_in("int8")), loras=loras).memory_estimator(torch.device("cpu"))

    plain = needs(None)
    shapes = [base[f"{layer}.weight"].shape for layer in LINEARS[:4]]
    factor_bytes = sum(16 * (inputs + 2 * outputs) for outputs, inputs in shapes)
    assert needs(adapter_for(base, LINEARS)[0]).blocks.each >= plain.blocks.each + factor_bytes
    assert needs(gates_and_norms()).blocks.each >= plain.blocks.each + 2 * 256 * 64
    assert needs(adapter_for(base, LINEARS, KINDS["loha"])[0]).fixed >= plain.fixed + 4 * 768 * 64


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("diffusion_model.blocks.9.mlp.fc1.lora_A.weight", torch.ones(2, 2), r"blocks\.9\.mlp\.fc1"),
        ("diffusion_model.blocks.0.mlp.fc1.dora_scale", torch.ones(2), r"has factors .* for .*fc1"),
        ("diffusion_model.blocks.0.mlp.fc1.lora_A.weight", torch.ones(8, 3), r"has factors .* for .*fc1"),
        ("diffusion_model.blocks.0.mlp.fc1.lora_A.weight", torch.full((8, 64), torch.nan), "NaN"),
    ],
)
def test_refusals(model_in, factors, write, key, tensor, message):
    with pytest.raises(h3q.H3QError, match=rf"bad\.safetensors.*{message}"):
        run(model_in(None), loras=[write(in_layout(factors) | {key: tensor}, "bad")])
