"""Helpers for tests that generate clips."""

import json
from contextlib import closing

import av
import torch

import h3q

SMALL = {"width": 64, "height": 32, "video_frames": 5, "steps": 3}
SMALL_FLAGS = "-W", 64, "-H", 32, "--video-frames", 5, "--steps", 3


def same_latents(a, b):
    return torch.equal(a.latents.video, b.latents.video) and torch.equal(a.latents.audio, b.latents.audio)


def stop_after(step, events):
    """Read a stream until a step is done, then close it."""
    with closing(events):
        for event in events:
            if isinstance(event, h3q.StepDone) and event.step == step:
                return
    raise AssertionError(f"there was no step {step}")


def steps_and_clip(events):
    """Read a stream of one clip to its end."""
    events = list(events)
    return [event.step for event in events if isinstance(event, h3q.StepDone)], events[-1].clip


def comment_of(path):
    with av.open(path) as clip:
        return json.loads(clip.metadata["comment"])


def count_calls(monkeypatch, owner, name):
    """Return a list that gets the arguments of each call of a function."""
    calls = []
    real = getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(args)
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


def write_lora(path, seed=0):
    """Write a LoRA for one layer of the miniature."""
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(seed)
    down = torch.randn(4, 512, generator=generator) / 8
    up = torch.randn(256, 4, generator=generator) / 8
    save_file({"blocks.0.mlp.fc2.lora_A.weight": down, "blocks.0.mlp.fc2.lora_B.weight": up}, path)
    return path
