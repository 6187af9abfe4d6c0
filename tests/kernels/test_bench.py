"""``h3q bench --rtx``, and the formats suite's added error."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from h3q.bench import peers, suites
from h3q.bench.rtx import rtx_environment
from h3q.bench.workload import Workload
from h3q.checkpoint.architecture import Architecture


def test_rtx_runs_the_same_command_in_a_process_of_its_own(cli, monkeypatch, tmp_path):
    started = SimpleNamespace()

    def run(command, env, check):
        started.command = command
        started.environment = env
        return SimpleNamespace(returncode=3)

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    status, _, _ = cli("bench", "--rtx", "--only", "sparse", "--only", "block", "--json", "a b.json", "--force")
    assert status == 3
    expected = ["-m", "h3q", "bench", "--rounds=5", "--json=a b.json", "--only=sparse", "--only=block", "--force"]
    assert started.command[1:] == expected
    assert (started.environment["H3Q_KERNELS"], started.environment["DISABLE_MMA_V3"]) == ("portable", "1")
    assert Path(started.environment["TRITON_CACHE_DIR"]).parent == tmp_path


def test_the_rtx_cache_follows_tritons_home():
    assert Path(rtx_environment({"TRITON_HOME": "home"})["TRITON_CACHE_DIR"]).parent == Path("home/.triton/cache")


@pytest.mark.slow
def test_running_as_int8_adds_about_int8s_own_error(monkeypatch):
    monkeypatch.setattr(peers, "kitchen", lambda: None)
    small = Architecture(1, 1, 256, num_attention_heads=2, ffn_hidden_size=512, text_dim=32, time_embed_dim=16)
    (benchmark,) = suites.formats(Workload(small, 128, torch.device("cpu"), 1))
    results = {result.name: result for result in benchmark.results}
    for name in ("fp8", "nvfp4", "Q8_0", "Q4_0"):
        assert 0.7 < results[f"h3q {name}, run as INT8"].added_error / results["h3q int8"].error < 1.3
        assert results[f"h3q {name}"].added_error is None
