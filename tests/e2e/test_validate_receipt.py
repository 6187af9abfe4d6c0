"""The validate command's output and receipt."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file

import h3q
from support.checkpoint_files import save, small_model
from support.files import edited, write_shards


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
    (tmp_path / "notes.json").write_text('{"result": 0.93}')
    assert "--force" in cli("validate", int8_file, "--receipt", tmp_path / "notes.json")[2]
    assert "one of the inputs" in cli("validate", int8_file, "--receipt", int8_file, "--force")[2]


@pytest.mark.parametrize("given", ["", "model.safetensors.index.json"])
@pytest.mark.parametrize("victim", ["model-00002-of-00003.safetensors", "model.safetensors.index.json", "config.json"])
def test_a_receipt_never_replaces_a_file_of_an_input_that_wont_open(tmp_path, given, victim):
    folder = write_shards(small_model(), tmp_path / "shards")
    (folder / "config.json").write_text("{}")
    (folder / "model-00001-of-00003.safetensors").write_bytes(b"cut off")
    before = (folder / victim).read_bytes()
    with pytest.raises(h3q.H3QError, match="one of the inputs"):
        h3q.validate(tmp_path / "absent", src=folder / given, receipt=folder / victim, force=True)
    assert (folder / victim).read_bytes() == before


def test_a_receipt_may_be_renewed_inside_the_folder_that_it_describes(tmp_path):
    folder = write_shards(small_model(), tmp_path / "shards")
    for _ in range(2):
        h3q.validate(folder, receipt=folder / "receipt.json", progress=False)
    shards = b"".join(file.read_bytes() for file in sorted(folder.glob("*.safetensors")))
    fields = json.loads((folder / "receipt.json").read_text())
    assert fields["quantized"]["sha256"] == hashlib.sha256(shards).hexdigest()


@pytest.mark.parametrize("bad", ["~no-such-user-of-h3q/file", "x" * 300, "a\0b"], ids=["home", "long", "NUL"])
def test_an_impossible_path_gets_one_line(tmp_path, monkeypatch, bad):
    monkeypatch.chdir(tmp_path)
    good = save(small_model(), tmp_path / "model")
    calls = [
        lambda: h3q.inspect(bad),
        lambda: h3q.validate(bad),
        lambda: h3q.validate(good, src=bad),
        lambda: h3q.validate(good, receipt=bad),
        lambda: h3q.quantize(bad, "out"),
        lambda: h3q.quantize(good, bad),
    ]
    for call in calls:
        with pytest.raises(h3q.H3QError):
            call()
