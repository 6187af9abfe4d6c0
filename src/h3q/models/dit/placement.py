"""Choosing which of the transformer's blocks stay on the device, and the chunk budget that then fits."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from h3q.checkpoint.architecture import MODALITIES
from h3q.checkpoint.source import Checkpoint
from h3q.errors import H3QError
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.footprint import BlockFootprint
from h3q.runtime.memory import MemorySize, StackFootprint, limit_for
from h3q.runtime.offload import Placement

# Down to 0.25 a smaller budget costs about 2%, which is less than streaming can. Below that it is the last resort.
BUDGETS = (2.0, 1.0, 0.5, 0.25, 0.125, 0.06, 0.03, 1e-6)
CHEAP_BUDGET = 0.25
_TIMESTEPS = 4  # the most that a step has: video, audio and their conditions


class TransformerPlacement(NamedTuple):
    blocks: Placement
    refiner: Placement


@dataclass(frozen=True)
class MemoryEstimator:
    checkpoint: Checkpoint
    dtype: torch.dtype
    blocks: StackFootprint
    refiner: StackFootprint
    adaln: StackFootprint | None  # if it stays in the file
    fixed: int  # bytes of the small layers, which are always resident
    footprints: list[BlockFootprint]
    quantizes: bool

    def work(self, tokens: int, execution: ExecutionConfig, batch: int = 1) -> int:
        """A step's activations: the residual stream, the rotary and AdaLN tables, the latents, and one block's."""
        arch = self.checkpoint.architecture
        streams = 4 if execution.cache else 1  # the cache holds two changes to the stream while it works out a third
        row = (
            streams * arch.hidden_size * self.dtype.itemsize + 24 * arch.rope_inv_freq_len + 48 * arch.latents_dim + 96
        )
        tables = _TIMESTEPS * arch.num_layers * MODALITIES * 6 * arch.hidden_size * self.dtype.itemsize
        return tokens * batch * row + tables + max(each.peak(tokens, execution, batch) for each in self.footprints)

    def held(self, residence: TransformerPlacement) -> MemorySize:
        blocks, refiner = self.blocks.held(residence.blocks), self.refiner.held(residence.refiner)
        return MemorySize(self.fixed + blocks.vram + refiner.vram, blocks.ram + refiner.ram)

    def peak(
        self, residence: TransformerPlacement, tokens: int, execution: ExecutionConfig, batch: int = 1
    ) -> MemorySize:
        held, loading = self.held(residence), self.blocks.loading(residence.blocks)
        step = self.blocks.in_flight(residence.blocks) + self.work(tokens, execution, batch)
        # The refiner and AdaLN run before the residual stream exists. Compiling holds a block and a refiner's at once.
        before = self.refiner.in_flight(residence.refiner) + self.blocks.in_flight(residence.blocks) // 2
        adaln = (
            MemorySize(self.adaln.in_flight(Placement()), self.adaln.held(Placement()).ram)
            if self.adaln
            else MemorySize(0, 0)
        )
        return MemorySize(
            max(loading.vram, held.vram + max(step, before, adaln.vram)), max(loading.ram, held.ram + adaln.ram)
        )

    def place(
        self, room: MemorySize, tokens: int, execution: ExecutionConfig, *, offload: bool = False
    ) -> TransformerPlacement:
        """The most resident blocks that leave room for a cheap budget. ``fit`` says whether the result fits."""
        lean = replace(execution, attn_chunk_budget=min(execution.attn_chunk_budget or CHEAP_BUDGET, CHEAP_BUDGET))
        whole = TransformerPlacement(Placement(self.blocks.count), Placement(self.refiner.count))
        if not offload and self.peak(whole, tokens, lean).vram <= room.vram:
            return whole

        def peak(blocks: Placement) -> MemorySize:
            return self.peak(TransformerPlacement(blocks, Placement()), tokens, lean)

        return TransformerPlacement(self.blocks.best_placement(room, peak, offload=offload), Placement())

    def smallest(
        self, residence: TransformerPlacement, tokens: int, execution: ExecutionConfig, batch: int = 1
    ) -> float:
        return self.peak(residence, tokens, replace(execution, attn_chunk_budget=BUDGETS[-1]), batch).vram

    def require_storable(self, residence: TransformerPlacement) -> None:
        if self.quantizes and self.blocks.on_gpu and self.blocks.on_disk(residence.blocks):
            raise H3QError(
                f"{self.checkpoint.path} fits neither the GPU nor RAM, so it would be quantized again at every step. "
                "Run `h3q quantize` on it, and use the result."
            )

    def fit(
        self,
        residence: TransformerPlacement,
        vram: float | None,
        execution: ExecutionConfig,
        tokens: int,
        batch: int = 1,
    ) -> ExecutionConfig:
        """The largest budget, up to the one asked for, that stays within ``vram`` bytes."""
        if vram is None:
            return execution
        asked = execution.attn_chunk_budget
        for budget in (asked, *(budget for budget in BUDGETS if budget < asked or not asked)):
            lowered = replace(execution, attn_chunk_budget=budget)
            if self.peak(residence, tokens, lowered, batch).vram <= vram:
                return lowered
        need = limit_for(self.smallest(residence, tokens, execution, batch))
        raise H3QError(
            f"{self.checkpoint.path} needs {need} for {tokens * batch:,} tokens as it is loaded, and has "
            f"{limit_for(vram, round_up=False)}. Raise max_vram, or load it with tokens= set to that length."
        )
