"""The Qwen3-VL text encoder, cut after the layer that conditions H3 and run one layer at a time."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer, Qwen3VLConfig, Qwen3VLModel, Qwen3VLProcessor

from h3q.checkpoint.container import read_container, read_json
from h3q.errors import H3QError
from h3q.pipeline.component import Component, reading

LAYERS = 50
MAX_PROMPT_TOKENS = 32768


def is_needed(name: str) -> bool:
    """H3 reads the 50th layer's output before any norm, and plain text doesn't pass through the vision tower."""
    layer = re.search(r"language_model\.layers\.(\d{1,9})\.", name)
    return int(layer[1]) < LAYERS if layer else "embed_tokens" in name


class TextEncoder:
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        path = folder / "text_encoder"
        with reading(path):
            config = Qwen3VLConfig.from_dict(read_json(path / "config.json"))
        if (layers := config.text_config.num_hidden_layers) < LAYERS:
            raise H3QError(f"{path} has {layers} layers, but H3 reads the {LAYERS}th. Use H3's own text encoder.")
        config.text_config.num_hidden_layers = LAYERS
        self.width: int = config.text_config.hidden_size

        def build() -> nn.Module:
            model: nn.Module = Qwen3VLModel(config)
            model.set_submodule("language_model.norm", nn.Identity())
            return model

        stored = read_container(path, is_needed).tensors
        tensors = {name.removeprefix("model."): tensor for name, tensor in stored.items() if is_needed(name)}
        self.component = Component(path, build, tensors, is_needed, lambda name: dtype)
        with reading(folder / "tokenizer"):
            self.tokenizer = AutoTokenizer.from_pretrained(
                folder / "tokenizer", local_files_only=True, trust_remote_code=False
            )
            if not 256 <= len(self.tokenizer) <= config.text_config.vocab_size:
                raise ValueError("its vocabulary is missing, or is not the text encoder's")
        with reading(folder / "processor"):
            self.processor = Qwen3VLProcessor.from_pretrained(
                folder / "processor", local_files_only=True, trust_remote_code=False
            )

    def check_prompt(self, prompt: str) -> None:
        too_long = len(prompt) > 64 * MAX_PROMPT_TOKENS
        if too_long or len(self.tokenizer(prompt, add_special_tokens=False)["input_ids"]) > MAX_PROMPT_TOKENS:
            raise H3QError(f"the prompt is over the limit of {MAX_PROMPT_TOKENS:,} tokens. Shorten it.")

    @contextmanager
    def on(self, device: torch.device) -> Iterator[Any]:
        """The model, reading each layer just before its turn, so that 52 GB pass through the room of one layer."""
        component = self.component
        component.model.language_model.rotary_emb.to(device)
        with ExitStack() as hooks:
            for part in ("embed_tokens", *(f"layers.{i}" for i in range(LAYERS))):
                name = f"language_model.{part}"
                module = component.model.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, n=name: component.load(n, device)))
                hooks.enter_context(
                    module.register_forward_hook(lambda *_, n=name: component.unload(n), always_call=True)
                )
            yield component.model
