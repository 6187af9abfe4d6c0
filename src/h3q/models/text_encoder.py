"""The Qwen3-VL text encoder, cut after the layer that conditions H3, with its layers streamed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from torch import nn

from h3q.checkpoint.layouts.text_encoder import LAYERS
from h3q.models.component import Component, move_buffers
from h3q.models.embedding import EMBEDDING, StoredEmbedding
from h3q.runtime.offload import LayerOffloader, LayerSpec


def layer_specs(encoder: Component) -> list[LayerSpec[None]]:
    return [encoder.unit(f"language_model.layers.{i}") for i in range(LAYERS)]


def work_bytes(encoder: Component, tokens: int, patches: int) -> tuple[float, float]:
    """The language layers' activations and an unpacked weight; and, before them, the vision tower with its own."""
    config, size = encoder.model.config, encoder.dtype("").itemsize
    hidden, wide = config.text_config.hidden_size, config.text_config.intermediate_size
    unpacked = hidden * wide * (size + 0.25) * any(fmt.name != "int8" for fmt in encoder.inventory.quantized.values())
    language = unpacked + tokens * (3 * wide + (15 if patches else 8) * hidden) * size
    vision = encoder.unit("visual").stored_bytes + patches * 24 * config.vision_config.hidden_size * size
    return language, vision if patches else 0


class _Conditioner:
    """What diffusers calls. Only the last hidden state is kept, where transformers would keep all 51."""

    def __init__(self, encoder: Component) -> None:
        self.encoder, self.config, self.dtype = encoder, encoder.model.config, encoder.dtype("")

    def __call__(self, output_hidden_states: bool, logits_to_keep: int, **inputs: Any) -> Any:
        return SimpleNamespace(hidden_states=[self.encoder.finite(self.encoder.model(**inputs).last_hidden_state)])


@contextmanager
def running(encoder: Component, layers: LayerOffloader[None]) -> Iterator[Any]:
    """The encoder, for one prompt."""
    model, arriving = encoder.model, iter(layers)
    model.set_submodule(EMBEDDING, StoredEmbedding(encoder.inventory.layers[EMBEDDING], encoder.dtype("")))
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
