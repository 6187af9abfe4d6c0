"""Finding the zero-filled holes that an unfinished download leaves in a weight.

``find_hole`` reads a whole layer, and tells a hole from zeros that are meant. ``guard_against_holes`` costs almost
nothing: it samples the bytes that a loader has just read, and calls ``find_hole`` only if they hold a run of zeros.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from h3q.arithmetic import ceil_div
from h3q.checkpoint.architecture import MODALITIES
from h3q.checkpoint.io.stored import Memory, OpenFile, Source, Span, Stored
from h3q.checkpoint.io.zeros import SHORTEST_RUN, may_hold_run, zero_runs
from h3q.checkpoint.layer import Layer
from h3q.errors import H3QError, printable

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_DISK_BLOCK = 4096  # the least that a download can lose
_ROW_SLACK = 32  # zero bytes that the rows beside an empty one may begin or end with by chance
_WIDE_ROW = 256  # bytes; any hole begins and ends close to the edges of narrower rows
_SCALES = ("weight_scale", "weight_s_rel", "weight_s_channel")


class Strictness(NamedTuple):
    """How readily zeros are taken for a hole."""

    long_run: int  # in bytes; less in a small tensor
    dead_share: float  # of a matrix's rows that may be zero together
    least_scale: float  # a scale below this, on codes that aren't zero, has been lost
    lost_rows: int  # how many rows must have lost their scales


# A run must never stop for a sound file, whereas the validator is there to point at anything odd.
FOR_LOADING = Strictness(long_run=_DISK_BLOCK, dead_share=1 / 8, least_scale=1e-38, lost_rows=8)
FOR_VALIDATING = Strictness(long_run=1024, dead_share=0, least_scale=1e-10, lost_rows=1)


class Hole(NamedTuple):
    """What is wrong with a layer."""

    problem: str
    all_zeros: bool = False
    certain: bool = True  # False if the zeros stop where the weight does, so that its maker may have meant them


class HoleError(H3QError):
    """A guarded weight was read, and has a hole."""

    def __init__(self, path: Path, layer: str, problem: str) -> None:
        remedy = "Download it again, or pass --allow-zeros if the zeros are meant."
        super().__init__(f"{path} is damaged. {layer}: {problem}. {remedy}")
        self.layer = layer
        self.problem = problem


def guard_against_holes(layers: Mapping[str, Layer], path: Path) -> dict[str, Layer]:
    """Return the layers with weights that raise a ``HoleError`` when they are read, if they have a hole.

    A layer's weight may have any rank, so a convolution can be guarded too. Biases and gates are left as they are.
    """
    return {name: _guarded(layer, path) for name, layer in layers.items()}


def find_hole(layer: Layer, strictness: Strictness = FOR_LOADING, group_rows: int | None = None) -> Hole | None:
    """Read a layer and return its first hole: a long run of zero bytes that nothing explains.

    ``group_rows`` is the size of any groups of rows that may be all zeros by design, such as PDD heads.
    """
    weight = layer.tensors["weight"]
    if is_gate(layer.name) or not weight.nbytes:
        return None
    scales = _read_row_scales(layer, strictness)
    if scales and len(scales.lost) >= strictness.lost_rows:
        return Hole(f"its scales are zero or absurdly small from row {scales.lost[0]}")

    runs = list(zero_runs(weight, min(weight.nbytes, _long_run_in(weight, strictness))))
    if runs == [range(weight.nbytes)]:
        return Hole("is all zeros, as in an unfinished download", all_zeros=True, certain=_zeros_go_on(weight))
    for run in runs:
        if not _is_meant(layer, run, scales, strictness, group_rows or _adaln_vector_rows(layer)):
            row = run.start * weight.shape[0] // weight.nbytes
            return Hole(f"has a zero-filled hole of {len(run):,} bytes from row {row}, as in an unfinished download")
    return None


def is_gate(layer: str) -> bool:
    """Return whether a layer is a sparse-attention gate, which starts out as zeros."""
    return layer.endswith(".to_gate_compress")


def _long_run_in(tensor: Stored, strictness: Strictness) -> int:
    length = min(strictness.long_run, tensor.nbytes // 8)
    if len(tensor.spans) > 1:  # reordering the rows may have cut a hole in two
        length //= 2
    return max(SHORTEST_RUN, length)


def _adaln_vector_rows(layer: Layer) -> int | None:
    """Return the length of AdaLN's shifts, scales and gates. One that nothing depends on keeps its initial zeros."""
    if not layer.name.endswith(".adaln_proj.linear"):
        return None
    vectors = 2 if layer.name.startswith("final_layer.") else 6 * MODALITIES
    return ceil_div(layer.shape[0], vectors)


class _RowScales(NamedTuple):
    """What a quantized layer's scales say about its rows."""

    muted: Tensor  # whether each row has a scale that an encoder would give to zeros
    lost: list[int]  # the rows that have codes but no scale
    one_for_each_row: bool


