"""What ``h3q bench`` measures."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.bench import peers
from h3q.bench.each_kernel import each_kernel
from h3q.bench.packed_blocks import GGUF_TYPES, LINEARS, run_as_int8, to_gguf
from h3q.bench.timing import Benchmark, float_error, race
from h3q.bench.workload import Workload
from h3q.checkpoint.synthetic import random_checkpoint
from h3q.formats.int8_linear import int8_linear
from h3q.formats.layout import WRITABLE
from h3q.kernels.attention import attention as h3q_attention
from h3q.kernels.exact_attention import tiled_attention
from h3q.kernels.routing import Pattern, Segment, sol_pattern
from h3q.kernels.sparse import sparse_attention
from h3q.loading.dit_loader import DitLoader
from h3q.models.dit.block import BlockWeights, run_block_
from h3q.models.dit.execution import ExecutionConfig

Block = Callable[[Tensor], Tensor]

_CHECKED_ROWS = 1024
_CHECKED_HEADS = 2
_MOST_STEP_ROUNDS = 2
_NOT_INT8 = ("fp8", "nvfp4", *GGUF_TYPES)


def linears(work: Workload) -> Iterator[Benchmark]:
    """Time a block's four linear layers together."""
    floats = work.block_weights(None)
    int8 = work.block_weights("int8")
    inputs = {name: work.normal(work.tokens, getattr(int8, name).shape[1]) for name in LINEARS}
    layers: dict[str, dict[str, Callable[[Tensor], Tensor]]] = {
        "h3q INT8": {name: partial(int8_linear, **getattr(int8, name).tensors) for name in LINEARS},
        "PyTorch BF16": {name: partial(F.linear, **getattr(floats, name).tensors) for name in LINEARS},
    }
    if peers.kitchen():
        layers["kitchen INT8"] = {name: peers.kitchen_linear(getattr(int8, name)) for name in LINEARS}

    def run_all(contender: str) -> None:
        for name, layer in layers[contender].items():
            layer(inputs[name])

    results = race({contender: partial(run_all, contender) for contender in layers}, work.device, work.rounds)
    x = inputs["fc2"][:_CHECKED_ROWS]
    exact = F.linear(x.float(), floats.fc2.tensors["weight"].float())
    for contender, result in results.items():
        result.error = float_error(layers[contender]["fc2"](x), exact)
    yield Benchmark("The four linears, rotation included", list(results.values()), list(layers)[-1], "fc2 in FP32")


def attention(work: Workload) -> Iterator[Benchmark]:
    """Time dense attention."""
    q, k, v = work.qkv()
    kinds: dict[str, Callable[..., Tensor]] = {"h3q INT8": partial(h3q_attention, kind="int8")}
    theirs = peers.kitchen_attention(work)
    if theirs:
        kinds["kitchen INT8"] = theirs
    kinds["PyTorch exact"] = h3q_attention
    results = race({name: partial(kind, q, k, v) for name, kind in kinds.items()}, work.device, work.rounds)

    sample = slice(None), slice(_CHECKED_HEADS), slice(-_CHECKED_ROWS, None)
    exact = tiled_attention(q[sample].float(), k[:, :_CHECKED_HEADS], v[:, :_CHECKED_HEADS])
    for name, result in results.items():
        if not result.skipped:
            result.error = float_error(kinds[name](q, k, v)[sample], exact)
    yield Benchmark("Attention, its quantization included", list(results.values()), "PyTorch exact", "FP32 attention")


def block(work: Workload) -> Iterator[Benchmark]:
    """Time one block with dense attention."""
    int8 = work.block_weights("int8")
    blocks = {
        "h3q INT8, INT8 attention": our_block(work, int8, ExecutionConfig(attention="int8")),
        "h3q INT8, budget 0": our_block(work, int8, ExecutionConfig(0)),
        "h3q INT8, budget 0.25": our_block(work, int8, ExecutionConfig(0.25)),
        "diffusers BF16": peers.diffusers_block(work, work.block_weights(None)),
    }
    theirs = peers.kitchen_attention(work)
    if theirs:
        blocks["kitchen INT8, INT8 attention"] = peers.kitchen_block(work, int8, theirs)
    if peers.kitchen():
        blocks["kitchen INT8"] = peers.kitchen_block(work, int8)
    yield race_blocks("One block; attention is exact unless stated", work, blocks, "diffusers BF16")


