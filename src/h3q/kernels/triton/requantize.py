"""Unpacking, rotating and quantizing a weight in one pass. Each program takes one row."""

import torch
import triton
import triton.language as tl

from h3q.kernels.activations import LARGEST_CODE, MAX_WIDTH, Operand
from h3q.kernels.gguf_blocks import BLOCK_VALUES, GgufBlocks
from h3q.kernels.requantize import Source
from h3q.kernels.triton import gguf_blocks
from h3q.kernels.triton.activations import row_block, row_warps, store_quantized
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.runs import RUN, as_words, load_fields, stack

_LARGEST = tl.constexpr(LARGEST_CODE[torch.int8])


def accepts(source: Source) -> bool:
    """Return whether a row fits one program, and splits into runs that each have one scale and whole words."""
    if source.columns > MAX_WIDTH:
        return False
    if isinstance(source, GgufBlocks):
        return True
    whole_runs = source.columns % RUN.value == 0 and source.run % RUN.value == 0
    return whole_runs and source.bits in (4, 8) and source.codes.shape[1] % 2 == 0


def to_rotated_int8(source: Source, rotation: int) -> Operand:
    """Launch ``requantize.to_rotated_int8``."""
    words = as_words(source.blocks if isinstance(source, GgufBlocks) else source.codes)
    rows = len(words)
    codes = words.new_empty((rows, source.columns), dtype=torch.int8)
    scale = words.new_empty(rows, dtype=torch.float32)
    block = row_block(source.columns)
    options = {"WIDTH": source.columns, "BLOCK": block, "ROTATION": rotation, "num_warps": row_warps(block)}
    if isinstance(source, GgufBlocks):
        launch(
            _requantize_gguf_kernel, (rows,), words.device,
            words, codes, scale,
            TYPE=source.type, BLOCK_VALUES=BLOCK_VALUES[source.type], BLOCK_WORDS=words.shape[2], **options,
        )  # fmt: skip
    else:
        launch(
            _requantize_kernel, (rows,), words.device,
            words, source.levels, source.scale, source.column_scale, codes, scale,
            words.stride(0), *source.scale.stride(),
            BITS=source.bits, SCALE_COLUMNS=source.run, EVEN_IS_HIGH=source.even_is_high and source.bits == 4,
            **options,
        )  # fmt: skip
    return Operand(codes, scale)


@triton.jit
def _row_runs(BLOCK: tl.constexpr) -> tl.tensor:
    """Return the numbers of a row's runs, in the order of ``activations.row_columns``."""
    QUARTER: tl.constexpr = BLOCK // RUN // 4
    place = tl.arange(0, BLOCK // RUN)
    return place % QUARTER // 4 * 16 + place // QUARTER * 4 + place % 4


@triton.jit
def _store_row(
    values: tl.tensor,
    runs: tl.tensor,
    codes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    values = tl.ravel(tl.where((runs < WIDTH // RUN)[:, None], values, 0.0))
    store_quantized(values, codes_ptr + row * WIDTH, scale_ptr + row, WIDTH, ROTATION, _LARGEST)


@triton.jit
def _requantize_kernel(
    words_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    column_scale_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    words_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_run_stride: tl.tensor,
    BITS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    EVEN_IS_HIGH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    runs = _row_runs(BLOCK)
    read = tl.minimum(runs, WIDTH // RUN - 1)
    codes = load_fields(words_ptr + row * words_stride + read * BITS, BITS)
    scale = tl.load(scale_ptr + row * scale_row_stride + read * RUN // SCALE_COLUMNS * scale_run_stride)
    values: tl.tuple = ()
    for column in tl.static_range(RUN):
        value = tl.load(levels_ptr + codes[column ^ 1 if EVEN_IS_HIGH else column]) * scale
        if column_scale_ptr is not None:
            value *= tl.load(column_scale_ptr + read * RUN + column)
        values += (value,)
    _store_row(stack(values), runs, codes_ptr, row_scale_ptr, WIDTH, ROTATION)


@triton.jit
def _requantize_gguf_kernel(
    words_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    TYPE: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    words_ptr += tl.program_id(0).to(tl.int64) * (WIDTH // BLOCK_VALUES * BLOCK_WORDS)
    runs = _row_runs(BLOCK)
    values = gguf_blocks.load_runs(words_ptr, tl.minimum(runs, WIDTH // RUN - 1), TYPE, BLOCK_VALUES, BLOCK_WORDS)
    _store_row(values, runs, codes_ptr, row_scale_ptr, WIDTH, ROTATION)
