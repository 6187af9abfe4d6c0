"""Estimating the transformer's memory, and choosing where its blocks wait and the chunk budget that then fits."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from h3q.checkpoint.architecture import MODALITIES
from h3q.checkpoint.source import Checkpoint
from h3q.errors import H3QError
from h3q.models.dit.adaln import FEW_TIMESTEPS
from h3q.models.dit.block import MODULATIONS
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.footprint import BlockFootprint
from h3q.runtime.memory import NO_MEMORY, MemorySize, StackFootprint, limit_for
from h3q.runtime.offload import Placement

# Down to 0.25 a smaller budget costs about 2%, which is less than streaming can. Below that it is the last resort.
BUDGETS = (2.0, 1.0, 0.5, 0.25, 0.125, 0.06, 0.03, 1e-6)
CHEAP_BUDGET = 0.25

# Bytes for each row beside the residual stream.
_ROTARY_BYTES = 24  # for each frequency: a cosine and a sine on three axes, in FP32
_LATENT_BYTES = 96  # for each channel of a 2x2 patch: the latents, their rows, the prediction and the sampler's copies
_HINT_BYTES = 16  # for each of a hint's channels: a 2x2 patch in FP32
_INDEX_BYTES = 96
_TABLE_COPIES = 6  # of one block's AdaLN results: in FP32, rounded, the last block's, and the norms' gains


class TransformerPlacement(NamedTuple):
    """Where the blocks wait, and where the refiner's and a ControlNet's do."""

    blocks: Placement
    refiner: Placement
    control: Placement = Placement()


@dataclass(frozen=True)
class MemoryEstimator:
    """What a transformer takes under any placement, worked out from its header."""

    checkpoint: Checkpoint
    dtype: torch.dtype
    blocks: StackFootprint
    refiner: StackFootprint
    control: StackFootprint  # a ControlNet's blocks, of which there may be none
    adaln: StackFootprint | None  # if it stays in the file
    fixed: int  # bytes of the small layers, which are always resident
    footprints: list[BlockFootprint]
    quantizes: bool  # whether the blocks are quantized as they load
    quantizes_control: bool = False
    step_timesteps: int = 4  # distinct ones in a step: by default the video's, the audio's and their conditions'
    schedule_timesteps: int = 0  # distinct ones in a whole clip, if that is known
    mask_levels: int = 0  # distinct values in a mask, each of which adds a timestep to every step

    @property
    def reads_adaln_at_every_step(self) -> bool:
        """Whether AdaLN stays in the file, and a step has too many timesteps for their results to be kept."""
        return self.adaln is not None and self.step_timesteps + self.mask_levels > FEW_TIMESTEPS

    @property
    def _modulated_blocks(self) -> int:
        return self.blocks.count + self.control.count

    @property
    def _table_bytes(self) -> int:
        """The size of one block's AdaLN results for one timestep."""
        return MODALITIES * MODULATIONS * self.checkpoint.architecture.hidden_size * self.dtype.itemsize

    @property
    def _step_table_bytes(self) -> int:
        """The VRAM of a step's AdaLN results. Those that were kept come to the device for all the blocks at once."""
        timesteps = self.step_timesteps + self.mask_levels
        one_by_one = timesteps * _TABLE_COPIES
        at_once = min(timesteps, FEW_TIMESTEPS) * self._modulated_blocks if self.adaln else 0
        return max(one_by_one, at_once) * self._table_bytes

    @property
    def _kept_table_bytes(self) -> int:
        """The size of a whole schedule's AdaLN results, if they are kept."""
        if self.adaln is None or self.reads_adaln_at_every_step:
            return 0
        steps = self.schedule_timesteps // 2
        timesteps = self.schedule_timesteps + steps * self.mask_levels
        return timesteps * self._modulated_blocks * self._table_bytes

    def activations(self, tokens: int, execution: ExecutionConfig, batch: int = 1) -> int:
        """Return the VRAM of a step's residual stream, rotary and AdaLN tables, latents, and one block's work."""
        arch = self.checkpoint.architecture
        streams = 4 if execution.cache else 1  # the cache holds two changes to the stream while it works out a third
        if self.control.count:  # the copy that it starts from is gone before a block, which takes more, runs
            streams += 1
        row_bytes = streams * arch.hidden_size * self.dtype.itemsize
        row_bytes += _ROTARY_BYTES * arch.rope_inv_freq_len + _LATENT_BYTES * arch.latents_dim + _INDEX_BYTES
        if self.control.count:
            row_bytes += _HINT_BYTES * (2 * arch.latents_dim + 1)
        block = max(footprint.peak(tokens, execution, batch) for footprint in self.footprints)
        return tokens * batch * row_bytes + self._step_table_bytes + block

    def held(self, placement: TransformerPlacement) -> MemorySize:
        """Return the VRAM and RAM held between steps."""
        adaln_results = self._kept_table_bytes
        if self.blocks.on_gpu:
            small = MemorySize(self.fixed, adaln_results)
        else:  # a CPU's memory is all counted as the device's
            small = MemorySize(self.fixed + adaln_results, 0)
        stacks = self.blocks.held(placement.blocks) + self.refiner.held(placement.refiner)
        return small + stacks + self.control.held(placement.control)

    def peak(
        self, placement: TransformerPlacement, tokens: int, execution: ExecutionConfig, batch: int = 1
    ) -> MemorySize:
        """Return the most VRAM and RAM that loading the model and running a step take."""
        blocks_in_flight = self.blocks.in_flight(placement.blocks)
        step = blocks_in_flight + self.control.in_flight(placement.control) + self.activations(tokens, execution, batch)
        # The refiner and AdaLN run before the residual stream exists. Compiling holds a block and a refiner's at once.
        before_step = self.refiner.in_flight(placement.refiner) + blocks_in_flight // 2
        adaln = NO_MEMORY
        if self.adaln:
            adaln = MemorySize(self.adaln.in_flight(Placement()), self.adaln.held(Placement()).ram)
        if self.reads_adaln_at_every_step:
            step += int(adaln.vram)
        running = self.held(placement) + MemorySize(max(step, before_step, adaln.vram), adaln.ram)
        loading = self.blocks.loading(placement.blocks)
        loading_control = self.held(placement) - self.control.held(placement.control)
        loading_control += self.control.loading(placement.control)
        stages = loading, loading_control, running
        return MemorySize(max(stage.vram for stage in stages), max(stage.ram for stage in stages))

    def all_resident(self) -> TransformerPlacement:
        """Return the placement that streams nothing."""
        return TransformerPlacement(*(Placement(stack.count) for stack in (self.blocks, self.refiner, self.control)))

    def place(
        self,
        available: MemorySize,
        tokens: int,
        execution: ExecutionConfig,
        *,
        offload: bool = False,
        reserve: float = 0,
    ) -> TransformerPlacement:
        """Keep the most blocks resident that leave room for a cheap budget, and ``reserve`` bytes between steps.

        If nothing fits, the result is the leanest placement; ``fit`` tells.
        """
        lean = replace(execution, attn_chunk_budget=min(execution.attn_chunk_budget or CHEAP_BUDGET, CHEAP_BUDGET))

        def needed(placement: TransformerPlacement) -> MemorySize:
            peak = self.peak(placement, tokens, lean)
            return MemorySize(max(peak.vram, self.held(placement).vram + reserve), peak.ram)

        resident = self.all_resident()
        if not offload and needed(resident).vram <= available.vram:
            return resident
        # A ControlNet's few blocks get RAM first, since they may be floats that would be quantized at every read.
        on_disk = TransformerPlacement(Placement(), Placement())
        control = self.control.best_placement(
            available, lambda own: needed(on_disk._replace(control=own)), offload=True
        )
        rest = on_disk._replace(control=control)
        blocks = self.blocks.best_placement(available, lambda own: needed(rest._replace(blocks=own)), offload=offload)
        return rest._replace(blocks=blocks)

    def smallest_peak(
        self, placement: TransformerPlacement, tokens: int, execution: ExecutionConfig, batch: int = 1
    ) -> float:
        """Return the peak VRAM at the smallest chunk budget."""
        return self.peak(placement, tokens, replace(execution, attn_chunk_budget=BUDGETS[-1]), batch).vram

    def quantizes_at_every_step(self, placement: TransformerPlacement) -> bool:
        """Return whether a GPU would have to read float blocks from disk and quantize them over and over."""
        reads_float_blocks = self.quantizes and self.blocks.on_disk(placement.blocks) > 0
        reads_float_control = self.quantizes_control and self.control.on_disk(placement.control) > 0
        return self.blocks.on_gpu and (reads_float_blocks or reads_float_control)

    def require_storable(self, placement: TransformerPlacement) -> None:
        """Refuse a placement that would quantize at every step."""
        if self.quantizes_at_every_step(placement):
            name = self.checkpoint.path if self.quantizes else "the ControlNet"
            raise H3QError(
                f"{name} fits neither the GPU nor RAM, so it would be quantized again at every step. "
                "Run `h3q quantize` on it, and use the result."
            )

    def fit(
        self,
        placement: TransformerPlacement,
        vram: float | None,
        execution: ExecutionConfig,
        tokens: int,
        batch: int = 1,
    ) -> ExecutionConfig:
        """Lower the chunk budget, if need be, to the largest that stays within ``vram`` bytes."""
        if vram is None:
            return execution
        asked = execution.attn_chunk_budget
        smaller = [budget for budget in BUDGETS if budget < asked or asked == 0]
        for budget in (asked, *smaller):
            lowered = replace(execution, attn_chunk_budget=budget)
            if self.peak(placement, tokens, lowered, batch).vram <= vram:
                return lowered
        needed = limit_for(self.smallest_peak(placement, tokens, execution, batch))
        raise H3QError(
            f"{self.checkpoint.path} needs {needed} for {tokens * batch:,} tokens as it is loaded, and has "
            f"{limit_for(vram, round_up=False)}. Raise max_vram, or load it with tokens= set to that length."
        )
