"""One of ComfyUI's blocks as h3q's weights. ComfyUI still moves them, and merges its LoRAs into them."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from h3q.arithmetic import round_up
from h3q.comfyui.delegated import DelegatedLinear
from h3q.comfyui.layers import BypassLora, bypass_loras, is_comfyui_class, is_packed_gguf
from h3q.formats import codec
from h3q.formats.int8_at_use import int8_at_use
from h3q.formats.layout import COMFY_NAMES, Format, Shape, parse_marker
from h3q.kernels.activations import Encoding, quantize_activations
from h3q.kernels.gguf_blocks import BLOCK_VALUES
from h3q.models.dit.block import BlockWeights
from h3q.models.linear import Linear, PreparedLinear

log = logging.getLogger(__name__)

_RANK_MULTIPLE = 16  # the matrix product's narrowest operand


def block_weights(block: Any, x: Tensor, *, as_int8: bool = False) -> BlockWeights:
    """Return a block's weights for inputs like x. Each linear layer is fetched when the block first needs it.

    ``as_int8`` turns packed layers into rotated INT8 as they are used.
    """
    linear = partial(_linear, x=x, as_int8=as_int8)
    attn = block.attn
    gate = getattr(attn, "to_gate_compress", None)
    return BlockWeights(
        norm1=_norm_weight(block.norm1, x),
        qkv_proj=linear(attn.qkv_proj),
        q_norm=_norm_weight(attn.q_norm, x),
        k_norm=_norm_weight(attn.k_norm, x),
        out_proj=linear(attn.out_proj),
        norm2=_norm_weight(block.norm2, x),
        fc1=linear(block.mlp.fc1),
        fc2=linear(block.mlp.fc2),
        to_gate_compress=None if gate is None else linear(gate),
        norm_eps=block.norm1.eps,
        qk_norm_eps=attn.q_norm.eps,
    )


class _BorrowedLinear(Linear):
    """A layer that is fetched late, so that an offloaded one arrives while the layer before it computes."""

    def __init__(self, fetch: Callable[[], Linear], shape: Shape, *, is_float: bool) -> None:
        super().__init__({}, None, shape)
        self._is_float = is_float
        # Only fetching tells if a quantized layer stays so. A float one is needed once, and is too large to keep.
        self._fetch = fetch if is_float else cache(fetch)

    @property
    def encoding(self) -> Encoding | None:
        return None if self._is_float else self._fetch().encoding

    def product(self, dtype: torch.dtype) -> PreparedLinear:
        return self._fetch().product(dtype)


def _linear(module: Any, x: Tensor, as_int8: bool) -> Linear:
    """Return a layer that h3q multiplies if it can, and otherwise one that calls the module."""
    loras = bypass_loras(module)
    if loras is None or not (is_comfyui_class(module) or is_packed_gguf(module)):
        return DelegatedLinear(module)
    fmt = _format(module)
    if as_int8:
        packed = fmt or _gguf_format(module)
        fmt = int8_at_use(packed, module.in_features) if packed else None
    if _comfyui_is_faster(module, fmt, x.device):
        return DelegatedLinear(module)
    shape = module.out_features, module.in_features
    return _BorrowedLinear(partial(_fetch_linear, module, fmt, loras, x), shape, is_float=fmt is None)


def _comfyui_is_faster(module: Any, fmt: Format | None, device: torch.device) -> bool:
    """Return whether ComfyUI multiplies a layer in 8 or 4 bits where h3q would dequantize it."""
    if type(module).__qualname__ == "fp8_ops.Linear":
        return bool(module.weight.dtype == torch.float8_e4m3fn)
    if not isinstance(module.weight, QuantizedTensor) or getattr(module, "_full_precision_mm", False):
        return False
    return fmt is None or codec.activation_encoding(fmt, device) is None


def _format(module: Any) -> Format | None:
    """Return a layer's format, or None if it is a float or only ComfyUI can dequantize it."""
    weight = module.weight
    name = getattr(module, "quant_format", None)
    if not isinstance(weight, QuantizedTensor) or name not in COMFY_NAMES.values():
        return None
    if getattr(module, "pre_quant_scale", None) is not None or getattr(weight._params, "transposed", False):
        return None
    marker = {"format": name, "full_precision_matrix_mult": module._full_precision_mm}
    for key in ("convrot", "convrot_groupsize", "group_size"):
        if getattr(weight._params, key, None) is not None:
            marker[key] = getattr(weight._params, key)
    fmt = parse_marker(marker)
    known_tensors = fmt.slots(module.out_features, module.in_features)
    return fmt if weight.state_dict("weight").keys() <= known_tensors.keys() else None


