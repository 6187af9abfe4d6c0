"""A linear layer that keeps its weight as the checkpoint stores it."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from h3q.formats import codec
from h3q.formats.layout import Format, Shape
from h3q.kernels.encode import Encoding, Operand, encode
from h3q.kernels.matmul import matmul


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Linear(nn.Module):
    """``tensors`` are those of ``fmt.slots``, or a float ``weight``, and perhaps a ``bias``."""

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
        """How the input must be quantized to multiply ``operand``."""
        return codec.activation_encoding(self.format, self.tensors["weight"].device) if self.format else None

    def operand(self, dtype: torch.dtype) -> Operand:
        """The weight as the matrix product takes it, for inputs of ``dtype``."""
        if self.format is None:
            return Operand(self.tensors["weight"].to(dtype))
        if self.encoding is None:
            return Operand(codec.decode(self.tensors, self.format, self.shape, dtype))
        return codec.operand(self.tensors, self.format, self.shape)

    def forward(self, x: Tensor) -> Tensor:
        rows = encode(x.reshape(-1, self.shape[1]), self.encoding)
        y = matmul(rows, self.operand(x.dtype), x.dtype, bias=self.tensors.get("bias"))
        return y.view(*x.shape[:-1], self.shape[0])

    def extra_repr(self) -> str:
        return f"{self.shape[1]} -> {self.shape[0]}, {self.format.name if self.format else 'float'}"
