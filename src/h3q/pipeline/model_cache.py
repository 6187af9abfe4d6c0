"""What a pipeline keeps from call to call: loaded weights and encoded prompts."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from h3q.checkpoint.source import Checkpoint
from h3q.config import AdapterConfig, ModelConfig
from h3q.kernels.backend import backend_for
from h3q.libraries import LIBRARY_LOCK, VAE_LIBRARY
from h3q.loading.dit_loader import DitLoader
from h3q.loading.paths import ModelPaths
from h3q.models import audio_vae, text_encoder, video_decoder
from h3q.models.component import Component
from h3q.models.dit.adaln import StoredAdaLN
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.placement import TransformerPlacement
from h3q.models.dit.transformer import Transformer
from h3q.pipeline.lru import LruCache
from h3q.pipeline.opening import ModelOpener, Models
from h3q.pipeline.plan import Plan
from h3q.pipeline.saved_results import ADALN_RESULTS, PromptCache, arithmetic_key
from h3q.runtime.background import ReadAhead, in_background
from h3q.runtime.offload import LayerOffloader, Placement
from h3q.sampling.packing import EncodedCondition

REMEMBERED_PROMPTS = 16  # in RAM


class _LoadedStack(NamedTuple):
    component: Component
    layers: LayerOffloader[Any]


class _ArrivingStack:
    """A stack of layers that may be on its way, ahead of its stage."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._read: ReadAhead[LayerOffloader[Any]] | None = None
        self._source: object = None
        self._placement = Placement()

    @property
    def is_started(self) -> bool:
        return self._read is not None

    def start(self, source: object, placement: Placement, load: Callable[..., LayerOffloader[Any]]) -> None:
        """Start ``load(device, placement, advance)``, which reads a loader's or a component's layers."""
        self._source = source
        self._placement = placement
        self._read = ReadAhead(self._device, partial(load, self._device, placement))

    def take(self, source: object, placement: Placement, on_waiting: Callable[[], None]) -> LayerOffloader[Any] | None:
        """Wait for the layers, if they are these. Otherwise free them, and return None."""
        self.cancel_unless(source, placement)
        try:
            return self._read.result(on_waiting) if self._read else None
        finally:
            self.cancel()

    def wait(self) -> None:
        """Wait until no layers are on their way. Any thread may call this."""
        read = self._read
        if read:
            read.wait()

    def cancel_unless(self, source: object, placement: Placement) -> None:
        if self._source is not source or self._placement != placement:
            self.cancel()

    def cancel(self) -> None:
        if self._read:
            self._read.cancel()
        self._read = None
        self._source = None


class _LoadedTransformer(NamedTuple):
    base: Checkpoint
    loader: DitLoader
    placement: TransformerPlacement
    model: Transformer


