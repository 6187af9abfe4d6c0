"""A whole run under a hard allocator cap: each stage's time, and its planned and measured peaks.

python benchmarks/whole_run.py FOLDER --max-vram 6 [--max-ram 12] [--cold]

FOLDER comes from full_size.py. The time of a step is what a longer run adds.
"""

import argparse
import os
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # as the command does

import psutil
import torch

import h3q
from h3q.report import Report

GIB = 2**30


def watch_stages(peaks):
    stage, process, rss = Report.stage, psutil.Process(), []

    def sample():
        while True:
            rss.append(process.memory_info().rss)
            time.sleep(0.05)

    @contextmanager
    def watched(report, name):
        torch.cuda.reset_peak_memory_stats()
        rss[:] = [process.memory_info().rss]
        with stage(report, name):
            yield
        peaks[name] = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), max(rss)

    Report.stage = watched
    threading.Thread(target=sample, daemon=True).start()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--max-vram", type=float, required=True)
    parser.add_argument("--max-ram", type=float)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache first")
    args, peaks = parser.parse_args(), {}
    files = {name: args.folder / f"{name}.safetensors" for name in ("transformer", "llm", "vae", "audio_vae")}
    for path in files.values() if args.cold else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    torch.cuda.set_per_process_memory_fraction(args.max_vram * GIB / torch.cuda.mem_get_info()[1])
    watch_stages(peaks)
    files["diffusion_model"] = files.pop("transformer")
    with tempfile.TemporaryDirectory() as out:
        limits = {"max_vram": args.max_vram, "max_ram": args.max_ram}
        clip = h3q.generate("A fox. " * 70, f"{out}/clip.mp4", model=args.folder, steps=args.steps, **files, **limits)
    planned = {stage.name: stage.peak for stage in clip.plan.stages}
    print(torch.cuda.get_device_name(), "| GiB: VRAM planned, allocated, reserved; RAM planned, measured")
    for name, (allocated, reserved, ram) in peaks.items():
        plan = planned.get(name, planned["denoising"])
        sizes = "".join(f"{size / GIB:7.2f}" for size in (plan.vram, allocated, reserved, plan.ram, ram))
        print(f"{name:<13}{clip.seconds[name]:7.1f} s{sizes}")
    print("checksum of the latents:", clip.latents.video.double().sum().item())


if __name__ == "__main__":
    main()
