"""``h3q quantize``: what it writes, from every kind of source, and what it leaves alone when it fails."""

import errno
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import h3q
from h3q.formats.layout import format_to_write
from h3q.quantization.encode import encode_weight
from support.checkpoint_files import FORMATS, save, small_model
from support.convrot import int8_weight
from support.files import edited, metadata_of, official_order, write_shards
from support.inputs import packed_inputs, predict
from support.measures import error, raw
from support.sources import DATA

BLOCK_WEIGHT = re.compile(r"blocks\.\d+\.(attn\.(qkv_proj|out_proj|to_gate_compress)|mlp\.fc[12])\.weight")


def bytes_by_name(path):
    return {name: raw(tensor) for name, tensor in load_file(path).items()}


def test_block_linears_are_quantized_and_the_rest_is_untouched(native_file, int8_file):
    kitchen = pytest.importorskip("comfy_kitchen")
    source, result = load_file(native_file), load_file(int8_file)
    for name, tensor in source.items():
        stored = result.pop(name)
        if not BLOCK_WEIGHT.fullmatch(name):
            assert (stored.dtype, stored.shape, raw(stored)) == (tensor.dtype, tensor.shape, raw(tensor))
            continue
        scale, marker = result.pop(f"{name}_scale"), result.pop(name.replace("weight", "comfy_quant"))
        assert raw(marker) == b'{"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 256}'
        codes, expected_scale = int8_weight(tensor)
        assert (stored != codes).float().mean() < 1e-3  # FP32 against FP64, at ties
        torch.testing.assert_close(scale, expected_scale, rtol=1e-6, atol=0)
        x = torch.randn(8, tensor.shape[1])
        assert error(kitchen.int8_linear(x, stored, scale, None, torch.float32, True), x @ tensor.float().T) < 0.015
    assert not result
    assert metadata_of(native_file).items() <= metadata_of(int8_file).items()


@pytest.mark.parametrize("format", ["int8", "fp8", "nvfp4", "w4a8"])
def test_the_same_input_gives_the_same_bytes_on_any_device(native_file, quantized, tmp_path, device, format):
    again = h3q.quantize(native_file, tmp_path / "again.safetensors", format=format, device=device)
    assert again.read_bytes() == quantized(format).read_bytes()


@pytest.mark.parametrize("format", ["int8", "fp8", "nvfp4", "w4a8"])
def test_a_layer_written_in_pieces_is_the_layer_encoded_whole(native_file, tmp_path, format):
    wide = {
        f"{block}.mlp.{name}.weight": torch.randn(shape).bfloat16()
        for block in ("blocks.0", "blocks.1", "token_refiner.blocks.0")
        for name, shape in (("fc1", (8352, 256)), ("fc2", (256, 4176)))
    }
    source = edited(native_file, tmp_path / "in", lambda tensors: tensors | wide)
    written = load_file(h3q.quantize(source, tmp_path / "out", format=format, device="cpu"))
    for suffix, tensor in h3q.load_transformer(source, device="cpu", quantize=format).blocks[1].fc1.tensors.items():
        assert raw(tensor) == raw(written[f"blocks.1.mlp.fc1.{suffix}"])


def test_fp8_leaves_the_layers_with_large_inputs_unclipped(quantized):
    markers = {k: json.loads(raw(v)) for k, v in load_file(quantized("fp8")).items() if k.endswith("comfy_quant")}
    unclipped = {name.split(".")[-2] for name, fields in markers.items() if fields.get("full_precision_matrix_mult")}
    assert unclipped == {"out_proj", "fc2"}


def test_a_single_files_qkv_order_is_assumed_aloud_and_can_be_overridden(cli, native_file, int8_file, tmp_path):
    merged = edited(native_file, tmp_path / "merged", official_order)
    assert "native is assumed" in cli("quantize", merged, tmp_path / "wrong")[2]
    assert "assumed" not in cli("quantize", merged, tmp_path / "right", "--qkv-order", "official")[2]
    assert bytes_by_name(tmp_path / "right") == bytes_by_name(int8_file)
    assert json.loads(metadata_of(tmp_path / "right")["h3q"])["qkv_order"] == "native"
    assert json.loads(metadata_of(tmp_path / "wrong")["h3q"])["qkv_order"] is None


