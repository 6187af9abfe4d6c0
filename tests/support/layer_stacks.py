"""Stacks of small layers for the offloader's tests, with a record of what was read and converted."""

from dataclasses import dataclass, field

import torch

from h3q.checkpoint.io.stored import Span, Stored
from h3q.runtime.offload import LayerSpec


@dataclass
class CountingSource:
    """Stands in for a file, and counts its reads."""

    data: bytes
    reads: int = 0

    def read_into(self, offset, buffer):
        self.reads += 1
        buffer[:] = self.data[offset : offset + len(buffer)]


@dataclass
class Stack:
    specs: list = field(default_factory=list)
    sources: list = field(default_factory=list)
    expected: list = field(default_factory=list)

    @property
    def reads(self):
        return sum(source.reads for source in self.sources)

    def assert_yielded_by(self, offloader, before_use=lambda: None):
        """Check every layer of one pass. Nothing waits for the device until the pass is over."""
        seen = []
        for layer in offloader:
            before_use()
            seen.append({name: tensor.clone() for name, tensor in layer.items()})
        assert len(seen) == len(self.expected)
        for index, (layer, expected) in enumerate(zip(seen, self.expected, strict=True)):
            for name, tensor in expected.items():
                assert torch.equal(layer[name].cpu(), tensor), f"layer {index}'s {name} differs"


def make_stack(count=7, *, ready="F32", size=1000):
    """Return layers that are stored in FP32 and run in the dtype that ``ready`` names."""
    dtype = {"F32": torch.float32, "BF16": torch.bfloat16}[ready]
    stack = Stack()
    for _ in range(count):
        weight = torch.randn(size)
        bias = torch.randn(3)
        source = CountingSource(weight.numpy().tobytes() + bias.numpy().tobytes())
        stored = {
            "weight": Stored("F32", (size,), (Span(source, 0, 4 * size),)),
            "bias": Stored("F32", (3,), (Span(source, 4 * size, 12),)),
        }
        layout = stored | {"weight": Stored(ready, (size,))}
        spec = LayerSpec(stored, layout, lambda tensors: tensors | {"weight": tensors["weight"].to(dtype)}, dict)
        stack.specs.append(spec)
        stack.sources.append(source)
        stack.expected.append({"weight": weight.to(dtype), "bias": bias})
    return stack
