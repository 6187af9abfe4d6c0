"""The H3 transformer, with the ``forward`` of diffusers' ``MiniMaxH3Transformer3DModel``."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor, nn

from h3q.checkpoint.architecture import MODALITIES, Architecture
from h3q.errors import H3QError
from h3q.kernels.activations import quantize_activations
from h3q.kernels.elementwise import Norm, chunk_slices
from h3q.kernels.matmul import ROW_TILE
from h3q.kernels.rope import Rotary
from h3q.kernels.routing import Segment
from h3q.models.dit import diffusers_adapter
from h3q.models.dit.adaln import AdaLN
from h3q.models.dit.block import AttentionMetadata, BlockWeights, run_block_
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.pdd import Schedule, fused_head
from h3q.models.dit.segments import packed_segments
from h3q.models.dit.step_cache import StepCache, within
from h3q.models.linear import Linear
from h3q.runtime.distributed import ParallelGroup, Shard
from h3q.runtime.offload import LayerOffloader

_HEAD_ROWS = 8192  # rows that the FP32 input and output layers hold at once


class Transformer(nn.Module):
    """Built by ``load_transformer``, which sets the parts listed here."""

    video_patch_proj: Linear
    audio_patch_proj: Linear
    condition_proj: Linear
    inv_freq: Tensor
    refiner: Iterable[BlockWeights]
    refiner_norm: Tensor
    adaln: AdaLN
    blocks: Iterable[BlockWeights]  # a ModuleList if all are resident, and otherwise a Stream
    final_norm: Tensor
    video_out: Linear
    audio_out: Linear
    schedule: Schedule
    fit: Callable[
        [ExecutionConfig, int, int], ExecutionConfig
    ]  # lowers the chunk budget to what so many tokens have room for

    def __init__(
        self, architecture: Architecture, dtype: torch.dtype, execution: ExecutionConfig, **parts: object
    ) -> None:
        super().__init__()
        self.architecture, self.dtype, self.execution = architecture, dtype, execution
        self._latest_text: tuple[Tensor, Tensor] | None = None
        self.cache, self.ranks = StepCache(), ParallelGroup()
        self.config = diffusers_adapter.diffusers_config(architecture)
        for name, part in parts.items():
            setattr(self, name, part)

    @torch.no_grad()
    def forward(
        self,
        hidden_states: Tensor,
        audio_hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        timestep_indices: Tensor,
        token_tags: Tensor,
        position_ids: Tensor,
        video_indices: Tensor,
        audio_indices: Tensor,
        text_indices: Tensor,
        attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        """Predict clean minus noise for the video and audio rows. Arguments and result are as in diffusers."""
        if unused := {name: value for name, value in (attention_kwargs or {}).items() if (name, value) != ("scale", 1)}:
            raise H3QError(f"attention_kwargs has {', '.join(unused)}, which this transformer can't apply. Remove it.")
        arch, batch, tokens = self.architecture, len(hidden_states), len(position_ids)
        timestep, position_ids = timestep.float().to(self.device), position_ids.float().to(self.device)
        timestep_indices, token_tags, video_indices, audio_indices, text_indices = (
            rows.to(self.device) for rows in (timestep_indices, token_tags, video_indices, audio_indices, text_indices)
        )
        diffusers_adapter.check_rows(timestep, timestep_indices, token_tags, position_ids)
        for name, rows, indices, layer in (
            ("hidden_states", hidden_states, video_indices, self.video_patch_proj),
            ("audio_hidden_states", audio_hidden_states, audio_indices, self.audio_patch_proj),
            ("encoder_hidden_states", encoder_hidden_states, text_indices, self.condition_proj),
        ):
            diffusers_adapter.check_stream(name, rows, batch, indices, layer, tokens)

        execution = self.fit(self.execution, tokens, batch)
        text = self._text(encoder_hidden_states)
        *tables, final = self.adaln(timestep).to(self.dtype).split(MODALITIES * 6 * arch.hidden_size, dim=1)
        x = torch.zeros((batch, tokens, arch.hidden_size), dtype=self.dtype, device=self.device)
        x[:, text_indices] = text
        del text
        self._embed_(x, video_indices, self.video_patch_proj, hidden_states)
        self._embed_(x, audio_indices, self.audio_patch_proj, audio_hidden_states)

        index = (timestep_indices * MODALITIES + token_tags).int().repeat(batch)
        segments = []
        if execution.router or execution.cache:
            segments = packed_segments(position_ids, video_indices, audio_indices)
        sigma = 1 - float(timestep[timestep_indices[video_indices[-1:]]].sum())
        heads = self._heads(sigma)
        self._run_blocks_(x.flatten(0, 1), tables, index, self._layout(position_ids, batch), execution, segments, sigma)

        shift, scale = final.chunk(2, dim=1)
        norm = Norm.modulated(self.final_norm, shift, scale, timestep_indices.int(), arch.final_norm_eps)
        video = self._predict(x, video_indices, norm, heads[0])
        audio = self._predict(x, audio_indices, norm, heads[1])
        if not return_dict:
            return video, audio
        from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerOutput

        return MiniMaxH3TransformerOutput(sample=video, audio_sample=audio)

    def _run_blocks_(
        self,
        x: Tensor,
        tables: Sequence[Tensor],
        index: Tensor,
        dense: AttentionMetadata,
        execution: ExecutionConfig,
        segments: Sequence[Segment],
        sigma: float,
    ) -> None:
        whole, shares = x, self.ranks.partition(len(x), ROW_TILE)
        if self.ranks.joined:
            # Ranks with more memory must still exchange the same groups of heads.
            budget = min(filter(None, self.ranks.all_gather_object(execution.attn_chunk_budget)), default=0)
            shard, execution = Shard(self.ranks, shares), replace(execution, attn_chunk_budget=budget)
            x, index, dense = x[shard.own], index[shard.own], replace(dense, shard=shard)
        sparse = replace(dense, pattern=execution.pattern(segments, self.device)) if execution.router else dense
        progress, blocks = self.schedule.progress(sigma), enumerate(zip(self.blocks, tables, strict=True))

        def run(count: int | None = None) -> None:
            for i, (weights, table) in islice(blocks, count):
                layout = sparse if execution.is_sparse(i, progress) else dense
                run_block_(x, weights, table.reshape(-1, 6, x.shape[1]), index, layout, execution)

        def agrees(sums: Tensor) -> bool:
            sums = self.ranks.gathered(sums, shares)
            return within(execution.cache, sums.unflatten(0, (dense.batch, -1)), [rows for rows, _ in segments[-2:]])

        if execution.cache:
            self.cache.begin(sigma)
            self.cache.run_(x, partial(run, 1), run, agrees)
        else:
            run()
        self.ranks.fill_(whole, shares)

    def _heads(self, sigma: float) -> tuple[Linear, Linear]:
        if (count := self.architecture.pdd_steps) == 1:
            return self.video_out, self.audio_out
        heads = self.schedule.heads(sigma, count)
        video = fused_head(self.video_out, count, heads, self.schedule.flow_shift)
        return video, fused_head(self.audio_out, count, heads, self.schedule.audio_shift)

    def _layout(self, position_ids: Tensor, batch: int) -> AttentionMetadata:
        angles = (position_ids[:, :, None] * self.inv_freq).flatten(1).repeat(batch, 1)
        return AttentionMetadata(Rotary(angles.cos(), angles.sin()), batch)

    def _text(self, states: Tensor) -> Tensor:
        """The same at every step, so a refiner that must be streamed runs once for each prompt."""
        latest = self._latest_text
        if latest and torch.equal(latest[0], states.cpu()):
            return latest[1].to(self.device)
        text = self._refine(self.condition_proj(states.to(self.device, self.dtype)), self.refiner)
        if isinstance(self.refiner, LayerOffloader):
            self._latest_text = states.to("cpu", copy=True), text.cpu()
        return text

    def _refine(self, text: Tensor, refiner: Iterable[BlockWeights]) -> Tensor:
        """The refiner's blocks are the main ones with no shift or scale, a gate of one, and every position zero."""
        x = text.flatten(0, 1)
        if not len(x):
            return text
        modulation, index = x.new_zeros((1, 6, x.shape[1])), x.new_zeros(len(x), dtype=torch.int32)
        modulation[:, 2::3] = 1
        layout = self._layout(x.new_zeros((text.shape[1], 3), dtype=torch.float32), len(text))
        for weights in refiner:
            run_block_(x, weights, modulation, index, layout, replace(self.execution, attention="exact"))
        zero = modulation[:, 0]
        norm = Norm.modulated(self.refiner_norm, zero, zero, index, self.architecture.final_norm_eps)
        return quantize_activations(x, None, norm=norm).values.view(text.shape)

    def _embed_(self, x: Tensor, indices: Tensor, layer: Linear, rows: Tensor) -> None:
        for part in chunk_slices(len(indices), _HEAD_ROWS):
            x[:, indices[part]] = layer(rows[:, part].float().to(x.device)).to(x.dtype)

    def _predict(self, x: Tensor, indices: Tensor, norm: Norm, head: Linear) -> Tensor:
        out = x.new_empty((len(x), len(indices), head.shape[0]), dtype=torch.float32)
        for part in chunk_slices(len(indices), _HEAD_ROWS):
            rows = indices[part]
            normed = quantize_activations(
                x[:, rows].flatten(0, 1), None, norm=norm._replace(entry=norm.entry[rows].repeat(len(x)))
            )
            out[:, part] = head(normed.values.float()).unflatten(0, (len(x), -1))
        return out

    @torch.no_grad()
    def compile_kernels(self) -> None:
        """Compile a step's kernels together, which is several times quicker than meeting them one by one."""
        from h3q.kernels.triton.launch import compiling_side_by_side

        rows = torch.zeros(16, dtype=torch.int32, device=self.device)
        modulation = rows.new_zeros((1, 6, self.architecture.hidden_size), dtype=self.dtype)
        block = next(iter(self.blocks))
        with compiling_side_by_side():
            text = self.condition_proj(modulation.new_zeros((1, len(rows), self.architecture.text_dim)))
            x = self._refine(text, islice(self.refiner, 1))
            self.video_patch_proj(rows.new_zeros((1, self.video_patch_proj.shape[1]), dtype=torch.float32))
            layout = self._layout(rows.new_zeros((len(rows), 3), dtype=torch.float32), 1)
            if self.execution.router != "vsa":
                run_block_(x[0], block, modulation, rows, layout, self.execution)
            if self.execution.router:
                pattern = self.execution.pattern([Segment(range(len(rows)), (1, 1, len(rows)))], self.device)
                run_block_(x[0], block, modulation, rows, replace(layout, pattern=pattern), self.execution)

    def follow(self, sigmas: Tensor | Sequence[float], shifts: tuple[float, float] | None = None) -> None:
        """Begin a clip with these video noise levels, ending in 0. PDD heads and Sol-Attn's dense steps go by them."""
        self.schedule, self.cache = Schedule(tuple(map(float, sigmas)), *shifts or self.schedule[1:]), StepCache()

    @torch.no_grad()
    def prepare(self, timesteps: Tensor | Sequence[float]) -> None:
        """Work out AdaLN for every timestep of a schedule in one pass over its weights. It changes no result."""
        self.adaln.prepare(torch.as_tensor(timesteps).float().flatten().to(self.device))

    @property
    def device(self) -> torch.device:
        return self.inv_freq.device

    def cache_context(self, name: str, **state: object) -> AbstractContextManager[None]:
        """diffusers wraps each step in this."""
        return nullcontext()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let ``.to()`` move the model, but never round its scales and FP32 layers."""
        wanted = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if wanted.dtype != self.dtype:
            raise H3QError(f"this transformer was loaded as {self.dtype}. Load it again with the dtype that you want.")
        if wanted.device != self.device and (
            isinstance(self.blocks, LayerOffloader) or isinstance(self.refiner, LayerOffloader)
        ):
            raise H3QError(f"this transformer streams to {self.device}. Load it again with the device that you want.")
        super()._apply(lambda tensor: tensor.to(wanted.device), recurse)  # type: ignore[no-untyped-call]
        return self
