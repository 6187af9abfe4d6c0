"""The arithmetic of each kind of adapter. A vector counts as a matrix of one column.

A patch is merged into an FP32 weight in place, a few rows at a time, so that no second matrix of its size exists.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layouts import dit as dit_layout
from h3q.errors import H3QError
from h3q.kernels.elementwise import chunk_slices

CHUNK_VALUES = 2**22  # of a weight, patched at a time
_CPU_CHUNK_VALUES = 2**18

Load = Callable[[Stored], Tensor]
# From a slice of rows and the weight's values in them, to what is added to those rows.
DeltaOfRows = Callable[[slice, Tensor], Tensor]


class RowOrder(NamedTuple):
    """Which of a native tensor's rows the trainer's module has, and in what order."""

    start: int
    length: int
    swapped_halves: bool = False
    head_dim: int | None = None  # if q, k and v are grouped by head

    def to_native(self, tensor: Stored) -> Stored:
        """Reorder the trainer's rows as the native tensor has them."""
        if self.swapped_halves:
            return dit_layout.swap_halves(tensor)
        if self.head_dim:
            return dit_layout.ungroup_heads(tensor, self.head_dim)
        return tensor

    def native_rows(self, device: torch.device) -> Tensor:
        """Return the native row of each of the trainer's rows."""
        rows = torch.arange(self.start, self.start + self.length, device=device)
        if self.swapped_halves:
            return rows.roll(self.length // 2)
        if self.head_dim:
            return rows.view(3, -1, self.head_dim).transpose(0, 1).flatten()
        return rows


@dataclass(frozen=True)
class Dense:
    """A matrix that is stored whole."""

    values: Stored

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def delta(self, load: Load) -> DeltaOfRows:
        return lambda rows, weight: load(self.values.rows(rows.start, rows.stop))

    def whole(self, load: Load) -> Tensor:
        return load(self.values)


@dataclass(frozen=True)
class LowRank:
    """LoRA: ``up @ down``."""

    up: Stored  # [outputs, rank]
    down: Stored  # [rank, inputs]

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    def delta(self, load: Load) -> DeltaOfRows:
        up = load(self.up)
        down = load(self.down)
        return lambda rows, weight: up[rows] @ down

    def whole(self, load: Load) -> Tensor:
        return load(self.up) @ load(self.down)


@dataclass(frozen=True)
class Kronecker:
    """LoKr: the Kronecker product of two small matrices."""

    outer: Dense | LowRank
    inner: Dense | LowRank

    @property
    def shape(self) -> tuple[int, int]:
        return self.outer.shape[0] * self.inner.shape[0], self.outer.shape[1] * self.inner.shape[1]

    def delta(self, load: Load) -> DeltaOfRows:
        outer = self.outer.whole(load)
        inner = self.inner.whole(load)

        def of_rows(rows: slice, weight: Tensor) -> Tensor:
            index = torch.arange(rows.start, rows.stop, device=outer.device)
            return (outer[index // len(inner), :, None] * inner[index % len(inner), None, :]).flatten(1)

        return of_rows


@dataclass(frozen=True)
class Hadamard:
    """LoHa: the elementwise product of two low-rank matrices."""

    first: LowRank
    second: LowRank

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape

    def delta(self, load: Load) -> DeltaOfRows:
        first = self.first.delta(load)
        second = self.second.delta(load)
        return lambda rows, weight: first(rows, weight) * second(rows, weight)


@dataclass(frozen=True)
class Generalized:
    """GLoRA: ``weight @ on_input + added``."""

    on_input: LowRank
    added: LowRank

    @property
    def shape(self) -> tuple[int, int]:
        return self.added.shape

    def delta(self, load: Load) -> DeltaOfRows:
        up = load(self.on_input.up)
        down = load(self.on_input.down)
        added = self.added.delta(load)
        return lambda rows, weight: weight @ up @ down + added(rows, weight)


@dataclass(frozen=True)
class Replacement:
    """A whole new value, which no strength scales."""

    values: Stored

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]


@dataclass(frozen=True)
class Rotation:
    """OFT and BOFT: blocks of rows are rotated by the Cayley transforms of skew-symmetric matrices."""

    blocks: Stored  # [blocks, size, size], after an axis of butterfly stages for BOFT
    row_scale: Stored | None
    max_norm: float  # of the skew-symmetric matrices together; 0 for no limit
    shape: tuple[int, int]

    def transform(self, load: Load) -> Callable[[Tensor], Tensor]:
        """Return a function that rotates any columns of the weight."""
        blocks = load(self.blocks)
        skew = blocks - blocks.mT
        norm = float(skew.norm())
        if 0 < self.max_norm < norm:
            skew *= self.max_norm / norm
        size = blocks.shape[-1]
        identity = torch.eye(size, dtype=blocks.dtype, device=blocks.device)
        rotations = torch.linalg.solve(identity - skew, identity + skew)
        row_scale = load(self.row_scale).view(-1, 1) if self.row_scale else 1.0

        def rotate(columns: Tensor) -> Tensor:
            if rotations.ndim == 3:
                return row_scale * _by_block(rotations.mT, columns)
            for stage, stage_rotations in enumerate(rotations):
                distance = 2**stage * (size // 2)  # between the rows that this stage pairs up
                paired = columns.unflatten(0, (-1, 2, distance)).transpose(1, 2).flatten(0, 2)
                paired = _by_block(stage_rotations, paired)
                columns = paired.unflatten(0, (-1, distance, 2)).transpose(1, 2).flatten(0, 2)
            return row_scale * columns

        return rotate


def _by_block(matrices: Tensor, columns: Tensor) -> Tensor:
    """Multiply by the block-diagonal matrix that ``matrices`` make."""
    return torch.bmm(matrices, columns.unflatten(0, matrices.shape[:2])).flatten(0, 1)


Additive = Dense | LowRank | Kronecker | Hadamard | Generalized
Change = Additive | Replacement | Rotation


@dataclass(frozen=True)
class Patch:
    """One adapter's change to one tensor."""

    path: Path  # of the adapter
    change: Change
    rows: RowOrder
    strength: float = 1.0  # the user's
    scale: float = 1.0  # the trainer's, usually alpha / rank
    magnitude: Stored | None = None  # DoRA: the norm of each row, [outputs, 1], or of each column, [1, inputs]
    column_signs: tuple[int, ...] | None = None  # -1 for each input whose sign was the other way in training

    @property
    def is_plain_lora(self) -> bool:
        """Whether the patch is just a pair of factors, which can run beside the weight."""
        return isinstance(self.change, LowRank) and self.magnitude is None

    @property
    def ignores_weight(self) -> bool:
        """Whether the patch adds the same matrix whatever the weight is."""
        return isinstance(self.change, Dense | LowRank | Kronecker | Hadamard) and self.magnitude is None

    def load(self, tensor: Stored, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> Tensor:
        """Load one of the adapter's tensors, refusing NaN and infinity."""
        values = tensor.load()
        if not values.isfinite().all():
            raise H3QError(f"{self.path} holds NaN or infinity. Download it again.")
        return values.to(device, dtype)

    def merge_into_(self, weight: Tensor) -> None:
        """Patch an FP32 matrix in place. A CPU works in FP64, so that the number of threads can't move the result."""
        dtype = torch.float64 if weight.device.type == "cpu" else torch.float32
        native_rows = self.rows.native_rows(weight.device)

        def load(tensor: Stored) -> Tensor:
            return self.load(tensor, weight.device, dtype)

        if self.column_signs:
            weight *= weight.new_tensor(self.column_signs)
        if isinstance(self.change, Replacement):
            for rows in row_chunks(self.change.shape, weight.device):
                weight[native_rows[rows]] = load(self.change.values.rows(rows.start, rows.stop)).float()
        elif isinstance(self.change, Rotation):
            rotate = self.change.transform(load)
            for columns in row_chunks(self.change.shape[::-1], weight.device):
                old = weight[native_rows, columns].to(dtype)
                weight[native_rows, columns] = old.lerp(rotate(old), self.strength).float()
        else:
            self._add_(weight, native_rows, self.change.delta(load), load, dtype)
        if self.column_signs:
            weight *= weight.new_tensor(self.column_signs)

    def _add_(self, weight: Tensor, native_rows: Tensor, delta: DeltaOfRows, load: Load, dtype: torch.dtype) -> None:
        def old_and_new() -> Iterator[tuple[slice, Tensor, Tensor]]:
            for rows in row_chunks(self.change.shape, weight.device):
                old = weight[native_rows[rows]].to(dtype)
                yield rows, old, old.add(delta(rows, old), alpha=self.scale)

        magnitude = load(self.magnitude) if self.magnitude else None
        column_norms = None
        if magnitude is not None and len(magnitude) != self.rows.length:
            column_norms = torch.stack([new.square().sum(0) for _, _, new in old_and_new()]).sum(0).sqrt()
        for rows, old, new in old_and_new():
            if magnitude is not None and column_norms is not None:
                new *= magnitude / column_norms.clamp(min=1e-20)
            elif magnitude is not None:
                new *= magnitude[rows] / new.norm(dim=1, keepdim=True).clamp(min=1e-20)
            weight[native_rows[rows]] = old.lerp(new, self.strength).float()


def row_chunks(shape: tuple[int, ...], device: torch.device) -> Iterator[slice]:
    """Return slices of a matrix's rows that hold about ``CHUNK_VALUES`` each, or on a CPU few enough for its cache."""
    values = min(CHUNK_VALUES, _CPU_CHUNK_VALUES) if device.type == "cpu" else CHUNK_VALUES
    return chunk_slices(shape[0], max(1, values // shape[1]))
