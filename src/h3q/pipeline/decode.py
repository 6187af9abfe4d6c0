"""From finished latents to an mp4: the last stage of ``generate``, and all of ``h3q decode``."""

import json
from collections import deque
from pathlib import Path
from typing import Any

import torch

from h3q.checkpoint.kinds import AUDIO, VIDEO
from h3q.config import ModelConfig
from h3q.console import ConsoleReporter
from h3q.errors import H3QError
from h3q.kernels.backend import pick_device
from h3q.loading.components import open_vaes
from h3q.loading.paths import download_components
from h3q.media.write import write_mp4
from h3q.models import video_decoder
from h3q.models.component import Component
from h3q.models.vae import decode_audio
from h3q.outputs import atomic_write, check_output
from h3q.paths import PathLike, user_path
from h3q.pipeline.latents import Latents, load_latents
from h3q.pipeline.planner import Decoding, Planner
from h3q.pipeline.turns import turn
from h3q.runtime.distributed import ParallelGroup
from h3q.runtime.memory import available_memory
from h3q.runtime.offload import LayerOffloader


def check_clip_path(path: Path, *, force: bool) -> None:
    if path.suffix.lower() != ".mp4":
        raise H3QError(f"{path} doesn't end in .mp4, the only format that h3q writes. Change its name.")
    check_output(path, force=force)


class Decoder:
    """Holds the video decoder's blocks, once the first clip has loaded them."""

    def __init__(
        self, video_vae: Component, audio_vae: Component, device: torch.device, decoding: Decoding, ranks: ParallelGroup
    ) -> None:
        self.video_vae, self.audio_vae, self.device, self.decoding = video_vae, audio_vae, device, decoding
        self.ranks = ranks
        self._blocks: LayerOffloader[video_decoder.DecoderBlock] | None = None

    def write(self, path: Path, latents: Latents, settings: dict[str, Any], *, force: bool) -> None:
        sound = decode_audio(self.audio_vae, latents.audio, self.device) if self.ranks.is_main else None
        if self._blocks is None:
            self._blocks = LayerOffloader(video_decoder.block_specs(self.video_vae), self.device, self.decoding.blocks)
        frames, ratio = settings["frames"], self.video_vae.model.spatial_compression_ratio
        runs = video_decoder.decode_video(
            self.video_vae, self._blocks, latents.video, frames, self.decoding.tiles_at_once, self.ranks
        )
        if sound is None:
            deque(runs, maxlen=0)
            return
        shape = frames, ratio * latents.video.shape[3], ratio * latents.video.shape[4]
        with atomic_write(path, force=force) as partial:
            write_mp4(partial, runs, shape, sound, self.audio_vae.model.config.sampling_rate, json.dumps(settings))


def decode(
    latents: PathLike,
    output: PathLike,
    *,
    model: PathLike | None = None,
    vae: PathLike | None = None,
    audio_vae: PathLike | None = None,
    comfy_models: PathLike | None = None,
    max_vram: float | None = None,
    max_ram: float | None = None,
    offload_to_cpu: bool = False,
    device: str | torch.device | None = None,
    force: bool = False,
    progress: bool = True,
) -> Path:
    """Finish a run from its saved latents, which are left in place. The options are those of ``Pipeline``."""
    path, output, report = Path(latents).expanduser(), Path(output).expanduser(), ConsoleReporter(progress)
    saved, settings = load_latents(path)
    if saved.steps_done < settings["steps"]:
        raise H3QError(
            f"{path} is from step {saved.steps_done} of {settings['steps']}. Repeat its command with --resume."
        )
    check_clip_path(output, force=force)
    device = pick_device(device)
    files = (user_path(file) if file else None for file in (None, None, None, vae, audio_vae, comfy_models))
    config = ModelConfig(model, *files)  # type: ignore
    video, audio = open_vaes(download_components(config, (VIDEO, AUDIO), "t2va", lambda *_: None), config, device)
    for part, rows in ((video, saved.video), (audio, saved.audio)):
        if rows.shape[1] != part.model.config.latent_channels or not rows.isfinite().all():
            raise H3QError(f"{path} is damaged, or was not made for {part.path}. Use the VAEs of the same model.")
    planner = Planner(device, available_memory(device, max_vram, max_ram), offload_to_cpu, video, audio)
    height, width = (side * video.model.spatial_compression_ratio for side in saved.video.shape[3:])
    decoding, stage, _ = planner.decoding(width, height, settings["frames"])
    if planner.overflow([stage]):
        raise planner.refusal(stage, ", or decode with --device cpu")
    with turn(report, "decoding", device):
        Decoder(video, audio, device, decoding, ParallelGroup()).write(output, saved, settings, force=force)
    report.say(f"wrote {output}")
    return output
