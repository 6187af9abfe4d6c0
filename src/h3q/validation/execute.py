"""Running a quantized layer through the kernels that a model would use."""

from collections.abc import Mapping

import torch
from torch import Tensor

from h3q.arithmetic import relative_error
from h3q.checkpoint.inventory import Finding, Layer
from h3q.formats import codec
from h3q.kernels.elementwise import row_batches
from h3q.kernels.rotation import rotate
from h3q.models.linear import Linear

_TOKENS = 32
# About twice what rounding Gaussian BF16 activations costs in each type.
_LIMITS = {None: 0.01, torch.int8: 0.02, torch.float8_e4m3fn: 0.05}


def execute_layer(layer: Layer, tensors: Mapping[str, Tensor], device: torch.device) -> Finding | None:
    """Run a layer on random inputs, and compare with a float product on the CPU that shares no kernel with it."""
    assert layer.format is not None
    inputs = torch.randn(_TOKENS, layer.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16()
    rotated = rotate(inputs, layer.format.rotation)
    stored_rows = codec.stored_rows(tensors, layer.format, layer.shape)
    expected = torch.cat([rotated @ stored_rows(rows).T for rows in row_batches(layer.shape)], dim=1)
    expected += tensors.get("bias", 0)

    linear = Linear({suffix: tensor.to(device) for suffix, tensor in tensors.items()}, layer.format, layer.shape)
    error = relative_error(linear(inputs.to(device)).cpu(), expected)
    limit = _LIMITS[linear.encoding.dtype if linear.encoding else None]
    if error <= limit:
        return None
    return Finding(layer.name, f"running it on {device} is {error:.1%} from the float result; the limit is {limit:.0%}")
