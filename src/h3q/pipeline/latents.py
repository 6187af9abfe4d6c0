"""A run's latents on disk: after each step, for ``--resume``, and when finished, for ``h3q decode``."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from h3q.checkpoint.io.container import parse_object, read_file
from h3q.errors import H3QError
from h3q.outputs import atomic_write
from h3q.spec import MAX_FRAMES, MAX_SIDE, latent_lengths

KEY, VERSION = "h3q_latents", 1
SUFFIX = ".latents.safetensors"


@dataclass(frozen=True)
class Latents:
    video: Tensor  # [1, channels, latent frames, height / 16, width / 16], normalised
    audio: Tensor  # [2, channels, 40 a second], normalised
    steps_done: int


def latents_path(clip: Path) -> Path:
    return clip.with_suffix(SUFFIX)


def save_latents(path: Path, latents: Latents, settings: dict[str, Any]) -> None:
    record = json.dumps({"version": VERSION, "steps_done": latents.steps_done, "settings": settings})
    with atomic_write(path, force=True) as partial:
        partial.write_bytes(save({"video": latents.video, "audio": latents.audio}, {KEY: record}))


def load_latents(path: Path) -> tuple[Latents, dict[str, Any]]:
    """The latents, and the settings of the run that made them."""
    file = read_file(path)
    try:
        record = parse_object(file.metadata[KEY])
        if record["version"] > VERSION:
            raise H3QError(f"{path} was written by a newer h3q. Upgrade h3q to open it.")
        settings, done = record["settings"], record["steps_done"]
        video, audio = file.tensors["video"], file.tensors["audio"]
        frames, (_, _, latent_frames, height, width) = settings["frames"], video.shape
        sound = type(frames) is type(done) is int and 0 < done <= settings["steps"] and 0 < frames <= MAX_FRAMES
        video_length, audio_length = latent_lengths(frames) if sound else (0, 0)
        sound = sound and (video.shape[0], latent_frames, frames % 17) == (1, video_length, 5)
        sound = sound and (audio.shape[0], audio.shape[2:]) == (2, (audio_length,))
        if not (
            sound
            and video.dtype == audio.dtype == "F32"
            and 0 < min(height, width) <= max(height, width) <= MAX_SIDE // 16
        ):
            raise ValueError
    except H3QError:
        raise
    except (KeyError, ValueError, TypeError, IndexError):
        raise H3QError(f"{path} is not a latents file from h3q, or is damaged. Give a *{SUFFIX} file.") from None
    return Latents(video.load(), audio.load(), done), settings
