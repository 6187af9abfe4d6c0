"""Tensors that are worked out from a file's own whenever they are read. Importing this needs no PyTorch.

Unlike ``Stored.computed``, they keep no bytes in memory, so a plan needn't count them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from h3q.arithmetic import ceil_div
from h3q.checkpoint.io.stored import DTYPES, Span, Stored, bytes_of
from h3q.formats.layout import FP8_FORMATS, Shape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class _DerivedSource:
    make_range: Callable[[int, int], Tensor]  # gives the flat elements from start to stop
    itemsize: int

    def read_into(self, offset: int, buffer: memoryview) -> None:
        start, skip = divmod(offset, self.itemsize)
        stop = ceil_div(offset + len(buffer), self.itemsize)
        buffer[:] = bytes_of(self.make_range(start, stop))[skip : skip + len(buffer)]


def derived(dtype: str, shape: Shape, make: Callable[[], Tensor]) -> Stored:
    """Return a tensor whose values ``make`` gives."""
    return _from_ranges(dtype, shape, lambda start, stop: make().flatten()[start:stop])


def as_float(tensor: Stored) -> Stored:
    """Return a GGUF-packed or FP8 tensor as FP32, and any other as it is. Reading a part decodes only that part."""

    def decode_blocks(start: int, stop: int) -> Tensor:
        from h3q.formats import ggml

        assert tensor.packing is not None
        first, skip = divmod(start, tensor.packing.values)
        blocks = tensor.portable().rows(first, ceil_div(stop, tensor.packing.values)).load()
        values = ggml.decode_rows(blocks, tensor.dtype, slice(0, len(blocks)), tensor.packing.values)
        return values.flatten()[skip : skip + stop - start]

    def widen(start: int, stop: int) -> Tensor:
        return replace(tensor, shape=(tensor.count,)).rows(start, stop).load().float()

    if tensor.packing:
        return _from_ranges("F32", tensor.shape, decode_blocks)
    if tensor.dtype in FP8_FORMATS:
        return _from_ranges("F32", tensor.shape, widen)
    return tensor


def concatenated(tensors: Sequence[Stored]) -> Stored:
    """Join tensors along their first axis, in FP32 if their dtypes differ."""

    def join() -> Tensor:
        import torch

        return torch.cat([as_float(tensor).load().float() for tensor in tensors])

    joined = Stored.stacked(tensors)
    if len({tensor.dtype for tensor in tensors}) > 1:
        return derived("F32", joined.shape, join)
    return joined


def _from_ranges(dtype: str, shape: Shape, make_range: Callable[[int, int], Tensor]) -> Stored:
    source = _DerivedSource(make_range, DTYPES[dtype].size)
    return Stored(dtype, shape, (Span(source, 0, Stored(dtype, shape).nbytes),))
