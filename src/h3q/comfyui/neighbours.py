"""Finding what other nodes have patched into a model, and which of those patches h3q may take over.

A patch that only makes attention faster, or cuts work into chunks, is recognised by its function's name and module.
Any other may change what the model computes, so the blocks that it touches are left to ComfyUI.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

from torch import nn

from h3q.comfyui.layers import LINEAR_LAYERS, is_comfyui_class, is_own_forward

_LONGEST_CHAIN = 16  # of attention overrides that call one another


class Job(Enum):
    """What a patch does, in the words of a note."""

    CHUNKS = "chunking"
    EXACT = "exact attention"
    INT8 = "8-bit attention"
    SOL = "Sol-Attn"
    VSA = "VSA"
    OTHER_SPARSE = "sparse attention"
    UNKNOWN = "attention"


# The first that matches wins.
_SIGNS = {
    Job.SOL: r"sol[-_]?attn",
    Job.OTHER_SPARSE: r"sparse[-_]?att",
    Job.INT8: r"sage[-_]?att|attention\w*_(sage|int8)",
    Job.EXACT: r"attention(_override)?_(pytorch|flash|xformers|basic|split|sub_quad)|flash[-_]?att",
    Job.CHUNKS: r"(ffn|mlp|feed_?forward)_?chunk|chunk(ed)?_?(ffn|mlp|feed_?forward|forward)|low_?(mem|vram)",
}


class Neighbour(NamedTuple):
    """Another node's patch."""

    name: str
    job: Job
    tau: float | None = None  # Sol-Attn's threshold
    sparsity: float | None = None  # the share of tiles that VSA skips
    picks_blocks: bool = False  # it gives an ``attention`` argument to each block that it wants sparse


class Survey(NamedTuple):
    """What other nodes have done to the blocks."""

    neighbours: list[Neighbour]  # the patches that h3q can take over
    obstacles: dict[int, str]  # why each block that must be left to ComfyUI is


def survey_blocks(blocks: Sequence[nn.Module]) -> Survey:
    """Sort the patches on the modules that h3q never calls, and whose effect would therefore be lost."""
    neighbours: dict[Neighbour, None] = {}
    obstacles: dict[int, str] = {}
    for index, block in enumerate(blocks):
        for path, module in _skipped_modules(block):
            if not is_comfyui_class(module):
                obstacles.setdefault(index, f"{path} is another node's {type(module).__name__}")
                continue
            for patch in _patches_on(module):
                neighbour = identify(patch)
                if neighbour.job is Job.UNKNOWN:
                    obstacles.setdefault(index, f"{path} is patched by {neighbour.name}")
                elif patch not in _hooks_on(module):  # a hook outlasts its node, so it says nothing of this workflow
                    neighbours[neighbour] = None
    if obstacles:
        # One block's hook may undo what another's did, such as reordering the rows. So either all run or none.
        for index, block in enumerate(blocks):
            if _hooks_on(block):
                obstacles.setdefault(index, "their hooks go with those of other blocks")
    return Survey(list(neighbours), obstacles)


def attention_overrides(override: Callable[..., Any] | None) -> list[Neighbour]:
    """Identify an ``optimized_attention_override``, then each earlier one that it falls back on."""
    neighbours: list[Neighbour] = []
    while override is not None and len(neighbours) < _LONGEST_CHAIN:
        neighbours.append(identify(override))
        override = _captured(override).get("previous")
    return neighbours


def identify(patch: Callable[..., Any]) -> Neighbour:
    """Return what a patch does, as far as its name and the values that it captured tell."""
    captured = _captured(patch)
    name = _name_of(patch)
    if "set_model_optimized_attention" in name and "optimized_attention" in captured:
        # ComfyUI's wrapper around one of its attention backends.
        backend = identify(captured["optimized_attention"])
        return backend._replace(job=Job.EXACT) if backend.job is Job.UNKNOWN else backend

    job = next((job for job, sign in _SIGNS.items() if re.search(sign, name, re.IGNORECASE)), Job.UNKNOWN)
    settings = captured.get("patch")
    if job is Job.OTHER_SPARSE and all(hasattr(settings, field) for field in ("vsa", "tau", "topk_ratio")):
        return _sparse_attention_node(settings)
    tau = captured.get("tau")
    if job is Job.SOL and isinstance(tau, int | float):
        return Neighbour(name, job, tau=tau)
    return Neighbour(name, job)


def _sparse_attention_node(settings: Any) -> Neighbour:
    """Describe ComfyUI's own sparse attention, which has three methods. h3q lacks the third, SLA."""
    name = "Model Sparse Attention"
    if settings.vsa:
        return Neighbour(name, Job.VSA, sparsity=1 - settings.topk_ratio, picks_blocks=True)
    if not settings.topk_ratio:
        return Neighbour(name, Job.SOL, tau=settings.tau, picks_blocks=True)
    return Neighbour(name, Job.OTHER_SPARSE)


def _skipped_modules(block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules whose work h3q does itself. It can call the linear layers and AdaLN, whatever they are."""
    called = tuple(f"{path}." for path in (*LINEAR_LAYERS, "adaln_proj"))
    for path, module in block.named_modules():
        if not f"{path}.".startswith(called):
            yield path or "the block", module


def _patches_on(module: nn.Module) -> list[Callable[..., Any]]:
    replaced = [] if is_own_forward(module, module.forward) else [module.forward]
    return replaced + _hooks_on(module)


def _hooks_on(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _name_of(patch: Callable[..., Any]) -> str:
    """Return a callable's module and name. A custom node's module is named by its path, whose folders are dropped."""
    patch = getattr(patch, "func", patch)  # a functools.partial
    named = patch if hasattr(patch, "__qualname__") else type(patch)
    module = re.split(r"[\\/]", named.__module__ or "")[-1]
    return f"{module}.{named.__qualname__.replace('.<locals>', '')}"


def _captured(patch: Callable[..., Any]) -> dict[str, Any]:
    """Return the variables that a function took from the one that made it."""
    function = getattr(patch, "__func__", patch)
    if not inspect.isfunction(function):
        return {}
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # it was never assigned
            continue
    return variables
