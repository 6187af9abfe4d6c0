"""A linear layer that ComfyUI multiplies, inside a block that h3q runs.

It serves every layer that h3q can't read, or would run more slowly: another loader's class, a hooked layer, a bypass
adapter other than a plain LoRA, and a format for which the card has tensor cores that h3q doesn't use.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.kernels.activations import Operand
from h3q.kernels.elementwise import Residual
from h3q.models.linear import Linear, PreparedLinear


class DelegatedLinear(Linear):
    """Calls one of ComfyUI's modules, on float inputs."""

    def __init__(self, module: Any) -> None:
        super().__init__({}, None, (module.out_features, module.in_features))
        self._call = module.__call__

    def product(self, dtype: torch.dtype) -> PreparedLinear:
        no_weight = Operand(torch.empty(0, dtype=dtype, device="meta"))
        return cast(PreparedLinear, _DelegatedProduct(self._call, no_weight))


@dataclass(frozen=True)
class _DelegatedProduct:
    """What a block asks of a ``PreparedLinear``."""

    call: Any
    weight: Operand  # the block reads only its dtype
    columns: slice | None = None  # of each of Q, K and V
    lora_up: None = None

    def lowered(self, x: Operand) -> Operand:
        """Return what every group of heads shares: the whole projection, since the module can't make a part of it."""
        return Operand(self.call(x.values))

    def heads(self, group: slice, head_dim: int) -> "_DelegatedProduct":
        """Return the part of a stacked Q, K and V projection that makes one group of heads."""
        return replace(self, columns=slice(group.start * head_dim, group.stop * head_dim))

    def __call__(
        self, x: Operand, lowered: Operand | None = None, *, swiglu: bool = False, residual: Residual | None = None
    ) -> Tensor:
        """Run the module, then ``matmul``'s epilogue in ComfyUI's arithmetic."""
        y = (self.lowered(x) if lowered is None else lowered).values
        if self.columns is not None:
            y = torch.unflatten(y, 1, (3, -1))[:, :, self.columns].flatten(1).contiguous()
        if swiglu:
            gate, value = y.chunk(2, dim=-1)
            y = F.silu(gate).mul_(value)
        if residual is not None:
            return residual.stream.addcmul_(y, residual.gate[residual.entry])
        return y
