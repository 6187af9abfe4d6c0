"""What ``h3q bench`` measures."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.bench import peers
from h3q.bench.kernels import kernels
from h3q.bench.timing import Benchmark, race, relative_error
from h3q.bench.workload import Workload
from h3q.checkpoint.synthetic import random_checkpoint
from h3q.formats.int8_linear import int8_linear
from h3q.formats.layout import WRITABLE
from h3q.kernels.attention import attention as h3q_attention
from h3q.kernels.attention import tiled_attention
from h3q.kernels.routing import Pattern, Segment, sol_pattern
from h3q.kernels.sparse import sparse_attention
from h3q.loading.dit_loader import DitLoader
from h3q.models.dit.block import BlockWeights, run_block_
from h3q.models.dit.execution import ExecutionConfig

_LINEARS = ("qkv_proj", "out_proj", "fc1", "fc2")
_CHECKED_ROWS = 1024


def linears(work: Workload) -> Iterator[Benchmark]:
    floats = work.block_weights(None)
    int8 = work.block_weights("int8")
    inputs = {name: work.normal(work.tokens, getattr(int8, name).shape[1]) for name in _LINEARS}
    layers: dict[str, dict[str, Callable[[Tensor], Tensor]]] = {
        "h3q INT8": {name: partial(int8_linear, **getattr(int8, name).tensors) for name in _LINEARS},
        "PyTorch BF16": {name: partial(F.linear, **getattr(floats, name).tensors) for name in _LINEARS},
    }
    if peers.kitchen():
        layers["kitchen INT8"] = {name: peers.kitchen_linear(getattr(int8, name)) for name in _LINEARS}

    def run_all(contender: str) -> None:
        for name, layer in layers[contender].items():
            layer(inputs[name])

    results = race({contender: partial(run_all, contender) for contender in layers}, work.device, work.rounds)
    x = inputs["fc2"][:_CHECKED_ROWS]
    exact = F.linear(x.float(), floats.fc2.tensors["weight"].float())
    for contender, result in results.items():
        result.error = relative_error(layers[contender]["fc2"](x), exact)
    yield Benchmark("The four linears, rotation included", list(results.values()), list(layers)[-1], "fc2 in FP32")


def our_block(
    work: Workload, weights: BlockWeights, execution: ExecutionConfig, pattern: Pattern | None = None
) -> Callable[[Tensor], Tensor]:
    modulation = work.modulation()
    index = work.tags().int()
    layout = replace(work.layout(), pattern=pattern)
    return lambda x: run_block_(x, weights, modulation, index, layout, execution)


def race_blocks(title: str, work: Workload, blocks: dict[str, Callable[[Tensor], Tensor]], reference: str) -> Benchmark:
    """The last contender is the baseline. Errors are of the change that a block makes to its input."""
    x = work.normal(work.tokens, work.architecture.hidden_size)
    stream = x.clone()
    results = race({name: partial(block, stream) for name, block in blocks.items()}, work.device, work.rounds)

    def change(name: str) -> Tensor:
        return blocks[name](x.clone())[-_CHECKED_ROWS:].float() - x[-_CHECKED_ROWS:]

    if not results[reference].skipped:
        expected = change(reference)
        for name, result in results.items():
            result.error = None if result.skipped else relative_error(change(name), expected)
    return Benchmark(title, list(results.values()), list(blocks)[-1], reference)


def attention(work: Workload) -> Iterator[Benchmark]:
    arch = work.architecture
    q, k, v = work.normal(3, 1, work.tokens, arch.num_attention_heads, arch.attention_head_dim).transpose(2, 3)
    kinds: dict[str, Callable[..., Tensor]] = {"h3q INT8": partial(h3q_attention, kind="int8")}
    if theirs := peers.kitchen_attention(work):
        kinds["kitchen INT8"] = theirs
    kinds["PyTorch exact"] = h3q_attention
    results = race({name: partial(kind, q, k, v) for name, kind in kinds.items()}, work.device, work.rounds)
    sample = slice(None), slice(2), slice(-_CHECKED_ROWS, None)
    exact = tiled_attention(q[sample].float(), k[:, :2], v[:, :2])
    for name, result in results.items():
        result.error = None if result.skipped else relative_error(kinds[name](q, k, v)[sample], exact)
    yield Benchmark("Attention, its quantization included", list(results.values()), "PyTorch exact", "FP32 attention")


def block(work: Workload) -> Iterator[Benchmark]:
    floats = work.block_weights(None)
    int8 = work.block_weights("int8")
    blocks = {
        "h3q INT8, INT8 attention": our_block(work, int8, ExecutionConfig(attention="int8")),
        "h3q INT8, budget 0": our_block(work, int8, ExecutionConfig(0)),
        "h3q INT8, budget 0.25": our_block(work, int8, ExecutionConfig(0.25)),
        "diffusers BF16": peers.diffusers_block(work, floats),
    }
    if theirs := peers.kitchen_attention(work):
        blocks["kitchen INT8, INT8 attention"] = peers.kitchen_block(work, int8, theirs)
    if peers.kitchen():
        blocks["kitchen INT8"] = peers.kitchen_block(work, int8)
    yield race_blocks("One block; attention is exact unless stated", work, blocks, "diffusers BF16")


def sparse(work: Workload) -> Iterator[Benchmark]:
    arch = work.architecture
    int8 = work.block_weights("int8")
    qkv = work.normal(3, 1, work.tokens, arch.num_attention_heads, arch.attention_head_dim).transpose(2, 3)
    out = torch.empty_like(qkv[0])
    tenth = work.tenth()
    sol = sol_pattern([Segment(range(work.tokens))], 1, work.device)
    top_k = peers.kitchen_sparse(work, topk_ratio=0.1, tail=False)
    for title, pattern, theirs in (
        ("Attention on 10% of tiles", tenth, top_k),
        ("Sol-Attn, tau 1", sol, peers.kitchen_sparse(work, tau=1.0)),
    ):
        kinds: dict[str, Callable[[], object]] = {
            name: partial(sparse_attention, qkv[0], qkv[1], qkv[2], out, pattern, int8=name == "h3q INT8")
            for name in ("h3q INT8", "h3q BF16")
        }
        kinds |= {"kitchen INT8": partial(theirs, *qkv)} if theirs else {}
        results = race(kinds, work.device, work.rounds)
        yield Benchmark(f"{title}, routing and quantization included", list(results.values()), list(kinds)[-1])
    blocks = {
        f"h3q, {name} in {bits}": our_block(
            work, int8, ExecutionConfig(attention=kind + "-int8" * (bits == "INT8")), pattern
        )
        for name, kind, pattern in (("10% of tiles", "vsa", tenth), ("Sol-Attn", "sol", sol))
        for bits in ("INT8", "BF16")
    }
    blocks |= {"kitchen, 10% of tiles in INT8": peers.kitchen_block(work, int8, top_k)} if top_k else {}
    x = work.normal(work.tokens, arch.hidden_size)
    results = race({name: partial(block, x) for name, block in blocks.items()}, work.device, work.rounds)
    yield Benchmark("One INT8 block with sparse attention", list(results.values()), list(blocks)[-1])


def formats(work: Workload) -> Iterator[Benchmark]:
    blocks = {}
    for name in WRITABLE:
        weights = work.block_weights(name)
        blocks[f"h3q {name}"] = our_block(work, weights, ExecutionConfig(0))
        if peers.kitchen():
            blocks[f"kitchen {name}"] = peers.kitchen_block(work, weights)
    blocks["h3q BF16"] = our_block(work, work.block_weights(None), ExecutionConfig(0))
    yield race_blocks("One block in each format, exact attention", work, blocks, "h3q BF16")


def step(work: Workload) -> Iterator[Benchmark]:
    count = work.architecture.num_layers
    model = DitLoader.plan(random_checkpoint(work.architecture), quantize="int8").transformer(
        work.device, ExecutionConfig()
    )
    inputs = work.step_inputs()
    x = work.normal(work.tokens, work.architecture.hidden_size)
    model.prepare(inputs["timestep"])

    def blocks_alone(one_block: Callable[[Tensor], Tensor]) -> None:
        for _ in range(count):
            one_block(x)

    for kind in ("exact", "int8"):
        model.execution = ExecutionConfig(attention=kind)
        contenders = {
            "the whole transformer": partial(model, **inputs),
            f"one block, {count} times": partial(
                blocks_alone, our_block(work, next(iter(model.blocks)), model.execution)
            ),
        }
        results = race(contenders, work.device, min(work.rounds, 2))
        yield Benchmark(f"One step: INT8, {kind} attention", list(results.values()), list(results)[-1])


SUITES = {
    "linears": linears,
    "attention": attention,
    "block": block,
    "sparse": sparse,
    "formats": formats,
    "kernels": kernels,
    "step": step,
}
