"""Running a quantized layer through the kernels that a model would use."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from h3q.checkpoint.inventory import Finding, Layer
from h3q.formats import codec
from h3q.kernels.elementwise import row_batches
from h3q.kernels.rotation import rotate
from h3q.models.linear import Linear

_TOKENS = 32
# About twice what rounding Gaussian BF16 activations costs in each type.
_LIMITS = {None: 0.01, torch.int8: 0.02, torch.float8_e4m3fn: 0.05}


def execute(layer: Layer, tensors: Mapping[str, Tensor], device: torch.device) -> Iterator[Finding]:
    """The float result is worked out on the CPU from the dequantized weight, so it shares no kernel with the run."""
    assert layer.format is not None
    x = torch.randn(_TOKENS, layer.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16()
    stored, rotated = codec.stored_rows(tensors, layer.format, layer.shape), rotate(x, layer.format.rotation)
    batches = row_batches(layer.shape)
    expected = torch.cat([rotated @ stored(rows).T for rows in batches], dim=1) + tensors.get("bias", 0)
    linear = Linear({suffix: tensor.to(device) for suffix, tensor in tensors.items()}, layer.format, layer.shape)
    error = float((linear(x.to(device)).cpu() - expected).norm() / expected.norm().clamp(min=1e-30))
    if not error <= (limit := _LIMITS[linear.encoding.dtype if linear.encoding else None]):
        yield Finding(
            layer.name, f"running it on {device} is {error:.1%} from the float result; the limit is {limit:.0%}"
        )
