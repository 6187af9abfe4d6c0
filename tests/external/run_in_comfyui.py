"""Load checkpoints as ComfyUI's loader node does, and save one prediction of each.

Run it with ComfyUI's Python, in ComfyUI's folder: run_in_comfyui.py INPUTS OUTPUT CHECKPOINT...
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path.cwd()))
import comfy.cli_args

comfy.cli_args.args.cpu = True
import comfy.sd  # noqa: E402

inputs_path, output_path, *checkpoints = sys.argv[1:]
inputs = load_file(inputs_path)
latents = [inputs["in.video"], inputs["in.audio"]]
timestep = 1000 * inputs["in.t2va.sigma"][None]

results = {}
for path in checkpoints:
    patcher = comfy.sd.load_diffusion_model(path, model_options={"dtype": torch.float32})
    with torch.no_grad():
        video, audio = patcher.model.diffusion_model(latents, timestep, inputs["in.text"])
    prefix = f"out.{Path(path).stem}.t2va.f32"
    results[f"{prefix}.video"] = video.contiguous()
    results[f"{prefix}.audio"] = audio.contiguous()
save_file(results, output_path)
