"""Recognising the published FL2VA and Ref2VA weights by their time curves.

The figures are those of the tables in Wan2GP's ``lora_affine_maps``. Comfy-Org's own have not been measured.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from h3q.checkpoint import time_curve
from h3q.checkpoint.io.stored import Stored
from h3q.errors import H3QError

CurveName = Literal["fl2va", "ref2va"]


class PublishedCurve(NamedTuple):
    """What identifies a published table, and which way its columns point."""

    column_rms: tuple[float, ...]
    first_row_signs: tuple[int, ...]
    wide_first_row_signs: tuple[int, ...]  # of the rank-64 table, whose later columns are under 1e-6


PUBLISHED_CURVES: dict[CurveName, PublishedCurve] = {
    "fl2va": PublishedCurve(
        column_rms=(0.22124, 0.06540, 0.02331, 0.01468, 0.001461, 0.0004659),
        first_row_signs=(1, 1, -1, -1, -1, -1, -1, -1),
        wide_first_row_signs=(1, 1, 1, -1, 1, 1, 1, 1, 1, -1, 1),
    ),
    "ref2va": PublishedCurve(
        column_rms=(0.2228, 0.06526, 0.02352, 0.01437, 0.001405, 0.0005353),
        first_row_signs=(1, 1, 1, -1, 1, 1, -1, 1),
        wide_first_row_signs=(1, 1, -1, -1, -1, -1, 1, 1, 1, 1, 1),
    ),
}

PUBLISHED_ROWS = 1025
PUBLISHED_RANK = 8
WIDE_RANK = 64

_EMBEDDER_SAMPLES = 129
_MIN_COLUMNS = 4  # the two curves are too alike in their first three
_MAX_COLUMNS = 6  # later columns move with the grid more than with the model
_TOLERANCE = 1 / 3  # as a share of the distance between the two published curves


def match_published_curve(tensors: Mapping[str, Stored], metadata: Mapping[str, str] | None = None) -> CurveName | None:
    """Return which published model has this checkpoint's time curve, or None if neither has.

    Only the table is read, or the time embedder of an unpruned model. Tensors that can't be used give None.
    ``metadata`` matters only where it says how the time embedder is quantized.
    """
    try:
        if time_curve.TABLE in tensors:
            return match_table(tensors[time_curve.TABLE].load().double())
        return match_table(time_curve.curve(tensors, torch.linspace(0, 1, _EMBEDDER_SAMPLES), metadata))
    except (H3QError, KeyError, IndexError, RuntimeError):
        return None  # whoever loads the checkpoint names its faults


def match_table(table: Tensor) -> CurveName | None:
    """Return which published curve passes through these points, evenly spaced in time, in any orthonormal basis."""
    if table.ndim != 2 or min(table.shape) < _MIN_COLUMNS or not table.isfinite().all():
        return None
    return _match_rms(_principal_rms(table)) or _match_rms(table.square().mean(0).sqrt())


def published_signs(name: CurveName | None, *, wide: bool = False) -> tuple[int, ...]:
    """Return the signs of a published table's first row. Any other curve is oriented like FL2VA's."""
    curve = PUBLISHED_CURVES[name or "fl2va"]
    return curve.wide_first_row_signs if wide else curve.first_row_signs


def _principal_rms(table: Tensor) -> Tensor:
    """Return the RMS along each principal axis of the curve, on the published tables' grid."""
    if min(table.shape) > 2 * _EMBEDDER_SAMPLES:  # an SVD of every point of an unpruned curve takes seconds
        table = time_curve.interpolate(table, torch.linspace(0, 1, _EMBEDDER_SAMPLES, dtype=table.dtype))
    left, lengths, _ = torch.linalg.svd(table - table.mean(0), full_matrices=False)
    coordinates = (left * lengths)[:, : 2 * _MAX_COLUMNS]
    points = time_curve.interpolate(coordinates, torch.linspace(0, 1, PUBLISHED_ROWS, dtype=table.dtype))
    rms: Tensor = torch.linalg.svdvals(points - points.mean(0)) / PUBLISHED_ROWS**0.5
    return rms


def _match_rms(column_rms: Tensor) -> CurveName | None:
    columns = min(len(column_rms), _MAX_COLUMNS)
    published = {name: torch.tensor(curve.column_rms[:columns]).log() for name, curve in PUBLISHED_CURVES.items()}
    limit = _TOLERANCE * (published["fl2va"] - published["ref2va"]).norm()
    for name, log_rms in published.items():
        if (column_rms[:columns].log() - log_rms).norm() <= limit:
            return name
    return None
