"""Reading ComfyUI's modules without importing ComfyUI: whose they are, and which bypass LoRAs wrap them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

LINEAR_LAYERS = ("attn.qkv_proj", "attn.out_proj", "attn.to_gate_compress", "mlp.fc1", "mlp.fc2")
_OWN_PACKAGES = ("comfy.", "torch.nn.")


class BypassLora(NamedTuple):
    """A LoRA that adds ``scale * up(down(x))`` to a layer's output."""

    down: Tensor
    up: Tensor
    scale: float


def is_comfyui_class(module: nn.Module) -> bool:
    """Return whether ComfyUI itself defines a module's class."""
    return type(module).__module__.startswith("comfy.")


def is_own_forward(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Return whether a ``forward`` is the one that ComfyUI wrote, replaced neither on the module nor on its class."""
    is_from_class = getattr(forward, "__func__", None) is type(module).forward
    return is_from_class and forward.__module__.startswith(_OWN_PACKAGES)


def is_packed_gguf(module: Any) -> bool:
    """Return whether a layer is one that ComfyUI-GGUF dequantizes as it runs."""
    return type(module).__qualname__ == "GGMLOps.Linear" and bool(module.is_ggml_quantized())


def bypass_loras(module: nn.Module) -> list[BypassLora] | None:
    """Return the plain LoRAs around a linear layer's ``forward``, or None if anything else wraps or hooks it."""
    if module._forward_hooks or module._forward_pre_hooks:
        return None
    loras = []
    forward = module.forward
    while not is_own_forward(module, forward):
        hook: Any = getattr(forward, "__self__", None)
        if type(hook).__name__ != "BypassForwardHook" or type(hook.adapter).__name__ != "LoRAAdapter":
            return None
        up, down, alpha, *extras = hook.adapter.weights
        if any(extra is not None for extra in extras) or up.ndim != 2 or down.ndim != 2:
            return None
        scale = 1.0 if alpha is None else alpha / len(down)
        loras.append(BypassLora(down, up, scale * hook.adapter.multiplier))
        forward = hook.original_forward
    return loras
