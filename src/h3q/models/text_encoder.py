"""Running the Qwen3-VL text encoder, cut after the layer that conditions H3, with its layers streamed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from h3q.checkpoint.layouts.text_encoder import LAYERS
from h3q.models.component import Component
from h3q.models.embedding import EMBEDDING, StoredEmbedding
from h3q.models.text_input import TextInput
from h3q.runtime.offload import LayerOffloader, LayerSpec
from h3q.sampling.packing import TextEmbedding

LANGUAGE_LAYERS = "language_model.layers"
VISION_TOWER = "visual"

# Activations that are alive at once for each token or patch, in units of the hidden size.
_LANGUAGE_COPIES = 4  # beside two of the MLP's width, and the vision tower's additions
_VISION_COPIES = 24  # measured

_Additions = list[tuple[Tensor, list[Tensor]]]  # some tokens, and what is added to them after each of the first layers


def layer_specs(encoder: Component) -> list[LayerSpec[None]]:
    """Return the spec of each language layer."""
    return [encoder.layer_spec(f"{LANGUAGE_LAYERS}.{i}") for i in range(LAYERS)]


def language_work_bytes(encoder: Component, tokens: int, *, with_vision: bool) -> float:
    """Return the VRAM of a language layer's activations and of one unpacked weight."""
    config = encoder.config
    copies = _LANGUAGE_COPIES
    if with_vision:
        copies += len(config.vision_config.deepstack_visual_indexes)
    token_values = 2 * config.text_config.intermediate_size + copies * config.text_config.hidden_size
    return float(encoder.unpacking_bytes() + tokens * token_values * encoder.dtype("").itemsize)


def vision_work_bytes(encoder: Component, patches: int) -> float:
    """Return the VRAM of the vision tower and its activations. It runs before the language layers."""
    if not patches:
        return 0
    patch_values = _VISION_COPIES * encoder.config.vision_config.hidden_size
    tower = encoder.layer_spec(VISION_TOWER)
    return float(max(tower.stored_bytes, tower.nbytes) + patches * patch_values * encoder.dtype("").itemsize)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep attention from cuDNN, which takes longer to plan for each new length than the whole encoder takes to run."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@torch.no_grad()
def encode_text(
    encoder: Component, layers: LayerOffloader[None], text: TextInput, on_layer: Callable[[], None] = lambda: None
) -> TextEmbedding:
    """Return the states after the last layer, on the CPU. ``on_layer`` is called after each layer."""
    language_model = encoder.model.language_model
    dtype = encoder.dtype("")
    embedding = StoredEmbedding(encoder.inventory.layers[EMBEDDING], dtype)
    states = embedding(torch.tensor([text.ids], device=layers.device))
    for start, rows in text.embeddings.items():
        states[0, start : start + len(rows)] = rows.to(states)
    additions = _insert_vision_(states[0], encoder, text)
    cos, sin = language_model.rotary(text.positions().to(layers.device), dtype)

    for index, _ in enumerate(layers):  # which puts each layer's weights into the model
        try:
            with without_cudnn_attention():  # which is global, so it mustn't last while `on_layer` yields
                language_model.layers[index](states, cos, sin)
        finally:
            if index not in layers.resident:
                encoder.unload(f"{LANGUAGE_LAYERS}.{index}")
        for tokens, waiting in additions:
            if waiting:
                states[0, tokens] += waiting.pop(0)
        on_layer()
    return TextEmbedding(encoder.require_finite(states).cpu(), torch.tensor(text.tags, device="cpu"))


def _insert_vision_(states: Tensor, encoder: Component, text: TextInput) -> _Additions:
    """Replace the embeddings of the images' and videos' tokens with the vision tower's."""
    additions: _Additions = []
    if not text.vision:
        return additions
    modality_ids = torch.tensor(text.modality_ids, device=states.device)
    with encoder.loaded(states.device, VISION_TOWER) as model, without_cudnn_attention():
        for modality_id, (pixels, grids) in text.vision.items():
            seen = model.visual(pixels.to(states.device, states.dtype), grid_thw=grids.to(states.device))
            tokens = (modality_ids == modality_id).nonzero()[:, 0]
            states[tokens] = seen.pooler_output
            additions.append((tokens, list(seen.deepstack_features)))
    return additions
