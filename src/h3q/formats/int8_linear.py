"""The public INT8 linear layer."""

import torch
from torch import Tensor

from h3q.errors import H3QError
from h3q.formats.layout import is_rotation_size
from h3q.kernels.activations import MAX_WIDTH, Encoding, Operand, quantize_activations
from h3q.kernels.matmul import matmul


@torch.no_grad()
def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    convrot: bool = True,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
) -> Tensor:
    """Return ``x @ W.T + bias`` for a ComfyUI INT8 weight, with x rotated and quantized for each token.

    Args:
        x: ``[..., K]`` in BF16, FP16 or FP32; ``[..., 2K]``, gate first, with ``input_act="swiglu"``.
        weight: INT8 codes ``[N, K]``.
        weight_scale: one scale for each row, ``[N, 1]`` or ``[N]``, or one for the whole weight.
        bias: ``[N]``.
        convrot: whether the weight was rotated before it was quantized.
        convrot_groupsize: the rotation's size, a power of 4 that divides K.
        input_act: ``"swiglu"`` gives the same bits as passing ``F.silu(gate) * up``.

    Returns:
        ``[..., N]`` in x's dtype.
    """
    _check_arguments(x, weight, weight_scale, bias, input_act)
    n, k = weight.shape
    if convrot and not is_rotation_size(convrot_groupsize, k):
        raise H3QError(f"convrot_groupsize is {convrot_groupsize}. Pass a power of 4 that divides K = {k}.")

    encoding = Encoding(torch.int8, convrot_groupsize if convrot else 1)
    scale = weight_scale.to(x.device, torch.float32).reshape(-1).expand(n).contiguous()
    if bias is not None:
        bias = bias.to(x.device)
    rows = quantize_activations(x.reshape(-1, x.shape[-1]), encoding, swiglu=input_act == "swiglu")
    return matmul(rows, Operand(weight, scale), x.dtype, bias=bias).view(*x.shape[:-1], n)


def _check_arguments(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, input_act: str | None
) -> None:
    if input_act not in (None, "swiglu"):
        raise H3QError(f"input_act is {input_act!r}. Pass None or 'swiglu'.")
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise H3QError(f"x is {x.dtype}. Pass BF16, FP16 or FP32.")
    if weight.dtype != torch.int8 or weight.ndim != 2 or not 0 < weight.shape[1] <= MAX_WIDTH:
        raise H3QError(f"weight is {weight.dtype} {list(weight.shape)}. Pass INT8 [N, K] with K from 1 to {MAX_WIDTH}.")
    n, k = weight.shape
    width = 2 * k if input_act else k
    if x.shape[-1:] != (width,):
        raise H3QError(f"x is {list(x.shape)}, but this weight and input_act need a last dimension of {width}.")
    if weight_scale.numel() != 1 and weight_scale.shape not in ((n,), (n, 1)):
        raise H3QError(f"weight_scale is {list(weight_scale.shape)}. Pass one scale, or [{n}, 1] for one a row.")
    if bias is not None and bias.shape != (n,):
        raise H3QError(f"bias is {list(bias.shape)}. Pass [{n}].")
    if weight.device != x.device:
        raise H3QError(f"x is on {x.device} and weight on {weight.device}. Move both to one device.")
