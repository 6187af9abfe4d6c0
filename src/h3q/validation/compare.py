"""Comparing a checkpoint with its source: dense tensors by their bytes, the rest by their values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from h3q.arithmetic import relative_error
from h3q.checkpoint import time_curve
from h3q.checkpoint.inventory import Finding, Layer
from h3q.checkpoint.io.stored import Stored
from h3q.formats import codec
from h3q.formats.layout import FLOATS
from h3q.kernels.elementwise import row_batches
from h3q.kernels.rotation import rotate_weight
from h3q.quantization import prune
from h3q.quantization.convert import MAX_PRUNING_ERROR
from h3q.validation import causes
from h3q.validation.subject import Source, Subject
from h3q.validation.tolerance import LAYER_LIMIT, ROW_LIMIT, expected_error

_SAMPLE_ROWS = 64  # on which a cause is sought
_VALUES_AT_ONCE = 2**22


class Comparison(NamedTuple):
    """How far a layer is from its source, and what is wrong if that is too far."""

    error: float  # relative L2 of the whole weight
    finding: Finding | None = None
    source_is_zero: bool = False


def compare_dense(name: str, tensor: Stored, source: Source) -> Finding | None:
    """Check that a float tensor has the source's dtype, shape and bytes."""
    original = source.tensors.get(name)
    if original is None:
        return Finding(name, "is not in the source")
    if (original.dtype, original.shape) != (tensor.dtype, tensor.shape):
        problem = f"is {tensor}, but {original} in the source"
        if _same_values(tensor, original):
            problem += "; its values are the same"
        return Finding(name, problem)
    if name == "rope.inv_freq" and source.transformer and source.transformer.computed_frequencies:
        # There are no bytes to compare, and each program rounds the formula in its own way.
        is_close = torch.allclose(tensor.load(), original.load(), rtol=1e-6, atol=0)
        return None if is_close else Finding(name, "differs from the source's frequencies")
    if _same_bytes(tensor, original):
        return None
    for cause, reordered in _wrong_row_orders(name.removesuffix(".weight"), original, source).items():
        if _same_bytes(tensor, reordered):
            return Finding(name, f"its bytes differ from the source's: {cause}")
    return Finding(name, "its bytes differ from the source's")


def compare_quantized(layer: Layer, tensors: Mapping[str, Tensor], source: Source) -> Comparison:
    """Check that each row of a quantized layer is as close to the source as its format should put it."""
    original = source.tensors.get(f"{layer.name}.weight")
    if original is None or original.shape != layer.shape:
        return Comparison(math.inf, Finding(layer.name, "is not in the source, or has another shape there"))
    pair = _LayerPair(layer, dict(tensors), original)
    rows = pair.measure_rows()
    bad_rows = (~(rows.error <= ROW_LIMIT * rows.allowed)).nonzero().flatten().tolist()
    if not bad_rows and rows.error.norm() <= LAYER_LIMIT * rows.allowed.norm():
        problem = pair.hidden_mistake(rows)
    elif 0 < len(bad_rows) < layer.shape[0] // 4:
        problem = f"is damaged in {causes.row_list(bad_rows)}"
    else:
        first_row = bad_rows[0] if bad_rows else 0
        problem = pair.explain(rows, first_row, _wrong_row_orders(layer.name, original, source))
    finding = Finding(layer.name, problem) if problem else None
    return Comparison(rows.relative(rows.error), finding, source_is_zero=not rows.size.any())


def compare_pruned(subject: Subject, source: Source, layer: str) -> Comparison:
    """Check a pruned AdaLN layer by the modulation that it gives, since tables from two SVDs share no values."""

    def modulation(tensors: Mapping[str, Stored]) -> Tensor:
        inputs = time_curve.curve(tensors, torch.tensor(prune.PROBES))
        return time_curve.project(tensors[f"{layer}.weight"], inputs) + tensors[f"{layer}.bias"].load()[:, None]

    exact = modulation(source.tensors)
    pruned = modulation(subject.tensors)
    error = relative_error(pruned, exact)
    sizes = exact.norm(dim=1)
    allowed = 10 * MAX_PRUNING_ERROR * sizes.maximum(sizes.mean())
    bad_rows = (~((pruned - exact).norm(dim=1) <= allowed)).nonzero().flatten().tolist()
    if 0 < len(bad_rows) < len(exact) // 4:
        return Comparison(error, Finding(layer, f"its modulation is damaged in {causes.row_list(bad_rows)}"))
    if error <= MAX_PRUNING_ERROR:
        return Comparison(error)
    cause = "it or adaln_t_table is damaged, or from another file"
    return Comparison(error, Finding(layer, f"its modulation is {error:.1%} from the source's: {cause}"))


