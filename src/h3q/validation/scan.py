"""What can be found without the source: impossible values, and the runs of zeros that an unfinished download leaves."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from h3q.checkpoint.inventory import Finding, Layer
from h3q.checkpoint.io.stored import Stored
from h3q.formats import codec
from h3q.kernels.elementwise import row_batches
from h3q.kernels.unpack import unpack_torch

HOLE_BYTES = 1024  # real weights never hold this many zero bytes in a row by chance
_GRAIN = 256
_LARGEST_WEIGHT = 1e4  # H3's block linears have an RMS of about 0.15
_LARGEST_DENSE = 1e6
_NEGLIGIBLE = 1e-10  # encoders give an all-zero row a scale below this


def scan_dense(name: str, tensor: Stored, *, holes: bool) -> Iterator[Finding]:
    largest, hole = 0.0, None
    for i, piece in enumerate(tensor.pieces(step := 2**24)):
        values = piece.load()
        largest = max(largest, float(torch.stack(values.aminmax()).abs().nan_to_num(torch.inf, torch.inf).max()))
        if holes and hole is None:
            hole = next((i * step + start for start, _ in zero_runs(values)), None)
    if largest > _LARGEST_DENSE:
        yield Finding(name, "holds NaN or infinity" if largest == np.inf else f"holds the absurd value {largest:.3g}")
    elif holes and largest == 0:
        if not name.endswith((".bias", ".to_gate_compress.weight")):  # these start out as zeros
            yield Finding(name, "is all zeros, as in an unfinished download")
    elif hole is not None:
        yield Finding(name, f"has a zero-filled hole at byte {hole:,}, as in an unfinished download")


def scan_quantized(layer: Layer, tensors: Mapping[str, Tensor], *, holes: bool) -> Iterator[Finding]:
    """At most one finding."""
    fmt, k = layer.format, layer.shape[1]
    assert fmt is not None
    if fmt.is_gguf:
        read = codec.stored_rows(tensors, fmt, layer.shape)
        if not all((read(rows).abs() <= _LARGEST_WEIGHT).all() for rows in row_batches(layer.shape)):
            yield Finding(layer.name, "decodes to NaN, infinity or absurd values")
        elif holes and any(zero_runs(tensors["weight"])):
            yield Finding(layer.name, "has a zero-filled hole, as in an unfinished download")
        return

    for suffix, values in tensors.items():
        if suffix not in ("weight", "bias") and values.is_floating_point():
            signed = suffix == "weight_codebook"
            if not values.isfinite().all() or (not signed and (values < 0).any()):
                yield Finding(f"{layer.name}.{suffix}", "holds a negative or non-finite scale")
                return
            if values.abs().max() > _LARGEST_WEIGHT or not (
                values.any() if signed or values.ndim == 2 else values.all()
            ):
                yield Finding(f"{layer.name}.{suffix}", "holds an absurd scale: zero, or far too large")
                return
    view = codec.packed(tensors, fmt, layer.shape)
    scale = view.scale * tensors["weight_s_channel"][:, None] if "weight_s_channel" in tensors else view.scale
    # What a row's largest code would stand for. E5M2 and an unscaled FP8 file leave most of their range unused.
    reach = 1.0 if fmt.name.startswith("fp8") else float(view.levels.nan_to_num().abs().max())
    if not ((scale >= 0) & (scale * reach <= _LARGEST_WEIGHT)).all():
        yield Finding(layer.name, "its scales are negative, non-finite or absurdly large")
        return
    if (invalid := (~view.levels.isfinite()).nonzero().flatten().tolist()) and any(
        (view.codes[rows].numpy() == code).any() for rows in row_batches(view.codes) for code in invalid
    ):
        yield Finding(layer.name, "its codes hold NaN or infinity")
        return
    if not holes:
        return

    muted = scale < _NEGLIGIBLE
    # A row with no scale to speak of is all zeros on purpose if its codes agree, and has lost its scale otherwise.
    suspects = muted.any(1).nonzero().flatten()
    for rows in suspects.split(256):
        marks = view._replace(codes=view.codes[rows], scale=muted[rows].float(), column_scale=None)
        lost = unpack_torch(marks, torch.float32).count_nonzero(1) > min(k, HOLE_BYTES) // 8
        if lost.any():
            yield Finding(layer.name, f"its scales are zero or absurdly small from row {int(rows[lost][0])}")
            return
    row_bytes, empty = view.codes.shape[1], (muted.all(1) & (scale.any(1) | (view.run < k))).numpy()
    for start, stop in zero_runs(view.codes):
        if not empty[start // row_bytes : -(-stop // row_bytes)].all() or (empty.all() and "gate" not in layer.name):
            yield Finding(
                layer.name, f"has a zero-filled hole from row {start // row_bytes}, as in an unfinished download"
            )
            return


def zero_runs(tensor: Tensor) -> Iterator[tuple[int, int]]:
    """Byte ranges of at least ``HOLE_BYTES`` zeros, trimmed to whole grains."""
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    grains = data[: len(data) // _GRAIN * _GRAIN].view(np.uint64).reshape(-1, _GRAIN // 8)
    edges = np.flatnonzero(np.diff(grains.max(axis=1) == 0, prepend=False, append=False)).reshape(-1, 2) * _GRAIN
    return ((int(start), int(stop)) for start, stop in edges[edges[:, 1] - edges[:, 0] >= HOLE_BYTES - _GRAIN])
