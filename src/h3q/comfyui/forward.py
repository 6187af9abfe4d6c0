"""Running one forward of ComfyUI's model with h3q's blocks.

A block has one slot for a patch, which nodes overwrite or chain, and ComfyUI hands the patch an ``original_block`` to
call. h3q holds no slot until the forward begins. It then keeps each slot's patch, and stands in for ``original_block``.
So ControlNets and step caches run around h3q's blocks, whatever the order of the nodes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.ldm.minimax.model as comfy_h3
import comfy.model_management
import comfy.model_prefetch
import comfy.ops
import torch
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from h3q.arithmetic import round_up
from h3q.comfyui.choice import AUTO, Choice, Request, choose, unmatched_note
from h3q.comfyui.delegated import DelegatedLinear
from h3q.comfyui.neighbours import Job, Neighbour, attention_overrides, identify, survey_blocks
from h3q.comfyui.notes import Notes
from h3q.comfyui.speed import slow_path_note
from h3q.comfyui.weights import block_weights
from h3q.errors import H3QError, listing
from h3q.kernels import attention8
from h3q.kernels.rope import Rotary
from h3q.kernels.routing import Pattern
from h3q.models.dit.block import AttentionMetadata, run_block_
from h3q.models.dit.diffusers_adapter import find_position
from h3q.models.dit.segments import packed_segments
from h3q.sampling.schedules import Schedule

Options = dict[str, Any]  # ComfyUI's ``transformer_options``
BlockArguments = dict[str, Any]
BlockFunction = Callable[[BlockArguments], dict[str, Tensor]]

# Newer releases replay a block's allocations, so whatever outlasts one must be made outside that.
_lasting_allocations = getattr(comfy.model_prefetch, "pause_malloc_graph", nullcontext)

# A layer that ComfyUI multiplies is fetched again for each chunk of rows, and its bits depend on the chunks. So its
# block ignores the node's budget: it takes all the rows at once, or this many GiB where another node asked for chunks.
_DELEGATED_BUDGET = 0.25


def wrap_forward(request: Request, notes: Notes, executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the remaining wrappers around h3q's forward, which so sees what they change and skips what they skip."""
    model = executor.class_obj
    forward = partial(_forward, request, notes, model, executor.original)
    remaining = executor.wrappers[executor.idx + 1 :]
    return WrapperExecutor.new_class_executor(forward, model, remaining).execute(*args, **kwargs)


def _forward(
    request: Request,
    notes: Notes,
    model: Any,
    original_forward: Callable[..., Any],
    x: list[Tensor],
    timestep: Tensor,
    context: Tensor,
    transformer_options: Options,
    **kwargs: Any,
) -> Any:
    run_model = partial(original_forward, x, timestep, context, transformer_options, **kwargs)
    survey = survey_blocks(model.blocks)
    neighbours = _attention_neighbours(transformer_options) + survey.neighbours
    choice = choose(request, neighbours)
    with _lasting_allocations():
        reason = _unsupported_note(x[0], context.dtype) or slow_path_note(x[0].device, choice.execution)
    if reason or choice.execution is None:
        notes.show([reason] if reason else choice.notes)
        return run_model()

    step = _Step(model, request, choice, neighbours)
    try:
        step.prepare(x, timestep, context, transformer_options, kwargs.get("minimax_payload") or {})
    except H3QError as error:  # rows that can't be cut into tiles
        notes.show([f"ComfyUI runs every block, since {error}"])
        return run_model()
    indices = [index for index in range(len(model.blocks)) if index not in survey.obstacles]
    with _standing_in(transformer_options, indices, step):
        output = run_model()
    notes.show([*(choice.notes if indices else []), *_obstacle_notes(survey.obstacles), *step.notes])
    return output


