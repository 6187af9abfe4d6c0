"""Tiny models, and what ComfyUI computes from them."""

import os
from pathlib import Path

from safetensors.torch import load_file

from support.measures import error
from support.sources import DATA


def golden(name):
    """Return a golden model's file. One that isn't in the repository is in the folder that H3Q_GOLDEN names."""
    path = DATA / f"{name}.safetensors"
    return path if path.exists() else Path(os.environ["H3Q_GOLDEN"]) / path.name


def golden_error(model, name, case, mode, outputs=None):
    """Return the worse of the video and audio errors against ComfyUI's output."""
    io = load_file(DATA / "h3_tiny_io.safetensors") | (outputs or {})
    inputs = {key.rpartition(".")[2]: value for key, value in io.items() if key.startswith(f"packed.{case}.")}
    video, audio = model(**inputs, encoder_hidden_states=io["in.text"], return_dict=False)
    video = video[0, -12:].view(2, 2, 3, 24, 2, 2).permute(3, 0, 1, 4, 2, 5).reshape(1, 24, 2, 4, 6)
    audio = audio[0, -6:].view(2, 3, 32).permute(2, 0, 1)[None]
    prefix = f"out.{name}.{case}.{mode}"
    return max(error(-video, io[f"{prefix}.video"]), error(-audio, io[f"{prefix}.audio"]))
