"""Unpacking GGUF's block types. The offsets below are those of ggml's block structures, in bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.kernels.gguf_blocks import BLOCK_VALUES, GgufBlocks
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.runs import RUN, as_words, load_byte, load_fields, load_word, stack

_RUNS_PER_PROGRAM = 256


def unpack_gguf(weight: GgufBlocks) -> Tensor:
    """Launch ``gguf_blocks.unpack_gguf``."""
    words = as_words(weight.blocks)
    out = words.new_empty((len(words), weight.columns), dtype=torch.float32)
    runs = out.numel() // RUN.value
    launch(
        _unpack_gguf_kernel, (ceil_div(runs, _RUNS_PER_PROGRAM),), words.device,
        words, out, runs,
        TYPE=weight.type, BLOCK_VALUES=BLOCK_VALUES[weight.type], BLOCK_WORDS=words.shape[2], RUNS=_RUNS_PER_PROGRAM,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["runs"])
def _unpack_gguf_kernel(
    words_ptr: tl.tensor,
    out_ptr: tl.tensor,
    runs: tl.tensor,
    TYPE: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)
    values = load_runs(words_ptr, tl.minimum(run, runs - 1), TYPE, BLOCK_VALUES, BLOCK_WORDS)
    tl.store(out_ptr + run[:, None] * RUN + tl.arange(0, RUN)[None, :], values, (run < runs)[:, None])


@triton.jit
def load_runs(
    words_ptr: tl.tensor, runs: tl.tensor, TYPE: tl.constexpr, BLOCK_VALUES: tl.constexpr, BLOCK_WORDS: tl.constexpr
) -> tl.tensor:
    """Return the FP32 values of the numbered runs, as ``[runs, 16]``."""
    block = words_ptr + runs // (BLOCK_VALUES // RUN) * BLOCK_WORDS
    run = (runs % (BLOCK_VALUES // RUN)).to(tl.int32)
    if TYPE == "Q4_0":
        values = _half(block, 0)[:, None] * (_bits(block, 2, 4 * run, 4) - 8)
    elif TYPE == "Q4_1":
        values = _half(block, 0)[:, None] * _bits(block, 4, 4 * run, 4) + _half(block, 2)[:, None]
    elif TYPE == "Q5_0":
        values = _half(block, 0)[:, None] * (_five_bit_codes(block, 2, run) - 16)
    elif TYPE == "Q5_1":
        values = _half(block, 0)[:, None] * _five_bit_codes(block, 4, run) + _half(block, 2)[:, None]
    elif TYPE == "Q8_0":
        values = _half(block, 0)[:, None] * _signed(stack(load_fields(block + 1 + 8 * run, 8)))
    elif TYPE == "Q2_K":
        values = _q2_k(block, run)
    elif TYPE == "Q3_K":
        values = _q3_k(block, run)
    elif TYPE == "Q6_K":
        values = _q6_k(block, run)
    else:
        values = _q4_k_or_q5_k(block, run, TYPE == "Q5_K")
    return values


@triton.jit
def _q2_k(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    scales = load_byte(block, run)
    scale = _half(block, 80) * (scales & 15)
    minimum = _half(block, 82) * (scales >> 4)
    return scale[:, None] * _two_bit_plane(block, 16, run) - minimum[:, None]


@triton.jit
def _q3_k(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    scale_low = (load_byte(block, 96 + run % 8) >> (run // 8 * 4)) & 15
    scale_high = (load_byte(block, 104 + run % 4) >> (run // 4 * 2)) & 3
    scale = _half(block, 108) * ((scale_low | (scale_high << 4)) - 32)
    codes = _two_bit_plane(block, 32, run) | (_one_bit_plane(block, 0, run) << 2)
    return scale[:, None] * (codes - 4)


@triton.jit
def _q4_k_or_q5_k(block: tl.tensor, run: tl.tensor, FIVE_BITS: tl.constexpr) -> tl.tensor:
    # Eight groups of 32 values each have a 6-bit scale and minimum. The last four keep their top bits in the first's.
    group = run // 2
    scale_byte = load_byte(block, 4 + group % 4)
    minimum_byte = load_byte(block, 8 + group % 4)
    nibbles = load_byte(block, 12 + group % 4)
    scale = _half(block, 0) * tl.where(group < 4, scale_byte & 63, (nibbles & 15) | (scale_byte >> 6 << 4))
    minimum = _half(block, 2) * tl.where(group < 4, minimum_byte & 63, (nibbles >> 4) | (minimum_byte >> 6 << 4))
    codes = _bits(block, (48 if FIVE_BITS else 16) + run // 4 * 32 + run % 2 * 16, group % 2 * 4, 4)
    if FIVE_BITS:
        codes |= _one_bit_plane(block, 16, run) << 4
    return scale[:, None] * codes - minimum[:, None]


@triton.jit
def _q6_k(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    scale = _half(block, 208) * _signed(load_byte(block, 192 + run))
    low = _bits(block, run // 8 * 64 + run % 4 * 16, run // 4 % 2 * 4, 4)
    return scale[:, None] * ((low | (_two_bit_plane(block, 128, run) << 4)) - 32)


@triton.jit
def _five_bit_codes(block: tl.tensor, OFFSET: tl.constexpr, run: tl.tensor) -> tl.tensor:
    """Return the codes of Q5_0 or Q5_1: 32 top bits at ``OFFSET``, and then the nibbles."""
    top_bits = stack(load_fields(block + OFFSET // 2 + run, 1))
    return _bits(block, OFFSET + 4, 4 * run, 4) | (top_bits << 4)


@triton.jit
def _two_bit_plane(block: tl.tensor, OFFSET: tl.constexpr, run: tl.tensor) -> tl.tensor:
    """Return two bits of each value, from a K type's 64 bytes of them."""
    return _bits(block, OFFSET + run // 8 * 32 + run % 2 * 16, run // 2 % 4 * 2, 2)


@triton.jit
def _one_bit_plane(block: tl.tensor, OFFSET: tl.constexpr, run: tl.tensor) -> tl.tensor:
    """Return one bit of each value, from a K type's 32 bytes of them."""
    return _bits(block, OFFSET + run % 2 * 16, run // 2, 1)


@triton.jit
def _bits(block: tl.tensor, offset: tl.tensor, shift: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return ``COUNT`` bits, from bit ``shift`` up, of each of the 16 bytes at ``offset``."""
    return (stack(load_fields(block + offset // 2, 8)) >> shift[:, None]) & (2**COUNT - 1)


@triton.jit
def _half(block: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """Return the FP16 number at ``OFFSET``, in FP32."""
    return load_word(block, OFFSET).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _signed(byte: tl.tensor) -> tl.tensor:
    return (byte ^ 128) - 128
