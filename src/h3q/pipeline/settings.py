"""The settings that define a clip's bits beyond its request: worked out, recorded, compared and announced."""

from typing import Any

import torch

from h3q import __version__
from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.recipe import Recipe
from h3q.console import ConsoleReporter
from h3q.errors import H3QError
from h3q.kernels.backend import backend_for
from h3q.models.dit.execution import ExecutionConfig
from h3q.pipeline.jobs import fingerprint
from h3q.pipeline.model_cache import Models
from h3q.pipeline.request import Request
from h3q.runtime.distributed import ParallelGroup


def schedule_of(recipe: Recipe | None, arch: Architecture, flow_shift: float | None) -> dict[str, Any]:
    """The fields of a request that depend on the checkpoint."""
    if recipe is None:
        return {"flow_shift": flow_shift or arch.sigma_shift_video, "audio_shift": arch.sigma_shift_audio}
    return {name: getattr(recipe, name) for name in ("steps", "sigmas", "flow_shift", "audio_shift", "noise_scale")}


def shared_settings(models: Models, execution: ExecutionConfig, device: torch.device) -> dict[str, Any]:
    """Files are named without their folders, since this goes into the mp4."""
    loader, checkpoint = models.loader, models.loader.checkpoint
    encoders = () if models.task == "t2va" else (models.video_vae, models.audio_vae)
    return {
        "task": models.task,
        "transformer": f"{fingerprint(checkpoint.files)}, {checkpoint.layout}, {loader.describe()}",
        "text_encoder": fingerprint(models.encoder.files),
        "vaes": [fingerprint(part.files) for part in encoders],
        "loras": [f"{fingerprint([lora.path])}, {lora.describe()}" for lora in loader.loras],
        "attention": execution.describe(),
        "dtype": str(loader.dtype),
        "kernels": backend_for(device).description,
        "versions": f"h3q {__version__}, torch {torch.__version__}",
    }


def check_agreement(ranks: ParallelGroup, settings: dict[str, Any]) -> None:
    """Ranks may have different cards, but nothing else."""
    leaders = ranks.all_gather_object(settings)[0]
    if changed := [name for name in settings if name != "kernels" and settings[name] != leaders[name]]:
        raise H3QError(f"it has another {changed[0]} than rank 0. Give every rank the same files and command.")


def announce(
    report: ConsoleReporter, models: Models, request: Request, execution: ExecutionConfig, device: torch.device
) -> None:
    if backend_for(device).triton:  # the slow path announces itself
        report.say(f"kernels: {backend_for(device).description}")
    if note := models.loader.checkpoint.qkv_note:
        report.say(note)
    report.say(
        f"{models.task}: {request.width}x{request.height}, {request.frames} frames ({request.seconds:.2f} s), "
        f"{request.steps} steps, shifts {request.flow_shift:g} and {request.audio_shift:g}, "
        f"{models.loader.describe()}, {execution.describe()}"
    )
    if request.sigmas:
        report.say(f"sigmas: {', '.join(f'{sigma:.4g}' for sigma in request.sigmas)}")
