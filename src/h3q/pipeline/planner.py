"""Choosing a memory plan from headers alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from h3q import spec
from h3q.arithmetic import FP32_BYTES, GIB
from h3q.checkpoint.layouts.vae import BLOCKS
from h3q.models import audio_vae, text_encoder, tiny_vae, upscaler, video_decoder, video_encoder
from h3q.models.component import Component
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.placement import BUDGETS, MemoryEstimator, TransformerPlacement
from h3q.pipeline.decoding_planner import DecodingPlanner
from h3q.pipeline.machine import Machine
from h3q.pipeline.plan import (
    CONDITIONING,
    DECODING,
    DENOISING,
    TEXT_ENCODER,
    UPSCALING,
    Keep,
    Plan,
)
from h3q.pipeline.request import Request, smaller_requests
from h3q.pipeline.workload import Workload
from h3q.runtime.memory import NO_MEMORY, MemorySize, StackFootprint
from h3q.runtime.offload import Placement

# The part of the libraries' RAM that is not yet loaded while the text encoder runs.
_UNLOADED_FOR_TEXT = 0.5 * GIB
_UNLOADED_FOR_VISION = 0.1 * GIB
_TEXT_TOKEN_RAM = 40_000  # a token's states before and after the refiner, and what making them leaves in the heap
_LATENT_COPIES = 3  # of a whole clip's latents in RAM, while a source is encoded or windows are joined and saved
_PREVIEW_COPIES = 4  # of a full-size preview: in pieces, joined, waiting, and being written
_SAMPLER_COPIES = 6  # of a window's latents on the device, between steps
_RGB = 3
_ENCODED_TOKEN_RAM = 10_240  # a token's states alone, for a prompt that waits its turn


class Extras(NamedTuple):
    """The small models that only some calls run."""

    upscaler: Component | None = None  # it runs beside the loaded transformer, before the steps
    preview_vae: Component | None = None  # and this between them
    draft_vae: Component | None = None


@dataclass(frozen=True)
class Planner:
    """Plans a whole call."""

    machine: Machine
    encoder: Component
    transformer: MemoryEstimator
    vaes: Sequence[Component]  # the video's and the audio's, or H3-Image's alone
    execution: ExecutionConfig
    workload: Workload
    extras: Extras

    def choose(self, request: Request, *, keep_loaded: bool) -> Plan:
        """Return the plan that keeps the most models loaded, or refuse a request that no plan fits."""
        if keep_loaded:
            kept = self.plan(request, Keep.EVERYTHING)
            if self._is_usable(kept):
                return kept
        leanest = self.plan(request, Keep.NOTHING)
        if not self.machine.fits(leanest.largest_stage):
            raise self.machine.memory_error(leanest.largest_stage, self._suggest_smaller(request))
        self.transformer.require_storable(leanest.transformer)
        if self.workload.clips > 1:
            one_by_one = self.plan(request, Keep.BETWEEN_CLIPS)
            if self._is_usable(one_by_one) and self._blocks_on_disk(one_by_one) <= self._blocks_on_disk(leanest):
                return one_by_one
        return leanest

    def plan(self, request: Request, keep: Keep) -> Plan:
        """Return the fastest plan that fits, or else the leanest."""
        size = request.width, request.height, request.frames
        tokens = self.workload.text_tokens + self.workload.conditions.latent_tokens + request.tokens
        estimator = self._estimator_for(request)
        latents = self._latents_memory(request)
        waiting = self._prompt_memory() + latents + self._audio_decoder_memory

        # What stays loaded must leave room for the other stages' work, even with all their layers streamed.
        reserve = NO_MEMORY if keep is Keep.NOTHING else self._least_for_other_stages(size, keep)
        preview = self._preview_peak(request)
        least_between_steps = _larger(preview, self._upscaler_peak(request, offload=True))
        placement, execution = self._place_transformer(
            estimator, tokens, waiting, _larger(reserve, least_between_steps)
        )
        denoising = _larger(estimator.peak(placement, tokens, execution), estimator.held(placement) + preview)
        transformer_held = NO_MEMORY if keep is Keep.NOTHING else estimator.held(placement)
        spare_vram = self.machine.left_beside().vram - max(denoising.vram, transformer_held.vram + reserve.vram)

        # A decoder or text encoder that is kept stays on the device only if all of it fits beside every stage's peak.
        decoder_blocks = self._decoding_planner.blocks
        crowded = keep is not Keep.NOTHING and spare_vram < decoder_blocks.count * decoder_blocks.each
        room = self.machine.left_beside(transformer_held + waiting)
        decoding = self._decoding_planner.plan(*size, room, offload=self.machine.offload or crowded)
        decoder_held = NO_MEMORY if keep is Keep.NOTHING else decoding.held

        beside_encoders = transformer_held + decoder_held if keep is Keep.EVERYTHING else NO_MEMORY
        text_layers = self._place_text_layers(keep, beside_encoders, spare_vram - decoder_held.vram)
        text_held = self._text_layers.held(text_layers) if keep is Keep.EVERYTHING else NO_MEMORY

        encoders = {TEXT_ENCODER: self._text_peak(text_layers)}
        if self._conditioning_vram:
            encoders[CONDITIONING] = MemorySize(self._conditioning_vram, 0) + latents + text_held
        arriving = estimator.blocks.loading(placement.blocks)
        if keep is Keep.EVERYTHING:  # the blocks are counted already, but not what reading them takes
            arriving = beside_encoders + arriving - estimator.blocks.held(placement.blocks)
        # Converting a block launches kernels, which may not be compiled on two threads at once.
        blocks_ahead = not estimator.blocks.converts and self._can_read_ahead(arriving, encoders.values())
        if blocks_ahead:
            beside_encoders = arriving

        denoising += text_held + waiting
        arriving = decoder_blocks.loading(decoding.plan.blocks)
        decoder_ahead = not decoding.plan.is_draft and self._can_read_ahead(arriving, [denoising])
        denoising += arriving if decoder_ahead else decoder_held

        blocks = estimator.blocks.describe(placement.blocks)
        details = {
            TEXT_ENCODER: f"layers: {self._text_layers.describe(text_layers)}",
            CONDITIONING: "the VAEs' encoders",
            DENOISING: f"{tokens:,} tokens; blocks: {blocks}; chunk budget {execution.attn_chunk_budget:g}",
            DECODING: decoding.details,
        }
        peaks = {name: peak + beside_encoders for name, peak in encoders.items()}
        offloads_upscaler = False
        if self.extras.upscaler:
            beside = estimator.held(placement) + text_held + decoder_held + waiting
            spare = self.machine.left_beside(beside + self._upscaler_peak(request, offload=False))
            offloads_upscaler = self.machine.device.type == "cuda" and spare.vram < 0
            peaks[UPSCALING] = beside + self._upscaler_peak(request, offload=offloads_upscaler)
            details[UPSCALING] = f"activations: {'in RAM' if offloads_upscaler else 'resident'}"
        peaks[DENOISING] = denoising
        peaks[DECODING] = decoding.peak + transformer_held + text_held + waiting
        keeps_parts = keep is Keep.EVERYTHING and self._has_room_for_parts(peaks.values())
        parts = self._parts_memory if keeps_parts else NO_MEMORY
        return Plan(
            [self.machine.stage(name, peak + parts, details[name]) for name, peak in peaks.items()],
            text_layers,
            placement,
            execution,
            decoding.plan,
            keep,
            reads_blocks_ahead=blocks_ahead,
            reads_decoder_ahead=decoder_ahead,
            prepares_vaes=self.machine.reads_ahead,
            keeps_parts=keeps_parts,
            offloads_upscaler=offloads_upscaler,
        )

    def _has_room_for_parts(self, stages: Iterable[MemorySize]) -> bool:
        return not self.machine.offload and self._can_read_ahead(self._parts_memory, stages)

    def _upscaler_peak(self, request: Request, *, offload: bool) -> MemorySize:
        if not self.extras.upscaler:
            return NO_MEMORY
        size = request.windows[0].frames, request.height, request.width
        return upscaler.peak_memory(self.extras.upscaler, *size, self.machine.device, offload=offload)

    def _preview_peak(self, request: Request) -> MemorySize:
        """Return what a full-size preview takes between steps, with the sampler's latents."""
        if not self.extras.preview_vae:
            return NO_MEMORY
        frames = request.windows[0].frames
        work = tiny_vae.work_bytes(self.extras.preview_vae, request.height, request.width)
        pixels = spec.latent_lengths(frames)[0] * request.width * request.height * _RGB
        return MemorySize(work + _SAMPLER_COPIES * self._latent_bytes(request, frames), _PREVIEW_COPIES * pixels)

    def _can_read_ahead(self, weights: MemorySize, stages: Iterable[MemorySize]) -> bool:
        return self.machine.reads_ahead and all(self.machine.has_room(stage + weights) for stage in stages)

    def _is_usable(self, plan: Plan) -> bool:
        return self.machine.fits(plan.largest_stage) and not self.transformer.quantizes_at_every_step(plan.transformer)

    def _blocks_on_disk(self, plan: Plan) -> int:
        return self.transformer.blocks.on_disk(plan.transformer.blocks)

    def _suggest_smaller(self, request: Request) -> str:
        for smaller in smaller_requests(request):
            if self.machine.fits(self.plan(smaller, Keep.NOTHING).largest_stage):
                size = f"{smaller.width}x{smaller.height}"
                if request.is_image:
                    return f", or ask for {size} with --min-size {min(smaller.width, smaller.height)}"
                if len(request.windows) == 1 and not request.refines:
                    return f", or ask for {size} and {smaller.frames} frames"
                if (smaller.width, smaller.height) == (request.width, request.height):
                    return f", or give --window {smaller.frames}"
                return f", or {'upscale to' if request.refines else 'ask for'} {size} with --window {smaller.frames}"
        return ""

    def _estimator_for(self, request: Request) -> MemoryEstimator:
        """Return the transformer's estimator, told how many distinct timesteps the request has."""
        conditions = self.workload.conditions
        condition_timesteps = int(conditions.frames_at_once > 0) + int(conditions.longest_audio > 0)
        return replace(
            self.transformer,
            step_timesteps=2 + condition_timesteps,
            schedule_timesteps=2 * request.steps + condition_timesteps,
        )

    def _prompt_memory(self) -> MemorySize:
        waiting = self.workload.prompts - 1
        return MemorySize(0, self.workload.text_tokens * (_TEXT_TOKEN_RAM + waiting * _ENCODED_TOKEN_RAM))

    def _latents_memory(self, request: Request) -> MemorySize:
        """Return the RAM of a whole clip's latents, which is all that grows with the length of a long one."""
        copies = _LATENT_COPIES + self.workload.hint_videos
        return MemorySize(0, copies * self._latent_bytes(request, request.frames))

    def _latent_bytes(self, request: Request, frames: int) -> int:
        values: int = self.vaes[0].config.latent_channels * request.width * request.height // spec.PIXELS_PER_LATENT**2
        return spec.latent_lengths(frames)[0] * values * FP32_BYTES

    def _place_transformer(
        self, estimator: MemoryEstimator, tokens: int, waiting: MemorySize, reserve: MemorySize
    ) -> tuple[TransformerPlacement, ExecutionConfig]:
        room = self.machine.left_beside(waiting + MemorySize(0, reserve.ram))
        placement = estimator.place(room, tokens, self.execution, offload=self.machine.offload, reserve=reserve.vram)
        if estimator.smallest_peak(placement, tokens, self.execution) > room.vram:
            return placement, replace(self.execution, attn_chunk_budget=BUDGETS[-1])
        return placement, estimator.fit(placement, room.vram, self.execution, tokens)

    def _least_for_other_stages(self, size: tuple[int, int, int], keep: Keep) -> MemorySize:
        """Return what the stages that run beside a loaded transformer need if all their layers are read from disk."""
        no_ram = MemorySize(self.machine.left_beside().vram, 0)
        decoding = self._decoding_planner.plan(*size, no_ram, offload=True).peak
        if keep is Keep.BETWEEN_CLIPS:
            return decoding
        text = self._text_peak(Placement())
        return MemorySize(max(decoding.vram, text.vram, self._conditioning_vram), decoding.ram + max(0, text.ram))

    def _place_text_layers(self, keep: Keep, beside: MemorySize, spare_vram: float) -> Placement:
        if keep is not Keep.EVERYTHING and self.workload.prompts == 1:
            return Placement()  # used once, each layer is best read just before its turn
        layers = self._text_layers
        crowded = keep is Keep.EVERYTHING and spare_vram < layers.count * layers.each
        room = self.machine.left_beside(beside + MemorySize(0, self.workload.conditions.processor_ram))
        work = max(self._language_vram, self._vision_vram)
        return layers.place(room, work, offload=self.machine.offload or crowded)

    def _text_peak(self, placement: Placement) -> MemorySize:
        layers = self._text_layers
        vram = max(layers.peak(placement, self._language_vram), layers.held(placement).vram + self._vision_vram)
        ram = layers.loading(placement).ram + self.workload.conditions.processor_ram
        if layers.on_gpu:
            ram -= _UNLOADED_FOR_VISION if self._vision_vram else _UNLOADED_FOR_TEXT
        return MemorySize(vram, ram)

    @cached_property
    def _audio_decoder_memory(self) -> MemorySize:
        ram = sum(vae.layer_spec(*audio_vae.DECODER).stored_bytes for vae in self.vaes[1:])
        return MemorySize(0, ram if self.machine.reads_ahead else 0)

    @cached_property
    def _parts_memory(self) -> MemorySize:
        """The VRAM of all that the text encoder and the VAEs load whole. A later call may use any of it."""
        video = self.vaes[0]
        parts = [
            self.encoder.layer_spec(text_encoder.VISION_TOWER),
            video.layer_spec(*video_encoder.ENCODER),
            video.layer_spec(*video_decoder.AROUND_BLOCKS, without=BLOCKS),
            *(audio.layer_spec(*part) for audio in self.vaes[1:] for part in (audio_vae.ENCODER, audio_vae.DECODER)),
        ]
        return MemorySize(sum(part.stored_bytes for part in parts), 0)

    @cached_property
    def _decoding_planner(self) -> DecodingPlanner:
        return DecodingPlanner(self.machine, self.vaes, self.extras.draft_vae)

    @cached_property
    def _text_layers(self) -> StackFootprint:
        return StackFootprint.of(text_encoder.layer_specs(self.encoder), self.machine.device)

    @cached_property
    def _vision_vram(self) -> float:
        return text_encoder.vision_work_bytes(self.encoder, self.workload.conditions.patches)

    @cached_property
    def _language_vram(self) -> float:
        with_vision = self.workload.conditions.patches > 0
        return text_encoder.language_work_bytes(self.encoder, self.workload.text_tokens, with_vision=with_vision)

    @cached_property
    def _conditioning_vram(self) -> float:
        sizes = self.workload.conditions
        video = 0
        if sizes.frames_at_once:
            video = video_encoder.work_bytes(self.vaes[0], sizes.frames_at_once, sizes.pixels_at_once)
        audio = audio_vae.encoding_bytes(self.vaes[1], sizes.longest_audio) if sizes.longest_audio else 0
        return max(video, audio)


def _larger(one: MemorySize, other: MemorySize) -> MemorySize:
    return MemorySize(max(one.vram, other.vram), max(one.ram, other.ram))
