"""One of ComfyUI's blocks as h3q's weights. ComfyUI still moves them and applies its LoRAs."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from h3q.errors import H3QError
from h3q.formats.layout import COMFY_NAMES, Format, Shape, parse_marker
from h3q.kernels.activations import Encoding
from h3q.models.dit.block import BlockWeights
from h3q.models.linear import Linear, PreparedLinear

log = logging.getLogger(__name__)


def block_weights(block: Any, x: Tensor) -> BlockWeights:
    def linear(module: Any) -> Linear:
        return _Borrowed(partial(_linear, module, x), (module.out_features, module.in_features))

    def vector(module: Any) -> Tensor:
        return _cast(module, x)["weight"]

    attn, gate = block.attn, getattr(block.attn, "to_gate_compress", None)
    return BlockWeights(
        vector(block.norm1),
        linear(attn.qkv_proj),
        vector(attn.q_norm),
        vector(attn.k_norm),
        linear(attn.out_proj),
        vector(block.norm2),
        linear(block.mlp.fc1),
        linear(block.mlp.fc2),
        None if gate is None else linear(gate),
        block.norm1.eps,
        attn.q_norm.eps,
    )


def check_block(name: str, block: Any) -> None:
    """h3q never calls these modules, so whatever replaces or hooks their ``forward`` would be lost."""
    for path, module in block.named_modules(prefix=name):
        if "adaln_proj" in path:
            continue
        hooked = module._forward_hooks or module._forward_pre_hooks
        if not (home := type(module).__module__).startswith("comfy."):
            cause = f"is a {type(module).__name__} from {home}. Load the model with Load Diffusion Model"
        elif getattr(module.forward, "__func__", None) is not type(module).forward or hooked:
            cause = "has its forward patched by another node, such as a bypass LoRA. Remove that node"
        else:
            continue
        raise H3QError(f"h3q can't run {path}: it {cause}, or remove h3q's.")


class _Borrowed(Linear):
    """Fetched when first needed, so that an offloaded layer arrives while the one before it computes."""

    def __init__(self, fetch: Callable[[], Linear], shape: Shape) -> None:
        super().__init__({}, None, shape)
        self._fetch = cache(fetch)

    @property
    def encoding(self) -> Encoding | None:
        return self._fetch().encoding

    def product(self, dtype: torch.dtype) -> PreparedLinear:
        return self._fetch().product(dtype)


def _linear(module: Any, x: Tensor) -> Linear:
    shape, fmt = (module.out_features, module.in_features), _format(module)
    tensors = _cast(module, x, fmt)
    if (smoothing := getattr(module, "pre_quant_scale", None)) is not None:
        tensors["weight"] = tensors["weight"] * smoothing.to(x)
    if isinstance(module.weight, QuantizedTensor) and tensors["weight"].dtype == x.dtype:
        _announce(getattr(module, "quant_format", None))
    return Linear(tensors, None if tensors["weight"].dtype == x.dtype else fmt, shape)


def _format(module: Any) -> Format | None:
    """None for a float layer, or one that only ComfyUI can dequantize."""
    weight, name = module.weight, getattr(module, "quant_format", None)
    if not isinstance(weight, QuantizedTensor) or name not in COMFY_NAMES.values():
        return None
    fields = {key: getattr(weight._params, key, None) for key in ("convrot", "convrot_groupsize", "group_size")}
    fields = {key: value for key, value in fields.items() if value is not None}
    fmt = parse_marker(fields | {"format": name, "full_precision_matrix_mult": module._full_precision_mm})
    known = weight.state_dict("weight").keys() <= fmt.slots(module.out_features, module.in_features).keys()
    plain = getattr(module, "pre_quant_scale", None) is None and not getattr(weight._params, "transposed", False)
    return fmt if known and plain else None


def _cast(module: Any, x: Tensor, fmt: Format | None = None) -> dict[str, Tensor]:
    """The tensors on x's device, in x's dtype unless they can stay in ``fmt``."""
    options = {"device": x.device, "bias_dtype": x.dtype, "compute_dtype": x.dtype, "want_requant": fmt is not None}
    cast = comfy.ops.cast_bias_weight(
        module, dtype=module.weight.dtype if fmt else x.dtype, offloadable=True, **options
    )
    weight, bias, _ = cast
    try:
        if isinstance(weight, QuantizedTensor) and fmt:
            tensors = {key: t.view(torch.uint8) if _is_fp8(t) else t for key, t in weight.state_dict("weight").items()}
        else:
            tensors = {"weight": (weight.dequantize() if isinstance(weight, QuantizedTensor) else weight).to(x.dtype)}
        tensors |= {} if bias is None else {"bias": bias}
        # An offloaded layer arrives in a buffer that the next one reuses, and a block needs two layers at once.
        return tensors if module.weight.device == x.device else {key: t.clone() for key, t in tensors.items()}
    finally:
        comfy.ops.uncast_bias_weight(module, *cast)


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


@cache
def _announce(format_name: str | None) -> None:
    log.warning(
        "h3q: ComfyUI dequantizes some %s layers, as for a LoRA on offloaded ones, which is slower", format_name
    )
