"""diffusers' pipeline blocks, driven one stage at a time so that components can take turns on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import MiniMaxH3Scheduler
from diffusers.modular_pipelines import SequentialPipelineBlocks
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ModularPipeline
from diffusers.modular_pipelines.minimax_h3.encoders import MiniMaxH3TextEncoderStep
from diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3 import MiniMaxH3CoreDenoiseStep
from torch import Tensor

from h3q.checkpoint.container import read_json
from h3q.errors import H3QError
from h3q.model.transformer import Transformer
from h3q.pipeline.component import reading
from h3q.pipeline.request import Request
from h3q.pipeline.text import TextEncoder


@dataclass(frozen=True)
class Latents:
    video: Tensor  # [1, channels, latent frames, height / 16, width / 16], normalised
    audio: Tensor  # [2, channels, 40 a second], normalised


class _Stage(MiniMaxH3ModularPipeline):  # type: ignore[misc]
    """diffusers' pipeline around some of its blocks, with any length allowed and the device stated."""

    min_duration, max_duration = 0.0, float("inf")
    text_encoder_layer = -1  # the encoder ends at the layer that H3 reads
    _execution_device = torch.device("cpu")


def _stage(blocks: dict[str, Any], device: torch.device, **components: Any) -> Any:
    stage = _Stage(SequentialPipelineBlocks.from_blocks_dict(blocks))
    stage._execution_device = device
    for name, component in components.items():
        setattr(stage, name, component)
    return stage


def open_scheduler(path: Path, shift: float) -> Any:
    config = read_json(path / "scheduler_config.json")
    with reading(path):
        return MiniMaxH3Scheduler.from_config(config | {"shift": shift})


def encode_prompt(encoder: TextEncoder, prompt: str, device: torch.device) -> dict[str, Tensor]:
    with encoder.on(device) as model:
        parts = {"text_encoder": model, "tokenizer": encoder.tokenizer, "processor": encoder.processor}
        stage = _stage({"text": MiniMaxH3TextEncoderStep()}, device, **parts)
        conditioning: dict[str, Tensor] = stage(prompt=prompt, output=["prompt_embeds", "text_token_tags"])
    if not conditioning["prompt_embeds"].isfinite().all():
        path = encoder.component.path
        raise H3QError(f"{path} gave NaN or infinity for the prompt, so it may be damaged. Download it again.")
    return conditioning


@torch.no_grad()
def denoise(
    transformer: Transformer,
    source: Path,
    request: Request,
    conditioning: dict[str, Tensor],
    components: dict[str, Any],
    advance: Callable[[float], None],
) -> Latents:
    """``components`` are the schedulers, and the VAEs for their dimensions. ``source`` is named if a step fails."""
    *before, (_, loop), (_, unpack) = MiniMaxH3CoreDenoiseStep().sub_blocks.items()
    stage = _stage(dict(before), transformer.device, transformer=transformer, **components)
    state = stage(
        text_token_tags=conditioning["text_token_tags"],
        width=request.width,
        height=request.height,
        num_frames=request.frames,
        num_inference_steps=request.steps + 1,  # diffusers counts the final noise level, which is never evaluated
        generator=torch.Generator().manual_seed(request.seed),
    )
    state.set("prompt_embeds", conditioning["prompt_embeds"])
    step = loop.get_block_state(state)
    transformer.prepare(torch.cat([timesteps for timesteps, _ in step.row_timestep_plan]))
    for i, t in enumerate(step.timesteps):
        loop.loop_step(stage, step, i=i, t=t)
        for stream, latents in (("video", step.latents), ("audio", step.audio_latents)):
            if not latents.isfinite().all():
                raise H3QError(
                    f"step {i + 1} of {request.steps} gave NaN or infinity in the {stream}, "
                    f"so {source} may be damaged. Download it again."
                )
        advance(1)
    loop.set_block_state(state, step)
    unpack(stage, state)
    return Latents(state.get("latents").cpu(), state.get("audio_latents").cpu())
