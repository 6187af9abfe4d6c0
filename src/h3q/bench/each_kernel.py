"""Each kernel of an INT8 block by itself, with its rate of operations or of memory traffic."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from h3q.bench.timing import Benchmark, race
from h3q.bench.workload import Workload
from h3q.kernels.activations import quantize_activations
from h3q.kernels.attention8 import int8_attention
from h3q.kernels.elementwise import Norm, Residual
from h3q.kernels.matmul import matmul
from h3q.kernels.rope import NormRope, norm_rope_
from h3q.models.dit.block import BlockWeights

_QUANTIZE_BYTES = 3  # for each value: two read and one written
_ROPE_BYTES = 8  # for each value of Q: it and one of K are read and written


class _Kernel(NamedTuple):
    name: str
    run: Callable[[], object]
    amount: int  # of operations or bytes
    unit: str


def each_kernel(work: Workload) -> Iterator[Benchmark]:
    """Time the products, and then the kernels that memory bounds."""
    weights = work.block_weights("int8")
    kernels = [*_products(work, weights), *_row_kernels(work, weights)]
    results = race({kernel.name: kernel.run for kernel in kernels}, work.device, work.rounds)
    for kernel in kernels:
        result = results[kernel.name]
        result.extra_gib = None
        if not result.skipped:
            result.rate = f"{kernel.amount / result.ms / 1e9:.4g} {kernel.unit}"
    yield Benchmark("Each kernel", list(results.values()))


def _products(work: Workload, w: BlockWeights) -> Iterator[_Kernel]:
    q, k, v = work.qkv()
    attend = partial(int8_attention, q, k, v, torch.empty_like(q))
    yield _Kernel("INT8 attention, all passes", attend, 4 * work.tokens * q.numel(), "TOP/s")

    stream = work.normal(work.tokens, work.architecture.hidden_size)
    residual = Residual(stream, work.modulation()[:, 2], work.tags().int())
    for name, layer, product in (
        ("qkv_proj", w.qkv_proj, matmul),
        ("out_proj, gated residual", w.out_proj, partial(matmul, residual=residual)),
        ("fc1, SwiGLU", w.fc1, partial(matmul, swiglu=True)),
        ("fc2, gated residual", w.fc2, partial(matmul, residual=residual)),
    ):
        outputs, inputs = layer.shape
        x = quantize_activations(work.normal(work.tokens, inputs), layer.encoding)
        run = partial(product, x, layer.product(stream.dtype).weight, stream.dtype)
        yield _Kernel(name, run, 2 * work.tokens * outputs * inputs, "TOP/s")


def _row_kernels(work: Workload, w: BlockWeights) -> Iterator[_Kernel]:
    shift, scale, *_ = work.modulation().unbind(1)
    norm = Norm.modulated(w.norm1, shift, scale, work.tags().int(), w.norm_eps)
    for name, layer, prologue in (
        ("norm, rotate, quantize", w.fc1, norm),
        ("quantize for out_proj", w.out_proj, None),
        ("quantize for fc2", w.fc2, None),
    ):
        x = work.normal(work.tokens, layer.shape[1])
        run = partial(quantize_activations, x, layer.encoding, norm=prologue)
        yield _Kernel(name, run, _QUANTIZE_BYTES * x.numel(), "TB/s")

    qkv = work.normal(work.tokens, 3, work.architecture.num_attention_heads, work.architecture.attention_head_dim)
    settings = NormRope(w.q_norm, w.k_norm, w.qk_norm_eps, work.layout().rotary)
    yield _Kernel("q/k norm, RoPE", partial(norm_rope_, qkv, settings), _ROPE_BYTES * qkv[:, 0].numel(), "TB/s")
    yield _Kernel("a plain copy, as the ceiling", partial(torch.empty_like(qkv).copy_, qkv), 2 * qkv.nbytes, "TB/s")
