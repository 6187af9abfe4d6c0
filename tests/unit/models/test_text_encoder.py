"""Streaming the text encoder's layers."""

import torch

from h3q.loading.text_encoder import open_text_encoder
from h3q.models import text_encoder
from h3q.models.text_input import TextInput
from h3q.runtime.offload import LayerOffloader, Placement


def test_a_streamed_layer_is_freed_once_it_has_run(model_folder, device):
    """A file in another dtype is cast as it is read, and those copies mustn't pile up."""
    folder = model_folder / "text_encoder"
    encoder = open_text_encoder(folder, folder, torch.float32, vision=False).validated()
    layers = LayerOffloader(text_encoder.layer_specs(encoder), device, Placement(resident=3))
    loaded = []

    def count_loaded():
        assert torch.backends.cuda.cudnn_sdp_enabled()  # the caller's code runs here, under its own settings
        loaded.append(sum(not layer.mlp.up_proj.weight.is_meta for layer in encoder.model.language_model.layers))

    text = TextInput()
    text.append([1, 2, 3])
    text_encoder.encode_text(encoder, layers, text, count_loaded)
    assert loaded == [3] * 50