def _read_row_scales(layer: Layer, strictness: Strictness) -> _RowScales | None:
    if layer.format is None or layer.format.is_gguf:
        return None
    import torch

    from h3q.formats import codec
    from h3q.kernels.unpack import unpack_torch

    tensors = layer.load("cpu")
    packed = codec.packed(tensors, layer.format, layer.shape)
    scale = packed.scale
    if "weight_s_channel" in tensors:
        scale = scale * tensors["weight_s_channel"][:, None]

    absent = scale < strictness.least_scale  # zero bytes are 2**-127 in MXFP8
    lost = []
    for rows in absent.any(1).nonzero().flatten().split(256):
        orphans = packed._replace(codes=packed.codes[rows], scale=absent[rows].float(), column_scale=None)
        orphan_counts = unpack_torch(orphans, torch.float32).count_nonzero(1)
        lost += rows[orphan_counts > min(layer.shape[1], 1024) // 8].tolist()

    one_for_each_row = "weight_scale" in tensors and tensors["weight_scale"].numel() == len(scale)
    muted = (scale < 1e-7) | (scale < 0.01 * scale.median())
    if one_for_each_row:
        muted |= scale == 1  # some encoders give a row of zeros this scale
    elif scale.shape[1] == 1:
        muted = torch.zeros_like(muted)  # one scale for the whole weight says nothing about a row
    return _RowScales(muted.any(1), lost, one_for_each_row)


def _is_meant(
    layer: Layer, run: range, scales: _RowScales | None, strictness: Strictness, group_rows: int | None
) -> bool:
    """Return whether a run of zero bytes is part of the weight. A download's holes take no notice of rows."""
    weight = layer.tensors["weight"]
    row_count = weight.shape[0]
    row_bytes = weight.nbytes / row_count
    slack = min(_ROW_SLACK, row_bytes * 0.75)
    first_row = math.floor((run.start + slack) / row_bytes)
    stop_row = math.ceil((run.stop - slack) / row_bytes)
    if scales and scales.muted[first_row:stop_row].all():
        return True

    dense_before = _is_dense(weight, run.start - SHORTEST_RUN, run.start)
    dense_after = _is_dense(weight, run.stop, run.stop + SHORTEST_RUN)
    if not (dense_before or dense_after):  # small values that were rounded to zero, or a sparse matrix
        return True
    if dense_before and abs(run.start - first_row * row_bytes) > slack:
        return False
    if dense_after and abs(run.stop - stop_row * row_bytes) > slack:
        return False

    # The run is whole rows.
    if scales and scales.one_for_each_row:  # their scales say that they held something
        return False
    is_few_rows = stop_row - first_row <= max(2, row_count * strictness.dead_share)
    if is_few_rows and row_bytes >= _WIDE_ROW:
        return True
    if layer.name.endswith("embed_tokens"):
        return stop_row == row_count  # the vocabulary's padding
    return group_rows is not None and first_row % group_rows == 0 and stop_row % group_rows == 0


def _is_dense(weight: Stored, start: int, stop: int) -> bool:
    """Return whether some bytes of a weight are far from all zeros. FP32 that was once BF16 is half zeros."""
    as_bytes = Stored("U8", (weight.nbytes,), weight.spans)
    data = as_bytes.rows(max(start, 0), min(stop, weight.nbytes)).read()
    return data.count(0) < 0.75 * len(data)


def _zeros_go_on(weight: Stored) -> bool:
    """Return whether the file holds zeros beside a tensor too, so that they don't stop where the tensor does."""
    first = min(weight.spans, key=lambda span: span.offset)
    last = max(weight.spans, key=lambda span: span.offset)
    for file, offset in ((first.source, first.offset - _DISK_BLOCK), (last.source, last.offset + last.size)):
        is_inside = isinstance(file, OpenFile) and 0 <= offset <= file.size - _DISK_BLOCK
        if is_inside and not any(Stored("U8", (_DISK_BLOCK,), (Span(file, offset, _DISK_BLOCK),)).read()):
            return True
    return False


@dataclass
class _Verdict:
    """One layer's examination, made when it is first needed."""

    layer: Layer
    path: Path

    @cached_property
    def hole(self) -> Hole | None:
        hole = find_hole(self.layer)
        if hole and not hole.certain:
            notice = f"{self.layer.name} is all zeros in {self.path}. Unless that is meant, download the file again."
            log.warning("%s", printable(notice))
        return hole

    def enforce(self) -> None:
        if self.hole and self.hole.certain:
            raise HoleError(self.path, self.layer.name, self.hole.problem)


@dataclass(frozen=True, eq=False)
class _Guard:
    """A source whose bytes are sampled for zeros as they are read."""

    source: Source
    long_run: int
    verdict: _Verdict

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.source.read_into(offset, buffer)
        if may_hold_run(buffer, self.long_run):
            self.verdict.enforce()


def _guarded(layer: Layer, path: Path) -> Layer:
    if is_gate(layer.name) or "weight" not in layer.tensors:
        return layer
    verdict = _Verdict(layer, path)
    tensors = dict(layer.tensors)
    for suffix, tensor in layer.tensors.items():
        if suffix in _SCALES or (suffix == "weight" and tensor.nbytes >= SHORTEST_RUN):
            long_run = _long_run_in(tensor, FOR_LOADING)
            tensors[suffix] = replace(
                tensor, spans=tuple(_guarded_span(span, long_run, verdict) for span in tensor.spans)
            )
    return replace(layer, tensors=tensors)


def _guarded_span(span: Span, long_run: int, verdict: _Verdict) -> Span:
    if isinstance(span.source, Memory | _Guard):
        return span
    return span._replace(source=_Guard(span.source, long_run, verdict))
