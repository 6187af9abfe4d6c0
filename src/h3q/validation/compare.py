"""Comparing a checkpoint with its source: dense tensors by their bytes, the rest by their values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from h3q.checkpoint import time_curve
from h3q.checkpoint.inventory import Finding, Layer
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.source import Checkpoint
from h3q.formats import codec
from h3q.kernels.elementwise import row_batches
from h3q.kernels.rotation import rotate_weight
from h3q.quantization import prune
from h3q.quantization.convert import MAX_PRUNING_ERROR
from h3q.validation.causes import UNSWIZZLED, likely_cause, row_list, row_orders, swizzled_rows, wrong_scale
from h3q.validation.receipt import Weights
from h3q.validation.tolerance import LAYER_LIMIT, ROW_LIMIT, expected_error

_SAMPLE_ROWS = 64


def same_bytes(a: Stored, b: Stored) -> bool:
    """NaN equals itself here, and -0 differs from 0."""
    return str(a) == str(b) and all(x.read() == y.read() for x, y in zip(a.pieces(), b.pieces(), strict=True))


def _row_orders(layer: str, weight: Stored, source: Weights) -> dict[str, Stored]:
    return row_orders(layer, weight, source.architecture.attention_head_dim) if isinstance(source, Checkpoint) else {}


def compare_dense(name: str, tensor: Stored, source: Weights) -> Iterator[Finding]:
    if (original := source.tensors.get(name)) is None:
        yield Finding(name, "is not in the source")
    elif str(original) != str(tensor):
        yield Finding(name, f"is {tensor}, but {original} in the source")
    elif name == "rope.inv_freq" and isinstance(source, Checkpoint) and source.layout == "diffusers":
        # There are no bytes to compare: diffusers computes it.
        if not torch.allclose(tensor.load(), original.load(), rtol=1e-6, atol=0):
            yield Finding(name, "differs from the source's frequencies")
    elif not same_bytes(tensor, original):
        orders = _row_orders(name.removesuffix(".weight"), original, source)
        causes = [f": {cause}" for cause, reordered in orders.items() if same_bytes(tensor, reordered)]
        yield Finding(name, f"its bytes differ from the source's{''.join(causes[:1])}")


@dataclass(frozen=True)
class Measured:
    error: float  # relative L2 of the whole weight
    finding: Finding | None


def compare_quantized(layer: Layer, tensors: Mapping[str, Tensor], source: Weights) -> Measured:
    fmt, original = layer.format, source.tensors[f"{layer.name}.weight"]
    assert fmt is not None
    # AWQ rounded the weight after dividing it by this, so that is where its error is even.
    smoothing = tensors["pre_quant_scale"].float() if "pre_quant_scale" in tensors else None
    tensors = {suffix: tensor for suffix, tensor in tensors.items() if suffix != "pre_quant_scale"}
    batches = list(row_batches(layer.shape))

    def source_rows(rows: slice, weight: Stored = original) -> Tensor:
        values = weight.rows(rows.start, rows.stop).load().float()
        return values if smoothing is None else values / smoothing

    largest = 0.0
    if any(tensor.numel() == 1 for suffix, tensor in tensors.items() if suffix.startswith("weight_scale")):
        largest = max(
            float(rotate_weight(source_rows(rows), fmt.rotation, torch.float32).abs().max()) for rows in batches
        )
    stored = codec.stored_rows(tensors, fmt, layer.shape)
    errors, sizes, overlaps, allowed = torch.empty(4, layer.shape[0], dtype=torch.float64)
    for rows in batches:
        actual, wanted = stored(rows), rotate_weight(source_rows(rows), fmt.rotation, torch.float32)
        errors[rows], sizes[rows] = (actual - wanted).norm(dim=1), wanted.norm(dim=1)
        overlaps[rows], allowed[rows] = (actual * wanted).sum(1), expected_error(layer, wanted, largest) + 1e-7

    def relative(norms: Tensor) -> float:
        return float(norms.norm() / sizes.norm().clamp(min=1e-30))

    bad = (~(errors <= ROW_LIMIT * allowed)).nonzero().flatten().tolist()
    start = bad[0] if bad else 0
    sample = slice(start, min(start + _SAMPLE_ROWS, layer.shape[0]))
    if not bad and errors.norm() <= LAYER_LIMIT * allowed.norm():
        # Four bits are coarse enough to hide two mistakes within their limit, so those are looked for directly.
        gain, noise = (overlaps / sizes**2).nanmedian(), (errors / sizes).nanmedian()
        if abs(gain - 1) > 0.02 + 1.5 * noise**2:
            return Measured(relative(errors), Finding(layer.name, wrong_scale(float(gain))))
        mended = swizzled_rows(layer, tensors, sample)
        if mended is not None and (mended - source_rows(sample)).norm() < 0.95 * errors[sample].norm():
            return Measured(relative(errors), Finding(layer.name, UNSWIZZLED))
        return Measured(relative(errors), None)
    orders = _row_orders(layer.name, original, source)
    reordered = {cause: source_rows(sample, weight) for cause, weight in orders.items()}
    tolerance = float(LAYER_LIMIT * allowed[sample].norm() / sizes[sample].norm().clamp(min=1e-30))
    if 0 < len(bad) < layer.shape[0] // 4:
        problem = f"is damaged in {row_list(bad)}"
    else:
        cause = likely_cause(layer, tensors, sample, source_rows(sample), reordered, tolerance)
        limit = LAYER_LIMIT * relative(allowed)
        problem = f"is {relative(errors):.1%} from the source, where {fmt.name} allows {limit:.1%}: {cause}"
    return Measured(relative(errors), Finding(layer.name, problem))


def compare_pruned(checkpoint: Checkpoint, source: Checkpoint, layer: str) -> Measured:
    """Tables from different SVDs share no values, so the modulations that they give are compared."""

    def modulation(tensors: Mapping[str, Stored]) -> Tensor:
        inputs = time_curve.curve(tensors, torch.tensor(prune.PROBES))
        return time_curve.project(tensors[f"{layer}.weight"], inputs) + tensors[f"{layer}.bias"].load()[:, None]

    exact = modulation(source.tensors)
    errors, sizes = (modulation(checkpoint.tensors) - exact).norm(dim=1), exact.norm(dim=1)
    error, problem = float(errors.norm() / sizes.norm().clamp(min=1e-30)), None
    bad = (~(errors <= 10 * MAX_PRUNING_ERROR * sizes.maximum(sizes.mean()))).nonzero().flatten().tolist()
    if 0 < len(bad) < len(errors) // 4:
        problem = f"its modulation is damaged in {row_list(bad)}"
    elif not error <= MAX_PRUNING_ERROR:
        problem = (
            f"its modulation is {error:.1%} from the source's: it or adaln_t_table is damaged, or from another file"
        )
    return Measured(error, Finding(layer, problem) if problem else None)
