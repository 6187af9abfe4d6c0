"""Reading packed weights in runs of 16 neighbouring values, each run in one thread's registers.

Every load is of one 16-bit word a run, the widest that all formats align. Joining the results keeps a run in its
thread, which is where the rotation wants it; a single wide load would spread it over several.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

RUN = tl.constexpr(16)


def as_words(data: Tensor) -> Tensor:
    """Return bytes as contiguous 16-bit words. The last axis must have an even length."""
    if not data.is_contiguous() or data.storage_offset() % 2 or data.data_ptr() % 2:
        data = data.clone(memory_format=torch.contiguous_format)
    return data.view(torch.int16)


@triton.jit
def load_word(words_ptr: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Load the unsigned 16-bit word at an even offset in bytes."""
    return tl.load(words_ptr + offset // 2).to(tl.int32) & 0xFFFF


@triton.jit
def load_byte(words_ptr: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Load the unsigned byte at any offset."""
    return (load_word(words_ptr, offset) >> (offset % 2 * 8)) & 0xFF


@triton.jit
def load_fields(words_ptr: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Load a run of 16 unsigned fields, the lowest first, as a tuple of 16 tensors."""
    fields: tl.tuple = ()
    for index in tl.static_range(BITS):
        word = tl.load(words_ptr + index).to(tl.int32)
        for place in tl.static_range(16 // BITS):
            fields += ((word >> (place * BITS)) & (2**BITS - 1),)
    return fields


@triton.jit
def stack(values: tl.tuple) -> tl.tensor:
    """Stack 16 tensors of ``[runs]`` as ``[runs, 16]``."""
    a = _stack_four(values[0], values[4], values[8], values[12])
    b = _stack_four(values[1], values[5], values[9], values[13])
    c = _stack_four(values[2], values[6], values[10], values[14])
    d = _stack_four(values[3], values[7], values[11], values[15])
    return tl.reshape(_stack_four(a, b, c, d), (values[0].numel, RUN))


@triton.jit
def _stack_four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(a, c), tl.join(b, d))
