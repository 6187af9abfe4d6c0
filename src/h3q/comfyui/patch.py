"""Running a ComfyUI model's H3 blocks on h3q, through ComfyUI's own hooks on a clone of its patcher."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_prefetch
import comfy.ops
import torch
from comfy.ldm.minimax.model import MiniMaxH3Model, PackedLayout
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from h3q.arithmetic import round_up
from h3q.checkpoint.recipe import Recipe, pick_recipe
from h3q.checkpoint.source import open_checkpoint
from h3q.comfyui.weights import block_weights, check_block
from h3q.config import ShortcutConfig
from h3q.errors import H3QError
from h3q.kernels import attention8
from h3q.kernels.attention import check_kind
from h3q.kernels.backend import backend_for
from h3q.kernels.rope import Rotary
from h3q.kernels.routing import Pattern
from h3q.models.dit.block import AttentionMetadata, run_block_
from h3q.models.dit.diffusers_adapter import find_position
from h3q.models.dit.execution import ExecutionConfig, execution_for_model
from h3q.models.dit.segments import packed_segments
from h3q.sampling.schedules import Schedule

log = logging.getLogger(__name__)

_KEY = "h3q"
# Newer releases replay a block's allocations, so whatever outlasts one must be made outside that.
_lasting = getattr(comfy.model_prefetch, "pause_malloc_graph", nullcontext)


def patched(patcher: Any, shortcuts: ShortcutConfig, budget: float) -> Any:
    if not isinstance(model := patcher.get_model_object("diffusion_model"), MiniMaxH3Model):
        raise H3QError(f"h3q runs MiniMax-H3, and this model is a {type(model).__name__}. Remove the h3q node.")
    gated = getattr(model.blocks[0].attn, "to_gate_compress", None) is not None
    recipe = _recipe(patcher)
    execution = execution_for_model("this model", recipe, ExecutionConfig(budget), shortcuts, strict=False)
    check_kind(execution.attention, model.blocks[0].attn.head_dim)
    if gated and not recipe:
        raise H3QError("h3q can't tell how this FastH3 model was trained. Load it with Load Diffusion Model.")
    if recipe and recipe.vsa and execution.router == "vsa" and not gated:
        raise H3QError("this ComfyUI left out the model's to_gate_compress layers, which VSA needs. Update ComfyUI.")
    _check_options(patcher.model_options["transformer_options"])
    clone = patcher.clone()
    for i in range(len(model.blocks)):
        clone.set_model_patch_replace(_Block(i), "dit", "double_block", i)
    clone.remove_wrappers_with_key(WrappersMP.DIFFUSION_MODEL, _KEY)
    clone.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, _KEY, partial(_forward, execution))
    log.info("h3q: %s; %s", backend_for(patcher.load_device).description, execution.describe())
    return clone


def _recipe(patcher: Any) -> Recipe | None:
    """ComfyUI's loaders note the file, so that they can load it again."""
    _, (path, *_), *_ = getattr(patcher, "cached_patcher_init", None) or (None, (None,))
    return pick_recipe(open_checkpoint(path)) if isinstance(path, str) and Path(path).is_file() else None


def _check_options(options: dict[str, Any]) -> None:
    if options.get("optimized_attention_override"):
        raise H3QError("another node sets optimized_attention_override, and h3q has its own attention. Remove one.")
    for key, patch in options.get("patches_replace", {}).get("dit", {}).items():
        if key[0] == "double_block" and not isinstance(patch, _Block):
            owner = getattr(patch, "__qualname__", type(patch).__name__)
            raise H3QError(f"{owner}, from another node, also replaces block {key[1]}. Remove that node or h3q's.")


@dataclass
class _Step:
    """What one forward's blocks share."""

    blocks: Any
    execution: ExecutionConfig
    pattern: Pattern | None
    progress: float
    rows: tuple[Tensor, AttentionMetadata] | None = None


def _forward(
    execution: ExecutionConfig,
    executor: Any,
    x: Any,
    timestep: Tensor,
    context: Tensor,
    options: dict[str, Any],
    **given: Any,
) -> Any:
    model, device = executor.class_obj, x[0].device
    _check_options(options)
    for i, block in enumerate(model.blocks):
        check_block(f"blocks.{i}", block)
    if context.dtype not in (torch.bfloat16, torch.float32) or (torch.is_grad_enabled() and x[0].requires_grad):
        raise H3QError(f"h3q samples in BF16 or FP32, and can't train; this is {context.dtype}. Remove the h3q node.")
    packed, pattern = _packed_layout(x, context, given.get("minimax_payload") or {}), None
    with _lasting():
        attention8.make_tables(packed.seq_len, model.blocks[0].attn.head_dim, device)
        if execution.router:
            pattern = execution.pattern(
                packed_segments(packed.position_ids.float(), packed.img_pos, packed.audio_pos), device
            )
            _ = pattern.units, pattern.tile_of_row  # it keeps these once they are asked for
    shift = options.get("minimax_h3_sigma_shift_video", model.sigma_shift_video)
    schedule = Schedule(tuple(map(float, options.get("sample_sigmas", ()))), shift, model.sigma_shift_audio)
    options[_KEY] = _Step(
        model.blocks, execution, pattern, find_position(schedule, float(timestep.flatten()[0]) / 1000).progress
    )
    try:
        return executor(x, timestep, context, options, **given)
    finally:
        del options[_KEY]


def _packed_layout(x: Any, context: Tensor, payload: dict[str, Any]) -> Any:
    """The one that the model is about to use, but doesn't pass to a block."""
    frames, height, width = x[0].shape[2:]
    signature = context.shape[1], frames, round_up(height, 2), round_up(width, 2), x[1].shape[-1]
    if (layout := payload.get("layout")) is not None and layout.signature == signature:
        return layout
    return PackedLayout(*signature, keyframes=payload.get("keyframes"), refs=payload.get("refs"))


@dataclass(frozen=True)
class _Block:
    number: int

    def __call__(self, given: dict[str, Any], original: Any) -> dict[str, Tensor]:
        comfy.ops.run_every_op()  # the interrupt button
        x, step = given["img"].contiguous(), given["transformer_options"][_KEY]
        if step.rows is None:
            if step.pattern and len(step.pattern.tile_of_row) != len(x):
                raise H3QError("another node changes the sequence, so h3q can't tile it. Choose exact or int8.")
            with _lasting():
                step.rows = _rows(given, x)
        block, (index, layout) = step.blocks[self.number], step.rows
        layout = (
            replace(layout, pattern=step.pattern) if step.execution.is_sparse(self.number, step.progress) else layout
        )
        modulation = torch.stack(block.adaln_proj(given["t_emb"]), dim=1).to(x.dtype)
        return {"img": run_block_(x, block_weights(block, x), modulation, index, layout, step.execution)}


def _rows(given: dict[str, Any], x: Tensor) -> tuple[Tensor, AttentionMetadata]:
    """Each row's entry of the modulation, which a mask gives row by row, and its rotary angles."""
    index = torch.zeros(len(x), dtype=torch.int32, device=x.device)
    for start, stop, entry in given["mod_segments"]:
        index[start:stop] = entry
    turns = given["rope_freqs"][0, :, 0].float()
    return index, AttentionMetadata(Rotary(turns[..., 0, 0].contiguous(), turns[..., 1, 0].contiguous()))