def _attention_neighbours(options: Options) -> list[Neighbour]:
    """Return the nodes that override attention, and the backend that ComfyUI was started with if it still counts."""
    overrides = attention_overrides(options.get("optimized_attention_override"))
    default = identify(comfy_h3.optimized_attention)
    names_a_backend = any(override.job in (Job.EXACT, Job.INT8) for override in overrides)
    if default.job is Job.INT8 and not names_a_backend:
        return [*overrides, default]
    return overrides


def _unsupported_note(video: Tensor, dtype: torch.dtype) -> str | None:
    """Return why h3q can't run this forward at all, if it can't."""
    if comfy.model_management.in_training or (torch.is_grad_enabled() and video.requires_grad):
        return "ComfyUI runs every block, since h3q can't train."
    if dtype not in (torch.bfloat16, torch.float32):
        return f"ComfyUI runs every block, since the model is in {dtype} and h3q needs BF16 or FP32."
    return None


def _obstacle_notes(obstacles: dict[int, str]) -> list[str]:
    """Return one note for each reason that blocks are left to ComfyUI."""
    blocks_by_reason: dict[str, list[str]] = {}
    for index, reason in sorted(obstacles.items()):
        blocks_by_reason.setdefault(reason, []).append(str(index))
    return [
        f"Blocks left to ComfyUI: {listing(blocks)}, since {reason}." for reason, blocks in blocks_by_reason.items()
    ]


@contextmanager
def _standing_in(options: Options, indices: list[int], step: "_Step") -> Iterator[None]:
    """Fill these blocks' slots for one forward, without changing the tables that other nodes hold."""
    patches = options.get("patches_replace", {})
    slots = dict(patches.get("dit", {}))
    for index in indices:
        key = ("double_block", index)
        slots[key] = partial(_run_slot, partial(step.run_block, index), slots.get(key))
    options["patches_replace"] = {**patches, "dit": slots}
    try:
        yield
    finally:
        options["patches_replace"] = patches


def _run_slot(run_block: Callable[..., Any], patch: Any, arguments: BlockArguments, extras: dict[str, Any]) -> Any:
    """Run a slot's own patch, if it has one, with h3q's block as the original."""
    block = partial(run_block, extras["original_block"])
    if patch is None:
        return block(arguments)
    return patch(arguments, {**extras, "original_block": block})


