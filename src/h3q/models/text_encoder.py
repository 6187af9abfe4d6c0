"""Running the Qwen3-VL text encoder, cut after the layer that conditions H3, with its layers streamed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from h3q.checkpoint.layouts.text_encoder import LAYERS
from h3q.models.component import Component, move_buffers
from h3q.models.embedding import EMBEDDING, StoredEmbedding
from h3q.models.text_input import TextInput
from h3q.runtime.offload import LayerOffloader, LayerSpec
from h3q.sampling.packing import TextEmbedding

LANGUAGE_LAYERS = "language_model.layers"
_VISION_TOWER = "visual"

# Activations that are alive at once for each token or patch, measured, in units of the hidden size.
_LANGUAGE_COPIES = 8
_LANGUAGE_COPIES_WITH_VISION = 15
_VISION_COPIES = 24


def layer_specs(encoder: Component) -> list[LayerSpec[None]]:
    """Return the spec of each language layer."""
    return [encoder.layer_spec(f"{LANGUAGE_LAYERS}.{i}") for i in range(LAYERS)]


def language_work_bytes(encoder: Component, tokens: int, *, with_vision: bool) -> float:
    """Return the VRAM of a language layer's activations and of one unpacked weight."""
    config = encoder.model.config.text_config
    copies = _LANGUAGE_COPIES_WITH_VISION if with_vision else _LANGUAGE_COPIES
    token_values = 3 * config.intermediate_size + copies * config.hidden_size
    return float(encoder.unpacking_bytes() + tokens * token_values * encoder.dtype("").itemsize)


def vision_work_bytes(encoder: Component, patches: int) -> float:
    """Return the VRAM of the vision tower and its activations. It runs before the language layers."""
    if not patches:
        return 0
    patch_values = _VISION_COPIES * encoder.model.config.vision_config.hidden_size
    return float(encoder.layer_spec(_VISION_TOWER).stored_bytes + patches * patch_values * encoder.dtype("").itemsize)


@torch.no_grad()
def encode_text(
    encoder: Component, layers: LayerOffloader[None], text: TextInput, on_layer: Callable[[], None] = lambda: None
) -> TextEmbedding:
    """Return the states after the last layer, on the CPU. ``on_layer`` is called after each layer."""
    device = layers.device
    ids = torch.tensor([text.ids], device=device)
    vision = {
        name: values.to(device, encoder.dtype("")) if values.is_floating_point() else values.to(device)
        for name, values in text.vision.items()
    }
    with _streaming(encoder, layers, text.embeddings, on_layer) as model:
        states = model(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            mm_token_type_ids=torch.tensor([text.modality_ids], device=device),
            use_cache=False,
            **vision,
        ).last_hidden_state
    return TextEmbedding(encoder.require_finite(states).cpu(), torch.tensor(text.tags, device="cpu"))


@contextmanager
def _streaming(
    encoder: Component, layers: LayerOffloader[None], embeddings: dict[int, Tensor], on_layer: Callable[[], None]
) -> Iterator[Any]:
    """Yield the model, hooked so that each layer's weights arrive just before it runs and leave just after."""
    model = encoder.model
    arriving = iter(layers)
    embedding = StoredEmbedding(encoder.inventory.layers[EMBEDDING], encoder.dtype(""))
    model.set_submodule(EMBEDDING, embedding)
    move_buffers(model, layers.device)

    def replace_embeddings(module: nn.Module, ids: Any, result: Tensor) -> None:
        for start, rows in embeddings.items():
            result[0, start : start + len(rows)] = rows.to(result)

    def load_layer(*_: Any) -> None:
        next(arriving)

    def unload_layer(index: int, *_: Any) -> None:
        if index not in layers.resident:
            encoder.unload(f"{LANGUAGE_LAYERS}.{index}")

    def load_vision_tower(*_: Any) -> None:
        encoder.layer_spec(_VISION_TOWER).load(layers.device)

    def unload_vision_tower(*_: Any) -> None:
        encoder.unload(_VISION_TOWER)

    with ExitStack() as cleanup:
        cleanup.enter_context(embedding.register_forward_hook(replace_embeddings))
        for index, layer in enumerate(model.language_model.layers):
            cleanup.enter_context(layer.register_forward_pre_hook(load_layer))
            cleanup.enter_context(layer.register_forward_hook(partial(unload_layer, index)))
            cleanup.enter_context(layer.register_forward_hook(lambda *_: on_layer()))
            cleanup.callback(unload_layer, index)  # in case it is interrupted
        cleanup.enter_context(model.visual.register_forward_pre_hook(load_vision_tower))
        cleanup.enter_context(model.visual.register_forward_hook(unload_vision_tower))
        cleanup.callback(unload_vision_tower)
        yield model