def sparse(work: Workload) -> Iterator[Benchmark]:
    """Time sparse attention alone, and in a block."""
    tenth = work.tenth()
    sol = sol_pattern([Segment(range(work.tokens))], 1, work.device)
    their_tenth = peers.kitchen_sparse(work, topk_ratio=0.1, tail=False)
    yield _race_sparse("Attention on 10% of tiles", work, tenth, their_tenth)
    yield _race_sparse("Sol-Attn, tau 1", work, sol, peers.kitchen_sparse(work, tau=1.0))

    int8 = work.block_weights("int8")
    blocks = {
        "h3q, 10% of tiles in INT8": our_block(work, int8, ExecutionConfig(attention="vsa-int8"), tenth),
        "h3q, 10% of tiles in BF16": our_block(work, int8, ExecutionConfig(attention="vsa"), tenth),
        "h3q, Sol-Attn in INT8": our_block(work, int8, ExecutionConfig(attention="sol-int8"), sol),
        "h3q, Sol-Attn in BF16": our_block(work, int8, ExecutionConfig(attention="sol"), sol),
    }
    if their_tenth:
        blocks["kitchen, 10% of tiles in INT8"] = peers.kitchen_block(work, int8, their_tenth)
    x = work.normal(work.tokens, work.architecture.hidden_size)
    results = race({name: partial(block, x) for name, block in blocks.items()}, work.device, work.rounds)
    yield Benchmark("One INT8 block with sparse attention", list(results.values()), list(blocks)[-1])


def formats(work: Workload) -> Iterator[Benchmark]:
    """Time one block in each format: in its own arithmetic, and turned into INT8 at each use."""
    floats = work.block_weights(None)
    execution = ExecutionConfig(0)
    blocks = {}
    added_to = {}
    for name in (*WRITABLE, *GGUF_TYPES):
        weights = to_gguf(floats, name) if name in GGUF_TYPES else work.block_weights(name)
        blocks[f"h3q {name}"] = our_block(work, weights, execution)
        if name in _NOT_INT8:
            blocks[f"h3q {name}, run as INT8"] = our_block(work, run_as_int8(weights), execution)
            added_to[f"h3q {name}, run as INT8"] = f"h3q {name}"
        if peers.kitchen() and name in WRITABLE:
            blocks[f"kitchen {name}"] = peers.kitchen_block(work, weights)
    blocks["h3q BF16"] = our_block(work, floats, execution)
    yield race_blocks("One block in each format, exact attention", work, blocks, "h3q BF16", added_to)


def step(work: Workload) -> Iterator[Benchmark]:
    """Time the whole transformer beside its blocks alone."""
    count = work.architecture.num_layers
    loader = DitLoader.plan(random_checkpoint(work.architecture), quantize="int8")
    model = loader.transformer(work.device, ExecutionConfig())
    inputs = work.step_inputs()
    model.prepare(inputs["timestep"])
    x = work.normal(work.tokens, work.architecture.hidden_size)

    def repeat(one_block: Block) -> None:
        for _ in range(count):
            one_block(x)

    for kind in ("exact", "int8"):
        model.execution = ExecutionConfig(attention=kind)
        one_block = our_block(work, next(iter(model.blocks)), model.execution)
        contenders = {
            "the whole transformer": partial(model, **inputs),
            f"one block, {count} times": partial(repeat, one_block),
        }
        results = race(contenders, work.device, min(work.rounds, _MOST_STEP_ROUNDS))
        yield Benchmark(f"One step: INT8, {kind} attention", list(results.values()), list(results)[-1])


def our_block(
    work: Workload, weights: BlockWeights, execution: ExecutionConfig, pattern: Pattern | None = None
) -> Block:
    """Return a function that runs h3q's block on the residual stream, in place."""
    modulation = work.modulation()
    index = work.tags().int()
    layout = replace(work.layout(), pattern=pattern)
    return lambda x: run_block_(x, weights, modulation, index, layout, execution)


def race_blocks(
    title: str, work: Workload, blocks: dict[str, Block], reference: str, added_to: Mapping[str, str] | None = None
) -> Benchmark:
    """Time blocks against the last of them, and measure the error of the change that each makes to its input.

    ``added_to`` gives some blocks a second reference, for their added error.
    """
    x = work.normal(work.tokens, work.architecture.hidden_size)
    stream = x.clone()
    results = race({name: partial(block, stream) for name, block in blocks.items()}, work.device, work.rounds)
    changes = {
        name: block(x.clone())[-_CHECKED_ROWS:].float() - x[-_CHECKED_ROWS:]
        for name, block in blocks.items()
        if not results[name].skipped
    }
    for name, change in changes.items():
        if reference in changes:
            results[name].error = float_error(change, changes[reference])
        if added_to and added_to.get(name) in changes:
            results[name].added_error = float_error(change, changes[added_to[name]])
    return Benchmark(title, list(results.values()), list(blocks)[-1], reference)


def _race_sparse(title: str, work: Workload, pattern: Pattern, theirs: Callable[..., Tensor] | None) -> Benchmark:
    q, k, v = work.qkv()
    ours = partial(sparse_attention, q, k, v, torch.empty_like(q), pattern)
    kinds: dict[str, Callable[[], object]] = {
        "h3q INT8": partial(ours, int8=True),
        "h3q BF16": partial(ours, int8=False),
    }
    if theirs:
        kinds["kitchen INT8"] = partial(theirs, q, k, v)
    results = race(kinds, work.device, work.rounds)
    return Benchmark(f"{title}, routing and quantization included", list(results.values()), list(kinds)[-1])


SUITES = {
    "linears": linears,
    "attention": attention,
    "block": block,
    "sparse": sparse,
    "formats": formats,
    "kernels": each_kernel,
    "step": step,
}
