"""A step of 32,700 tokens streamed under a hard 3 GiB cap, against the same step resident; and a LoRA's cost.

python benchmarks/streaming.py FOLDER

FOLDER comes from full_size.py.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # as the command does

import torch
from safetensors.torch import save_file

import h3q
from h3q.bench.suites import our_block
from h3q.bench.timing import race
from h3q.bench.workload import Workload
from h3q.checkpoint.source import open_checkpoint
from h3q.loading.dit_loader import DitLoader
from h3q.models.dit.execution import ExecutionConfig

GIB, TOKENS = 2**30, 32_700


def steps(path, work, **limits):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(
        min(1.0, limits.get("max_vram", 999) * GIB / torch.cuda.mem_get_info()[1])
    )
    start = time.perf_counter()
    model, inputs = h3q.load_transformer(path, tokens=TOKENS, **limits), work.step_inputs()
    loading, result = time.perf_counter() - start, model(**inputs)[0].cpu()
    step = race({"step": lambda: model(**inputs)}, work.device, 1)["step"]
    peak = torch.cuda.max_memory_reserved() / GIB
    print(f"{limits or 'resident'}: loading {loading:.1f} s, step {step.ms / 1000:.3f} s, peak {peak:.2f} GiB")
    torch.cuda.set_per_process_memory_fraction(1.0)
    return result


def lora_cost(checkpoint, work):
    factors = {}
    for name, (outputs, inputs) in checkpoint.architecture.linears().items():
        if name.startswith(("blocks.0.attn", "blocks.0.mlp")):
            factors[f"diffusion_model.{name}.lora_A.weight"] = torch.randn(128, inputs) * 0.01
            factors[f"diffusion_model.{name}.lora_B.weight"] = torch.randn(outputs, 128) * 0.01
    with tempfile.TemporaryDirectory() as folder:
        save_file(factors, lora := f"{folder}/lora.safetensors")
        plain, adapted = (
            DitLoader.plan(checkpoint, loras=loras).block("blocks.0", work.device).load(work.device)
            for loras in ([], [lora])
        )
    x, contenders = work.normal(TOKENS, checkpoint.architecture.hidden_size), {}
    for kind in ("exact", "int8"):
        for name, weights in (("plain", plain), ("rank 128", adapted)):
            block = our_block(work, weights, ExecutionConfig(attention=kind))
            contenders[f"{name}, {kind} attention"] = lambda block=block: block(x)
    for name, result in race(contenders, work.device, 3).items():
        print(f"one block, {name}: {result.ms:.1f} ms")


def main(folder):
    checkpoint = open_checkpoint(path := folder / "transformer.safetensors")
    work = Workload(checkpoint.architecture, TOKENS, torch.device("cuda"), 1)
    resident = steps(path, work)
    print(
        "same bits:", torch.equal(resident, steps(path, work, max_vram=3)), "finite:", resident.isfinite().all().item()
    )
    lora_cost(checkpoint, work)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