@pytest.mark.parametrize(
    ("pattern", "count"), [("blocks.1", 4), ("blocks.1.*", 4), ("fc2", 2), ("*.fc?.weight", 4), (r"^blocks\.0\.mlp", 2)]
)
def test_keep(native_file, tmp_path, pattern, count):
    path = h3q.quantize(native_file, tmp_path / "out", keep=[pattern])
    assert sum(name.endswith("comfy_quant") for name in load_file(path)) == 8 - count
    assert h3q.validate(path, src=native_file, format="int8").errors == []


def test_a_keep_pattern_that_matches_nothing_is_refused(native_file, tmp_path):
    with pytest.raises(h3q.H3QError, match="matches no block linear"):
        h3q.quantize(native_file, tmp_path / "out", keep=["blocks.10"])


def test_pruning_keeps_the_models_output(cli, native_file, tmp_path):
    status, _, err = cli("quantize", native_file, tmp_path / "out", "--prune", "--keep", "*")
    assert status == 0
    assert 0 < float(re.search(r"modulation error is at most (\S+)", err)[1]) < 1e-3
    tensors = load_file(tmp_path / "out")
    assert (tensors["adaln_t_table"].shape, tensors["blocks.0.adaln_proj.linear.weight"].shape) == (
        (1025, 8),
        (4608, 8),
    )
    assert not any(name.startswith("time_embedder") for name in tensors)
    models = (h3q.load_transformer(path, device="cpu", dtype=torch.float32) for path in (tmp_path / "out", native_file))
    assert error(*(predict(model, packed_inputs()) for model in models)) < 1e-3


def test_a_curve_that_the_table_cant_hold_is_not_pruned(native_file, tmp_path, monkeypatch):
    monkeypatch.setattr("h3q.quantization.prune.RANK", 1)
    wild = edited(native_file, tmp_path / "in", lambda tensors: tensors["time_embedder.proj_in.weight"].mul_(1e3))
    with pytest.raises(h3q.H3QError, match="without --prune"):
        h3q.quantize(wild, tmp_path / "out", prune=True)


def test_fastvideos_whole_heads_become_comfyuis_offsets(model_folder, tmp_path):
    folder = shutil.copytree(model_folder / "transformer", tmp_path / "in")
    heads = {
        f"{name}.{kind}": torch.randn(4, rows, *more)
        for name, rows in (("proj_out", 96), ("audio_proj_out", 32))
        for kind, more in (("weight", [256]), ("bias", []))
    }
    weights = folder / "diffusion_pytorch_model.safetensors"
    edited(weights, weights, lambda tensors: tensors | {name: bank.flatten(0, 1) for name, bank in heads.items()})
    path = h3q.quantize(folder, tmp_path / "out")
    result = load_file(path)
    for ours, theirs in (("video_out.weight", "proj_out.weight"), ("audio_out.bias", "audio_proj_out.bias")):
        bank = heads[theirs]
        assert torch.equal(result[f"final_layer.{ours}"], torch.cat((bank[:1], bank[1:] - bank[0])).flatten(0, 1))
    assert json.loads(metadata_of(path)["config"]) == {"transformer": {"pdd_steps": 4}}


@pytest.mark.parametrize("layout", ["diffusers", "model folder", "official", "model.diffusion_model.", "transformer."])
def test_every_layout_gives_the_same_tensors(model_folder, native_file, int8_file, tmp_path, layout):
    if layout == "official":
        source = write_shards(official_order(load_file(native_file)), tmp_path / "shards")
    elif layout.endswith("."):
        source = edited(native_file, tmp_path / "in", lambda tensors: {layout + k: v for k, v in tensors.items()})
    else:
        source = model_folder / "transformer" if layout == "diffusers" else model_folder
    assert bytes_by_name(h3q.quantize(source, tmp_path / "out.safetensors")) == bytes_by_name(int8_file)


def test_gates_are_quantized_and_narrow_layers_get_a_smaller_rotation(tmp_path):
    result = load_file(h3q.quantize(DATA / "h3_tiny_omniref.safetensors", tmp_path / "out.safetensors"))
    assert result["blocks.1.attn.to_gate_compress.weight"].dtype == torch.int8
    assert raw(result["blocks.1.attn.to_gate_compress.comfy_quant"]).endswith(b'"convrot_groupsize": 64}')
    assert "pdd_steps" in metadata_of(tmp_path / "out.safetensors")["config"]


