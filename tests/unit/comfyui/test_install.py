"""What a clone in ComfyUI's custom_nodes needs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[3]
# The package's dependencies that neither ComfyUI's requirements nor the node's bring.
ABSENT = ("accelerate", "diffusers", "pillow_heif", "typer", "triton")
SCRIPT = """
import pkgutil, runpy, sys
from importlib import import_module
from unittest.mock import MagicMock

root, model, *absent = sys.argv[1:]
sys.modules.update(dict.fromkeys(absent))
print(*runpy.run_path(f"{root}/__init__.py")["NODE_DISPLAY_NAME_MAPPINGS"].values())
assert "comfy" not in sys.modules and "transformers" not in sys.modules

parts = "ldm ldm.minimax ldm.minimax.model model_management model_prefetch ops patcher_extension quant_ops".split()
sys.modules.update({name: MagicMock() for name in ["comfy", *(f"comfy.{part}" for part in parts)]})
for module in pkgutil.iter_modules([f"{root}/src/h3q/comfyui"]):
    import_module(f"h3q.comfyui.{module.name}")
print(import_module("h3q").validate(model, src=model, progress=False).lines()[-1])
"""


def test_the_requirements_name_neither_torch_nor_triton():
    lines = (REPOSITORY / "requirements.txt").read_text().splitlines()
    assert [re.match(r"[\w-]+", line)[0] for line in lines if not line.startswith("#")] == ["gguf", "rich"]


@pytest.mark.slow
def test_the_nodes_need_nothing_else(native_file):
    command = [sys.executable, "-c", SCRIPT, REPOSITORY, native_file, *ABSENT]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("h3q h3q validate\n")
