"""A run's latents on disk: after each step, for ``--resume``, and when finished, for ``h3q decode``.

The file is safetensors. ``video`` and ``audio`` are the latents, and an unfinished run adds its sampler's state. The
metadata key ``h3q_latents`` holds JSON: the version, ``steps_done``, the run's ``settings`` and, from version 2, a
``checksum`` of all the rest.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from h3q import spec
from h3q.checkpoint.io.container import parse_object, read_file
from h3q.checkpoint.io.stored import Stored, bytes_of
from h3q.errors import H3QError
from h3q.outputs import atomic_write
from h3q.sampling.latents import AUDIO_CHANNELS, Latents
from h3q.sampling.samplers import SamplerState

KEY = "h3q_latents"
VERSION = 2
SUFFIX = ".latents.safetensors"

Settings = dict[str, Any]  # JSON: everything that a clip's bits depend on

_MAX_CHANNELS = 4096
_HEADER_START_BYTES = 4096


class SavedRun(NamedTuple):
    """What a latents file holds."""

    latents: Latents
    settings: Settings
    state: SamplerState


def latents_path(clip: Path) -> Path:
    """Return where the latents of a clip are saved."""
    return clip.with_suffix(SUFFIX)


def is_latents_file(path: Path) -> bool:
    """Return whether h3q wrote a file as latents, even if it has been damaged since."""
    with path.open("rb") as file:
        return f'"{KEY}"'.encode() in file.read(_HEADER_START_BYTES)


def save_latents(path: Path, state: SamplerState, settings: Settings) -> None:
    """Write a run's state, which must be on the CPU."""
    tensors = {"video": state.latents.video, "audio": state.latents.audio}
    if state.steps_done < settings["steps"]:
        if state.rng_state is not None:
            tensors["rng_state"] = state.rng_state
        if state.last_denoised:
            tensors["denoised_video"] = state.last_denoised.video
            tensors["denoised_audio"] = state.last_denoised.audio
    record = {"version": VERSION, "steps_done": state.steps_done, "settings": settings}
    record["checksum"] = _checksum(record, tensors)
    with atomic_write(path, force=True) as partial:
        partial.write_bytes(save(tensors, {KEY: json.dumps(record)}))


def load_latents(path: Path) -> SavedRun:
    """Read and check a latents file of any version."""
    file = read_file(path)
    try:
        record = parse_object(file.metadata[KEY])
        if record["version"] > VERSION:
            raise H3QError(f"{path} was written by a newer h3q. Upgrade h3q to open it.")
        _check_layout(record, file.tensors)
    except H3QError:
        raise
    except (KeyError, ValueError, TypeError):
        raise H3QError(f"{path} is not a latents file from h3q, or is damaged. Give a *{SUFFIX} file.") from None
    tensors = {name: tensor.load() for name, tensor in file.tensors.items()}
    has_checksum = record["version"] >= 2 or "checksum" in record
    if has_checksum and record.get("checksum") != _checksum(record, tensors):
        raise H3QError(f"{path} is damaged: these latents don't match their checksum. Generate them again.")

    latents = Latents(tensors["video"], tensors["audio"])
    last_denoised = None
    if "denoised_video" in tensors:
        last_denoised = Latents(tensors["denoised_video"], tensors["denoised_audio"])
    state = SamplerState(latents, record["steps_done"], tensors.get("rng_state"), last_denoised)
    return SavedRun(latents, record["settings"], state)


def _check_layout(record: dict[str, Any], tensors: Mapping[str, Stored]) -> None:
    """Raise KeyError, ValueError or TypeError unless the tensors are those of the record's clip."""
    frames = record["settings"]["frames"]
    steps = record["settings"]["steps"]
    done = record["steps_done"]
    if not all(type(number) is int for number in (frames, steps, done)):
        raise TypeError
    if not (0 < done <= steps and 0 < frames <= spec.MAX_FRAMES and frames == spec.round_frames_up(frames)):
        raise ValueError

    _, video_channels, _, height, width = tensors["video"].shape
    _, audio_channels, _ = tensors["audio"].shape
    if not all(0 < side <= spec.MAX_SIDE // spec.PIXELS_PER_LATENT for side in (height, width)):
        raise ValueError
    if not all(0 < channels <= _MAX_CHANNELS for channels in (video_channels, audio_channels)):
        raise ValueError

    latent_frames, audio_length = spec.latent_lengths(frames)
    video = "F32", (1, video_channels, latent_frames, height, width)
    audio = "F32", (AUDIO_CHANNELS, audio_channels, audio_length)
    expected: dict[str, tuple[str, tuple[int, ...]]] = {"video": video, "audio": audio}
    if "denoised_video" in tensors:
        expected |= {"denoised_video": video, "denoised_audio": audio}
    if "rng_state" in tensors:
        expected["rng_state"] = "U8", tuple(torch.Generator().get_state().shape)
    if {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()} != expected:
        raise ValueError


def _checksum(record: dict[str, Any], tensors: Mapping[str, Tensor]) -> str:
    fields = {name: value for name, value in record.items() if name != "checksum"}
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(f"{name}{list(tensors[name].shape)}".encode())
        digest.update(bytes_of(tensors[name]))
    return digest.hexdigest()
