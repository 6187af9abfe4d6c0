"""Asking a ComfyUI installation, in a subprocess, whether it detects and loads a file."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from h3q.checkpoint.inventory import Finding
from h3q.checkpoint.io.stored import DTYPES, is_file
from h3q.checkpoint.source import Checkpoint
from h3q.errors import listing

_NAME = "ComfyUI"
_SECONDS = 3600
_PYTHONS = (
    *(f"{venv}/{python}" for venv in (".venv", "venv") for python in ("bin/python", "Scripts/python.exe")),
    "../python_embeded/python.exe",  # the portable Windows build
)


@dataclass
class ComfyCheck:
    """What ComfyUI made of a file."""

    load: dict[str, Any]  # the receipt's native_cpu_strict_load
    detected: dict[str, Any] | None = None
    findings: list[Finding] = field(default_factory=list)


def check_in_comfyui(checkpoint: Checkpoint, root: Path, python: Path | None) -> ComfyCheck:
    """Have ComfyUI detect and load a file. A check that could not run is a finding too."""
    if checkpoint.container.gguf or checkpoint.container.sharded:
        return _not_passed("unavailable", "can't be asked about GGUF or shards, which it doesn't load by itself")
    if not is_file(root / "comfy" / "model_detection.py"):
        return _not_passed("unavailable", f"is not in {root}; give the folder that holds its main.py")
    root = root.resolve()
    python = python or next((root / name for name in _PYTHONS if is_file(root / name)), Path(sys.executable))
    answer = _ask(checkpoint, root, python.absolute())

    detected = answer.get("detected")
    if "lacks" in answer:
        return _not_passed("unavailable", f"is too old: {root} predates {answer['lacks']}; update it", detected)
    if "error" in answer:
        cause = " ".join(answer["error"].split())[:300]
        if answer.get("started"):
            return _not_passed("failed", f"failed to load it ({cause})", detected)
        return _not_passed("unavailable", f"could not start under {python} ({cause}); name its own with --comfy-python")
    if not detected:
        return _not_passed("failed", "doesn't recognise the file")
    return _judge_load(checkpoint, answer)


def _judge_load(checkpoint: Checkpoint, answer: dict[str, Any]) -> ComfyCheck:
    """Check that ComfyUI built the right model, and found a place for every tensor."""
    detected = {"gate_compress": False} | answer["detected"]
    problems = []
    for name, expected in checkpoint.architecture.detected().items():
        if detected.get(name) != expected:
            problems.append(f"detects {name} as {detected.get(name)}, not {expected}")
    unused = {name.removeprefix(checkpoint.prefix) for name in checkpoint.unused}
    keys = {
        "missing_keys": answer["missing_keys"],
        "unexpected_keys": [name for name in answer["unexpected_keys"] if name not in unused],
    }
    problems += [f"finds {kind.replace('_', ' ')}: {listing(names)}" for kind, names in keys.items() if names]
    load = {"status": "failed" if problems else "passed"} | keys
    return ComfyCheck(load, answer["detected"], [Finding(_NAME, problem) for problem in problems])


def _not_passed(status: str, problem: str, detected: dict[str, Any] | None = None) -> ComfyCheck:
    return ComfyCheck({"status": status, "error": f"{_NAME} {problem}"}, detected, [Finding(_NAME, problem)])


def _ask(checkpoint: Checkpoint, root: Path, python: Path) -> dict[str, Any]:
    """Run ``comfy_probe.py`` under ComfyUI's Python, and return its answer."""
    with tempfile.TemporaryDirectory() as scratch:
        answer_file = Path(scratch) / "answer.json"
        request = {
            "path": str(checkpoint.files[0].resolve()),
            "tensors": {
                name: (DTYPES[tensor.dtype].torch_name, tensor.shape, tensor.spans[0].offset, tensor.nbytes)
                for name, tensor in checkpoint.container.tensors.items()
            },
            "metadata": checkpoint.container.metadata,
            "expected": checkpoint.architecture.detected(),
            "answer": str(answer_file),
        }
        command = [str(python), "-B", str(Path(__file__).with_name("comfy_probe.py"))]
        try:
            run = subprocess.run(
                command, input=json.dumps(request).encode(), cwd=root, capture_output=True, timeout=_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return {"error": str(error)}
        if not answer_file.exists():
            return {"error": f"exit status {run.returncode}: {run.stderr.decode(errors='replace')[-200:]}"}
        answer: dict[str, Any] = json.loads(answer_file.read_bytes())
        return answer