def test_the_command_shows_progress_and_never_overwrites_unasked(cli, native_file, tmp_path):
    source, target = shutil.copy(native_file, tmp_path / "in.safetensors"), tmp_path / "new" / "out.safetensors"
    status, _, err = cli("quantize", source, target, "--format", "int8")
    assert (status, "100%" in err) == (0, True)
    target.write_bytes(b"precious")
    assert "--force" in cli("quantize", source, target)[2]
    assert target.read_bytes() == b"precious"
    assert cli("quantize", source, target, "--force")[0] == 0
    (tmp_path / "link").hardlink_to(source)
    for alias in (source, tmp_path / "link"):
        assert "one of the inputs" in cli("quantize", source, alias, "--force")[2]
    assert source.read_bytes() == native_file.read_bytes()


def test_a_quantized_or_damaged_source_is_refused(native_file, int8_file, tmp_path):
    with pytest.raises(h3q.H3QError, match="already quantized"):
        h3q.quantize(int8_file, tmp_path / "out")
    path = edited(native_file, tmp_path / "in", lambda tensors: tensors["blocks.1.mlp.fc2.weight"][3].fill_(torch.nan))
    with pytest.raises(h3q.H3QError, match=r"blocks\.1\.mlp\.fc2.* NaN"):
        h3q.quantize(path, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("victim", ["model-00002-of-00003.safetensors", "model.safetensors.index.json", "config.json"])
def test_no_file_of_the_source_is_ever_replaced(tmp_path, victim):
    folder = write_shards(small_model(), tmp_path / "shards")
    (folder / "config.json").write_text("{}")
    with pytest.raises(h3q.H3QError, match="one of the inputs"):
        h3q.quantize(folder, folder / victim, force=True)


def test_the_record_says_who_pruned_a_file(tmp_path):
    def pruned_by_h3q(source, name, **options):
        path = h3q.quantize(source, tmp_path / name, keep=["*"], progress=False, **options)
        return json.loads(metadata_of(path)["h3q"])["pruned_by_h3q"]

    assert pruned_by_h3q(save(small_model(), tmp_path / "full"), "ours", prune=True) is True
    assert pruned_by_h3q(tmp_path / "ours", "again") is True
    assert pruned_by_h3q(DATA / "h3_tiny_pruned.safetensors", "theirs", prune=True) is False
    first_version = {"h3q": json.dumps({"version": 1, "qkv_order": "native", "kept": []})}
    assert pruned_by_h3q(edited(tmp_path / "ours", tmp_path / "old", metadata=first_version), "unsaid") is None


class OnMps(torch.Tensor):
    """A tensor that claims to be on an Apple GPU. Nothing can be done with it but to move it off."""

    @property
    def device(self):
        return torch.device("mps")


class FakeMps(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if function is torch.Tensor.to and args[1:] == (torch.device("mps"),):
                assert args[0].dtype not in (torch.float64, torch.float8_e4m3fn), "MPS lacks this dtype"
                return args[0].as_subclass(OnMps)
            if function is torch.Tensor.to and args[1:] == (torch.device("cpu"),):
                return args[0].as_subclass(torch.Tensor)
            assert OnMps not in types, f"{function} ran on MPS"
            return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("format", FORMATS)
def test_a_device_without_fp64_has_its_weights_quantized_on_the_cpu(tmp_path, format):
    weight = torch.randn(128, 256).bfloat16()
    fmt = format_to_write(format, "layer", 256)
    on_mps = weight.as_subclass(OnMps)
    with FakeMps():
        results = encode_weight(tmp_path, "layer", on_mps, fmt)
    for suffix, expected in encode_weight(tmp_path, "layer", weight, fmt).items():
        assert results[suffix].device.type == "mps"
        assert raw(results[suffix].as_subclass(torch.Tensor)) == raw(expected)


def test_free_space_is_checked_first(native_file, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(h3q.H3QError, match=r"1\.0 kB free"):
        h3q.quantize(native_file, tmp_path / "out")


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_the_old_file_and_nothing_else(native_file, tmp_path, monkeypatch, failure):
    target = tmp_path / "out.safetensors"
    target.write_bytes(b"old")

    def fail(stored):
        (partial,) = tmp_path.glob("*.partial")
        with pytest.raises(h3q.H3QError, match="zeros"):  # what a kill at this moment would leave
            h3q.load_transformer(partial)
        raise failure

    monkeypatch.setattr("h3q.checkpoint.io.stored.Stored.pieces", fail)
    with pytest.raises((h3q.H3QError, KeyboardInterrupt)):
        h3q.quantize(native_file, target, force=True)
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_bytes() == b"old"