class _Step:
    """What the blocks of one forward share."""

    def __init__(self, model: Any, request: Request, choice: Choice, neighbours: list[Neighbour]) -> None:
        assert choice.execution is not None
        self.notes: dict[str, None] = {}  # an ordered set
        self._model = model
        self._as_int8 = request.as_int8
        self._follows_workflow = request.attention == AUTO
        self._execution = choice.execution
        self._choice = choice
        wants_chunks = any(neighbour.job is Job.CHUNKS for neighbour in neighbours)
        self._delegated_budget = _DELEGATED_BUDGET if wants_chunks else 0
        self._pattern: Pattern | None = None
        self._progress = 0.0
        self._rows: _Rows | None = None

    def prepare(
        self, x: list[Tensor], timestep: Tensor, context: Tensor, options: Options, payload: dict[str, Any]
    ) -> None:
        """Make the tables that approximate attention needs."""
        if self._execution.attention == "exact":
            return
        device = x[0].device
        layout = _packed_layout(x, context, payload)
        with _lasting_allocations():
            attention8.make_tables(layout.seq_len, self._model.blocks[0].attn.head_dim, device)
            if not self._execution.router:
                return
            segments = packed_segments(layout.position_ids.float(), layout.img_pos, layout.audio_pos)
            self._pattern = self._execution.pattern(segments, device)
            _ = self._pattern.units, self._pattern.tile_of_row  # it keeps these once they are asked for
        self._progress = _progress(self._model, timestep, options)

    def run_block(self, index: int, original_block: BlockFunction, arguments: BlockArguments) -> dict[str, Tensor]:
        """Run a block, unless the patch in its slot asks for something that h3q can't do."""
        is_sparse = self._is_sparse(index, arguments)
        note = self._unsupported_call_note(arguments, is_sparse)
        if note:
            self.notes[note] = None
            return original_block(arguments)

        comfy.ops.run_every_op()  # the interrupt button
        x = arguments["img"].contiguous()
        if self._rows is None or not self._rows.fits(arguments):
            with _lasting_allocations():
                self._rows = _Rows(arguments)
        metadata = AttentionMetadata(self._rows.rotary, pattern=self._pattern if is_sparse else None)

        block = self._model.blocks[index]
        modulation = torch.stack(block.adaln_proj(arguments["t_emb"]), dim=1).as_subclass(Tensor).to(x.dtype)
        weights = block_weights(block, x, as_int8=self._as_int8)
        execution = self._execution
        if self._choice.dense_blocks_are_exact and not is_sparse:
            execution = replace(execution, attention="exact")
        if any(isinstance(layer, DelegatedLinear) for layer in weights.children()):
            self.notes["ComfyUI multiplies some layers itself, and attn_chunk_budget is unused in their blocks."] = None
            execution = replace(execution, attn_chunk_budget=self._delegated_budget)
        return {"img": run_block_(x, weights, modulation, self._rows.entries, metadata, execution)}

    def _is_sparse(self, index: int, arguments: BlockArguments) -> bool:
        if self._choice.neighbour_picks_blocks:
            return arguments.get("attention") is not None
        return self._execution.is_sparse(index, self._progress)

    def _unsupported_call_note(self, arguments: BlockArguments, is_sparse: bool) -> str | None:
        """Return why h3q can't run a block on these arguments, if it can't."""
        if is_sparse and self._pattern and len(self._pattern.tile_of_row) != len(arguments["img"]):
            return "ComfyUI runs the blocks whose rows another node changes, since h3q can't tile them."
        if arguments.get("attention") is None:
            return None
        neighbour = identify(arguments["attention"])
        if self._follows_workflow and neighbour.job in (Job.UNKNOWN, Job.OTHER_SPARSE):
            return unmatched_note(neighbour)
        if not neighbour.picks_blocks:  # ComfyUI's own sparse node has had its note
            self.notes[f"Taking over {neighbour.job.value} from {neighbour.name}."] = None
        return None


class _Rows:
    """Each row's entry of the modulation, and its rotary angles."""

    def __init__(self, arguments: BlockArguments) -> None:
        self._segments = arguments["mod_segments"]
        self._rotations = arguments["rope_freqs"]
        x = arguments["img"]
        self.entries = torch.zeros(len(x), dtype=torch.int32, device=x.device)
        for start, stop, entry in self._segments:  # a mask gives a tensor of entries
            self.entries[start:stop] = entry
        matrices = self._rotations[0, :, 0]
        cos = matrices[..., 0, 0].float().contiguous()
        sin = matrices[..., 1, 0].float().contiguous()
        self.rotary = Rotary(cos, sin)

    def fits(self, arguments: BlockArguments) -> bool:
        """Return whether a block's arguments describe the same rows."""
        return arguments["mod_segments"] is self._segments and arguments["rope_freqs"] is self._rotations


def _packed_layout(x: list[Tensor], context: Tensor, payload: dict[str, Any]) -> Any:
    """Return the layout that the model is about to use."""
    video, audio = x
    frames, height, width = video.shape[2:]
    signature = context.shape[1], frames, round_up(height, 2), round_up(width, 2), audio.shape[-1]
    layout = payload.get("layout")
    if layout is not None and layout.signature == signature:
        return layout
    return comfy_h3.PackedLayout(*signature, keyframes=payload.get("keyframes"), refs=payload.get("refs"))


def _progress(model: Any, timestep: Tensor, options: Options) -> float:
    """Return the share of the sampler's steps that come before this one."""
    sigmas = tuple(torch.as_tensor(options.get("sample_sigmas", ())).tolist())
    shift = options.get("minimax_h3_sigma_shift_video", model.sigma_shift_video)
    sigma = float(timestep.flatten()[0]) / 1000
    return find_position(Schedule(sigmas, shift, model.sigma_shift_audio), sigma).progress
