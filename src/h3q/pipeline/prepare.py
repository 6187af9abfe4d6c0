"""From calls to accepted plans. Only headers are read, so a refusal comes before any slow work."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from h3q import spec
from h3q.checkpoint.kinds import AUDIO, IMAGE_TRANSFORMER, IMAGE_VAE, LATENT_UPSCALER, TEXT, TRANSFORMER, VIDEO
from h3q.checkpoint.recipe import pick_recipe
from h3q.errors import H3QError, printable
from h3q.kernels.attention import check_kind
from h3q.kernels.backend import backend_for
from h3q.loading.paths import TOKENIZER, ModelPaths
from h3q.loading.prompt import tokenize_prompt
from h3q.models.dit.execution import ExecutionConfig, execution_for_model
from h3q.models.text_input import PromptTokens
from h3q.pipeline.call import Call
from h3q.pipeline.engine import Engine
from h3q.pipeline.inputs import Inputs
from h3q.pipeline.latents import SavedRun, Settings, check_fits_vaes
from h3q.pipeline.opening import Models
from h3q.pipeline.plan import DECODING, DENOISING, TEXT_ENCODER, UPSCALING, Keep, Plan
from h3q.pipeline.planner import Extras, Planner
from h3q.pipeline.releases import check_releases
from h3q.pipeline.request import Request, make_request
from h3q.pipeline.reuse import check_same_models
from h3q.pipeline.settings import with_decoders
from h3q.pipeline.workload import largest_workload, measure_workload

log = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 3  # a cautious guess, for planning before the tokenizer is downloaded
_PURE_NOISE = 0.998
_MOST_IMAGE_TOKENS = 4096
_STAGE_COMPONENTS = {
    TEXT_ENCODER: (TEXT, TOKENIZER),
    UPSCALING: (LATENT_UPSCALER,),
    DENOISING: (TRANSFORMER, IMAGE_TRANSFORMER),
    DECODING: (VIDEO, AUDIO, IMAGE_VAE),
}
_LEANEST_FIRST = (Keep.NOTHING, Keep.BETWEEN_CLIPS, Keep.EVERYTHING)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A call that has been checked against its models and planned."""

    inputs: Inputs
    models: Models
    request: Request  # without a prompt or a seed
    tokens: dict[str, PromptTokens]  # by prompt
    notes: tuple[str, ...]
    planner: Planner
    planned_for: Request  # the largest of the calls that were planned together
    plan: Plan

    @property
    def needs_downloads(self) -> bool:
        return any(stage.download for stage in self.plan.stages)

    @property
    def decoder_settings(self) -> Settings:
        """What a written clip depends on beyond its latents."""
        call = self.inputs.call
        return with_decoders({}, self.models.decoders(call.output), call.clip_format)


class _Resolved(NamedTuple):
    inputs: Inputs
    models: Models
    request: Request
    tokens: dict[str, PromptTokens]
    execution: ExecutionConfig


def prepare(engine: Engine, calls: Sequence[Inputs], found: Mapping[str, ModelPaths], clips: int) -> list[Prepared]:
    """Open the models, resolve each call against them, and plan. ``found`` has the files for each task.

    All are planned as if they were the largest, so that no weights need to move between them.
    """
    resolved = []
    for inputs in calls:
        with inputs.call.naming_errors():
            resolved.append(_resolve(engine, inputs, found[inputs.media.task]))
    if origin := calls[0].call.origin:
        check_same_models(origin, [each.models for each in resolved])
    workload = largest_workload([measure_workload(each.inputs, each.tokens) for each in resolved], clips)
    largest = max((each.request for each in resolved), key=lambda request: request.tokens)
    machine = engine.machine(_media_bytes([each.inputs for each in resolved]))

    def setup(each: _Resolved) -> tuple[int, int, ExecutionConfig]:
        return id(each.models.loader), id(each.models.text_encoder), each.execution

    planners = {}
    for key, each in {setup(each): each for each in resolved}.items():
        models = each.models
        if models.loader.checkpoint.qkv_note:
            log.warning("%s", printable(models.loader.checkpoint.qkv_note))
        estimator = replace(models.loader.memory_estimator(engine.device), mask_levels=workload.mask_levels)
        if estimator.reads_adaln_at_every_step:
            slow = "with a soft mask, the AdaLN weights of %s are read at every step; a pruned file avoids that"
            log.warning(slow, printable(models.loader.checkpoint.path))
        output = each.inputs.call.output
        extras = Extras(
            upscaler=models.upscaler,
            preview_vae=models.preview_vae(output),
            draft_vae=models.tiny_vae if output.is_draft else None,
        )
        planners[key] = Planner(machine, models.text_encoder, estimator, models.vaes, each.execution, workload, extras)
    plans = {key: planner.choose(largest, keep_loaded=engine.keep_loaded) for key, planner in planners.items()}
    keep = min((plan.keep for plan in plans.values()), key=_LEANEST_FIRST.index)
    plans = {key: plan if plan.keep is keep else planners[key].plan(largest, keep) for key, plan in plans.items()}

    prepared = []
    for each in resolved:
        paths = found[each.inputs.media.task]
        notes = (*paths.notes, *_describe(engine, each))
        plan = _with_downloads(plans[setup(each)], paths)
        planner = planners[setup(each)]
        prepared.append(Prepared(each.inputs, each.models, each.request, each.tokens, notes, planner, largest, plan))
    return prepared


