"""The memory plan: for each stage, what waits where and the peak that follows. It needs no weights."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import psutil
import torch

from h3q.arithmetic import GIB
from h3q.console import size_text
from h3q.errors import H3QError
from h3q.models import text_encoder, vae, video_decoder
from h3q.models.component import Component
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.placement import BUDGETS, CHEAP_BUDGET, MemoryEstimator, TransformerPlacement
from h3q.pipeline.request import Request
from h3q.runtime.memory import MemorySize, StackFootprint, limit_for
from h3q.runtime.offload import Placement
from h3q.spec import FPS, GRID, encoded_frames, latent_lengths

_NOTHING = MemorySize(0, 0)
_LIBRARY_VRAM = 2**26  # cuBLAS's and cuDNN's workspaces
_LIBRARY_RAM = 1.1 * GIB  # the CUDA libraries, Triton and the video encoder, which load when first used
_LATER_LIBRARY_RAM = 0.5 * GIB  # the part of that which the text encoder doesn't load for text alone
_PROMPT_ROW_RAM = 40_000  # a token's states before and after the refiner, and what making them leaves in the heap


class Sizes(NamedTuple):
    text_tokens: int  # with those of pictures and videos
    patches: int  # the most that the vision tower sees at once
    condition_tokens: int
    frames_at_once: int  # the most that the video encoder sees: 17, 1 for pictures, or 0 if it isn't needed
    pixels_at_once: int
    longest_sound: int  # samples

    def tokens(self, request: Request) -> int:
        return self.text_tokens + self.condition_tokens + request.tokens


def sizes_of(prompt_tokens: int, state: dict[str, Any]) -> Sizes:
    """``state`` holds the keyframes and references as the models will see them."""
    references = state.get("normalized_references") or []
    pictures = [*(state.get("keyframes") or []), *(ref.image for ref in references if ref.kind == "image")]
    areas = [picture.width * picture.height for picture in pictures]
    videos = [(len(ref.frames), ref.frames[0].size // 3) for ref in references if ref.kind == "video"]
    stills, films = sum(areas) // GRID**2, sum(-(-frames // FPS) * area for frames, area in videos) // GRID**2
    conditions = stills + sum(latent_lengths(encoded_frames(frames))[0] * area for frames, area in videos) // GRID**2
    conditions += sum(ref.audio.shape[1] // 400 for ref in references if ref.has_audio)
    at_once = 17 if videos else int(bool(areas)), max([17 * area for _, area in videos] + areas, default=0)
    sound = max((ref.audio.shape[1] for ref in references if ref.has_audio), default=0)
    text_tokens = prompt_tokens + stills + films + 10 * len(references)
    return Sizes(text_tokens, 4 * max(stills, films), conditions, *at_once, sound)


@dataclass(frozen=True)
class Stage:
    name: str
    peak: MemorySize
    how: str
    download: int = 0


@dataclass(frozen=True)
class Decoding:
    blocks: Placement
    tiles_at_once: int


@dataclass(frozen=True)
class Plan:
    stages: list[Stage]
    text: Placement
    residence: TransformerPlacement
    execution: ExecutionConfig
    decoding: Decoding

    def lines(self) -> list[str]:
        return [
            f"{stage.name:<13} VRAM {stage.peak.vram / GIB:5.2f} GiB   RAM {stage.peak.ram / GIB:5.2f} GiB   "
            f"download {size_text(stage.download):>8}   {stage.how}"
            for stage in self.stages
        ]


@dataclass(frozen=True)
class Planner:
    device: torch.device
    room: MemorySize
    offload: bool
    video_vae: Component
    audio_vae: Component

    def decoding(
        self, width: int, height: int, frames: int, beside: MemorySize = _NOTHING
    ) -> tuple[Decoding, Stage, MemorySize]:
        """Also returns what its blocks hold. More tiles at once come before resident blocks: fewer passes stream."""
        stack, room = StackFootprint.of(video_decoder.block_specs(self.video_vae), self.device), self._left(beside)
        for tiles in range(video_decoder.tile_count(self.video_vae, height, width), 0, -1):
            work = video_decoder.work_bytes(self.video_vae, height, width, tiles, self.device)
            placement = stack.place(room, work, offload=self.offload)
            if stack.peak(placement, work) <= room.vram:
                break
        vram = max(stack.peak(placement, work), vae.audio_work_bytes(self.audio_vae, frames / FPS))
        peak = MemorySize(vram, stack.loading(placement).ram + 2 * 17 * 3 * width * height)
        stage = self._stage("decoding", peak, beside, f"layers: {stack.describe(placement)}; tiles at once: {tiles}")
        return Decoding(placement, tiles), stage, stack.held(placement)

    def whole(
        self,
        encoder: Component,
        needs: MemoryEstimator,
        execution: ExecutionConfig,
        request: Request,
        sizes: Sizes,
        *,
        prompts: int,
        kept: bool,
    ) -> Plan:
        """With ``kept``, each part stays loaded through the others' stages."""
        tokens, layers = sizes.tokens(request), StackFootprint.of(text_encoder.layer_specs(encoder), self.device)
        language, vision = text_encoder.work_bytes(encoder, sizes.text_tokens, sizes.patches)
        text_work = max(language, vision)
        size, prompt = (
            (request.width, request.height, request.frames),
            MemorySize(0, _PROMPT_ROW_RAM * sizes.text_tokens),
        )
        # What stays must leave room for the other stages' work, even with all their layers streamed.
        streaming = replace(self, offload=True)
        others = max(layers.peak(Placement(), text_work), self._encoding(sizes), streaming.decoding(*size)[1].peak.vram)
        residence, execution = self._denoising(needs, execution, tokens, MemorySize(others if kept else 0, prompt.ram))
        denoising, held = needs.peak(residence, tokens, execution), needs.held(residence) if kept else _NOTHING

        # A kept decoder or text encoder stays on the device only if all of it fits beside every stage's peak.
        spare = self._left().vram - max(denoising.vram, held.vram + others)
        decoder_bytes = sum(unit.nbytes for unit in video_decoder.block_specs(self.video_vae))
        decoding, decoding_stage, decoder = (streaming if kept and spare < decoder_bytes else self).decoding(
            *size, held + prompt
        )
        decoder = decoder if kept else _NOTHING
        text_placement = Placement()  # used once, each layer is best read just before its turn
        if kept or prompts > 1:
            crowded = kept and spare - decoder.vram < layers.count * layers.each
            text_placement = layers.place(self._left(held + decoder), text_work, offload=self.offload or crowded)
        encoder_held = layers.held(text_placement) if kept else _NOTHING

        unloaded = _LATER_LIBRARY_RAM * layers.on_gpu * (0.2 if vision else 1)
        text_vram = max(layers.peak(text_placement, language), layers.held(text_placement).vram + vision)
        text_peak = MemorySize(text_vram, layers.loading(text_placement).ram - unloaded)
        how = f"blocks: {needs.blocks.describe(residence.blocks)}; chunk budget {execution.attn_chunk_budget:g}"
        stages = [
            self._stage("text encoder", text_peak, held + decoder, f"layers: {layers.describe(text_placement)}"),
            self._stage(
                "conditioning",
                MemorySize(self._encoding(sizes), 0),
                held + decoder + encoder_held,
                "the VAEs' encoders",
            ),
            self._stage("denoising", denoising, decoder + encoder_held + prompt, f"{tokens:,} tokens; {how}"),
            replace(decoding_stage, peak=decoding_stage.peak + encoder_held),
        ]
        stages = [stage for stage in stages if stage.name != "conditioning" or sizes.frames_at_once]
        return Plan(stages, text_placement, residence, execution, decoding)

    def overflow(self, stages: list[Stage]) -> Stage | None:
        worst = max(stages, key=lambda stage: stage.peak.vram)
        return worst if worst.peak.vram > self.room.vram else None

    def refusal(self, stage: Stage, instead: str) -> H3QError:
        needs, has = limit_for(stage.peak.vram), limit_for(self.room.vram, round_up=False)
        return H3QError(
            f"the {stage.name} stage needs {needs} on {self.device}, and may use {has}. Allow {needs}{instead}."
        )

    def _denoising(
        self, needs: MemoryEstimator, execution: ExecutionConfig, tokens: int, others: MemorySize
    ) -> tuple[TransformerPlacement, ExecutionConfig]:
        """The blocks leave ``others`` free: on the device between steps, and in host memory throughout."""
        room, lean = self._left(MemorySize(0, others.ram)), replace(execution, attn_chunk_budget=CHEAP_BUDGET)
        residence = needs.place(room, tokens, execution, offload=self.offload)
        while residence.blocks.resident and needs.held(residence).vram + others.vram > room.vram:
            residence = needs.place(
                MemorySize(needs.peak(residence, tokens, lean).vram - 1, room.ram), tokens, execution
            )
        if needs.smallest(residence, tokens, execution) > room.vram:  # the plan is refused, and says by how much
            return residence, replace(execution, attn_chunk_budget=BUDGETS[-1])
        return residence, needs.fit(residence, room.vram, execution, tokens)

    def _encoding(self, sizes: Sizes) -> float:
        at_once = sizes.frames_at_once, sizes.pixels_at_once, sizes.longest_sound
        return vae.encoding_bytes(self.video_vae, self.audio_vae, *at_once) if sizes.frames_at_once else 0

    def _left(self, beside: MemorySize = _NOTHING) -> MemorySize:
        on_gpu = self.device.type == "cuda"
        return self.room - beside - MemorySize(_LIBRARY_VRAM * on_gpu, _LIBRARY_RAM * on_gpu)

    def _stage(self, name: str, peak: MemorySize, beside: MemorySize, how: str) -> Stage:
        process = MemorySize(0, psutil.Process().memory_info().rss) + (self.room - self._left())
        return Stage(name, peak + beside + process, how)
