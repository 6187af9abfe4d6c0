"""Each kernel of an INT8 block by itself, with its rate of operations or of memory traffic."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from h3q.bench.timing import Benchmark, race
from h3q.bench.workload import Workload
from h3q.kernels.activations import quantize_activations
from h3q.kernels.attention8 import int8_attention
from h3q.kernels.elementwise import Norm, Residual
from h3q.kernels.matmul import matmul
from h3q.kernels.rope import NormRope, norm_rope_


def kernels(work: Workload) -> Iterator[Benchmark]:
    arch = work.architecture
    w = work.block_weights("int8")
    tokens = work.tokens
    x = work.normal(tokens, arch.hidden_size)
    shift, scale, gate, *_ = work.modulation().unbind(1)
    norm = Norm.modulated(w.norm1, shift, scale, work.tags().int(), w.norm_eps)
    residual = Residual(x, gate, work.tags().int())
    qkv = work.normal(tokens, 3, arch.num_attention_heads, arch.attention_head_dim)
    turn = NormRope(w.q_norm, w.k_norm, w.qk_norm_eps, work.layout().rotary)
    q, k, v = qkv[None].permute(2, 0, 3, 1, 4)
    out = torch.empty_like(q)
    spare = torch.empty_like(qkv)
    inputs = {layer: work.normal(tokens, layer.shape[1]) for layer in (w.qkv_proj, w.out_proj, w.fc1, w.fc2)}

    operations: dict[str, tuple[Callable[[], object], int]] = {
        "INT8 attention, all passes": (partial(int8_attention, q, k, v, out), 4 * tokens * q.numel())
    }
    for name, layer, product in (
        ("qkv_proj", w.qkv_proj, matmul),
        ("out_proj, gated residual", w.out_proj, partial(matmul, residual=residual)),
        ("fc1, SwiGLU", w.fc1, partial(matmul, swiglu=True)),
        ("fc2, gated residual", w.fc2, partial(matmul, residual=residual)),
    ):
        run = partial(
            product, quantize_activations(inputs[layer], layer.encoding), layer.product(x.dtype).weight, x.dtype
        )
        operations[name] = run, 2 * tokens * layer.shape[0] * layer.shape[1]
    traffic: dict[str, tuple[Callable[[], object], int]] = {
        "norm, rotate, quantize": (partial(quantize_activations, x, w.fc1.encoding, norm=norm), 3 * x.numel()),
        "quantize for out_proj": (
            partial(quantize_activations, inputs[w.out_proj], w.out_proj.encoding),
            3 * q.numel(),
        ),
        "quantize for fc2": (partial(quantize_activations, inputs[w.fc2], w.fc2.encoding), 3 * inputs[w.fc2].numel()),
        "q/k norm, RoPE": (partial(norm_rope_, qkv, turn), 8 * q.numel()),
        "a plain copy, as the ceiling": (partial(spare.copy_, qkv), 2 * qkv.nbytes),
    }
    results = race({name: run for name, (run, _) in (operations | traffic).items()}, work.device, work.rounds)
    for name, (_, amount) in (operations | traffic).items():
        if not results[name].skipped:
            tera = amount / results[name].ms / 1e9
            results[name].rate = f"{tera:.4g} {'TOP/s' if name in operations else 'TB/s'}"
            results[name].extra_gib = None
    yield Benchmark("Each kernel", list(results.values()))
