"""Keeping what adapters add to a block apart from the block's own weights, so that adapters can change without them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from h3q.models.dit.block import BlockWeights
from h3q.models.linear import Linear
from h3q.runtime.offload import LayerOffloader, LayerSpec
from h3q.runtime.transfer import Tensors

Value = TypeVar("Value")

_OVERLAY = "overlay:"


class Overlay(NamedTuple):
    """What adapters lay over one block, keyed as in ``BlockWeights``."""

    members: dict[str, Tensor | Linear]  # the norms, patched or not, and any new gate
    factors: dict[str, dict[str, Tensor]]  # of each linear layer that has a LoRA

    def on(self, block: BlockWeights) -> BlockWeights:
        """Return the adapted block, which shares the base block's weights."""
        members: dict[str, Any] = dict(self.members)
        for key, factors in self.factors.items():
            linear: Linear = members.get(key) or getattr(block, key)
            members[key] = linear.with_lora(factors)
        return replace(block, **members)


class OverlaidBlocks:
    """Base blocks and their overlays, streamed side by side. Each block is valid until the next is asked for."""

    def __init__(self, base: LayerOffloader[BlockWeights], overlays: LayerOffloader[Overlay]) -> None:
        self.base = base
        self.overlays = overlays

    def __len__(self) -> int:
        return len(self.base)

    def __iter__(self) -> Iterator[BlockWeights]:
        for block, overlay in zip(self.base, self.overlays, strict=True):
            yield overlay.on(block)


class BaseStacks(nn.Module):
    """A transformer's blocks and refiner as its checkpoint has them, kept for the next transformer to take over."""

    def __init__(self, stacks: dict[str, LayerOffloader[BlockWeights]]) -> None:
        super().__init__()
        self.stacks = stacks

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let go of the stacks when ``.to()`` moves the model, or they would hold on to the old device's memory."""
        for name, stack in list(self.stacks.items()):
            probe = torch.empty(0, device=stack.device)
            if fn(probe).device != probe.device:
                del self.stacks[name]
        return self


def runnable_blocks(
    base: LayerOffloader[BlockWeights], overlays: LayerOffloader[Overlay] | None
) -> Iterable[nn.Module]:
    """Return a stack's blocks. Resident ones are a ModuleList, so they move with ``.to()`` and have a state dict."""
    blocks = base if overlays is None else OverlaidBlocks(base, overlays)
    return nn.ModuleList(blocks) if len(base.resident) == len(base) else blocks


def overlaid_spec(base: LayerSpec[BlockWeights], overlay: LayerSpec[Overlay]) -> LayerSpec[BlockWeights]:
    """Return one spec for a block and its overlay, to measure them together or to load a single block."""

    def convert(tensors: Tensors) -> Tensors:
        of_base, of_overlay = _split(tensors)
        return _joined(base.convert(of_base), overlay.convert(of_overlay))

    def build(tensors: Tensors) -> BlockWeights:
        of_base, of_overlay = _split(tensors)
        return overlay.build(of_overlay).on(base.build(of_base))

    return LayerSpec(_joined(base.stored, overlay.stored), _joined(base.ready, overlay.ready), convert, build)


def _joined(of_base: Mapping[str, Value], of_overlay: Mapping[str, Value]) -> dict[str, Value]:
    return {**of_base, **{f"{_OVERLAY}{name}": tensor for name, tensor in of_overlay.items()}}


def _split(tensors: Tensors) -> tuple[Tensors, Tensors]:
    of_base = {name: tensor for name, tensor in tensors.items() if not name.startswith(_OVERLAY)}
    of_overlay = {name.removeprefix(_OVERLAY): tensor for name, tensor in tensors.items() if name not in of_base}
    return of_base, of_overlay
