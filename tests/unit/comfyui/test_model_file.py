"""What the node reads from the file that ComfyUI loaded."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from h3q.checkpoint import source
from h3q.comfyui.model_file import ModelFile, describe_model_file
from support.files import edited
from support.sources import DATA

MODEL = DATA / "h3_tiny_omniref.safetensors"


def loaded_from(path):
    return SimpleNamespace(cached_patcher_init=(print, (str(path), {})))


@pytest.fixture
def probes(monkeypatch):
    """Record each reading of the QKV order from the weights, which then settles nothing."""
    calls = []
    monkeypatch.setattr(source, "_measure_qkv_order", lambda *args: calls.append(args))
    return calls


def test_an_unsettled_qkv_order_is_probed_once_and_noted(tmp_path, probes, caplog):
    patcher = loaded_from(shutil.copy(MODEL, tmp_path / "mine.safetensors"))
    described = describe_model_file(patcher)
    assert describe_model_file(patcher) == described
    assert len(probes) == 1
    assert described.trained.tile == 128
    assert "Nothing settles the QKV order of mine.safetensors" in described.notes[0]
    assert "nothing settles the QKV order" in caplog.text


def test_a_published_file_is_not_probed(tmp_path, probes):
    native = shutil.copy(MODEL, tmp_path / "fasth3_omniref_8step_pruned_bf16.safetensors")
    official = shutil.copy(MODEL, tmp_path / "MiniMax-H3-FL2VA_bf16.safetensors")
    assert describe_model_file(loaded_from(native)).notes == ()
    assert "ComfyUI misreads" in describe_model_file(loaded_from(official)).notes[0]
    assert not probes


def test_a_file_that_cant_be_read_stops_nothing(tmp_path):
    def remove_the_model(tensors):
        tensors.clear()
        tensors["other"] = torch.ones(1)

    described = describe_model_file(loaded_from(edited(MODEL, tmp_path / "other.safetensors", remove_the_model)))
    assert described.trained is None
    assert "can't tell how the model was trained" in described.notes[0]
    assert describe_model_file(loaded_from(tmp_path / "gone.safetensors")) == ModelFile()
    assert describe_model_file(SimpleNamespace(cached_patcher_init=None)) == ModelFile()