def _media_bytes(calls: Sequence[Inputs]) -> int:
    """Return the RAM of the media that some calls have read. Shots share their piece's soundtrack."""
    tracks = (inputs.sources.assembly.track for inputs in calls)
    sounds = {id(track.samples): track.nbytes for track in tracks if track}
    return sum(inputs.media.nbytes for inputs in calls) + sum(sounds.values())


def largest_plan(plans: Iterable[Plan]) -> Plan:
    """Return the plan that takes the most VRAM."""
    return max(plans, key=lambda plan: plan.largest_stage.peak.vram)


def _resolve(engine: Engine, inputs: Inputs, found: ModelPaths) -> _Resolved:
    call, media, sources = inputs.call, inputs.media, inputs.sources
    models = engine.cache.open(found, media.task, call.adapters, call.output.taesd)
    check_releases(inputs, models)
    for source in (sources.lead, sources.init):
        if isinstance(source, SavedRun):
            check_fits_vaes(source, models.video_vae, models.audio_vae)

    checkpoint = models.loader.checkpoint
    sampling = call.sampling
    shortcuts = call.shortcuts
    recipe = pick_recipe(
        checkpoint, sampling.steps, sampling.flow_shift, sampling.sigmas, shortcuts.sparsity, shortcuts.vsa_tile
    )
    request = make_request(call, (media.width, media.height, sources.frames), checkpoint, recipe)
    request = replace(request, timeline=sources.timeline)
    execution = execution_for_model(checkpoint.path, recipe, engine.exact, shortcuts, strict=True)
    check_kind(execution.attention, checkpoint.architecture.attention_head_dim)

    if not (call.image or call.upscaling):
        _notice_untrained_length(request.windows[0].frames)
    if sources.init and not call.edit.has_mask and request.schedule()[0].sigmas.video > _PURE_NOISE:
        log.warning("at this --strength the steps start from pure noise, so --init-video gives only its size")
    return _Resolved(inputs, models, request, _tokenize(engine, call, models, found), execution)


def _notice_untrained_length(frames: int) -> None:
    if frames not in spec.TRAINED_FRAMES:
        log.warning("%.2f s is outside the 4-15 s that H3 was trained on, so quality may suffer", frames / spec.FPS)


def _tokenize(engine: Engine, call: Call, models: Models, found: ModelPaths) -> dict[str, PromptTokens]:
    own_folder = engine.cache.config.embd_dir
    if own_folder and not own_folder.is_dir():
        raise H3QError(f"{own_folder} is not a folder. Give --embd-dir the folder that holds the embeddings.")
    if models.tokenizer is None:
        return {prompt: PromptTokens((0,) * (len(prompt) // _CHARACTERS_PER_TOKEN)) for prompt in call.prompts}
    folders = [own_folder, *found.embedding_folders] if own_folder else found.embedding_folders
    width = models.text_encoder.config.text_config.hidden_size
    tokens = {
        prompt: tokenize_prompt(prompt, models.tokenizer, folders, width) for prompt in dict.fromkeys(call.prompts)
    }
    if call.image and any(len(each.ids) > _MOST_IMAGE_TOKENS for each in tokens.values()):
        raise H3QError(f"the prompt is over H3-Image's limit of {_MOST_IMAGE_TOKENS:,} tokens. Shorten it.")
    return tokens


def _with_downloads(plan: Plan, found: ModelPaths) -> Plan:
    stages = []
    for stage in plan.stages:
        kinds = _STAGE_COMPONENTS.get(stage.name, ())
        stages.append(replace(stage, download=sum(found.downloads.get(kind, 0) for kind in kinds)))
    return replace(plan, stages=stages)


def _describe(engine: Engine, resolved: _Resolved) -> list[str]:
    """Return lines that tell the user how the clips will be made."""
    inputs, models, request, _, execution = resolved
    lines = []
    backend = backend_for(engine.device)
    if backend.triton:  # the slow path announces itself
        lines.append(f"kernels: {backend.description}")
    frames = len(inputs.sources.assembly.written)
    shot = f"shot {inputs.call.shot.number}, " if inputs.call.shot else ""
    size = f"{request.width}x{request.height}"
    sampling = f"{request.sampler}, {request.steps} steps"
    if small := inputs.sources.small_canvas:
        size = f"{small[0]}x{small[1]} upscaled to {size}"
    if not request.is_image:
        size += f", {frames} frames ({frames / spec.FPS:.2f} s)"
        sampling += f", shifts {request.flow_shift:g} and {request.audio_shift:g}"
    lines.append(f"{shot}{inputs.media.task}: {size}, {sampling}, {models.loader.describe()}, {execution.describe()}")
    timeline = request.timeline
    if timeline.window:
        lines.append(f"{shot}windows: {len(request.windows)} of {timeline.window} frames, overlap {timeline.overlap}")
    if request.sigmas or request.strength < 1:
        sigmas = [*(step.sigmas.video for step in request.schedule()), 0]
        lines.append(f"{shot}sigmas: {', '.join(f'{sigma:.4g}' for sigma in sigmas)}")
    if engine.ranks.joined:
        lines.append(f"ranks: {engine.ranks.world_size}")
    return lines