def _same_bytes(a: Stored, b: Stored) -> bool:
    """Return whether two tensors of one dtype and shape are identical. NaN equals itself here, and -0 isn't 0."""
    return all(x.read() == y.read() for x, y in zip(a.pieces(), b.pieces(), strict=True))


def _same_values(a: Stored, b: Stored) -> bool:
    """Return whether two float tensors hold equal numbers, whatever their dtypes."""
    if a.shape != b.shape or b.dtype not in FLOATS or not a.count:
        return False
    pieces = [tensor.pieces(_VALUES_AT_ONCE * tensor.nbytes // tensor.count) for tensor in (a, b)]
    return all(
        torch.allclose(x.load().double(), y.load().double(), rtol=0, atol=0, equal_nan=True)
        for x, y in zip(*pieces, strict=True)
    )


def _wrong_row_orders(layer: str, weight: Stored, source: Source) -> dict[str, Stored]:
    arch = source.architecture
    return causes.wrong_row_orders(layer, weight, arch.attention_head_dim) if arch else {}


class _RowMeasures(NamedTuple):
    """One number for each row of a layer."""

    error: Tensor  # its L2 distance from the source's row
    size: Tensor  # the L2 norm of the source's row
    overlap: Tensor  # the product of the two
    allowed: Tensor  # the error that the format should give

    def relative(self, norms: Tensor, rows: slice = slice(None)) -> float:
        return float(norms[rows].norm() / self.size[rows].norm().clamp(min=1e-30))


@dataclass
class _LayerPair:
    """A quantized layer and the float weight that it was made from."""

    layer: Layer
    tensors: dict[str, Tensor]
    original: Stored

    def __post_init__(self) -> None:
        assert self.layer.format is not None
        self.format = self.layer.format
        # AWQ rounded the weight after dividing it by this, so that is where its error is even.
        self.smoothing = self.tensors.pop("pre_quant_scale", None)

    def source_rows(self, rows: slice, weight: Stored | None = None) -> Tensor:
        values = (weight or self.original).rows(rows.start, rows.stop).load().float()
        return values if self.smoothing is None else values / self.smoothing.float()

    def rotated_source_rows(self, rows: slice) -> Tensor:
        return rotate_weight(self.source_rows(rows), self.format.rotation, torch.float32)

    def measure_rows(self) -> _RowMeasures:
        batches = list(row_batches(self.layer.shape))
        scales = [tensor for suffix, tensor in self.tensors.items() if suffix.startswith("weight_scale")]
        largest = 0.0
        if self.format.fine_scales or any(scale.numel() == 1 for scale in scales):
            largest = max(float(self.rotated_source_rows(rows).abs().max()) for rows in batches)
        stored_rows = codec.stored_rows(self.tensors, self.format, self.layer.shape)
        measures = _RowMeasures(*torch.empty(4, self.layer.shape[0], dtype=torch.float64))
        for rows in batches:
            actual = stored_rows(rows)
            wanted = self.rotated_source_rows(rows)
            measures.error[rows] = (actual - wanted).norm(dim=1)
            measures.size[rows] = wanted.norm(dim=1)
            measures.overlap[rows] = (actual * wanted).sum(1)
            measures.allowed[rows] = expected_error(self.layer, wanted, largest) + 1e-7
        return measures

    def hidden_mistake(self, measures: _RowMeasures) -> str | None:
        """Look for the two mistakes that four bits are coarse enough to hide within their limit."""
        gain = (measures.overlap / measures.size**2).nanmedian()
        noise = (measures.error / measures.size).nanmedian()
        if abs(gain - 1) > 0.02 + 1.5 * noise**2:
            return causes.wrong_scale(float(gain))
        sample = self._sample_from(0)
        mended = causes.swizzled_rows(self.layer, self.tensors, sample)
        if mended is not None and (mended - self.source_rows(sample)).norm() < 0.95 * measures.error[sample].norm():
            return causes.UNSWIZZLED
        return None

    def explain(self, measures: _RowMeasures, first_row: int, wrong_orders: Mapping[str, Stored]) -> str:
        """Say how far off a layer is that is wrong throughout, and the likely cause."""
        sample = self._sample_from(first_row)
        reordered = {cause: self.source_rows(sample, weight) for cause, weight in wrong_orders.items()}
        tolerance = LAYER_LIMIT * measures.relative(measures.allowed, sample)
        cause = causes.likely_cause(self.layer, self.tensors, sample, self.source_rows(sample), reordered, tolerance)
        error = measures.relative(measures.error)
        limit = LAYER_LIMIT * measures.relative(measures.allowed)
        return f"is {error:.1%} from the source, where {self.format.name} allows {limit:.1%}: {cause}"

    def _sample_from(self, row: int) -> slice:
        return slice(row, min(row + _SAMPLE_ROWS, self.layer.shape[0]))
