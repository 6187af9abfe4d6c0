"""Small numeric helpers that every layer of the package shares."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

GIB = 2**30
FP32_BYTES = 4


def ceil_div(numerator: int, denominator: int) -> int:
    """Divide, rounding up."""
    return -(-numerator // denominator)


def round_up(n: int, multiple: int) -> int:
    """Round up to a multiple."""
    return n + -n % multiple


def relative_error(value: Tensor, reference: Tensor) -> float:
    """Return the L2 distance between two tensors, as a share of the reference's length."""
    return float((value - reference).norm() / reference.norm().clamp(min=1e-30))
