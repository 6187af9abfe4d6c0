"""The Qwen3-VL text encoder, cut after the layer that conditions H3, with its layers streamed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3VLConfig, Qwen3VLModel

from h3q.checkpoint.component import TEXT
from h3q.checkpoint.container import Container, read_container
from h3q.checkpoint.stored import Stored
from h3q.checkpoint.survey import Finding, Layer
from h3q.checkpoint.text_encoder import LAYERS, as_comfyui, is_used, short_name
from h3q.errors import H3QError
from h3q.formats import codec
from h3q.model.stream import Stream, Unit
from h3q.parts.part import Part, empty_model, folder_config, move_buffers, reading, require_kind

_EMBEDDING = "language_model.embed_tokens"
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
    path: Path, settings: Path | None, dtype: torch.dtype, *, vision: bool | None, absent: bool = False
) -> Part:
    """``settings`` is a folder whose config.json, if it has one, replaces the released model's.

    ``vision`` says whether the vision tower is needed; None takes it if it is there.
    """
    needed = partial(is_used, vision=bool(vision))
    container = Container() if absent else read_container(path, needed, others_if_present=vision is None)
    tensors = {_model_name(name): tensor for name, tensor in as_comfyui(container).tensors.items()}
    if not absent:
        require_kind(path, container, TEXT)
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
    part = Part.of(path, container, model, None if absent else tensors, lambda name: dtype, lambda n: [_model_name(n)])
    if (table := part.survey.layers.get(_EMBEDDING)) and table.format and table.format.name not in ("int8", "fp8"):
        part.survey.findings.append(Finding(_EMBEDDING, f"is {table.format.name}, but can only be float, int8 or fp8"))
    return part


def _model_name(name: str) -> str:
    name = short_name(name)
    return f"language_{name}" if name.startswith("model.") else name


def layer_units(encoder: Part) -> list[Unit[None]]:
    return [encoder.unit(f"language_model.layers.{i}") for i in range(LAYERS)]


def work_bytes(encoder: Part, tokens: int, patches: int) -> tuple[float, float]:
    """The language layers' activations and an unpacked weight; and, before them, the vision tower with its own."""
    config, size = encoder.model.config, encoder.dtype("").itemsize
    hidden, wide = config.text_config.hidden_size, config.text_config.intermediate_size
    unpacked = hidden * wide * (size + 0.25) * any(fmt.name != "int8" for fmt in encoder.survey.quantized.values())
    language = unpacked + tokens * (3 * wide + (15 if patches else 8) * hidden) * size
    vision = encoder.unit("visual").stored_bytes + patches * 24 * config.vision_config.hidden_size * size
    return language, vision if patches else 0


class _Rows(nn.Module):
    """An embedding that reads just its tokens' rows, out of a table of 1.6 GB."""

    def __init__(self, table: Layer, dtype: torch.dtype) -> None:
        super().__init__()
        self.table, self.dtype = table, dtype

    def forward(self, ids: Tensor) -> Tensor:
        tokens, places = ids.unique(return_inverse=True)
        count, width = self.table.shape

        def gathered(tensor: Stored) -> Stored:
            by_row = tensor.shape[:1] == (count,)
            return Stored.stacked([tensor.rows(token, token + 1) for token in tokens.tolist()]) if by_row else tensor

        stored = {suffix: gathered(tensor) for suffix, tensor in self.table.tensors.items()}
        rows, fmt = replace(self.table, tensors=stored).load(ids.device), self.table.format
        return (codec.decode(rows, fmt, (len(tokens), width)) if fmt else rows["weight"]).to(self.dtype)[places]


class _Conditioner:
    """What diffusers calls. Only the last hidden state is kept, where transformers would keep all 51."""

    def __init__(self, encoder: Part) -> None:
        self.encoder, self.config, self.dtype = encoder, encoder.model.config, encoder.dtype("")

    def __call__(self, output_hidden_states: bool, logits_to_keep: int, **inputs: Any) -> Any:
        return SimpleNamespace(hidden_states=[self.encoder.finite(self.encoder.model(**inputs).last_hidden_state)])


@contextmanager
def running(encoder: Part, layers: Stream[None]) -> Iterator[Any]:
    """The encoder, for one prompt."""
    model, arriving = encoder.model, iter(layers)
    model.set_submodule(_EMBEDDING, _Rows(encoder.survey.layers[_EMBEDDING], encoder.dtype("")))
    move_buffers(model, layers.device)
    with ExitStack() as hooks:
        for layer in model.language_model.layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_: next(arriving)))
        if not isinstance(model.visual, nn.Identity):
            hooks.enter_context(
                model.visual.register_forward_pre_hook(lambda *_: encoder.unit("visual").load(layers.device))
            )
            hooks.enter_context(
                model.visual.register_forward_hook(lambda *_: encoder.unload("visual"), always_call=True)
            )
        try:
            yield _Conditioner(encoder)
        finally:
            encoder.unload(*(f"language_model.layers.{i}" for i in range(LAYERS) if i not in layers.resident))
