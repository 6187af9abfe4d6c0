"""h3q merges each kind of adapter to the weights that ComfyUI does."""

import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

from support.adapters import KINDS, adapter_for, merged_tensors, save, small_model
from support.measures import error
from support.sources import COMFY_PYTHON, COMFY_ROOT

pytestmark = [pytest.mark.needs("H3Q_COMFY_ROOT"), pytest.mark.slow]

LAYERS = ["blocks.0.attn.qkv_proj", "blocks.0.attn.out_proj", "blocks.1.mlp.fc2"]
# For a DoRA of rows ComfyUI divides by the old norm, where trainers and h3q divide by the new one.
SHARED_KINDS = [kind for kind in KINDS if "dora" not in kind or "columns" in kind]


def test_the_same_weights_as_comfyui(tmp_path):
    base = small_model()
    model = save(base, tmp_path / "base.safetensors")
    adapters = [save(adapter_for(base, LAYERS, KINDS[kind])[0], tmp_path / f"{kind}.sft") for kind in SHARED_KINDS]
    script = Path(__file__).with_name("merge_in_comfyui.py")
    subprocess.run([COMFY_PYTHON, script, COMFY_ROOT, model, *adapters], check=True)
    for adapter in adapters:
        ours = merged_tensors(model, adapter)
        theirs = load_file(f"{adapter}.merged")
        assert len(theirs) == len(LAYERS)
        for name, weight in theirs.items():
            assert error(ours[name] - base[name], weight - base[name]) < 1e-5, (adapter.name, name)
