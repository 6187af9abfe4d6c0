"""Asking a ComfyUI installation, in a subprocess, whether it detects and loads a file."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from h3q.checkpoint.inventory import Finding
from h3q.checkpoint.io.stored import DTYPES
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
    load: dict[str, Any]  # the receipt's native_cpu_strict_load
    detected: dict[str, Any] | None = None
    findings: list[Finding] = field(default_factory=list)


def check_in_comfyui(checkpoint: Checkpoint, root: Path, python: Path | None) -> ComfyCheck:
    """A check that could not run is a finding too."""
    if checkpoint.container.gguf or checkpoint.container.sharded:
        return _not_passed("unavailable", "can't be asked about GGUF or shards, which it doesn't load by itself")
    if not (root / "comfy" / "model_detection.py").is_file():
        return _not_passed("unavailable", f"is not in {root}; give the folder that holds its main.py")
    python = python or next((root / name for name in _PYTHONS if (root / name).exists()), Path(sys.executable))
    answer, expected = _ask(checkpoint, root, python.absolute()), checkpoint.architecture.detected()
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

    found = {"gate_compress": False} | detected
    problems = [f"detects {k} as {found.get(k)}, not {v}" for k, v in expected.items() if found.get(k) != v]
    keys = {kind: answer[kind] for kind in ("missing_keys", "unexpected_keys")}
    problems += [f"finds {kind.replace('_', ' ')}: {listing(names)}" for kind, names in keys.items() if names]
    load = {"status": "failed" if problems else "passed"} | keys
    return ComfyCheck(load, detected, [Finding(_NAME, problem) for problem in problems])


def _not_passed(status: str, problem: str, detected: dict[str, Any] | None = None) -> ComfyCheck:
    return ComfyCheck({"status": status, "error": f"{_NAME} {problem}"}, detected, [Finding(_NAME, problem)])


def _ask(checkpoint: Checkpoint, root: Path, python: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        answer_file = Path(scratch) / "answer.json"
        request = {
            "path": str(checkpoint.files[0].resolve()),
            "tensors": {
                name: (DTYPES[tensor.dtype].torch_name, tensor.shape, *tensor.spans[0][1:])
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
