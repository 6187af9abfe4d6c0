"""Finding the zero-filled holes that an unfinished download leaves in a weight.

``find_hole`` reads a whole layer and tells a hole from zeros that are meant. ``guard_against_holes`` costs almost
nothing: it samples the bytes that a loader has just read, and calls ``find_hole`` only if they hold a run of zeros.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from h3q.arithmetic import ceil_div
from h3q.checkpoint.architecture import MODALITIES
from h3q.checkpoint.io.stored import OpenFile, Source, Span, Stored
from h3q.checkpoint.layer import Layer
from h3q.errors import H3QError, printable

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

LONG_RUN = 4096  # bytes: a disk block, the least that a download can lose
_SHORTEST_RUN = 256  # in a tensor so small that a disk block is much of it
_WORD = 8
_GRAIN = 64  # runs are measured in whole grains
_ROW_SLACK = 32  # zero bytes that the rows beside an empty one may begin or end with by chance
_MOST_DEAD_ROWS = 1 / 8  # of a matrix, in one run
_NEGLIGIBLE_SCALE = 1e-7  # encoders give an all-zero row a scale below this
_SCALES = ("weight_scale", "weight_s_rel", "weight_s_channel")
_PIECE_BYTES = 2**24


class Hole(NamedTuple):
    """What is wrong with a layer."""

    problem: str
    certain: bool = True  # False for a weight that is all zeros, which its maker may have meant


def guard_against_holes(layers: Mapping[str, Layer], path: Path) -> dict[str, Layer]:
    """Return the layers with weights that raise an ``H3QError`` when they are read, if they have a hole.

    A layer's weight may have any rank, so a convolution can be guarded too. Biases, gates and tensors that no file
    holds are left as they are.
    """
    return {name: _guarded(layer, path) for name, layer in layers.items()}


def find_hole(layer: Layer, long_run: int = LONG_RUN) -> Hole | None:
    """Read a layer and return its first hole: a run of ``long_run`` zero bytes that nothing explains."""
    if is_gate(layer.name):
        return None
    weight = layer.tensors["weight"]
    runs = list(zero_runs(weight, _long_run_in(weight, long_run)))
    muted_rows = None
    if layer.format and not layer.format.is_gguf:
        muted_rows, lost_row = _check_scales(layer)
        if lost_row is not None:
            return Hole(f"its scales are zero or absurdly small from row {lost_row}")
    if runs == [range(weight.nbytes)]:
        return Hole("is all zeros, as in an unfinished download", certain=_zeros_go_on(weight))
    for run in runs:
        if not _is_meant(layer, run, muted_rows):
            row = run.start * weight.shape[0] // weight.nbytes
            return Hole(f"has a zero-filled hole of {len(run):,} bytes from row {row}, as in an unfinished download")
    return None


def is_gate(layer: str) -> bool:
    """Return whether a layer is a sparse-attention gate, which starts out as zeros."""
    return layer.endswith(".to_gate_compress")


def zero_runs(tensor: Stored, shortest: int) -> Iterator[range]:
    """Yield the byte ranges of a tensor that hold at least ``shortest`` zeros in a row."""
    current = range(0)
    for run in _zero_runs_by_piece(tensor):
        if run.start == current.stop:
            current = range(current.start, run.stop)
            continue
        if len(current) >= shortest:
            yield current
        current = run
    if len(current) >= shortest:
        yield current


def _zero_runs_by_piece(tensor: Stored) -> Iterator[range]:
    """Yield the runs of zeros that fill a grain or touch the end of a piece."""
    import numpy as np

    for index, piece in enumerate(tensor.portable().pieces(_PIECE_BYTES)):
        base = index * _PIECE_BYTES
        data = piece.read()
        words = np.frombuffer(data, np.uint64, count=len(data) // _GRAIN * _GRAIN // _WORD)
        empty = words.reshape(-1, _GRAIN // _WORD).max(axis=1) == 0
        edges = np.flatnonzero(np.diff(empty, prepend=False, append=False)).reshape(-1, 2) * _GRAIN
        if len(empty) and not empty[0] and not data[0]:
            yield range(base, base + _leading_zeros(data[:_GRAIN]))
        for start, stop in edges.tolist():
            before = data[max(0, start - _GRAIN) : start]
            after = data[stop : stop + _GRAIN]
            yield range(base + start - _leading_zeros(before[::-1]), base + stop + _leading_zeros(after))
        if len(empty) and not empty[-1] and not data[-1]:
            yield range(base + len(data) - _leading_zeros(data[-_GRAIN:][::-1]), base + len(data))


def _leading_zeros(data: bytearray) -> int:
    return len(data) - len(data.lstrip(b"\0"))


def _long_run_in(tensor: Stored, long_run: int) -> int:
    return max(_SHORTEST_RUN, min(long_run, tensor.nbytes // 8))


def _is_meant(layer: Layer, run: range, muted_rows: Tensor | None) -> bool:
    """Return whether a run of zero bytes is part of the weight. A download's holes take no notice of rows."""
    weight = layer.tensors["weight"]
    row_count = weight.shape[0]
    row_bytes = weight.nbytes / row_count
    slack = min(_ROW_SLACK, row_bytes / 2)
    first = int((run.start + slack) // row_bytes)
    stop = -int(-(run.stop - slack) // row_bytes)
    if muted_rows is not None and muted_rows[first:stop].all():
        return True
    dense_before = _is_dense(weight, run.start - _SHORTEST_RUN, run.start)
    dense_after = _is_dense(weight, run.stop, run.stop + _SHORTEST_RUN)
    if not (dense_before or dense_after):  # small values that were rounded to zero, or a sparse matrix
        return True
    if dense_before and abs(run.start - first * row_bytes) > slack:
        return False
    if dense_after and abs(run.stop - stop * row_bytes) > slack:
        return False
    if stop - first <= row_count * _MOST_DEAD_ROWS:
        return True
    if layer.name.endswith("embed_tokens"):
        return stop == row_count  # the vocabulary's padding
    if layer.name.endswith(".adaln_proj.linear"):
        # AdaLN starts out as zeros, and a whole shift, scale or gate stays so if nothing depends on it.
        vectors = 2 if layer.name.startswith("final_layer.") else 6 * MODALITIES
        width = ceil_div(row_count, vectors)
        return first % width == 0 and stop % width == 0
    return False


def _is_dense(weight: Stored, start: int, stop: int) -> bool:
    """Return whether some bytes of a weight are far from all zeros. FP32 that was once BF16 is half zeros."""
    as_bytes = Stored("U8", (weight.nbytes,), weight.spans)
    data = as_bytes.rows(max(start, 0), min(stop, weight.nbytes)).read()
    return data.count(0) < 0.75 * len(data)


def _check_scales(layer: Layer) -> tuple[Tensor, int | None]:
    """Return which rows of a quantized layer have a negligible scale, and the first that has codes without a scale."""
    import torch

    from h3q.formats import codec
    from h3q.kernels.unpack import unpack_torch

    assert layer.format is not None
    tensors = layer.load("cpu")
    view = codec.packed(tensors, layer.format, layer.shape)
    scale = view.scale
    if "weight_s_channel" in tensors:
        scale = scale * tensors["weight_s_channel"][:, None]
    muted_rows = (scale < _NEGLIGIBLE_SCALE).any(1)
    if layer.format.name in ("w4a8", "w6a8"):  # their codes for an empty group aren't zeros, but its scale never is
        lost_rows = (scale == 0).sum(1) > scale.shape[1] // 8
        return muted_rows, int(lost_rows.nonzero()[0]) if lost_rows.any() else None

    absent = scale < torch.finfo(torch.float32).tiny  # zero bytes are 2**-127 in MXFP8
    for rows in absent.any(1).nonzero().flatten().split(256):
        orphans = view._replace(codes=view.codes[rows], scale=absent[rows].float(), column_scale=None)
        lost_rows = unpack_torch(orphans, torch.float32).count_nonzero(1) > min(layer.shape[1], 1024) // 8
        if lost_rows.any():
            return muted_rows, int(rows[lost_rows][0])
    return muted_rows, None


def _zeros_go_on(weight: Stored) -> bool:
    """Return whether the file holds zeros beside a tensor too, so that they don't stop where the tensor does."""
    spans = [span for span in weight.spans if isinstance(span.source, OpenFile)]
    if not spans:
        return False
    first = min(spans, key=lambda span: span.offset)
    last = max(spans, key=lambda span: span.offset)
    for source, offset in ((first.source, first.offset - LONG_RUN), (last.source, last.offset + last.size)):
        assert isinstance(source, OpenFile)
        if 0 <= offset <= source.size - LONG_RUN and not any(source.read(offset, LONG_RUN)):
            return True
    return False


@dataclass
class _Verdict:
    """One layer's examination, made at most once."""

    layer: Layer
    path: Path

    @cached_property
    def hole(self) -> Hole | None:
        hole = find_hole(self.layer)
        if hole and not hole.certain:
            log.warning(
                "%s", printable(f"{self.path}: {self.layer.name} is all zeros. Unless that is meant, it is damaged.")
            )
        return hole

    def enforce(self) -> None:
        if self.hole and self.hole.certain:
            raise H3QError(
                f"{self.path} is damaged. {self.layer.name}: {self.hole.problem}. "
                "Download it again, or pass --allow-zeros if the zeros are meant."
            )


@dataclass(frozen=True, eq=False)
class _Guard:
    """A file whose bytes are sampled for zeros as they are read."""

    file: Source
    long_run: int
    verdict: _Verdict

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.file.read_into(offset, buffer)
        if _may_hold_run(buffer, self.long_run):
            self.verdict.enforce()


def _may_hold_run(buffer: memoryview, long_run: int) -> bool:
    """Return whether a buffer may hold all or part of a run of ``long_run`` zeros, going by a sample."""
    window = _SHORTEST_RUN // 4
    zeros = bytes(min(window, len(buffer)))
    if buffer[:window] == zeros or buffer[-window:] == zeros:  # a run that goes on in another read
        return True
    stride = long_run // _WORD - 1
    samples = buffer[: len(buffer) // _WORD * _WORD].cast("B").cast("Q")[::stride].tolist()
    if all(samples):
        return False
    places = (index * stride * _WORD for index, word in enumerate(samples) if not word)
    return any(buffer[place : place + window] == zeros or buffer[place - window : place] == zeros for place in places)


def _guarded(layer: Layer, path: Path) -> Layer:
    if is_gate(layer.name) or "weight" not in layer.tensors:
        return layer
    verdict = _Verdict(layer, path)
    tensors = dict(layer.tensors)
    for suffix, tensor in layer.tensors.items():
        in_a_file = tensor.spans and all(isinstance(span.source, OpenFile) for span in tensor.spans)
        if in_a_file and (suffix in _SCALES or (suffix == "weight" and tensor.nbytes >= _SHORTEST_RUN)):
            long_run = _long_run_in(tensor, LONG_RUN)
            guards = {source: _Guard(source, long_run, verdict) for source in {span.source for span in tensor.spans}}
            spans = tuple(Span(guards[source], offset, size) for source, offset, size in tensor.spans)
            tensors[suffix] = replace(tensor, spans=spans)
    return replace(layer, tensors=tensors)
