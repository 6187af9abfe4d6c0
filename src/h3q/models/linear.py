"""A linear layer that keeps its weight as the checkpoint stores it, with any LoRA beside it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from h3q.formats import codec
from h3q.formats.layout import Format, Shape
from h3q.kernels.activations import Encoding, Operand, quantize_activations
from h3q.kernels.elementwise import Residual
from h3q.kernels.matmul import matmul


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class PreparedLinear(NamedTuple):
    """A layer unpacked for inputs of one dtype."""

    dtype: torch.dtype
    weight: Operand
    bias: Tensor | None
    lora_down: Operand | None
    lora_up: Tensor | None

    def heads(self, group: slice, head_dim: int) -> "PreparedLinear":
        """The outputs for some heads of a stacked Q, K and V."""

        def cut(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.unflatten(0, (3, -1, head_dim))[:, group]

        values, bias = cut(self.weight.values), cut(self.bias)
        assert values is not None
        weight = Operand(values, cut(self.weight.scale))
        return self._replace(weight=weight, bias=None if bias is None else bias.flatten(), lora_up=cut(self.lora_up))

    def lowered(self, x: Operand) -> Operand | None:
        """A LoRA's first product, which every group of heads shares."""
        return self.lora_down and Operand(matmul(x, self.lora_down, self.dtype))

    def __call__(
        self, x: Operand, lowered: Operand | None = None, *, swiglu: bool = False, residual: Residual | None = None
    ) -> Tensor:
        addend = None
        if self.lora_up is not None and (lowered := lowered or self.lowered(x)):
            addend = matmul(lowered, Operand(self.lora_up), self.dtype)
        dtype = residual.stream.dtype if residual else self.dtype
        return matmul(x, self.weight, dtype, bias=self.bias, addend=addend, swiglu=swiglu, residual=residual)


class Linear(nn.Module):
    """``tensors`` are those of ``fmt.slots`` or a float ``weight``, and perhaps a ``bias`` and a LoRA's factors.

    ``lora_down`` is encoded as the layer's input is, with ``lora_down_scale``; ``lora_up`` is a float.
    """

    def __init__(self, tensors: Mapping[str, Tensor], fmt: Format | None, shape: Shape) -> None:
        super().__init__()
        self.format, self.shape = fmt, shape
        for suffix, tensor in tensors.items():
            self.register_parameter(suffix, frozen(tensor))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return dict(self.named_parameters(remove_duplicate=False))

    @property
    def encoding(self) -> Encoding | None:
        """How the input must be quantized."""
        return codec.activation_encoding(self.format, self.tensors["weight"].device) if self.format else None

    def product(self, dtype: torch.dtype) -> PreparedLinear:
        t, encoding, down = self.tensors, self.encoding, None
        if self.format is None:
            weight = Operand(t["weight"].to(dtype))
        elif encoding is None:
            weight = Operand(codec.decode(t, self.format, self.shape, dtype))
        else:
            weight = codec.operand(t, self.format, self.shape)
        if "lora_down" in t:
            down = Operand(t["lora_down"].view(encoding.dtype if encoding else dtype), t.get("lora_down_scale"))
        return PreparedLinear(dtype, weight, t.get("bias"), down, t.get("lora_up"))

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x.dtype)(quantize_activations(x.reshape(-1, self.shape[1]), self.encoding))
        return y.view(*x.shape[:-1], self.shape[0])

    def extra_repr(self) -> str:
        return f"{self.shape[1]} -> {self.shape[0]}, {self.format.name if self.format else 'float'}"