def _gguf_format(module: Any) -> Format | None:
    """Return a GGUF layer's format, if h3q has a kernel for it and no LoRA is waiting to be merged into it."""
    if not is_packed_gguf(module) or module.bias is not None or getattr(module.weight, "patches", None):
        return None
    name = module.weight.tensor_type.name
    return Format(name) if name in BLOCK_VALUES else None


def _fetch_linear(module: Any, fmt: Format | None, loras: Sequence[BypassLora], x: Tensor) -> Linear:
    """Bring a layer to x's device, with its bypass LoRAs beside it."""
    tensors = _fetch_gguf(module, x, fmt) if is_packed_gguf(module) else _fetch_tensors(module, x, fmt)
    smoothing = getattr(module, "pre_quant_scale", None)
    if smoothing is not None:
        tensors["weight"] = tensors["weight"] * smoothing.to(x)
    if fmt is not None and tensors["weight"].dtype == x.dtype:
        _announce_dequantized(fmt.name)
        fmt = None
    layer = Linear(tensors, fmt, (module.out_features, module.in_features))
    return layer.with_lora(_lora_factors(loras, layer.encoding, x)) if loras else layer


def _lora_factors(loras: Sequence[BypassLora], encoding: Encoding | None, x: Tensor) -> dict[str, Tensor]:
    """Stack LoRAs into the one pair of factors that ``Linear`` runs beside its weight."""
    down = torch.cat([lora.down.to(x) for lora in loras])
    up = torch.cat([lora.up.to(x) * lora.scale for lora in loras], dim=1)
    padding = round_up(len(down), _RANK_MULTIPLE) - len(down)
    encoded = quantize_activations(F.pad(down, (0, 0, 0, padding)), encoding)
    factors = {"lora_down": encoded.values, "lora_up": F.pad(up, (0, padding))}
    if encoded.scale is not None:
        factors["lora_down_scale"] = encoded.scale
    return factors


def _norm_weight(module: Any, x: Tensor) -> Tensor:
    return _fetch_tensors(module, x)["weight"]


def _fetch_gguf(module: Any, x: Tensor, fmt: Format | None) -> dict[str, Tensor]:
    """Return a GGUF layer's blocks in ``fmt``, or else the floats that ComfyUI-GGUF would multiply, LoRAs and all."""
    if fmt is not None:
        blocks = module.weight.as_subclass(Tensor).to(x.device)
        count = module.out_features * module.in_features // BLOCK_VALUES[fmt.name]
        return {"weight": blocks.reshape(count, -1)}
    weight, bias = module.cast_bias_weight(x)
    tensors = {"weight": weight.as_subclass(Tensor).contiguous()}
    if bias is not None:
        tensors["bias"] = bias.as_subclass(Tensor)
    return tensors


def _fetch_tensors(module: Any, x: Tensor, fmt: Format | None = None) -> dict[str, Tensor]:
    """Return a module's tensors on x's device, and in x's dtype unless they can stay in ``fmt``."""
    weight, bias, transfer = comfy.ops.cast_bias_weight(
        module,
        dtype=module.weight.dtype if fmt else x.dtype,
        device=x.device,
        bias_dtype=x.dtype,
        compute_dtype=x.dtype,
        want_requant=fmt is not None,
        offloadable=True,
    )
    try:
        if not isinstance(weight, QuantizedTensor):
            tensors = {"weight": weight.as_subclass(Tensor).to(x.dtype)}
        elif fmt is None:
            tensors = {"weight": weight.dequantize().to(x.dtype)}
        else:
            tensors = {suffix: _fp8_as_bytes(tensor) for suffix, tensor in weight.state_dict("weight").items()}
        if bias is not None:
            tensors["bias"] = bias
        if module.weight.device == x.device:
            return tensors
        # An offloaded layer arrives in a buffer that the next one reuses, and a block needs two layers at once.
        return {suffix: tensor.clone() for suffix, tensor in tensors.items()}
    finally:
        comfy.ops.uncast_bias_weight(module, weight, bias, transfer)


def _fp8_as_bytes(tensor: Tensor) -> Tensor:
    is_fp8 = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.view(torch.uint8) if is_fp8 else tensor


@cache
def _announce_dequantized(format_name: str) -> None:
    log.warning("h3q: ComfyUI dequantizes some %s layers, as for a LoRA on offloaded ones. That is slower", format_name)
