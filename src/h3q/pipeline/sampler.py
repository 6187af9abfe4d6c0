"""diffusers' pipeline blocks, driven one stage at a time so that components can take turns on the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import MiniMaxH3Scheduler
from diffusers.modular_pipelines import SequentialPipelineBlocks
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ModularPipeline
from diffusers.modular_pipelines.minimax_h3 import modular_blocks_minimax_h3 as blocks
from diffusers.modular_pipelines.minimax_h3.before_denoise import patchify_video_latents
from torch import Tensor

from h3q.errors import H3QError
from h3q.loading.tokenizer import make_processor
from h3q.media.read import Media
from h3q.models import vae
from h3q.models.component import Component
from h3q.models.dit.transformer import Transformer
from h3q.pipeline.latents import Latents
from h3q.pipeline.request import Request
from h3q.spec import encoded_frames, shift_sigma

State = dict[str, Any]

_DENOISERS = {
    "t2va": blocks.MiniMaxH3CoreDenoiseStep,
    "fl2va": blocks.MiniMaxH3FL2VACoreDenoiseStep,
    "ref2va": blocks.MiniMaxH3Ref2VACoreDenoiseStep,
}


class _Stage(MiniMaxH3ModularPipeline):  # type: ignore[misc]
    """diffusers' pipeline around some of its blocks, with any length allowed and the device stated."""

    min_duration, max_duration = 0.0, float("inf")
    text_encoder_layer = -1  # the encoder ends at the layer that H3 reads
    _execution_device = torch.device("cpu")


class _Schedule(MiniMaxH3Scheduler):  # type: ignore[misc]
    """Takes its noise levels from the request, whatever diffusers' step count is."""

    levels: tuple[float, ...] | None = None

    def set_timesteps(self, num_inference_steps: int, device: torch.device) -> None:
        super().set_timesteps(num_inference_steps, device, sigmas=self.levels)


def _run(steps: dict[str, Any], device: torch.device, inputs: State, **components: Any) -> tuple[Any, Any]:
    stage = _Stage(SequentialPipelineBlocks.from_blocks_dict(steps))
    stage._execution_device = device
    for name, component in components.items():
        setattr(stage, name, component)
    return stage, stage(**{param.name: inputs[param.name] for param in stage._blocks.inputs if param.name in inputs})


def _branch(auto: Any, state: State) -> dict[str, Any]:
    """Chosen here: run alone, a conditional block doesn't see the media that it chooses by, and takes its default."""
    return {"branch": auto.sub_blocks[auto.select_block(**state) or auto.default_block_name]}


def fit_media(media: Media, request: Request) -> State:
    """Keyframes and references at the sizes that the models see. No weights are needed."""
    given = {"image": media.first, "last_image": media.last, "references": media.references or None}
    state = given | {"width": request.width, "height": request.height, "num_frames": request.frames}
    if media.task == "t2va":
        return state
    fitted: State = _run(_branch(blocks.MiniMaxH3AutoBeforeEncodeStep(), state), torch.device("cpu"), state)[1].values
    return state | fitted


def encode_prompt(encoder: Any, tokenizer: Any, prompt: str, state: State, device: torch.device) -> State:
    parts = {"text_encoder": encoder, "tokenizer": tokenizer, "processor": make_processor(tokenizer)}
    step = _branch(blocks.MiniMaxH3AutoTextEncoderStep(), state)
    result = _run(step, device, state | {"prompt": prompt}, **parts)[1]
    return {name: result.get(name).cpu() for name in ("prompt_embeds", "text_token_tags")}


def encode_media(video_vae: Component, audio_vae: Component, state: State, device: torch.device) -> State:
    references = state.get("normalized_references") or ()
    videos = [np.array(picture)[None] for picture in state.get("keyframes") or ()]
    for reference in references:
        if reference.kind == "image":
            videos.append(np.array(reference.image)[None])
        elif reference.kind == "video":
            videos.append(reference.frames[: encoded_frames(len(reference.frames))])
    sounds = [reference.audio for reference in references if reference.has_audio]
    return {
        "condition_latents": vae.encode_videos(video_vae, list(map(torch.from_numpy, videos)), device),
        "audio_condition_latents": vae.encode_sounds(audio_vae, sounds, device) if sounds else [],
    }


@dataclass(frozen=True)
class Denoiser:
    transformer: Transformer
    source: Path  # named if a step fails
    video_vae: Component  # these two give only their dimensions
    audio_vae: Component

    @torch.no_grad()
    def steps(self, task: str, request: Request, state: State, start: Latents | None) -> Iterator[Latents | None]:
        """After each step from ``start`` on, latents from which a run can be resumed, if there are new ones.

        The cache isn't saved, so with it those are the latents before a step that was computed in full.
        """
        *before, (_, loop), (_, unpack) = _DENOISERS[task]().sub_blocks.items()
        inputs = state | {
            "num_inference_steps": request.steps + 1,  # diffusers counts the last noise level, which is never evaluated
            "generator": torch.Generator().manual_seed(request.seed),
        }
        models = {"vae": self.video_vae.model, "audio_vae": self.audio_vae.model}
        models |= {"transformer": self.transformer, "transformer_ref": self.transformer}
        device = self.transformer.device
        stage, packed = _run(dict(before), device, inputs, **models, **_schedulers(request))
        packed.set("prompt_embeds", state["prompt_embeds"])
        step, done = loop.get_block_state(packed), start.steps_done if start else 0
        step.latents[step.num_condition_video_rows :] *= request.noise_scale
        step.audio_latents[step.num_condition_audio_rows :] *= request.noise_scale
        if start:
            _put_targets(step.latents, patchify_video_latents(start.video, stage.patch_size))
            _put_targets(step.audio_latents, start.audio.transpose(1, 2).flatten(0, 1))
        self.transformer.follow(stage.scheduler.sigmas, (request.flow_shift, request.audio_shift))
        latest = None
        self.transformer.prepare(torch.cat([timesteps for timesteps, _ in step.row_timestep_plan[done:]]))
        for i, t in list(enumerate(step.timesteps))[done:]:
            loop.loop_step(stage, step, i=i, t=t)
            for stream, rows in (("video", step.latents), ("audio", step.audio_latents)):
                if not rows.isfinite().all():
                    raise H3QError(
                        f"step {i + 1} of {request.steps} gave NaN or infinity in the {stream}, "
                        f"so {self.source} or a LoRA may be damaged. `h3q validate` can check the former."
                    )
            packed.set("latents", step.latents)
            packed.set("audio_latents", step.audio_latents)
            unpack(stage, packed)
            earlier = None if self.transformer.cache.skipped else latest
            latest = Latents(packed.get("latents").cpu().clone(), packed.get("audio_latents").cpu().clone(), i + 1)
            yield earlier if self.transformer.execution.cache and i + 1 < request.steps else latest
        self.transformer.follow(())  # frees the cache


def _put_targets(rows: Tensor, targets: Tensor) -> None:
    """Conditioning rows come first, and never change."""
    rows[len(rows) - len(targets) :] = targets.to(rows.device)


def _schedulers(request: Request) -> dict[str, Any]:
    video, audio = (
        _Schedule(shift, shift_provided_sigmas=False) for shift in (request.flow_shift, request.audio_shift)
    )
    if request.sigmas:
        # Each stream steps over its own exact interval: the video's levels are unshifted, then shifted for audio.
        scale, shift = request.noise_scale, request.audio_shift / request.flow_shift
        video.levels = request.sigmas
        audio.levels = tuple(scale * shift_sigma(sigma / scale, shift) for sigma in request.sigmas)
    return {"scheduler": video, "audio_scheduler": audio}
