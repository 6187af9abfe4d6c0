"""Loading the transformer's blocks from a cold file, beside dd reading the same bytes past the page cache. Linux only.

python benchmarks/loading.py FOLDER

FOLDER comes from full_size.py.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from h3q.checkpoint.source import open_checkpoint
from h3q.loading.dit_loader import DitLoader
from h3q.runtime.offload import LayerOffloader, Placement

BLOCKS = 16


def uncache(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(name, path, size, load):
    uncache(path)
    start = time.perf_counter()
    loaded = load()
    torch.cuda.synchronize()
    print(f"{name:<22}{size / (time.perf_counter() - start) / 1e9:5.2f} GB/s")
    return loaded


def main(folder):
    path, device = folder / "transformer.safetensors", torch.zeros(1, device="cuda").device
    loader = DitLoader.plan(open_checkpoint(path))
    units = [loader.block(f"blocks.{i}", device) for i in range(BLOCKS)]
    size = sum(unit.stored_bytes for unit in units)
    command = ["dd", f"if={path}", "of=/dev/null", "bs=64M", f"count={size >> 26}", "iflag=direct", "status=none"]
    report("dd", path, size >> 26 << 26, lambda: subprocess.run(command, check=True))
    report("to the GPU", path, size, lambda: LayerOffloader(units, device, Placement(BLOCKS)))
    report("to pinned memory", path, size, lambda: LayerOffloader(units, device, Placement(0, BLOCKS)))
    report("streamed through", path, size, lambda: list(LayerOffloader(units, device, Placement())))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
