"""The H3 transformer: input projections, a text refiner, the blocks and the output heads."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Self

import torch
from torch import Tensor, nn

from h3q.checkpoint.architecture import MODALITIES, Architecture
from h3q.errors import H3QError
from h3q.kernels.activations import quantize_activations
from h3q.kernels.elementwise import Norm, chunk_slices
from h3q.kernels.matmul import ROW_TILE
from h3q.kernels.rope import Rotary
from h3q.kernels.routing import Segment
from h3q.models.dit.adaln import AdaLN
from h3q.models.dit.block import MODULATIONS, AttentionMetadata, BlockWeights, run_block_
from h3q.models.dit.controlnet import Control, ControlNet, ControlStream
from h3q.models.dit.diffusers_adapter import DiffusersAdapter
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.pdd import fused_head, heads_for_step
from h3q.models.dit.step_cache import StepCache, is_within
from h3q.models.linear import Linear
from h3q.runtime.distributed import ParallelGroup, Shard
from h3q.sampling.packing import PackedSequence, RowTimesteps
from h3q.sampling.schedules import StepPosition

_FP32_CHUNK_ROWS = 8192  # rows that the FP32 input and output layers hold at once
_WARM_UP_ROWS = 16


class Transformer(DiffusersAdapter):
    """Predicts clean minus noise. The loader sets the members that are listed here.

    h3q's pipeline calls ``predict``; ``forward`` takes diffusers' arguments instead.
    """

    video_patch_proj: Linear
    audio_patch_proj: Linear  # H3-Image lacks this and ``audio_out``
    condition_proj: Linear
    inv_freq: Tensor
    refiner: Iterable[BlockWeights]
    refiner_norm: Tensor
    adaln: AdaLN
    blocks: Iterable[BlockWeights]  # a ModuleList if all are resident; otherwise they are streamed
    controlnet: ControlNet | None
    final_norm: Tensor
    video_out: Linear
    audio_out: Linear
    fit: Callable[[ExecutionConfig, int, int], ExecutionConfig]  # lowers the chunk budget to fit tokens and a batch

    def __init__(
        self, architecture: Architecture, dtype: torch.dtype, execution: ExecutionConfig, **members: object
    ) -> None:
        super().__init__(architecture, execution)
        self.dtype = dtype
        self.ranks = ParallelGroup()
        self._latest_text: tuple[Tensor, Tensor] | None = None
        for name, member in members.items():
            setattr(self, name, member)

    @property
    def device(self) -> torch.device:
        return self.inv_freq.device

    @torch.no_grad()
    def predict(
        self,
        video: Tensor,
        audio: Tensor,
        text: Tensor,
        sequence: PackedSequence,
        timesteps: RowTimesteps,
        position: StepPosition,
        cache: StepCache | None = None,
        control: Control | None = None,
    ) -> Generator[int, None, tuple[Tensor, Tensor]]:
        """Yield the number of blocks done after each one, then return the video's and the audio's rows.

        ``video``, ``audio`` and ``text`` are ``[batch, rows, width]``, in the order of the sequence's indices. A
        ControlNet runs only if it is given a ``control``; its blocks count as part of those that they follow.
        """
        arch = self.architecture
        sequence = sequence.to(self.device)
        timestep_index = timesteps.indices.to(self.device)
        execution = self.fit(self.execution, len(sequence), len(video))
        video_head, audio_head = self._heads(position)

        text = self._refined_text(text)
        x = torch.zeros((len(video), len(sequence), arch.hidden_size), dtype=self.dtype, device=self.device)
        x[:, sequence.text_indices] = text
        del text
        self._embed_(x, sequence.video_indices, self.video_patch_proj, video)
        if audio_head is not None:
            self._embed_(x, sequence.audio_indices, self.audio_patch_proj, audio)

        entries = (timestep_index * MODALITIES + sequence.token_tags).int().repeat(len(x))
        with closing(self.adaln.tables(timesteps.values.to(self.device))) as tables:
            modulations = (table.to(self.dtype).reshape(-1, MODULATIONS, arch.hidden_size) for table in tables)
            yield from self._run_blocks_(x, modulations, entries, sequence, execution, position, cache, control)
            [final_table] = deque(tables, maxlen=1)  # after those of any blocks that the cache skipped

        shift, scale = final_table.to(self.dtype).chunk(2, dim=1)
        norm = Norm.modulated(self.final_norm, shift, scale, timestep_index.int(), arch.final_norm_eps)
        video_rows = self._project_out(x, sequence.video_indices, norm, video_head)
        if audio_head is None:
            return video_rows, video_rows.new_empty((len(x), 0, 0))
        return video_rows, self._project_out(x, sequence.audio_indices, norm, audio_head)

    def _run_blocks_(
        self,
        x: Tensor,
        modulations: Iterator[Tensor],
        entries: Tensor,
        sequence: PackedSequence,
        execution: ExecutionConfig,
        position: StepPosition,
        cache: StepCache | None,
        control: Control | None,
    ) -> Iterator[int]:
        """Update the residual stream ``[batch, rows, hidden]`` in place. Each rank works on its own share of it."""
        dense = self._attention_metadata(sequence.position_ids, len(x))
        rows = own_rows = x.flatten(0, 1)
        shares = self.ranks.partition(len(rows), ROW_TILE)
        if self.ranks.joined:
            shard = Shard(self.ranks, shares)
            own_rows = rows[shard.own]
            entries = entries[shard.own]
            dense = replace(dense, shard=shard)
            execution = replace(execution, attn_chunk_budget=self._smallest_budget(execution))
        sparse = dense
        if execution.router:
            sparse = replace(dense, pattern=execution.pattern(sequence.segments, self.device))
        control_places = self.controlnet.places if self.controlnet else ()
        control_stream = self._start_control(x, shares[self.ranks.rank], sequence, control, execution)

        def run_blocks() -> Iterator[int]:
            for i, weights in enumerate(self.blocks):
                metadata = sparse if execution.is_sparse(i, position.progress) else dense
                run_block_(own_rows, weights, next(modulations), entries, metadata, execution)
                if i in control_places:
                    modulation = next(modulations)
                    if control_stream:
                        # VSA needs training, which no ControlNet has had.
                        own_metadata = dense if execution.router == "vsa" else metadata
                        control_stream.run_block_(modulation, entries, own_metadata, execution)
                yield i + 1

        def is_close(own_sums: Tensor) -> bool:
            sums = self.ranks.gather_rows(own_sums, shares).unflatten(0, (len(x), -1))
            return is_within(execution.cache, sums, [segment.rows for segment in sequence.segments[-2:]])

        if cache is None:
            yield from run_blocks()
        else:
            yield from cache.run_(own_rows, run_blocks(), is_close)
        self.ranks.share_rows_(rows, shares)

    def _start_control(
        self, x: Tensor, own: slice, sequence: PackedSequence, control: Control | None, execution: ExecutionConfig
    ) -> ControlStream | None:
        """Return the ControlNet's stream for this rank's rows, or None if it has nothing to add."""
        if control is None:
            return None
        net = self.controlnet
        if net is None:
            raise H3QError("this transformer has no ControlNet to follow a hint. Load it with controlnet=.")
        if not math.isfinite(control.strength):
            raise H3QError(f"the control strength is {control.strength}. Give a finite number, usually from 0 to 1.")
        generated_rows = len(sequence.segments[-1].rows) if sequence.segments else None
        inputs = net.video_inputs(control.hint, len(sequence.video_indices), generated_rows)
        if control.strength == 0:
            return None
        hinted = x.clone()
        self._embed_(hinted, sequence.video_indices, net.proj_in, inputs[None])
        is_audio = torch.zeros(x.shape[:2], dtype=torch.bool, device=x.device)
        is_audio[:, sequence.audio_indices] = True
        own_x, own_hinted, own_is_audio = (tensor.flatten(0, 1)[own] for tensor in (x, hinted, is_audio))
        return ControlStream(net, own_x, own_hinted, own_is_audio, control.strength, execution)

    def _smallest_budget(self, execution: ExecutionConfig) -> float:
        """Return the smallest chunk budget of any rank, since all must exchange the same groups of heads."""
        budgets = self.ranks.all_gather_object(execution.attn_chunk_budget)
        return min((budget for budget in budgets if budget > 0), default=0)

    def _heads(self, position: StepPosition) -> tuple[Linear, Linear | None]:
        """Return the video's and the audio's output layers for a step."""
        count = self.architecture.pdd_steps
        if count == 1:
            return self.video_out, self.audio_out
        heads = heads_for_step(position, count)
        video = fused_head(self.video_out, count, heads, position.shifts.video)
        audio = fused_head(self.audio_out, count, heads, position.shifts.audio)
        return video, audio

    def _attention_metadata(self, position_ids: Tensor, batch: int) -> AttentionMetadata:
        angles = (position_ids[:, :, None] * self.inv_freq).flatten(1).repeat(batch, 1)
        return AttentionMetadata(Rotary(angles.cos(), angles.sin()), batch)

    def _refined_text(self, states: Tensor) -> Tensor:
        """Project and refine a prompt's states. That is done only once if they or the refiner are on the host."""
        if self._latest_text and torch.equal(self._latest_text[0], states.cpu()):
            return self._latest_text[1].to(self.device)
        text = self._refine(self.condition_proj(states.to(self.device, self.dtype)), self.refiner)
        if _is_streamed(self.refiner) or states.device != self.device:
            self._latest_text = states.to("cpu", copy=True), text.cpu()
        return text

    def _refine(self, text: Tensor, refiner: Iterable[BlockWeights]) -> Tensor:
        """Run the refiner, whose blocks are ordinary ones with no shift or scale, gates of one and no positions."""
        x = text.flatten(0, 1)
        if not len(x):
            return text
        modulation = x.new_zeros((1, MODULATIONS, x.shape[1]))
        modulation[:, 2::3] = 1  # the two gates
        entries = x.new_zeros(len(x), dtype=torch.int32)
        positions = x.new_zeros((text.shape[1], 3), dtype=torch.float32)
        metadata = replace(self._attention_metadata(positions, len(text)), is_prompt=True)
        for weights in refiner:
            run_block_(x, weights, modulation, entries, metadata, replace(self.execution, attention="exact"))
        zero = modulation[:, 0]
        norm = Norm.modulated(self.refiner_norm, zero, zero, entries, self.architecture.final_norm_eps)
        return quantize_activations(x, None, norm=norm).values.view(text.shape)

    def _embed_(self, x: Tensor, indices: Tensor, layer: Linear, rows: Tensor) -> None:
        """Project one stream's rows into their places in the residual stream."""
        for chunk in chunk_slices(len(indices), _FP32_CHUNK_ROWS):
            x[:, indices[chunk]] = layer(rows[:, chunk].float().to(x.device)).to(x.dtype)

    def _project_out(self, x: Tensor, indices: Tensor, norm: Norm, head: Linear) -> Tensor:
        """Return the final norm and an output head, applied to one stream's rows."""
        batch = len(x)
        out = x.new_empty((batch, len(indices), head.shape[0]), dtype=torch.float32)
        for chunk in chunk_slices(len(indices), _FP32_CHUNK_ROWS):
            rows = indices[chunk]
            chunk_norm = norm._replace(entry=norm.entry[rows].repeat(batch))
            normed = quantize_activations(x[:, rows].flatten(0, 1), None, norm=chunk_norm)
            out[:, chunk] = head(normed.values.float()).unflatten(0, (batch, -1))
        return out

    @torch.no_grad()
    def prepare(self, timesteps: Tensor | Sequence[float], on_projection: Callable[[], None] = lambda: None) -> None:
        """Work out AdaLN for every timestep of a schedule in one pass over its weights. It changes no result."""
        self.adaln.prepare(torch.as_tensor(timesteps).float().flatten().to(self.device), on_projection)

    @torch.no_grad()
    def compile_kernels(self) -> None:
        """Compile a step's kernels together, which is several times quicker than meeting them one by one."""
        from h3q.kernels.triton.launch import compiling_side_by_side

        def zeros(*shape: int, dtype: torch.dtype = self.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self.device)

        arch = self.architecture
        entries = zeros(_WARM_UP_ROWS, dtype=torch.int32)
        modulation = zeros(1, MODULATIONS, arch.hidden_size)
        block = next(iter(self.blocks))
        with compiling_side_by_side():
            text = self.condition_proj(zeros(1, _WARM_UP_ROWS, arch.text_dim))
            x = self._refine(text, islice(self.refiner, 1))[0]
            self.video_patch_proj(zeros(1, self.video_patch_proj.shape[1], dtype=torch.float32))
            dense = self._attention_metadata(zeros(_WARM_UP_ROWS, 3, dtype=torch.float32), 1)
            if self.execution.router != "vsa":
                run_block_(x, block, modulation, entries, dense, self.execution)
            if self.execution.router:
                video = Segment(range(_WARM_UP_ROWS), (1, 1, _WARM_UP_ROWS))
                sparse = replace(dense, pattern=self.execution.pattern([video], self.device))
                run_block_(x, block, modulation, entries, sparse, self.execution)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let ``.to()`` move the model, but never round its scales and FP32 layers."""
        wanted = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if wanted.dtype != self.dtype:
            raise H3QError(f"this transformer was loaded as {self.dtype}. Load it again with the dtype that you want.")
        stacks: list[Iterable[nn.Module]] = [self.blocks, self.refiner]
        if self.controlnet:
            stacks.append(self.controlnet.blocks)
        if wanted.device != self.device and any(map(_is_streamed, stacks)):
            raise H3QError(f"this transformer streams to {self.device}. Load it again with the device that you want.")
        super()._apply(lambda tensor: tensor.to(wanted.device), recurse)  # type: ignore[no-untyped-call]
        return self


def _is_streamed(blocks: Iterable[nn.Module]) -> bool:
    return not isinstance(blocks, nn.ModuleList)
