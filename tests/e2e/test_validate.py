"""Each known fault is planted and must be caught, by name, with nothing else blamed."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file

import h3q
from support.helpers import (
    DATA,
    KITCHEN_FORMATS,
    edited,
    golden,
    int8_weight,
    is_block_weight,
    marker,
    official_order,
    write_with_kitchen,
)

FC1, QKV, NORM = "blocks.1.mlp.fc1", "blocks.0.attn.qkv_proj", "blocks.0.norm1.weight"
FORMATS = ["int8", "fp8", "nvfp4", "w4a8"]


def put(name, value):
    return lambda t: t | {name: value(t) if callable(value) else value}


def drop(*names):
    return lambda t: {key: value for key, value in t.items() if key not in names}


def fill(name, value, where=slice(0, 1), as_bytes=False):
    return lambda t: (t[name].view(torch.uint8) if as_bytes else t[name]).view(-1)[where].fill_(value)


def assert_only(result, name, words):
    assert result.errors
    assert all(error.startswith(name) for error in result.errors), result.errors
    assert any(words in error for error in result.errors), result.errors


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("model", ["miniature", "pruned while quantizing", "h3_tiny_pruned", "h3_tiny_omniref"])
def test_our_files_pass(native_file, tmp_path, format, model, device):
    source = DATA / f"{model}.safetensors" if model.startswith("h3") else native_file
    path = h3q.quantize(source, tmp_path / "out", format=format, prune="while" in model, device=device)
    assert h3q.validate(path).errors == []
    result = h3q.validate(path, src=source, format=format, execute=True, device=device)
    assert result.errors == []
    count = 10 if "omniref" in model else 8
    assert result.checks["quantized_linear_count"] == result.checks["layers_executed"] == count


@pytest.mark.parametrize("name", ["int8_convrot", "fp8", "nvfp4"])
def test_comfyuis_files_pass(name):
    assert h3q.validate(golden(f"h3_tiny_{name}")).errors == []
    assert h3q.validate(golden(f"h3_tiny_{name}"), src=golden("h3_tiny_bf16")).errors == []


@pytest.mark.parametrize("name", [*FORMATS, *(f"kitchen {name}" for name in KITCHEN_FORMATS)])
def test_uneven_weights_raise_no_false_alarm(native_file, tmp_path, name):
    def roughen(tensors):
        for key in filter(is_block_weight, tensors):
            weight = tensors[key].normal_() ** 3 * torch.logspace(-4, 0, len(tensors[key]))[:, None]
            weight[:, ::50] *= 30
            tensors[key] = weight.bfloat16()
            tensors[key][100:116] = 0

    source, path = edited(native_file, tmp_path / "in", roughen), tmp_path / "out"
    write_with_kitchen(source, path, name[8:]) if " " in name else h3q.quantize(source, path, format=name)
    assert h3q.validate(path, src=source).errors == []
    if not any(word in name for word in ("one scale", "fp8")):  # one scale can't say that a row is zero on purpose
        assert h3q.validate(path).errors == []


STRUCTURE = {
    "missing scale": (drop(f"{FC1}.weight_scale"), FC1, "missing"),
    "missing marker": (drop(f"{FC1}.comfy_quant"), FC1, "no marker"),
    "missing layer": (drop(f"{FC1}.weight"), FC1, "missing"),
    "missing norm": (drop(NORM), NORM, "missing"),
    "missing bias": (drop("condition_proj.bias"), "condition_proj.bias", "missing"),
    "wrong shape": (put(f"{FC1}.weight", lambda t: t[f"{FC1}.weight"][:, :-1]), FC1, "not I8 [1024, 256]"),
    "wrong dtype": (put(f"{FC1}.weight", lambda t: t[f"{FC1}.weight"].view(torch.uint8)), FC1, "is U8"),
    "stray tensor": (put("extra", torch.ones(1)), "extra", "stray tensor"),
    "stray bias": (put(f"{FC1}.bias", torch.ones(1024)), FC1, "stray tensor"),
    "stray marker": (put("blocks.0.norm1.comfy_quant", marker(format="nvfp4")), "blocks.0.norm1", "stray marker"),
    "orphan scale": (put("condition_proj.weight_scale", torch.ones(())), "condition_proj", "orphan scale"),
    "unread smoothing": (put(f"{FC1}.pre_quant_scale", torch.ones(256)), FC1, "orphan scale"),
    "unknown format": (put(f"{FC1}.comfy_quant", marker(format="int3")), FC1, "unknown format int3"),
    "zeroed marker": (put(f"{FC1}.comfy_quant", torch.zeros(72).byte()), FC1, "all zeros"),
    "marker with a NUL": (
        put(f"{FC1}.comfy_quant", lambda t: torch.cat((t[f"{FC1}.comfy_quant"], torch.zeros(1).byte()))),
        FC1,
        "not valid JSON",
    ),
    "bad group": (
        put(f"{FC1}.comfy_quant", marker(format="int8_tensorwise", convrot=True, convrot_groupsize=128)),
        FC1,
        "power of 4",
    ),
}


@pytest.mark.parametrize("fault", STRUCTURE)
def test_a_structural_fault_fails_validation_and_loading(int8_file, native_file, tmp_path, fault):
    edit, name, words = STRUCTURE[fault]
    path = edited(int8_file, tmp_path / "bad", edit)
    assert_only(h3q.validate(path), name, words)
    assert_only(h3q.validate(path, src=native_file, execute=True), name, words)
    with pytest.raises(h3q.H3QError, match=name):
        h3q.load_transformer(path)


HOLE = slice(40_000, 44_096)


@pytest.mark.parametrize(
    ("format", "edit", "name", "words"),
    [
        *((format, fill(f"{FC1}.weight", 0, HOLE, as_bytes=True), FC1, "zero-filled hole") for format in FORMATS),
        ("int8", fill("condition_proj.weight", 0, slice(999, 3000)), "condition_proj", "zero-filled hole"),
        ("int8", fill(NORM, 0, slice(None)), NORM, "all zeros"),
        ("int8", fill(NORM, torch.inf), NORM, "NaN or infinity"),
        ("int8", fill(f"{FC1}.weight_scale", torch.nan), FC1, "non-finite"),
        ("int8", fill(f"{FC1}.weight_scale", -0.001), FC1, "negative"),
        ("int8", fill(f"{FC1}.weight_scale", 500), FC1, "absurd"),
        ("int8", fill(f"{FC1}.weight_scale", 0), FC1, "zero"),
        ("int8", fill(f"{FC1}.weight_scale", 1e-25), FC1, "absurdly small"),
        ("fp8", fill(f"{FC1}.weight_scale", 0), FC1, "zero"),
        ("fp8", fill(f"{FC1}.weight", 0x7F, as_bytes=True), FC1, "NaN"),
        ("nvfp4", fill(f"{FC1}.weight_scale", 0x7F, as_bytes=True), FC1, "non-finite"),
        ("nvfp4", fill(f"{FC1}.weight_scale", 0, slice(512, 1024), as_bytes=True), FC1, "scales are zero"),
        ("nvfp4", fill(f"{FC1}.weight_scale_2", 1e30), FC1, "absurd"),
        ("w4a8", fill(f"{FC1}.weight_s_rel", 0, slice(0, 64), as_bytes=True), FC1, "scales are zero"),
        ("w4a8", fill(f"{FC1}.weight_codebook", 0, slice(None)), FC1, "zero"),
    ],
)
def test_damage_is_found_without_the_source(quantized, tmp_path, format, edit, name, words):
    assert_only(h3q.validate(edited(quantized(format), tmp_path / "bad", edit)), name, words)


def test_lost_or_wrong_pdd_steps(tmp_path):
    source = DATA / "h3_tiny_omniref.safetensors"
    lost = edited(source, tmp_path / "lost", metadata={"format": "pt"})
    assert_only(h3q.validate(lost), "config", "lost pdd_steps, which must be 8")
    wrong = edited(source, tmp_path / "wrong", metadata={"config": '{"transformer": {"pdd_steps": 32}}'})
    assert_only(h3q.validate(wrong), "config", "pdd_steps as 32")
    assert h3q.validate(h3q.quantize(lost, tmp_path / "mended")).errors == []


def swap_nibbles(tensors):
    codes = tensors[f"{FC1}.weight"].view(torch.uint8)
    codes.copy_(codes << 4 | codes >> 4)


def unswizzle(tensors):
    scales = tensors[f"{FC1}.weight_scale"].view(torch.uint8)
    r, c = torch.meshgrid(*map(torch.arange, scales.shape), indexing="ij")
    place = 512 * (r // 128 * (scales.shape[1] // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    scales.copy_(scales.flatten()[place])


def requantized(source, make):
    codes, scale = make(load_file(source)[f"{FC1}.weight"].float())
    return lambda t: t | {f"{FC1}.weight": codes, f"{FC1}.weight_scale": scale}


def sylvester(weight):
    matrix = torch.ones(1, 1)
    for _ in range(8):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    return int8_weight(weight @ matrix / 16, 1)


def test_wrong_values_are_explained(quantized, native_file, tmp_path):
    unrotated = put(f"{FC1}.comfy_quant", marker(format="int8_tensorwise"))
    for format, edit, words in [
        ("nvfp4", swap_nibbles, "nibbles are swapped"),
        ("w4a8", swap_nibbles, "nibbles are swapped"),
        ("nvfp4", unswizzle, "unswizzled"),
        ("int8", requantized(native_file, lambda w: int8_weight(w, 1)), "rotation is missing"),
        ("int8", requantized(native_file, lambda w: int8_weight(w, 64)), "wrong rotation: groups of 64"),
        ("int8", requantized(native_file, sylvester), "wrong rotation, such as"),
        ("int8", requantized(native_file, lambda w: int8_weight(torch.randn_like(w) * w.std())), "other weights"),
        ("int8", unrotated, "missing from the marker"),
        ("fp8", put(f"{FC1}.weight_scale", lambda t: 2 * t[f"{FC1}.weight_scale"]), "scales are 2 times"),
        ("nvfp4", lambda t: t[f"{FC1}.weight_scale_2"].mul_(1.08), "scales are 1.0"),
        ("int8", lambda t: t[f"{FC1}.weight_scale"][700].mul_(1.05), "1 row (700)"),
        *(
            (
                format,
                lambda t: t[f"{FC1}.weight"].view(torch.uint8)[5:8].bitwise_not_().bitwise_and_(0xB7),
                "3 rows (5, 6, 7)",
            )
            for format in FORMATS
        ),
    ]:
        assert_only(h3q.validate(edited(quantized(format), tmp_path / "bad", edit), src=native_file), FC1, words)


@pytest.mark.parametrize("format", FORMATS)
def test_wrong_row_orders_are_explained(quantized, native_file, tmp_path, format):
    def swap_fc1(tensors):
        return {k: torch.cat(v.chunk(2)[::-1]) if k.endswith("fc1.weight") else v for k, v in tensors.items()}

    for edit, words in ((official_order, "QKV order"), (swap_fc1, "fc1 halves")):
        shuffled = edited(native_file, tmp_path / "shuffled", edit)
        path = h3q.quantize(shuffled, tmp_path / "bad", format=format, force=True)
        for dst, src in ((path, native_file), (quantized(format), shuffled)):
            errors = h3q.validate(dst, src=src).errors
            assert len(errors) == 3  # two blocks, and the refiner's dense layer
            assert all(words in error for error in errors), errors


def test_dense_tensors_are_compared_by_bytes(native_file, tmp_path):
    source = edited(native_file, tmp_path / "in", lambda t: t[NORM][:2].copy_(torch.tensor([torch.nan, 0])))
    path = h3q.quantize(source, tmp_path / "out")
    result = h3q.validate(path, src=source)
    assert result.errors == []
    assert any("NaN" in warning for warning in result.warnings)
    for edit in (fill(NORM, -0.0, slice(1, 2)), put(NORM, lambda t: t[NORM].float())):
        result = h3q.validate(edited(path, tmp_path / "bad", edit), src=source)
        assert result.checks["dense_tensors_changed"] == [NORM]
        assert_only(result, NORM, "source")


def test_the_set_of_quantized_layers_is_exact(int8_file, native_file, tmp_path):
    source = load_file(native_file)
    dense = edited(
        int8_file,
        tmp_path / "dense",
        lambda t: drop(f"{FC1}.weight_scale", f"{FC1}.comfy_quant")(t) | {f"{FC1}.weight": source[f"{FC1}.weight"]},
    )
    assert_only(h3q.validate(dense), FC1, "should be quantized")
    assert h3q.validate(dense, src=native_file, keep=[FC1]).errors == []
    assert (
        len(h3q.validate(int8_file, format="fp8").errors) == len(h3q.validate(native_file, format="int8").errors) == 8
    )

    def also(*layers):
        def edit(tensors):
            for layer in layers:
                codes, scale = int8_weight(source[f"{layer}.weight"], 16)
                fields = marker(format="int8_tensorwise", convrot=True, convrot_groupsize=16)
                tensors |= {f"{layer}.weight": codes, f"{layer}.weight_scale": scale, f"{layer}.comfy_quant": fields}

        return h3q.validate(edited(int8_file, tmp_path / "more", edit), src=native_file, execute=True)

    assert_only(also("condition_proj"), "condition_proj", "should be dense")
    assert also("blocks.0.adaln_proj.linear", "blocks.1.adaln_proj.linear").errors == []


def test_a_pruned_files_modulation_is_checked(native_file, tmp_path):
    path, layer = h3q.quantize(native_file, tmp_path / "out", prune=True), "blocks.1.adaln_proj.linear"

    def errors(edit):
        return h3q.validate(edited(path, tmp_path / "bad", edit), src=native_file).errors

    assert errors(lambda t: [t[k][:, 0].neg_() for k in t if k.endswith(("t_table", "adaln_proj.linear.weight"))]) == []
    assert len(errors(lambda t: t["adaln_t_table"][:, 0].neg_())) == 3
    assert errors(lambda t: t[f"{layer}.bias"][9].add_(1)) == [f"{layer}: its modulation is damaged in 1 row (9)"]


def test_a_wrong_source_is_named(int8_file):
    assert "the right one?" in h3q.validate(int8_file, src=DATA / "h3_tiny_pruned.safetensors").errors[0]
    with pytest.raises(h3q.H3QError, match="can't be the source"):
        h3q.validate(int8_file, src=int8_file)


def test_execute_catches_a_broken_kernel(int8_file, monkeypatch):
    monkeypatch.setattr("h3q.kernels.activations.rotate", lambda x, group: x.float())
    errors = h3q.validate(int8_file, execute=True, device="cpu").errors
    assert len(errors) == 8
    assert "from the float result" in errors[0]


def test_the_command_and_its_receipt(cli, native_file, int8_file, tmp_path):
    receipt, digest = tmp_path / "new" / "receipt.json", hashlib.sha256(int8_file.read_bytes()).hexdigest()
    assert cli("validate", "--dst", int8_file, "--src", native_file, "--format", "int8", "--receipt", receipt)[0] == 0
    fields, count = json.loads(receipt.read_text()), len(load_file(native_file))
    assert (fields["schema"], fields["format"], fields["result"]) == ("h3q-validation-v1", "int8", "passed")
    assert fields["quantized"] == {"path": str(int8_file), "sha256": digest, "tensor_count": count + 16}
    assert fields["source"]["sha256"] == hashlib.sha256(native_file.read_bytes()).hexdigest()
    assert (
        fields["checks"].items()
        >= {
            "quantized_linear_count": 8,
            "markers_present": True,
            "dense_tensors_checked": count - 8,
            "dense_tensors_changed": [],
            "detected_config": None,
            "native_cpu_strict_load": {"status": "not_requested"},
        }.items()
    )

    status, out, _ = cli("validate", int8_file, "--sha256", digest.upper(), "--receipt", receipt)
    assert (status, json.loads(receipt.read_text())["source"]) == (0, None)
    assert "not checked: values against the source" in out
    assert "loads in stable-diffusion.cpp: yes" in out
    assert cli("validate", int8_file, "--sha256", "0" * 64)[0] == 1
    assert cli("validate", tmp_path / "absent", "--receipt", receipt)[0] == 1
    assert json.loads(receipt.read_text())["result"] == "failed"


def test_every_faulty_layer_is_listed_as_plain_text(cli, int8_file, tmp_path):
    def edit(tensors):
        return {k: v for k, v in tensors.items() if "weight_scale" not in k} | {"[red]\x1b]0;x\x07": torch.ones(1)}

    status, out, _ = cli("validate", edited(int8_file, tmp_path / "bad", edit))
    assert (status, out.count("weight_scale: missing")) == (1, 8)
    assert r"[red]\x1b]0;x\x07" in out


def test_a_receipt_replaces_only_a_receipt(cli, int8_file, tmp_path):
    (tmp_path / "notes.json").write_text('{"mine": 1}')
    assert "--force" in cli("validate", int8_file, "--receipt", tmp_path / "notes.json")[2]
    assert "one of the inputs" in cli("validate", int8_file, "--receipt", int8_file, "--force")[2]


def test_a_comfyui_that_cant_run_is_no_pass(int8_file, tmp_path):
    def outcome():
        result = h3q.validate(int8_file, comfy_root=tmp_path)
        assert result.checks["native_cpu_strict_load"]["status"] == "unavailable"
        return result.errors[0]

    assert "is not in" in outcome()
    (tmp_path / "comfy" / "ldm").mkdir(parents=True)
    (tmp_path / "comfy" / "model_detection.py").touch()
    assert "could not start" in outcome()
    (tmp_path / "comfy" / "cli_args.py").write_text("class args: pass")
    assert "too old" in outcome()


def test_frequencies_that_diffusers_computes_may_differ_in_their_last_bit(int8_file, model_folder, tmp_path):
    def errors(factor):
        path = edited(int8_file, tmp_path / "a.safetensors", lambda tensors: tensors["rope.inv_freq"].mul_(factor))
        return h3q.validate(path, src=model_folder, progress=False).errors

    assert errors(1 + 2**-23) == []
    assert errors(1.01) == ["rope.inv_freq: differs from the source's frequencies"]
