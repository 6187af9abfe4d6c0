"""Attaching h3q to a ComfyUI model, as one wrapper on a clone of its patcher."""

from functools import partial
from typing import Any

import torch
from comfy.ldm.minimax.model import MiniMaxH3Model
from comfy.patcher_extension import WrappersMP

from h3q.comfyui.choice import Request, choose
from h3q.comfyui.forward import wrap_forward
from h3q.comfyui.model_file import describe_model_file
from h3q.comfyui.notes import Notes
from h3q.comfyui.speed import slow_path_note
from h3q.errors import H3QError
from h3q.kernels.attention import check_kind
from h3q.kernels.backend import backend_for

_WRAPPER_KEY = "h3q"


def patch_model(
    patcher: Any,
    attention: str,
    budget: float,
    sol_tau: float = 1.0,
    *,
    as_int8: bool = False,
    node_id: str | None = None,
) -> tuple[Any, Notes]:
    """Return a patcher whose blocks run on h3q, or the same one if that would be slower, and the notes to show."""
    model = patcher.get_model_object("diffusion_model")
    if not isinstance(model, MiniMaxH3Model):
        raise H3QError(f"h3q runs MiniMax-H3, and this model is a {type(model).__name__}. Remove the h3q node.")
    too_slow = slow_path_note(patcher.load_device)
    if too_slow:
        return patcher, Notes(node_id, [too_slow])

    model_file = describe_model_file(patcher)
    has_gates = any(".to_gate_compress" in name for name, _ in model.blocks[0].named_modules())
    request = Request(attention, budget, sol_tau, model_file.trained, has_gates, as_int8)
    alone = choose(request)  # so that bad inputs stop the workflow here, before the text encoder runs
    assert alone.execution is not None
    check_kind(alone.execution.attention, model.blocks[0].attn.head_dim)

    notes = Notes(node_id, [f"Kernels: {backend_for(patcher.load_device).description}.", *model_file.notes])
    wrapper = torch.compiler.disable(wrap_forward)  # a Torch Compile node would trace h3q's Python to no gain
    clone = patcher.clone()
    clone.remove_wrappers_with_key(WrappersMP.DIFFUSION_MODEL, _WRAPPER_KEY)
    clone.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, _WRAPPER_KEY, partial(wrapper, request, notes))
    return clone, notes
