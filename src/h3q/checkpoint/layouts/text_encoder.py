"""H3's Qwen3-VL under ComfyUI's names: cut after its 50th layer, with no final norm or output head."""

import re
from dataclasses import replace

from h3q.checkpoint.io.container import Container

LAYERS = 50
LINEARS = (*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down")))
LANGUAGE_LINEAR = re.compile(rf"model\.layers\.\d+\.({'|'.join(LINEARS)})")


def short_name(name: str) -> str:
    return name.replace("model.language_model.", "model.", 1).replace("model.visual.", "visual.", 1)


def is_used(name: str, vision: bool = True) -> bool:
    """Whether H3's conditioning depends on a tensor, under either naming."""
    name = short_name(name)
    if layer := re.match(r"model\.layers\.(\d{1,9})\.", name):
        return int(layer[1]) < LAYERS
    return vision if name.startswith("visual.") else not name.startswith(("lm_head.", "model.norm.", "model.lm_head."))


def as_comfyui(container: Container) -> Container:
    return replace(container, tensors={short_name(name): t for name, t in container.tensors.items() if is_used(name)})
