"""Time and peak memory of `h3q quantize` on real-width random blocks, beside convert-to-quant. Linux and macOS.

python benchmarks/quantize_speed.py FOLDER [--blocks 1] [--device cpu] [--peer PATH_TO_CONVERT_TO_QUANT]
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

PEER_FLAGS = {
    "int8": ["--int8", "--scaling_mode", "row", "--convrot"],
    "fp8": [],
    "nvfp4": ["--nvfp4"],
}


def write_source(path, blocks):
    """A real-width block with its gate is 0.85 GB, and the rest of this pruned model 0.06 GB."""
    import torch

    from h3q.checkpoint.architecture import Architecture
    from h3q.checkpoint.io.container import writing_safetensors
    from h3q.checkpoint.io.stored import bytes_of
    from h3q.checkpoint.synthetic import random_checkpoint

    pruned = {"adaln_curve_grid": 1025, "time_embed_dim": 8}
    tensors = random_checkpoint(Architecture(blocks, 0, gate_compress=True, **pruned)).tensors
    with writing_safetensors(path, tensors, {}) as append:
        for name, tensor in tensors.items():
            append(name, bytes_of(tensor.load("cuda" if torch.cuda.is_available() else "cpu")))


def measure(label, command, output):
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    outcome = "failed" if status or not output.exists() else f"{time.perf_counter() - start:6.1f} s {peak:6.2f} GB peak"
    print(f"{label:<26}{outcome}", flush=True)
    output.unlink(missing_ok=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--formats", nargs="+", default=["int8", "fp8", "nvfp4", "w4a8"])
    parser.add_argument("--peer")
    args = parser.parse_args()
    source, output = args.folder / f"source_{args.blocks}.safetensors", args.folder / "output.safetensors"
    if not source.exists():  # in another process, since a child inherits its parent's peak
        args.folder.mkdir(parents=True, exist_ok=True)
        (writer := multiprocessing.Process(target=write_source, args=(source, args.blocks))).start()
        writer.join()
    print(f"{source.stat().st_size / 1e9:.2f} GB on {args.device}, {os.cpu_count()} cores")
    for name in args.formats:
        ours = [sys.executable, "-m", "h3q", "quantize", source, output, "--format", name, "--device", args.device]
        measure(f"h3q {name}", ours, output)
        if args.peer and name in PEER_FLAGS:
            layers = ["--exclude-layers", r"^(?!blocks\.\d+\.(attn|mlp)\.)"]
            theirs = [args.peer, "-i", source, "-o", output, "--simple", "--comfy_quant", *layers, *PEER_FLAGS[name]]
            measure(f"convert-to-quant {name}", theirs, output)


if __name__ == "__main__":
    main()
