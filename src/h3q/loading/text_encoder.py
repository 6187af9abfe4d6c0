"""Opening the Qwen3-VL text encoder, cut after the layer that conditions H3."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Qwen3VLConfig, Qwen3VLModel

from h3q.checkpoint.inventory import Finding
from h3q.checkpoint.io.container import Container, read_container
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.kinds import TEXT
from h3q.checkpoint.layouts.text_encoder import LANGUAGE_LINEAR, LAYERS, as_comfyui, is_used, short_name
from h3q.errors import H3QError
from h3q.formats.layout import MARKER, Format
from h3q.loading.empty_model import empty_model, folder_config, reading, require_kind
from h3q.models.component import Component
from h3q.models.embedding import EMBEDDING

_RELEASED: dict[str, Any] = {
    "text_config": {
        "vocab_size": 151936,
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
    },
    "vision_config": {"out_hidden_size": 5120},  # the rest are transformers' defaults
}


def open_text_encoder(
    path: Path,
    settings: Path | None,
    dtype: torch.dtype,
    *,
    vision: bool | None,
    absent: bool = False,
    mmproj: Path | None = None,
    stand_in_format: Format | None = None,
) -> Component:
    """``settings`` is a folder whose config.json, if it has one, replaces the released model's.

    ``vision`` says whether the vision tower is needed; None takes it if it is there.
    """
    needed = partial(is_used, vision=bool(vision))
    container = Container() if absent else read_container(path, needed, others_if_present=vision is None)
    tensors = {_model_name(name): tensor for name, tensor in as_comfyui(container).tensors.items()}
    if not absent:
        require_kind(path, container, TEXT)
    if mmproj:
        raise H3QError(f"{mmproj} can't be read yet. Use a text encoder that holds its vision tower.")
    has_vision = absent or any(name.startswith("visual.") for name in tensors)
    if vision and not has_vision:
        raise H3QError(f"{path} has no vision tower, which pictures and videos need. Use H3's whole text encoder.")
    vision = has_vision if vision is None else vision
    with reading(path):
        config = Qwen3VLConfig.from_dict(folder_config(settings) or _RELEASED)
    config.text_config.num_hidden_layers = LAYERS

    def build() -> nn.Module:
        model: nn.Module = Qwen3VLModel(config)
        model.set_submodule("language_model.norm", nn.Identity())
        if not vision:
            model.set_submodule("visual", nn.Identity())
        return model

    tensors = {name: tensor for name, tensor in tensors.items() if vision or not name.startswith("visual.")}
    model = empty_model(path, build)
    if absent:
        tensors = _stand_in_tensors(model, stand_in_format)
    part = Component.of(path, container, model, tensors, lambda name: dtype, lambda n: [_model_name(n)])
    if (table := part.inventory.layers.get(EMBEDDING)) and table.format and table.format.name not in ("int8", "fp8"):
        part.inventory.findings.append(
            Finding(EMBEDDING, f"is {table.format.name}, but can only be float, int8 or fp8")
        )
    return part


def _stand_in_tensors(model: nn.Module, fmt: Format | None) -> dict[str, Stored]:
    """Describe the tensors of a download whose language linears are in ``fmt``."""
    tensors = {}
    for name, weight in model.state_dict().items():
        layer = name.removesuffix(".weight")
        if fmt and LANGUAGE_LINEAR.fullmatch(layer.removeprefix("language_")):
            for suffix, slot in fmt.written(*weight.shape).items():
                tensors[f"{layer}.{suffix}"] = Stored(slot.dtypes[0], slot.shapes[0])
            tensors[f"{layer}.{MARKER}"] = Stored.computed("U8", (len(fmt.marker()),), fmt.marker)
        else:
            tensors[name] = Stored("BF16", tuple(weight.shape))
    return tensors


def _model_name(name: str) -> str:
    name = short_name(name)
    return f"language_{name}" if name.startswith("model.") else name
