"""From a call to an accepted plan. Only headers are read, so a refusal comes before any slow work."""

import logging
from dataclasses import dataclass, replace

from h3q.checkpoint.kinds import AUDIO, TEXT, TRANSFORMER, VIDEO
from h3q.checkpoint.recipe import pick_recipe
from h3q.errors import H3QError, printable
from h3q.kernels.attention import check_kind
from h3q.kernels.backend import backend_for
from h3q.loading.paths import TOKENIZER, ModelPaths
from h3q.loading.prompt import tokenize_prompt
from h3q.media.conditions import Media
from h3q.models.dit.execution import execution_for_model
from h3q.models.text_input import PromptTokens
from h3q.pipeline.engine import Engine
from h3q.pipeline.model_cache import Models
from h3q.pipeline.plan import DECODING, DENOISING, TEXT_ENCODER, Plan
from h3q.pipeline.planner import Planner
from h3q.pipeline.request import Call, Request, make_request
from h3q.pipeline.workload import Workload, condition_sizes

log = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 3  # a cautious guess, for planning before the tokenizer is downloaded
_STAGE_COMPONENTS = {TEXT_ENCODER: (TEXT, TOKENIZER), DENOISING: (TRANSFORMER,), DECODING: (VIDEO, AUDIO)}


@dataclass(frozen=True)
class Prepared:
    """A call that has been checked against its models and planned."""

    models: Models
    request: Request  # without a prompt or a seed
    tokens: dict[str, PromptTokens]  # by prompt
    planner: Planner
    plan: Plan
    notes: tuple[str, ...]


def prepare(engine: Engine, call: Call, media: Media, frames: int, found: ModelPaths, clips: int) -> Prepared:
    """Open the models, resolve the request against them, and choose a plan."""
    models = engine.cache.open(found, media.task, call.adapters)
    checkpoint = models.loader.checkpoint
    sampling = call.sampling
    shortcuts = call.shortcuts
    recipe = pick_recipe(
        checkpoint, sampling.steps, sampling.flow_shift, sampling.sigmas, shortcuts.sparsity, shortcuts.vsa_tile
    )
    request = make_request(call, (media.width, media.height, frames), checkpoint, recipe)
    execution = execution_for_model(checkpoint.path, recipe, engine.exact, shortcuts, strict=True)
    check_kind(execution.attention, checkpoint.architecture.attention_head_dim)

    tokens = _tokenize(engine, call, models, found)
    longest = max(len(each.ids) for each in tokens.values())
    workload = Workload(longest, len(tokens), clips, condition_sizes(media.in_sequence_order))
    estimator = models.loader.memory_estimator(engine.device)
    machine = engine.machine(media.nbytes)
    planner = Planner(machine, models.text_encoder, estimator, models.video_vae, models.audio_vae, execution, workload)
    plan = _with_downloads(planner.choose(request, keep_loaded=engine.keep_loaded), found)

    if checkpoint.qkv_note:
        log.warning("%s", printable(checkpoint.qkv_note))
    notes = [
        *found.notes,
        *_describe(engine, media.task, request, f"{models.loader.describe()}, {execution.describe()}"),
    ]
    return Prepared(models, request, tokens, planner, plan, tuple(notes))


def _tokenize(engine: Engine, call: Call, models: Models, found: ModelPaths) -> dict[str, PromptTokens]:
    own_folder = engine.cache.config.embd_dir
    if own_folder and not own_folder.is_dir():
        raise H3QError(f"{own_folder} is not a folder. Give --embd-dir the folder that holds the embeddings.")
    if models.tokenizer is None:
        return {prompt: PromptTokens((0,) * (len(prompt) // _CHARACTERS_PER_TOKEN)) for prompt in call.prompts}
    folders = [own_folder, *found.embedding_folders] if own_folder else found.embedding_folders
    width = models.text_encoder.model.config.text_config.hidden_size
    return {prompt: tokenize_prompt(prompt, models.tokenizer, folders, width) for prompt in dict.fromkeys(call.prompts)}


def _with_downloads(plan: Plan, found: ModelPaths) -> Plan:
    stages = []
    for stage in plan.stages:
        kinds = _STAGE_COMPONENTS.get(stage.name, ())
        stages.append(replace(stage, download=sum(found.downloads.get(kind, 0) for kind in kinds)))
    return replace(plan, stages=stages)


def _describe(engine: Engine, task: str, request: Request, arithmetic: str) -> list[str]:
    """Return lines that tell the user how the clips will be made."""
    lines = []
    backend = backend_for(engine.device)
    if backend.triton:  # the slow path announces itself
        lines.append(f"kernels: {backend.description}")
    lines.append(
        f"{task}: {request.width}x{request.height}, {request.frames} frames ({request.seconds:.2f} s), "
        f"{request.sampler}, {request.steps} steps, shifts {request.flow_shift:g} and {request.audio_shift:g}, "
        f"{arithmetic}"
    )
    if request.sigmas:
        lines.append(f"sigmas: {', '.join(f'{sigma:.4g}' for sigma in request.sigmas)}")
    if engine.ranks.joined:
        lines.append(f"ranks: {engine.ranks.world_size}")
    return lines
