"""The INT8 GEMM for ``mma.sync``, in Gluon: each program takes 128 rows by two strips of 128 columns.

While a step's operands are multiplied, the next step's are already on their way from shared memory into registers, also
across the barrier between two stages. Plain Triton stalls there, unless a second, smaller program covers for it.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from h3q.arithmetic import ceil_div
from h3q.kernels.triton import elementwise, mma
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.matmul_tile import STRIP, Scaling, Target, locate_strip, locate_tile, scale_sums, store_tile

# Two stages of 128 columns of K fill 96 of an RTX card's 99 KB.
ROWS = gl.constexpr(128)
DEPTH = gl.constexpr(128)
STAGES = gl.constexpr(2)
STEP = gl.constexpr(32)  # the depth of one instruction
WARPS = gl.constexpr(8)
SUMS = gl.constexpr(mma.sums_layout(2, 4))


def accepts(a: Tensor, b: Tensor) -> bool:
    """Return whether the operands are INT8, in whole stages, and wide enough to fill a tile."""
    parts, n, k = b.shape
    return a.dtype == torch.int8 and k % DEPTH.value == 0 and parts * n > STRIP.value


def multiply(a: Tensor, b: Tensor, scaling: Scaling, target: Target, swiglu: bool) -> None:
    """Launch the kernel on ``[M, K]`` and ``[parts, n, K]``."""
    m, k = a.shape
    parts, n, _ = b.shape
    across = ceil_div(parts * ceil_div(n, STRIP.value), 2)
    launch(
        _mma_matmul_kernel, (ceil_div(m, ROWS.value) * across,), a.device,
        a, b, scaling, target, m, n, k, parts, across, a.stride(0), b.stride(0), b.stride(1),
        SWIGLU=swiglu, num_warps=WARPS.value,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["m", "parts", "across"])
def _mma_matmul_kernel(
    a_ptr: gl.tensor,
    b_ptr: gl.tensor,
    scaling: gl.tuple,
    target: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    parts: gl.tensor,
    across: gl.tensor,
    a_stride: gl.tensor,
    b_part_stride: gl.tensor,
    b_stride: gl.tensor,
    SWIGLU: gl.constexpr,
) -> None:
    row_tile, column_tile = locate_tile(gl.program_id(0), gl.cdiv(m, ROWS), across)
    first_row = row_tile * ROWS
    # The sources and the rings are three each: the rows of A, and B's left and right strips.
    sources: gl.tuple = (_source(a_ptr, first_row, m, a_stride),)
    for half in gl.static_range(2):
        part, first = locate_strip(column_tile, half, n, SWIGLU)
        part_ptr = b_ptr + gl.minimum(part, parts - 1).to(gl.int64) * b_part_stride
        sources += (_source(part_ptr, first, n, b_stride),)
    rings: gl.tuple = ()
    for _ in gl.static_range(3):
        rings += (gl.allocate_shared_memory(gl.int8, (STAGES, ROWS, DEPTH), mma.shared_layout(DEPTH)),)

    halves = _multiply(rings, sources, k)

    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0])
    for half in gl.static_range(2):
        part, first = locate_strip(column_tile, half, n, SWIGLU)
        end = gl.where(part < parts, n, 0)  # an odd number of strips leaves the last half empty
        rows = first_row + mma.row_numbers(ROWS, SUMS)
        columns = first + mma.column_numbers(STRIP, SUMS)
        y = scale_sums(halves[half], scaling, rows, part, columns, m, end).to(target.out.dtype.element_ty)
        if SWIGLU and half == 0:
            gate = y
        else:
            y = gl.convert_layout(elementwise.swiglu(gate, y) if SWIGLU else y, STORED)
            rows = first_row + mma.row_numbers(ROWS, STORED)
            columns = first + mma.column_numbers(STRIP, STORED)
            store_tile(y, target, rows, 0 if SWIGLU else part, columns, m, end)


@gluon.jit
def _source(pointer: gl.tensor, first: gl.tensor, end: gl.tensor, stride: gl.tensor) -> gl.tuple:
    """Return a pointer to row ``first``, and the offsets of a stage from it. Rows past the end repeat the last."""
    COPIED: gl.constexpr = mma.copy_layout(DEPTH, WARPS)
    rows = gl.minimum(mma.row_numbers(ROWS, COPIED), end - 1 - first)
    return pointer + first.to(gl.int64) * stride, rows[:, None] * stride + mma.column_numbers(DEPTH, COPIED)[None, :]


@gluon.jit
def _multiply(rings: gl.tuple, sources: gl.tuple, k: gl.tensor) -> gl.tuple:
    """Return the sums of the left and right strips."""
    for stage in gl.static_range(STAGES):
        _fill(rings, sources, stage, stage * DEPTH, k)
    left = gl.zeros((ROWS, STRIP), gl.int32, SUMS)
    sums = left, left
    async_copy.wait_group(STAGES - 1)
    operands = _load_step(rings, 0, 0)
    current = 0
    for start in range(0, k, DEPTH):
        for step in gl.static_range(1, DEPTH // STEP):
            following = _load_step(rings, current, step)
            sums = _add_step(sums, operands)
            operands = following
        # The stage's last operands are in registers, so it can be refilled before they are multiplied.
        async_copy.wait_group(STAGES - 2)
        _fill(rings, sources, current, start + STAGES * DEPTH, k)
        current = gl.where(current == STAGES - 1, 0, current + 1)
        following = _load_step(rings, current, 0)
        sums = _add_step(sums, operands)
        operands = following
    async_copy.wait_group(0)
    return sums


@gluon.jit
def _fill(rings: gl.tuple, sources: gl.tuple, stage: gl.tensor, start: gl.tensor, k: gl.tensor) -> None:
    """Start copying a stage. Past the end of K it copies the last one again, which is never multiplied."""
    start = gl.multiple_of(gl.minimum(start, k - DEPTH), 16)
    for index in gl.static_range(3):
        pointer, offsets = sources[index]
        mma.copy_async(rings[index].index(stage), pointer + start + offsets)
    async_copy.commit_group()


@gluon.jit
def _load_step(rings: gl.tuple, stage: gl.tensor, INDEX: gl.constexpr) -> gl.tuple:
    """Load one instruction's depth of A and of both strips into registers."""
    a = rings[0].index(stage).slice(INDEX * STEP, STEP, 1).load(mma.operand_layout(0, SUMS))
    operands: gl.tuple = (_as_words(a),)
    for half in gl.static_range(1, 3):
        b = rings[half].index(stage).slice(INDEX * STEP, STEP, 1).permute((1, 0)).load(mma.operand_layout(1, SUMS))
        operands += (_as_words(b),)
    return operands


@gluon.jit
def _add_step(sums: gl.tuple, operands: gl.tuple) -> gl.tuple:
    a = _as_bytes(operands[0])
    return mma_v2(a, _as_bytes(operands[1]), sums[0]), mma_v2(a, _as_bytes(operands[2]), sums[1])


@gluon.jit
def _as_words(x: gl.tensor) -> gl.tensor:
    """Keep four bytes in the first of four words, at no cost. Bytes that outlive a loop's pass get a register each."""
    MOVE: gl.constexpr = "mov.b32 $0, $4; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
    return gl.inline_asm_elementwise(MOVE, "=r,=r,=r,=r,r", [x], dtype=gl.int32, is_pure=True, pack=4)


@gluon.jit
def _as_bytes(x: gl.tensor) -> gl.tensor:
    """Undo ``_as_words``."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [x], dtype=gl.int8, is_pure=True, pack=4)
