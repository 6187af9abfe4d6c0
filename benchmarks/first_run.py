"""What a first run spends on compiling, with an empty Triton cache, and what a new prompt length then costs.

python benchmarks/first_run.py
"""

import os
import tempfile
import time
from pathlib import Path

import torch

from h3q.bench.workload import Workload
from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.synthetic import random_checkpoint
from h3q.kernels.backend import backend_for, pick_device
from h3q.loading.dit_loader import DitLoader
from h3q.models.dit.execution import ExecutionConfig


def main():
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        arch = Architecture(num_layers=1)
        device = pick_device("cuda")

        def timed(label, work):
            start = time.perf_counter()
            before = len(list(Path(cache).rglob("*.cubin")))
            result = work()
            torch.cuda.synchronize()
            compiled = len(list(Path(cache).rglob("*.cubin"))) - before
            print(f"{label:<32}{time.perf_counter() - start:6.2f} s, {compiled} kernels compiled", flush=True)
            return result

        def step(tokens):
            inputs = Workload(arch, tokens, device, 1).step_inputs()
            model.prepare(inputs["timestep"])
            model(**inputs)

        timed("checking the essential kernels", lambda: backend_for(device))
        loader = DitLoader.plan(random_checkpoint(arch), quantize="int8")
        model = timed("loading a one-block model", lambda: loader.transformer(device, ExecutionConfig()))
        timed("first step", lambda: step(32700))
        timed("the same again", lambda: step(32700))
        timed("a new length", lambda: step(32768))
        model.execution = ExecutionConfig(attention="int8")
        timed("first step with INT8 attention", lambda: step(32700))
        timed("a new length", lambda: step(32768))


if __name__ == "__main__":
    main()
