"""Runs test_kernels.py in Triton's interpreter, which must be switched on before Triton is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="test_kernels.py runs on the GPU")
def test_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    tests = Path(__file__).with_name("test_kernels.py")
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", str(tests)]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:]
    summary = run.stdout.splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary
    assert "deselected" not in summary
