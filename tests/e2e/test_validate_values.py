"""Each known way for values to be wrong is planted, and must be caught and explained."""

import pytest
import torch
from safetensors.torch import load_file

import h3q
from support.checkpoint_files import FC1, FORMATS, NORM, assert_only, fill, put, save, small_model
from support.convrot import int8_weight
from support.files import edited, marker, official_order
from support.sources import DATA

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


@pytest.mark.slow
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


def test_an_exact_upcast_fails_but_is_called_equal(tmp_path):
    tensors = small_model()
    source = save(tensors, tmp_path / "source")
    for factor, verdict in ((1, "; its values are the same"), (1.001, "")):
        path = save(tensors | {NORM: factor * tensors[NORM].float()}, tmp_path / "upcast")
        errors = h3q.validate(path, src=source, progress=False).errors
        assert errors == [f"{NORM}: is F32 [256], but BF16 [256] in the source{verdict}"]
