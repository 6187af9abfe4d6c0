"""Requests whose latents were saved by h3q 0.1.0, and a miniature whose weights no library's release can change."""

import json
import shutil
import zlib

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

EXACT = {"quantize": "none", "dtype": torch.float32, "device": "cpu", "progress": False}
CASES = {
    "text": {"steps": None},
    "sigmas": {"sigmas": [1, 0.9, 0.6, 0], "steps": None, "flow_shift": 6.0},
    "keyframes": {"init_img": "first.png", "end_img": "last.png"},
    "reference": {"ref_images": ["square.png"], "steps": 1},
}


def _seeded(name, shape, deviation):
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(0, deviation, shape)
    return torch.from_numpy(np.asarray(values, np.float32))


def build_fixed_model(miniature, folder):
    """Copy the miniature with every weight drawn from its name, and a video VAE quick enough for 2048 pixels."""
    from diffusers import AutoencoderKLMiniMaxH3

    shutil.copytree(miniature, folder)
    config = json.loads((folder / "vae" / "config.json").read_text())
    config |= {"block_out_channels": [4], "layers_per_block": 0, "norm_num_groups": 1}
    config |= {key: [int(np.prod(config[key]))] for key in config if key.endswith("downsample_factors")}
    AutoencoderKLMiniMaxH3.from_config(config).save_pretrained(folder / "vae")
    for path in folder.glob("*/*.safetensors"):
        if path.parent.name != "audio_vae":
            tensors = {}
            for name, old in load_file(path).items():
                deviation = old[0].numel() ** -0.5 if old.ndim > 1 else 0.1
                mean = 1 if old.ndim == 1 and "norm" in name and name.endswith("weight") else 0
                tensors[name] = mean + _seeded(f"{path.parent.name}/{name}", old.shape, deviation)
            save_file(tensors, path, {"format": "pt"})
    for name, size in {"first.png": (45, 77), "last.png": (60, 50), "square.png": (40, 40)}.items():
        pixels = np.random.default_rng(size).integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / name)
    return folder


def options_for(case, model):
    """Return the keywords of ``generate`` for a case, which 0.1.0 also takes."""
    options = {"model": model, "width": 64, "height": 32, "video_frames": 5, "seed": 7, "steps": 2} | CASES[case]
    for name in options.keys() & {"init_img", "end_img"}:
        options[name] = model / options[name]
    options["ref_images"] = [model / name for name in options.get("ref_images", [])]
    return options | EXACT
