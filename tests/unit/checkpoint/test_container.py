"""The safetensors reader and writer, against the safetensors library and against what failed downloads leave."""

import hashlib
import json
import pickle
import shutil
import struct
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save, save_file

import h3q
from h3q.checkpoint.io.container import read_file, writing_safetensors
from h3q.checkpoint.io.stored import DTYPES, OpenFile, torch_dtype
from support.files import write_shards
from support.measures import raw


@st.composite
def tensors(draw):
    dtype = torch_dtype(draw(st.sampled_from(sorted(DTYPES.keys() - {"BOOL"}))))
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    data = torch.randint(256, (max(1, torch.Size(shape).numel()) * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    return data[: torch.Size(shape).numel()].reshape(shape)


names = st.text("abc.0123", min_size=1, max_size=6)


@given(st.dictionaries(names, tensors(), max_size=6))
def test_reads_and_writes_what_the_library_does(tmp_path_factory, contents):
    original, copy = (tmp_path_factory.getbasetemp() / name for name in ("original", "copy"))
    save_file(contents, original)
    stored = read_file(original).tensors
    assert {name: (t.shape, t.dtype, raw(t)) for name, t in contents.items()} == {
        name: (t.shape, t.load().dtype, raw(t.load())) for name, t in stored.items()
    }
    with writing_safetensors(copy, stored, {}) as append:
        for name, tensor in stored.items():
            for piece in tensor.pieces(8):
                append(name, piece.read())
    assert hashlib.sha256(copy.read_bytes()).digest() == hashlib.sha256(original.read_bytes()).digest()


@given(st.data())
def test_a_damaged_header_never_escapes_as_another_error(tmp_path_factory, data):
    content = bytearray(save({"a": torch.ones(2, 3), "b": torch.ones(4).byte()}, {"note": "x"}))
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.sampled_from(b'019-.,:"[]{}e\0\xff'))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content)
    with suppress(h3q.H3QError):
        stored = read_file(path).tensors
        assert sum(tensor.load().nbytes for tensor in stored.values()) == 28


def test_an_open_file_knows_when_its_path_no_longer_holds_it(tmp_path):
    path = tmp_path / "file"
    other = tmp_path / "other"
    for change in (lambda: path.write_bytes(b"longer"), lambda: other.replace(path), path.unlink):
        path.write_bytes(b"old")
        other.write_bytes(b"new")
        shutil.copystat(path, other)  # the same size and time, as after an update by rsync
        file = OpenFile(path)
        assert not file.is_stale()
        change()
        assert file.is_stale()


def with_header(text, data=b""):
    text = text if isinstance(text, str) else json.dumps(text)
    return len(text).to_bytes(8, "little") + text.encode() + data


def entry(shape, start, stop, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


BAD_FILES = {
    "is empty": lambda good: b"",
    "only 5 bytes": lambda good: good[:5],
    "cut off inside its header": lambda good: good[:200],
    "is cut off: it has": lambda good: good[:-1],
    "starts with zeros": lambda good: bytes(len(good)),
    "HTML page": lambda good: b"\n<!DOCTYPE html><title>Log in</title>",
    "Git LFS pointer": lambda good: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "pickle": lambda good: pickle.dumps({"weight": [1.0] * 9}, protocol=2),
    "no header": lambda good: b'{"error": "Access denied"}',
    "claims a header": lambda good: (2**60).to_bytes(8, "little") + good[8:],
    "absurd": lambda good: with_header({"a": entry([2**62, 2**62], 0, 1)}, b"x"),
    "doesn't fit its offsets": lambda good: with_header({"a": entry([2**40, 2**40], 0, 1)}, b"x"),
    "overlaps": lambda good: with_header({"a": entry([2], 0, 2), "b": entry([2], 1, 3)}, b"xyz"),
    "unknown dtype": lambda good: with_header({"a\x1b[2J\n": entry([1], 0, 1, "Q4")}, b"x"),
    "twice": lambda good: with_header('{"a": 1, "a": 2}'),
    "nested too deeply": lambda good: with_header('{"a": ' + "[" * 500_000),
    "a LoRA, not": lambda good: save({"diffusion_model.blocks.0.attn.qkv_proj.lora_A.weight": torch.ones(1)}),
    "a video VAE, not": lambda good: save({"decoder.x_embedder.weight": torch.ones(1)}),
    "more than 500,000 entries": lambda good: b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "damaged header: it is cut off": lambda good: b"GGUF" + struct.pack("<IQQQ", 3, 1, 0, 2**62),
    "is not a MiniMax-H3 transformer": lambda good: save({"weight": torch.ones(1)}),
}


def commands(path, cause, model_folder, tmp_path):
    yield "quantize", path, tmp_path / "out.safetensors"
    if "VAE" not in cause:
        yield "validate", path
    if "MiniMax-H3" not in cause and ", not" not in cause:  # inspect names any component
        yield "inspect", path
    yield "generate", "--model", model_folder, "--diffusion-model", path, "-p", "x", "-o", tmp_path / "out.mp4"


def assert_refused(cli, path, cause, model_folder, tmp_path):
    for command in commands(path, cause, model_folder, tmp_path):
        status, out, err = cli(*command)
        (line,) = (line for line in (out + err).splitlines() if "kernels:" not in line)
        assert status == 1
        assert path.name in line
        assert cause in line
        assert line.isprintable()
    assert not list(tmp_path.glob("out.*"))


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line(cli, native_file, model_folder, tmp_path, cause):
    path = tmp_path / "bad.safetensors"
    path.write_bytes(BAD_FILES[cause](native_file.read_bytes()))
    assert_refused(cli, path, cause, model_folder, tmp_path)


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("absent.safetensors", "is missing"),
        ("../native.safetensors", "outside its folder"),
        ("..\\native.safetensors", "outside its folder"),
        ("/models/native.safetensors", "outside its folder"),
        ("C:native.safetensors", "outside its folder"),
    ],
)
def test_a_bad_index_gets_one_line(cli, native_file, model_folder, tmp_path, shard, cause):
    folder = write_shards(load_file(native_file), tmp_path / "shards")
    index = folder / "model.safetensors.index.json"
    content = json.loads(index.read_text())
    content["weight_map"]["rope.inv_freq"] = shard
    index.write_text(json.dumps(content))
    assert_refused(cli, folder, cause, model_folder, tmp_path)


def test_a_missing_file_or_an_empty_folder_gets_one_line(cli, model_folder, tmp_path):
    assert_refused(cli, tmp_path / "absent.safetensors", "does not exist", model_folder, tmp_path)
    assert_refused(cli, tmp_path, "holds no safetensors", model_folder, tmp_path)
