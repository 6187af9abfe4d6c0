"""A linear layer's stored tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from h3q.checkpoint.io.stored import Stored
from h3q.formats.layout import Format, Shape

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Layer:
    """A linear layer whose tensors are all there and well formed."""

    name: str
    shape: Shape
    format: Format | None  # None for a float weight
    tensors: dict[str, Stored]  # by suffix, without the marker

    def load(self, device: torch.device | str) -> dict[str, torch.Tensor]:
        """Read the layer's tensors onto a device."""
        return {suffix: tensor.portable().load(device) for suffix, tensor in self.tensors.items()}
