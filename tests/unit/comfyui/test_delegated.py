"""A block whose linear layers are called as modules gives what h3q's own layers give."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from h3q.comfyui.delegated import DelegatedLinear
from h3q.kernels.rope import Rotary
from h3q.kernels.routing import Segment
from h3q.models.dit.block import AttentionMetadata, BlockWeights, run_block_
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.linear import Linear
from support.measures import error

ROWS = 300
HIDDEN = 64
HEAD_DIM = 64
INNER = 3 * HEAD_DIM
SHAPES = {  # inputs, then outputs
    "qkv_proj": (HIDDEN, 3 * INNER),
    "out_proj": (INNER, HIDDEN),
    "to_gate_compress": (HIDDEN, INNER),
    "fc1": (HIDDEN, 192),
    "fc2": (96, HIDDEN),
}


@pytest.mark.parametrize(("attention", "budget"), [("exact", 0), ("exact", 1e-6), ("vsa", 1e-6)])
@torch.no_grad()
def test_delegated_layers(attention, budget):
    modules = {name: nn.Linear(*shape, bias=False) for name, shape in SHAPES.items()}
    norms = {"norm1": HIDDEN, "norm2": HIDDEN, "q_norm": HEAD_DIM, "k_norm": HEAD_DIM}
    norms = {name: torch.rand(width) + 0.5 for name, width in norms.items()}
    own = {name: Linear({"weight": module.weight}, None, module.weight.shape) for name, module in modules.items()}
    delegated = {name: DelegatedLinear(module) for name, module in modules.items()}

    execution = ExecutionConfig(budget, attention=attention)
    angles = torch.randn(ROWS, 24)
    metadata = AttentionMetadata(Rotary(angles.cos(), angles.sin()))
    if execution.router:
        segments = [Segment(range(44)), Segment(range(44, ROWS), (4, 8, 8))]
        metadata = replace(metadata, pattern=execution.pattern(segments, torch.device("cpu")))
    x = torch.randn(ROWS, HIDDEN)
    modulation = torch.randn(3, 6, HIDDEN)
    entries = torch.randint(3, (ROWS,), dtype=torch.int32)

    def change(layers):
        return run_block_(x.clone(), BlockWeights(**norms, **layers), modulation, entries, metadata, execution) - x

    assert error(change(delegated), change(own)) < 1e-5
