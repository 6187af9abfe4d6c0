"""Our files in a real ComfyUI. Set H3Q_COMFY_ROOT to its folder, and H3Q_COMFY_PYTHON if it needs another Python."""

import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import h3q
from support.golden import golden_error
from support.sources import COMFY_PYTHON, COMFY_ROOT, DATA

pytestmark = [pytest.mark.needs("H3Q_COMFY_ROOT"), pytest.mark.slow]
FORMATS = ["int8", "fp8", "nvfp4", "w4a8"]


def test_comfyui_loads_and_runs_every_format_as_we_do(native_file, tmp_path):
    paths = [
        h3q.quantize(native_file, tmp_path / f"{format}_{prune}.safetensors", format=format, prune=prune)
        for format in FORMATS
        for prune in (False, True)
    ]
    script = Path(__file__).with_name("run_in_comfyui.py")
    output = tmp_path / "results"
    subprocess.run([COMFY_PYTHON, script, DATA / "h3_tiny_io.safetensors", output, *paths], cwd=COMFY_ROOT, check=True)
    for path in paths:
        model = h3q.load_transformer(path, device="cpu", dtype=torch.float32)
        limit = 1e-3 if path.stem.startswith(("int8", "w4a8")) else 1e-5  # a last bit can flip an activation's code
        assert golden_error(model, path.stem, "t2va", "f32", load_file(output)) < limit, path.stem


@pytest.mark.parametrize("format", FORMATS)
def test_validate_asks_comfyui(quantized, format):
    result = h3q.validate(quantized(format), comfy_root=COMFY_ROOT, comfy_python=COMFY_PYTHON)
    assert result.errors == []
    assert result.checks["native_cpu_strict_load"] == {"status": "passed", "missing_keys": [], "unexpected_keys": []}
    assert result.checks["detected_config"]["num_attention_heads"] == 4


def test_omniref_loads_or_comfyui_is_called_too_old(tmp_path):
    path = h3q.quantize(DATA / "h3_tiny_omniref.safetensors", tmp_path / "omniref.safetensors")
    errors = h3q.validate(path, comfy_root=COMFY_ROOT, comfy_python=COMFY_PYTHON).errors
    knows_banks = "pdd_steps" in (Path(COMFY_ROOT) / "comfy" / "model_detection.py").read_text()
    if knows_banks:
        assert errors == []
    else:
        assert len(errors) == 1
        assert "too old" in errors[0]
