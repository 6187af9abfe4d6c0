"""Applying LoRAs to a checkpoint: as factors to run beside its weights, or merged into float ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from h3q.checkpoint import time_curve
from h3q.checkpoint.io.stored import Span, Stored, bytes_of, torch_dtype
from h3q.checkpoint.lora import Branch, Factors, Lora, stacked_factors
from h3q.checkpoint.source import Checkpoint, open_checkpoint
from h3q.errors import H3QError
from h3q.formats.layout import FLOATS
from h3q.paths import PathLike

_CURVE_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Adapter:
    """All the LoRAs of one layer."""

    rank: int
    factors: Callable[[], Factors]


def adapt(
    checkpoint: Checkpoint, loras: Sequence[Lora], unpruned: PathLike | None = None
) -> tuple[Checkpoint, dict[str, Adapter]]:
    """The checkpoint with whole-tensor patches applied, and each layer's adapter. No weight is read yet."""
    tensors, linears = dict(checkpoint.tensors), checkpoint.architecture.linears()
    branches: dict[str, list[tuple[Path, Branch]]] = {}
    for lora in loras:
        for name, patch in (*lora.replacements.items(), *lora.additions.items()):
            if tensors[name].dtype not in FLOATS:
                raise H3QError(f"{lora.path} patches all of {name}, which is quantized. Use `h3q quantize --lora`.")
            if name in lora.replacements and patch is lora.replacements[name]:
                tensors[name] = patch
            else:
                tensors[name] = _plus(tensors[name], partial(_scaled_rows, patch, lora.strength))
        for layer, found in lora.branches.items():
            branches.setdefault(layer, []).extend((lora.path, branch) for branch in found)

    adapters, basis = {}, cache(partial(_curve_basis, checkpoint, unpruned))
    for layer, pairs in branches.items():
        for i, (path, branch) in enumerate(pairs):
            if branch.down.shape[1] != linears[layer][1]:
                pairs[i], offset = _projected(path, layer, branch, basis(path))
                tensors[f"{layer}.bias"] = _plus(tensors[f"{layer}.bias"], offset.__getitem__, "F32")
        rank = sum(branch.down.shape[0] for _, branch in pairs)
        adapters[layer] = Adapter(rank, partial(stacked_factors, pairs, linears[layer][0]))
    return replace(checkpoint, tensors=tensors), adapters


def merged(checkpoint: Checkpoint, adapters: dict[str, Adapter], exact: set[str]) -> Checkpoint:
    """Weights in ``exact`` are given in FP32, so that the only rounding is the quantizer's."""
    tensors, latest = dict(checkpoint.tensors), _Latest()
    for layer, adapter in adapters.items():
        dtype = "F32" if layer in exact else None
        tensors[f"{layer}.weight"] = _plus(tensors[f"{layer}.weight"], partial(latest.change, adapter), dtype)
    return replace(checkpoint, tensors=tensors)


class _Latest:
    """Layers are merged one after another, so only the latest one's factors are kept."""

    _held: tuple[Adapter, Factors] | None = None

    def change(self, adapter: Adapter, rows: slice) -> Tensor:
        if (held := self._held) is None or held[0] is not adapter:
            held = self._held = adapter, adapter.factors()
        return (held[1].up[rows].double() @ held[1].down.double()).float()


def _scaled_rows(patch: Stored, strength: float, rows: slice) -> Tensor:
    return strength * patch.rows(rows.start, rows.stop).load().float()


@dataclass(frozen=True)
class _Sum:
    """The bytes of a tensor plus a change, worked out for just the rows that are read."""

    base: Stored
    change: Callable[[slice], Tensor]
    dtype: str

    def read_into(self, offset: int, buffer: memoryview) -> None:
        row_bytes = Stored(self.dtype, self.base.shape[1:]).nbytes
        rows = slice(offset // row_bytes, -(-(offset + len(buffer)) // row_bytes))
        total = self.base.rows(rows.start, rows.stop).load().float() + self.change(rows)
        buffer[:] = bytes_of(total.to(torch_dtype(self.dtype)))[offset % row_bytes :][: len(buffer)]


def _plus(base: Stored, change: Callable[[slice], Tensor], dtype: str | None = None) -> Stored:
    total = Stored(dtype or base.dtype, base.shape)
    return replace(total, spans=(Span(_Sum(base, change, total.dtype), 0, total.nbytes),))


def _curve_basis(checkpoint: Checkpoint, unpruned: PathLike | None, lora: Path) -> Tensor:
    """``[rank + 1, width]``: an unpruned model's AdaLN input is ``[table row, 1]`` times this."""
    if unpruned is None:
        raise H3QError(
            f"{lora} adapts an unpruned model's AdaLN, and {checkpoint.path} no longer has the time embedder that "
            "it needs. Name any unpruned file of the same model with --unpruned; only 60 MB of it are read."
        )
    table, full = checkpoint.tensors["adaln_t_table"].load().double(), open_checkpoint(unpruned)
    if not full.architecture.pruned:
        curve = time_curve.curve(full.tensors, torch.linspace(0, 1, len(table)))
        design = torch.cat((table, torch.ones_like(table[:, :1])), dim=1)
        basis: Tensor = torch.linalg.pinv(design) @ curve
        if (design @ basis - curve).norm() <= _CURVE_TOLERANCE * (curve - curve.mean(0)).norm():
            return basis
    raise H3QError(f"{full.path} is not the unpruned model that {checkpoint.path} came from. Give --unpruned that one.")


def _projected(path: Path, layer: str, branch: Branch, basis: Tensor) -> tuple[tuple[Path, Branch], Tensor]:
    """The branch on the table's coordinates, and the constant that it adds to the bias."""
    if branch.down.shape[1] != basis.shape[1]:
        raise H3QError(f"{path} has the factor {branch.down} for {layer}, which fits neither form of this model.")
    down = (branch.down.load().double() @ basis.T).float()
    narrow = Stored.computed("F32", (len(down), len(basis) - 1), lambda: bytes(bytes_of(down[:, :-1])))
    return (path, branch._replace(down=narrow)), branch.scale * branch.up.load().float() @ down[:, -1]
