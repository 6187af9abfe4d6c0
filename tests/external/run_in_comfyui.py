"""Run by ComfyUI's Python, in its folder: load checkpoints as its loader node does, and save one prediction of each."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path.cwd()))
import comfy.cli_args

comfy.cli_args.args.cpu = True
import comfy.sd  # noqa: E402

inputs, output, *checkpoints = sys.argv[1:]
io, results = load_file(inputs), {}
for path in checkpoints:
    model = comfy.sd.load_diffusion_model(path, model_options={"dtype": torch.float32}).model.diffusion_model
    with torch.no_grad():
        video, audio = model([io["in.video"], io["in.audio"]], 1000 * io["in.t2va.sigma"][None], io["in.text"])
    results |= {
        f"out.{Path(path).stem}.t2va.f32.{name}": t.contiguous() for name, t in (("video", video), ("audio", audio))
    }
save_file(results, output)
