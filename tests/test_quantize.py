import errno
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import h3q
from helpers import DATA, edited, error, int8_weight, metadata_of, official_order, raw, write_shards

BLOCK_WEIGHT = re.compile(r"blocks\.\d+\.(attn\.(qkv_proj|out_proj|to_gate_compress)|mlp\.fc[12])\.weight")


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


def test_the_same_input_gives_the_same_bytes_on_any_device(native_file, int8_file, tmp_path, device):
    again = h3q.quantize(native_file, tmp_path / "again.safetensors", device=device)
    assert again.read_bytes() == int8_file.read_bytes()


@pytest.mark.parametrize("layout", ["diffusers", "model folder", "official", "model.diffusion_model.", "transformer."])
def test_every_layout_gives_the_same_tensors(model_folder, native_file, int8_file, tmp_path, layout):
    if layout == "official":
        source = write_shards(official_order(load_file(native_file)), tmp_path / "shards")
    elif layout.endswith("."):
        source = edited(native_file, tmp_path / "in", lambda tensors: {layout + k: v for k, v in tensors.items()})
    else:
        source = model_folder / "transformer" if layout == "diffusers" else model_folder
    result = load_file(h3q.quantize(source, tmp_path / "out.safetensors"))
    assert {k: raw(v) for k, v in result.items()} == {k: raw(v) for k, v in load_file(int8_file).items()}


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

    monkeypatch.setattr("h3q.checkpoint.stored.Stored.pieces", fail)
    with pytest.raises((h3q.H3QError, KeyboardInterrupt)):
        h3q.quantize(native_file, target, force=True)
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_bytes() == b"old"
