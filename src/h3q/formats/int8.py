"""INT8 with one scale a row, usually after the ConvRot rotation. Weights take the same steps as activations."""

from collections.abc import Mapping

import torch
from torch import Tensor

from h3q.formats.layout import Format, Shape
from h3q.formats.tables import byte_levels
from h3q.kernels import encode as rows
from h3q.kernels.encode import Encoding
from h3q.kernels.unpack import Packed


def encode(weight: Tensor, fmt: Format) -> dict[str, Tensor]:
    # The kernel and its twin give the same bytes. Calling the twin on a CPU spares a notice about the slow path.
    codes, scale = (rows.encode if weight.is_cuda else rows.encode_torch)(weight, Encoding(torch.int8, fmt.rotation))
    assert scale is not None
    return {"weight": codes, "weight_scale": scale[:, None]}


def packed(tensors: Mapping[str, Tensor], fmt: Format, shape: Shape) -> Packed:
    codes, (n, k) = tensors["weight"].view(torch.uint8), shape
    scale = tensors["weight_scale"].float().reshape(-1, 1).expand(n, 1)
    return Packed(codes, byte_levels(torch.int8, codes.device), scale, k, k)
