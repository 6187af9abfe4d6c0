"""INT8 with one scale a row, usually after the ConvRot rotation. Weights take the same steps as activations."""

from collections.abc import Mapping

import torch
from torch import Tensor

from h3q.formats.layout import Format
from h3q.kernels import encode as rows
from h3q.kernels.encode import Encoding, Operand


def encode(weight: Tensor, fmt: Format) -> dict[str, Tensor]:
    # The kernel and its twin give the same bytes. Calling the twin on a CPU spares a notice about the slow path.
    codes, scale = (rows.encode if weight.is_cuda else rows.encode_torch)(weight, Encoding(torch.int8, fmt.rotation))
    assert scale is not None
    return {"weight": codes, "weight_scale": scale[:, None]}


def operand(tensors: Mapping[str, Tensor], fmt: Format) -> Operand:
    codes = tensors["weight"]
    return Operand(codes, tensors["weight_scale"].reshape(-1).expand(len(codes)).contiguous())
