"""The parts for one task: opened and checked against one another at once, and loaded when a stage needs them."""

from dataclasses import dataclass, field
from typing import Any

from h3q.loading.dit_loader import DitLoader
from h3q.models.component import Component
from h3q.models.dit.transformer import Transformer
from h3q.pipeline.decode import Decoder
from h3q.pipeline.planner import Plan
from h3q.runtime.offload import LayerOffloader


@dataclass
class Models:
    task: str
    loader: DitLoader
    encoder: Component
    video_vae: Component
    audio_vae: Component
    tokenizer: Any  # None in a dry run that hasn't downloaded it
    downloads: dict[str, int]
    encoded: dict[str, dict[str, Any]] = field(default_factory=dict)  # by prompt and media
    # What is loaded, and the plan that it was loaded under.
    plan: Plan | None = None
    text_layers: LayerOffloader[None] | None = None
    transformer: Transformer | None = None
    decoder: Decoder | None = None

    def drop_text(self) -> None:
        self.text_layers = None
        self.encoder.unload("language_model.layers")

    def drop(self) -> None:
        self.drop_text()
        self.plan = self.transformer = self.decoder = None
