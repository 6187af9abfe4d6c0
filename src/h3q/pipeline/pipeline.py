"""``h3q generate``: check and plan everything, then encode, denoise and decode every clip, a stage at a time."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from pathlib import Path
from platform import node
from typing import Any

import torch

from h3q.checkpoint.kinds import AUDIO, TEXT, TRANSFORMER, VIDEO
from h3q.checkpoint.lora import LoraSpec
from h3q.checkpoint.recipe import pick_recipe
from h3q.config import ModelConfig
from h3q.console import ConsoleReporter
from h3q.errors import printable
from h3q.kernels.attention import check_kind
from h3q.kernels.backend import pick_device
from h3q.loading.components import open_components
from h3q.loading.dit_loader import DitLoader
from h3q.loading.paths import EVERYTHING, TOKENIZER, download_components, locate_components
from h3q.loading.tokenizer import count_tokens
from h3q.media.read import load_media
from h3q.models.dit.budget import DEFAULT_BUDGET
from h3q.models.dit.execution import ExecutionConfig, Shortcuts
from h3q.paths import PathLike, user_path
from h3q.pipeline import request as defaults
from h3q.pipeline import sampler, settings
from h3q.pipeline.jobs import defined, make_jobs, media_hash, unfinished
from h3q.pipeline.latents import Latents, latents_path
from h3q.pipeline.model_cache import Models
from h3q.pipeline.planner import Plan, Planner, Sizes, sizes_of
from h3q.pipeline.request import Request, make_request
from h3q.pipeline.stages import Stages
from h3q.runtime.distributed import ParallelGroup
from h3q.runtime.memory import available_memory

log = logging.getLogger(__name__)

_STAGE_PARTS = {"text encoder": (TEXT, TOKENIZER), "denoising": (TRANSFORMER,), "decoding": (VIDEO, AUDIO)}


@dataclass(frozen=True)
class Clip:
    path: Path
    request: Request  # as it was generated, after rounding
    latents: Latents
    seconds: dict[str, float]  # each stage's time, over all the clips of the call
    plan: Plan


class Pipeline:
    """H3's parts, which stay loaded from one ``generate`` to the next as far as memory allows.

    Args:
        model: a diffusers-layout folder or a hub id, for every part that isn't named below.
        diffusion_model, llm, vae, audio_vae: single files, or folders, for the four parts.
        comfy_models: a ComfyUI models folder, in which to find the parts that aren't named.
        quantize: the format that a float transformer gets as it loads; None or ``"none"`` leaves it alone.
        keep_loaded: False frees each part after its stage, which leaves more memory for the next.
        parallel: share each clip among the ranks of torch.distributed's default group, which all make the same calls.
        progress: show progress, the kernel path, the plan and each stage's time on standard error.

    The rest are as in ``load_transformer``.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        diffusion_model: PathLike | None = None,
        llm: PathLike | None = None,
        vae: PathLike | None = None,
        audio_vae: PathLike | None = None,
        comfy_models: PathLike | None = None,
        quantize: str | None = "int8",
        qkv_order: str | None = None,
        loras: Sequence[LoraSpec] = (),
        unpruned: PathLike | None = None,
        attention: str | None = None,
        sparsity: float | None = None,
        vsa_tile: int | None = None,
        sol_tau: float | None = None,
        cache: float | None = None,
        attn_chunk_budget: float = DEFAULT_BUDGET,
        fuse: bool = True,
        max_vram: float | None = None,
        max_ram: float | None = None,
        offload_to_cpu: bool = False,
        device: str | torch.device | None = None,
        dtype: torch.dtype = torch.bfloat16,
        keep_loaded: bool = True,
        parallel: bool = False,
        progress: bool = True,
    ) -> None:
        files = (
            user_path(file) if file else None for file in (diffusion_model, llm, None, vae, audio_vae, comfy_models)
        )
        self._sources = ModelConfig(model, *files, qkv_order)  # type: ignore
        self._shortcuts = Shortcuts(attention, sparsity, vsa_tile, sol_tau, cache)
        self._exact = ExecutionConfig(attn_chunk_budget, fuse)
        self._shortcuts.applied_to(self._exact)  # refuses bad values now
        self.device, self._dtype = pick_device(device), dtype
        quantize = None if quantize == "none" else quantize
        self._plan_loader = partial(DitLoader.plan, dtype=dtype, quantize=quantize, loras=loras, unpruned=unpruned)
        self._ranks = ParallelGroup.of_default_group() if parallel else ParallelGroup()
        self._find_room = partial(
            available_memory, self.device, max_vram, max_ram, self._ranks.all_gather_object(node()).count(node())
        )
        self._room, self._offload, self._kept, self._progress = self._find_room(), offload_to_cpu, keep_loaded, progress
        self._models: Models | None = None

    def generate(
        self,
        prompt: str | Sequence[str],
        output: PathLike,
        *,
        width: int | None = None,
        height: int | None = None,
        video_frames: int | None = None,
        seconds: float | None = None,
        steps: int | None = None,
        seed: int | Sequence[int] = defaults.DEFAULT_SEED,
        flow_shift: float | None = None,
        sigmas: Sequence[float] | None = None,
        init_img: PathLike | None = None,
        end_img: PathLike | None = None,
        ref_images: Sequence[PathLike] = (),
        ref_videos: Sequence[PathLike] = (),
        ref_audios: Sequence[PathLike] = (),
        resume: bool = False,
        keep_latents: bool = False,
        force: bool = False,
        dry_run: bool = False,
    ) -> Any:
        """Generate a clip with sound for each prompt and seed.

        Args:
            output: with several prompts or seeds, each clip's name gains ``-promptN`` or ``-seedN``.
            width, height: rounded up to multiples of 32; by default 1344x768, or a keyframe's shape.
            video_frames, seconds: the length, rounded up to 17k+5 frames at 24 fps; by default 124 frames.
            steps: the number of model evaluations; by default 50. A few-step model has its own, like the next two.
            flow_shift: the video schedule's shift; by default 12.
            sigmas: the video's noise levels, falling to 0, in place of ``steps``.
            init_img, end_img: pictures for the first and last frame.
            ref_images, ref_videos, ref_audios: references, for Ref2VA weights.
            resume: go on from the latents that an interrupted run left beside its output.
            keep_latents: keep those once the clip is written.
            force: replace an existing clip or latents.
            dry_run: only plan, with no download and no weights read.

        Returns:
            A ``Clip``; a list of them if ``prompt`` or ``seed`` is a sequence; or the ``Plan`` for a dry run.
        """
        report = ConsoleReporter(self._progress and self._ranks.is_main)
        prompts = defaults.checked_prompts([prompt] if isinstance(prompt, str) else prompt)
        seeds = defaults.checked_seeds(seed if isinstance(seed, Sequence) else [seed])
        references = [
            [kind] if isinstance(kind, str | os.PathLike) else kind for kind in (ref_images, ref_videos, ref_audios)
        ]
        media = load_media(init_img, end_img, *references)
        across, down = media.canvas()
        width, height = across if width is None else width, down if height is None else height
        request = make_request(width, height, video_frames, seconds, steps, flow_shift, sigmas)
        jobs = make_jobs(request, prompts, seeds, Path(output).expanduser())
        asked = [(job.request, job.path.name) for job in jobs]
        jobs = (
            jobs if dry_run else self._ranks.broadcast_from_main(partial(unfinished, jobs, force=force, resume=resume))
        )

        models, state = self._open(media.task, report, fetch=not dry_run), sampler.fit_media(media, request)
        checkpoint, shortcuts = models.loader.checkpoint, self._shortcuts
        recipe = pick_recipe(checkpoint, steps, flow_shift, request.sigmas, shortcuts.sparsity, shortcuts.vsa_tile)
        execution = shortcuts.for_model(checkpoint.path, recipe, self._exact, strict=True)
        check_kind(execution.attention, checkpoint.architecture.attention_head_dim)
        schedule = settings.schedule_of(recipe, checkpoint.architecture, flow_shift)
        request, tokenizer = replace(request, **schedule), models.tokenizer
        longest = max(count_tokens(tokenizer, each) if tokenizer else len(each) // 3 for each in prompts)
        plan = self._plan(models, request, execution, sizes_of(longest, state), len(set(prompts)))
        settings.announce(report, models, request, execution, self.device)
        if self._ranks.joined:
            report.say(f"ranks: {self._ranks.world_size}")
        if dry_run:
            return plan
        given = [[init_img], [end_img], *references]
        shared = settings.shared_settings(models, execution, self.device)
        shared["media"] = [[media_hash(Path(file)) for file in kind if file] for kind in given]
        settings.check_agreement(self._ranks, shared | {"request": asked})
        jobs = self._ranks.broadcast_from_main(partial(defined, jobs, schedule, shared, resume=resume))
        for line in plan.lines():
            report.say(line)

        stages = Stages(models, plan, self.device, report, self._kept, self._ranks)
        try:
            stages.begin()
            if waiting := [job for job in jobs if not job.denoised]:
                stages.denoise(waiting, stages.encode(waiting, state, shared))
            stages.decode(jobs, force=force, keep_latents=keep_latents)
        except BaseException:
            models.drop()
            for job in (job for job in jobs if job.latents and latents_path(job.path).exists()):
                finish = (
                    "`h3q decode` finishes it" if job.denoised else "the same command with --resume goes on from there"
                )
                log.warning("%s is kept, and %s", printable(latents_path(job.path)), finish)
            raise
        clips = [Clip(job.path, job.request, job.latents, report.seconds, plan) for job in jobs if job.latents]
        return clips[0] if isinstance(prompt, str) and not isinstance(seed, Sequence) else clips

    def _open(self, task: str, report: ConsoleReporter, *, fetch: bool) -> Models:
        if self._models is None or self._models.task != task or self._models.downloads:
            self._models = None
            found = locate_components(self._sources, EVERYTHING, task)
            if fetch and found.downloads:
                found = download_components(self._sources, EVERYTHING, task, lambda done, total: None)
            for note in found.notes:
                report.say(note)
            c = open_components(found, self._sources, task, self.device, self._dtype)
            loader = self._plan_loader(c.checkpoint)
            self._models = Models(task, loader, c.text_encoder, c.video_vae, c.audio_vae, c.tokenizer, found.downloads)
        return self._models

    def _plan(self, models: Models, request: Request, execution: ExecutionConfig, sizes: Sizes, prompts: int) -> Plan:
        needs = models.loader.needs(self.device)  # first, since it loads Triton, which takes RAM
        if models.plan is None:
            self._room = self._find_room()
        planner = Planner(self.device, self._room, self._offload, models.video_vae, models.audio_vae)
        plan_for = partial(
            planner.whole, models.encoder, needs, execution, sizes=sizes, prompts=prompts, kept=self._kept
        )
        plan = plan_for(request)
        if worst := planner.overflow(plan.stages):
            fitting = next(
                (small for small in defaults.smaller(request) if not planner.overflow(plan_for(small).stages)), None
            )
            instead = f", or ask for {fitting.width}x{fitting.height} and {fitting.frames} frames" if fitting else ""
            raise planner.refusal(worst, instead)
        needs.require_storable(plan.residence)
        downloads = {name: sum(models.downloads.get(kind, 0) for kind in kinds) for name, kinds in _STAGE_PARTS.items()}
        return replace(plan, stages=[replace(stage, download=downloads.get(stage.name, 0)) for stage in plan.stages])


def generate(prompt: str | Sequence[str], output: PathLike, **options: Any) -> Any:
    """``Pipeline(...).generate(...)`` in one call, taking the options of both. Each part is freed after its stage."""
    options.setdefault("keep_loaded", False)
    parts = {name: options.pop(name) for name in signature(Pipeline).parameters if name in options}
    return Pipeline(**parts).generate(prompt, output, **options)
