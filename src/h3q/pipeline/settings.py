"""The record of everything that a clip's bits depend on. It is saved with the latents and in the clip's comment.

It names no folder, since clips are shared.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict

import torch

from h3q import __version__
from h3q.checkpoint.io.container import parse_object
from h3q.digests import short_digest
from h3q.errors import H3QError
from h3q.kernels.backend import backend_for
from h3q.media.clip_formats import ClipFormat
from h3q.models.component import Component
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.text_input import PromptTokens
from h3q.pipeline.fingerprints import fingerprint, modification_times
from h3q.pipeline.inputs import Inputs
from h3q.pipeline.latents import Settings
from h3q.pipeline.model_cache import ModelCache
from h3q.pipeline.opening import Models
from h3q.pipeline.request import Request
from h3q.pipeline.reuse import record_of
from h3q.runtime.distributed import ParallelGroup

_MAY_DIFFER_BY_RANK = ("kernels", "model_file_time")
_NOT_COMPARED = ("command", "options", "files", "shot_list")  # how the clip was asked for, which changes no bit


def versions() -> str:
    """Return the versions of the code that a clip's bits depend on most."""
    return f"h3q {__version__}, torch {torch.__version__}"


def run_settings(inputs: Inputs, models: Models, execution: ExecutionConfig, cache: ModelCache) -> Settings:
    """Return what all the clips of a call share."""
    media, sources = inputs.media, inputs.sources
    loader = models.loader
    checkpoint = loader.checkpoint
    encoders = models.vaes if media.digests or sources.encodes_audio or sources.encodes_video else ()
    upscaler_files = models.upscaler.files if models.upscaler and inputs.call.upscaling else []
    control_files = loader.controlnet.specs.checkpoint.files if loader.controlnet else []
    files = [*checkpoint.files, *models.text_encoder.files, *upscaler_files, *control_files]
    files += [file for vae in encoders for file in vae.files]
    files += [file for lora in loader.loras for file in lora.files]
    control = f"{fingerprint(control_files)}, strength {inputs.call.control_strength}"
    return {
        "task": media.task,
        "control_net": control if control_files else None,
        "upscaler": fingerprint(upscaler_files) if upscaler_files else None,
        "transformer": f"{fingerprint(checkpoint.files)}, {checkpoint.qkv_order} QKV order, {loader.describe()}",
        "text_encoder": fingerprint(models.text_encoder.files),
        "vaes": [fingerprint(vae.files) for vae in encoders],
        "loras": [f"{fingerprint(lora.files)}, {lora.describe()}" for lora in loader.loras],
        "media": list(media.digests),
        "source": sources.digests(),
        "shown_until": sources.assembly.written.stop,
        "keeps_originals": sources.assembly.footage is not None or sources.assembly.keeps_track,
        "attention": execution.describe(),
        "dtype": str(loader.dtype),
        "kernels": backend_for(cache.device).description,
        "model_file_time": modification_times(files),
        **record_of(inputs.call, [models], cache.config),
    }


def clip_settings(request: Request, tokens: PromptTokens, shared: Settings) -> Settings:
    """Return one clip's settings as they read back from JSON, those that best explain a difference first."""
    first = {"versions": versions(), "prompt": request.prompt}
    settings = first | asdict(request) | shared | {"prompt_tokens": tokens.digest}
    return parse_object(json.dumps(settings))


def with_decoders(settings: Settings, vaes: Sequence[Component], clip_format: ClipFormat | None = None) -> Settings:
    """Add what a written clip or image depends on beyond its latents."""
    files = [file for vae in vaes for file in vae.files]
    crf = clip_format.video.crf if clip_format and clip_format.video else None
    return settings | {"decoders": f"{fingerprint(files)}, {modification_times(files)}", "crf": crf}


def digest(settings: Settings) -> str:
    """Return a hash of the settings that a clip's bits depend on."""
    compared = {name: value for name, value in settings.items() if name not in _NOT_COMPARED}
    return short_digest(json.dumps(compared, sort_keys=True))


def first_difference(wanted: Settings, saved: Settings) -> str | None:
    """Return the name, in words, of the first setting that was saved with another value."""
    for name, value in wanted.items():
        if name not in _NOT_COMPARED and saved.get(name) != value:
            return name.replace("_", " ")
    return None


def check_ranks_agree(ranks: ParallelGroup, settings: list[Settings]) -> None:
    """Refuse to go on unless this rank has rank 0's clips, files and options. Their cards may differ."""
    comparable = [{name: each[name] for name in each if name not in _MAY_DIFFER_BY_RANK} for each in settings]
    main = ranks.broadcast_from_main(lambda: comparable)
    differences = ["number of clips"] if len(main) != len(comparable) else map(first_difference, comparable, main)
    difference = next(filter(None, differences), None)
    if difference:
        raise H3QError(f"it has another {difference} than rank 0. Give every rank the same files and command.")
