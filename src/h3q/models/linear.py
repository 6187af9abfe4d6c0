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
    """Return a tensor as a parameter that takes no gradient."""
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
        return tensor
    return nn.Parameter(tensor, requires_grad=False)


class PreparedLinear(NamedTuple):
    """A layer unpacked for inputs of one dtype."""

    dtype: torch.dtype
    weight: Operand
    bias: Tensor | None
    lora_down: Operand | None
    lora_up: Tensor | None

    def heads(self, group: slice, head_dim: int) -> "PreparedLinear":
        """Return the part of a stacked Q, K and V projection that makes one group of heads."""

        def select(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor, 0, (3, -1, head_dim))[:, group]

        scale = None if self.weight.scale is None else select(self.weight.scale)
        bias = None if self.bias is None else select(self.bias).flatten()
        lora_up = None if self.lora_up is None else select(self.lora_up)
        return self._replace(weight=Operand(select(self.weight.values), scale), bias=bias, lora_up=lora_up)

    def lowered(self, x: Operand) -> Operand | None:
        """Return the input times a LoRA's first factor, which every group of heads shares; None without a LoRA."""
        if self.lora_down is None:
            return None
        return Operand(matmul(x, self.lora_down, self.dtype))

    def __call__(
        self, x: Operand, lowered: Operand | None = None, *, swiglu: bool = False, residual: Residual | None = None
    ) -> Tensor:
        """Multiply by the weight, add the bias and any LoRA's output, and apply ``matmul``'s epilogue."""
        if lowered is None:
            lowered = self.lowered(x)
        lora_output = None
        if lowered is not None and self.lora_up is not None:
            lora_output = matmul(lowered, Operand(self.lora_up), self.dtype)
        dtype = residual.stream.dtype if residual else self.dtype
        return matmul(x, self.weight, dtype, bias=self.bias, addend=lora_output, swiglu=swiglu, residual=residual)


class Linear(nn.Module):
    """A linear layer in any format.

    ``tensors`` are those of ``fmt.slots`` or a float ``weight``, and perhaps a ``bias`` and a LoRA's factors.
    ``lora_down`` is encoded as the layer's input is, with ``lora_down_scale``; ``lora_up`` is a float.
    """

    def __init__(self, tensors: Mapping[str, Tensor], fmt: Format | None, shape: Shape) -> None:
        super().__init__()
        self.format = fmt
        self.shape = shape
        for suffix, tensor in tensors.items():
            self.register_parameter(suffix, frozen(tensor))

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The layer's tensors, by suffix."""
        return {suffix: tensor for suffix, tensor in self._parameters.items() if tensor is not None}

    @property
    def encoding(self) -> Encoding | None:
        """How the input must be quantized, or None if it stays in float."""
        if self.format is None:
            return None
        return codec.activation_encoding(self.format, self.tensors["weight"].device)

    def with_lora(self, factors: Mapping[str, Tensor]) -> "Linear":
        """Return a layer that shares this one's weight and runs these factors beside it."""
        return Linear({**self.tensors, **factors}, self.format, self.shape)

    def product(self, dtype: torch.dtype) -> PreparedLinear:
        """Unpack the layer for inputs of one dtype, once for all the chunks of rows that it will multiply."""
        tensors = self.tensors
        encoding = self.encoding
        if self.format is None:
            weight = Operand(tensors["weight"].to(dtype))
        elif encoding is None:
            weight = Operand(codec.decode(tensors, self.format, self.shape, dtype))
        else:
            weight = codec.operand(tensors, self.format, self.shape)
        lora_down = None
        if "lora_down" in tensors:
            values = tensors["lora_down"].view(encoding.dtype if encoding else dtype)
            lora_down = Operand(values, tensors.get("lora_down_scale"))
        return PreparedLinear(dtype, weight, tensors.get("bias"), lora_down, tensors.get("lora_up"))

    def forward(self, x: Tensor) -> Tensor:
        outputs, inputs = self.shape
        rows = quantize_activations(x.reshape(-1, inputs), self.encoding)
        return self.product(x.dtype)(rows).view(*x.shape[:-1], outputs)

    def extra_repr(self) -> str:
        return f"{self.shape[1]} -> {self.shape[0]}, {self.format.name if self.format else 'float'}"