class ModelCache:
    """Loads each component's weights when a stage asks for them, or just before."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.dtype = config.dtype or torch.bfloat16
        self.prompts = PromptCache(device, REMEMBERED_PROMPTS)
        self.conditions: LruCache[list[EncodedCondition]] = LruCache(1)

        self.opener = ModelOpener(config, device, self.dtype)

        self._text: _LoadedStack | None = None
        self._transformer: _LoadedTransformer | None = None
        self._decoder: _LoadedStack | None = None
        self._keeping_parts: Sequence[Component] = ()
        self._arriving_blocks = _ArrivingStack(device)
        self._arriving_decoder = _ArrivingStack(device)

    @property
    def is_empty(self) -> bool:
        """Whether no weights are loaded."""
        is_reading = self._arriving_blocks.is_started or self._arriving_decoder.is_started
        return not (self._text or self._transformer or self._decoder or self._keeping_parts or is_reading)

    def open(self, found: ModelPaths, task: str, adapters: AdapterConfig, taesd: Path | None = None) -> Models:
        """Open what a task needs. It leaves the loaded weights alone."""
        models = self.opener.open(found, task, adapters, taesd)
        self.prompts.settings = models.encoder_key
        return models

    def drop_stale(self, models: Models, plan: Plan) -> None:
        """Free the weights that a call can't use: those of other files, and any that its plan has no place for."""
        decoder_blocks = plan.decoding.blocks
        self._keep_parts_of((models.text_encoder, *models.vaes) if plan.keeps_parts else ())
        if self._text and not _serves(self._text, models.text_encoder, plan.text_layers):
            self.drop_text_encoder()
        if self._decoder and not _serves(self._decoder, models.video_vae, decoder_blocks):
            self.drop_decoder()
        self._arriving_decoder.cancel_unless(models.video_vae, decoder_blocks)
        if self._transformer and self._transformer.base is not models.base:
            self.drop_transformer()

    def _keep_parts_of(self, components: Sequence[Component]) -> None:
        """Let these components, and no others, keep their smaller parts on the device."""
        for old in self._keeping_parts:
            if not any(old is component for component in components):
                old.forget_parts()
        for component in components:
            component.keeps_parts = True
        self._keeping_parts = components

    def before_encoding(self, models: Models, plan: Plan) -> None:
        """Start reading the transformer's blocks, if the plan has room for them beside the encoders."""
        self._arriving_blocks.cancel_unless(models.loader, plan.transformer.blocks)
        if plan.reads_blocks_ahead and not (self._transformer or self._arriving_blocks.is_started):
            self._arriving_blocks.start(models.loader, plan.transformer.blocks, models.loader.read_blocks)
            if backend_for(self.device).triton:
                import_module("h3q.kernels.triton.matmul")  # now, even if no prompt has to be encoded

    def before_denoising(self, models: Models, plan: Plan) -> None:
        """Start on what decoding needs: importing diffusers, and reading the decoder's blocks if the plan has room."""
        if plan.reads_decoder_ahead and not (self._decoder or self._arriving_decoder.is_started):
            load = partial(LayerOffloader, video_decoder.block_specs(models.video_vae))
            self._arriving_decoder.start(models.video_vae, plan.decoding.blocks, load)
        if plan.prepares_vaes:
            prepare = partial(_prepare_vaes, models, self._arriving_decoder)
            in_background(prepare, abandon_at_exit=True)  # Ctrl-C needn't wait for it

    def text_layers(
        self, encoder: Component, placement: Placement, on_layer: Callable[[], None]
    ) -> LayerOffloader[Any]:
        """Return the text encoder's layers, loading them if need be."""
        if self._text is None:
            specs = text_encoder.layer_specs(encoder)
            try:
                self._text = _LoadedStack(encoder, LayerOffloader(specs, self.device, placement, lambda _: on_layer()))
            except BaseException:
                encoder.unload(text_encoder.LANGUAGE_LAYERS)
                raise
        return self._text.layers

    def decoder_blocks(self, vae: Component, placement: Placement, on_block: Callable[[], None]) -> LayerOffloader[Any]:
        """Return the video decoder's blocks, loading them if need be."""
        if self._decoder is None:
            blocks = self._arriving_decoder.take(vae, placement, on_block)
            if blocks is None:
                blocks = LayerOffloader(video_decoder.block_specs(vae), self.device, placement, lambda _: on_block())
            self._decoder = _LoadedStack(vae, blocks)
        return self._decoder.layers

    def transformer(self, models: Models, placement: TransformerPlacement) -> Transformer | None:
        """Return the transformer if it is loaded with these LoRAs and this placement."""
        loaded = self._transformer
        if loaded and loaded.loader is models.loader and loaded.placement == placement:
            return loaded.model
        return None

    @property
    def has_transformer(self) -> bool:
        """Whether a transformer is loaded, with any LoRAs and placement."""
        return self._transformer is not None

    def load_transformer(
        self,
        models: Models,
        placement: TransformerPlacement,
        execution: ExecutionConfig,
        advance: Callable[[float], None],
    ) -> Transformer:
        """Load the transformer. Blocks that are loaded already are moved or given other LoRAs, not read again."""
        old = self._transformer
        if old:  # if this is interrupted, its blocks can be reused but may be anywhere
            self._transformer = old._replace(placement=TransformerPlacement(Placement(-1), Placement(-1)))
        blocks = self._arriving_blocks.take(models.loader, placement.blocks, lambda: advance(0))
        reuse = old.model if old else None
        model = models.loader.transformer(self.device, execution, placement, None, advance, reuse, blocks=blocks)
        if isinstance(model.adaln, StoredAdaLN):
            model.adaln.disk = ADALN_RESULTS.within(models.loader_key, arithmetic_key(self.device))
        self._transformer = _LoadedTransformer(models.base, models.loader, placement, model)
        return model

    def drop_text_encoder(self) -> None:
        """Free the text encoder's weights."""
        if self._text:
            self._text.component.unload(text_encoder.LANGUAGE_LAYERS)
        self._text = None

    def drop_transformer(self) -> None:
        """Free the transformer's weights."""
        self._transformer = None
        self._arriving_blocks.cancel()

    def drop_decoder(self) -> None:
        """Free the video decoder's weights."""
        self._decoder = None
        self._arriving_decoder.cancel()

    def drop_all(self) -> None:
        """Free every model's weights."""
        self.drop_text_encoder()
        self.drop_transformer()
        self.drop_decoder()
        self._keep_parts_of(())


def _serves(loaded: _LoadedStack, component: Component, placement: Placement) -> bool:
    return loaded.component is component and loaded.layers.placement == placement


def _prepare_vaes(models: Models, decoder: _ArrivingStack) -> None:
    """Import diffusers, build the VAEs, and read the audio decoder. What fails here fails again when it is needed."""

    def build() -> Any:
        for audio in models.vaes[1:]:
            audio.keep_in_ram(*audio_vae.DECODER)
        return [vae.model for vae in models.vaes]

    decoder.wait()  # together, the two would take the GIL from the steps twice as often
    with LIBRARY_LOCK:
        import_module(VAE_LIBRARY)
    in_background(build)
