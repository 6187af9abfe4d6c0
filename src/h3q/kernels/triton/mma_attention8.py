"""8-bit attention for ``mma.sync``, dense or block-sparse, in Gluon, with INT8 values.

Each of a program's four warps takes 16 queries. One buffer holds keys and one values, and each is refilled while the
other is used, so several programs fit an RTX card's multiprocessor and cover for one another's softmax.

No product's sum is converted to a float. Both products start at the bits of ``ROUNDING_BIAS``, so that read as a
float, a sum is the bias plus the integer. The tensor cores do nothing but those two products.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from h3q.kernels.backend import backend_for
from h3q.kernels.triton import mma, softmax
from h3q.kernels.triton.attention8_inputs import Inputs
from h3q.kernels.triton.elementwise import ROUNDING_BIAS
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.routing import NO_LISTS, Lists

ROWS = gl.constexpr(64)
WARPS = gl.constexpr(4)
SUMS = gl.constexpr(mma.sums_layout(WARPS.value, 1))
FIRST_OPERAND = gl.constexpr(mma.operand_layout(0, SUMS.value))
SECOND_OPERAND = gl.constexpr(mma.operand_layout(1, SUMS.value))
BY_ROW = gl.constexpr(gl.SliceLayout(1, SUMS.value))
BIAS_BITS = gl.constexpr(0x4B400000)
# The biases pile up in the output's sums. Taking them out this often keeps FP32's rounding far below V's own.
TILES_PER_CLEARING = gl.constexpr(16)
EVERY_BYTE = gl.constexpr(0x01010101)
COUNTED = gl.constexpr(128)  # what a real key's weight is multiplied by in a row's sum: a byte's top bit

# Rounds four weights to saturated bytes, which assembles to two instructions, and takes their dot product with $9.
_PACK_AND_SUM = gl.constexpr("""{
    .reg .s32 a, b, c, d, high;
    cvt.rni.s32.f32 a, $5;
    cvt.rni.s32.f32 b, $6;
    cvt.rni.s32.f32 c, $7;
    cvt.rni.s32.f32 d, $8;
    cvt.pack.sat.s8.s32.b32 high, d, c, 0;
    cvt.pack.sat.s8.s32.b32 $0, b, a, high;
    dp4a.u32.u32 $1, $0, $9, 0;
    mov.b32 $2, 0;
    mov.b32 $3, 0;
    mov.b32 $4, 0;
}""")


class _Tuning(NamedTuple):
    """Choices that change no bit. Each set was picked so that ptxas spills no register in the loop."""

    depth: int  # channels that the first product takes at a time
    width: int  # channels that the second product makes at a time
    q_is_shared: bool = False  # the queries wait in shared memory rather than in registers
    registers: int | None = None  # a thread's; at 168, three programs share a multiprocessor rather than two


_DENSE = _Tuning(depth=128, width=32)
_SPARSE = _Tuning(depth=32, width=32, registers=168)
_BLACKWELL = _Tuning(depth=32, width=16, q_is_shared=True)  # dense or sparse


def attend(inputs: Inputs, out: Tensor, lists: Lists | None = None) -> None:
    """Launch the loop over the keys: all of them, or those that ``lists`` names."""
    heads, slots, head_dim = inputs.q.shape
    tiles, tile = inputs.keys.rows.shape
    tuning = _SPARSE if lists else _DENSE
    if backend_for(out.device).blackwell:
        tuning = _BLACKWELL
    launch(
        _mma_attention8_kernel, (slots // ROWS.value, heads), out.device,
        inputs.q, inputs.k, inputs.v, inputs.keys.sizes, inputs.scales, lists or NO_LISTS,
        out, inputs.queries.rows, tiles, out.shape[1], *out.stride()[:3],
        DIM=head_dim, TILE=tile, LISTED_ROWS=slots // lists.counts.shape[1] if lists else 1,
        DEPTH=min(tuning.depth, head_dim), WIDTH=tuning.width, Q_IS_SHARED=tuning.q_is_shared,
        num_warps=WARPS.value, maxnreg=tuning.registers, enable_reflect_ftz=True,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["tiles", "heads"])
def _mma_attention8_kernel(
    q_ptr: gl.tensor,
    k_ptr: gl.tensor,
    v_ptr: gl.tensor,
    sizes_ptr: gl.tensor,
    scales: gl.tuple,
    lists: gl.tuple,
    out_ptr: gl.tensor,
    rows_ptr: gl.tensor,
    tiles: gl.tensor,
    heads: gl.tensor,
    batch_stride: gl.tensor,
    head_stride: gl.tensor,
    token_stride: gl.tensor,
    DIM: gl.constexpr,
    TILE: gl.constexpr,
    LISTED_ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    WIDTH: gl.constexpr,
    Q_IS_SHARED: gl.constexpr,
) -> None:
    SPARSE: gl.constexpr = lists.units is not None
    head = gl.program_id(1).to(gl.int64)
    first_slot = (head * gl.num_programs(0) + gl.program_id(0)) * ROWS
    listed = first_slot // LISTED_ROWS
    if SPARSE:
        count = gl.load(lists.counts + listed)
        if count == 0 or gl.load(sizes_ptr + gl.program_id(0)) == 0:
            return
        units_ptr = lists.units + listed * tiles
        tile = gl.load(units_ptr)
    else:
        count = tiles - 1  # only the last tile can be ragged, so it comes after the loop
        tile = gl.to_tensor(0)

    keys = gl.allocate_shared_memory(gl.int8, (TILE, DIM), mma.shared_layout(DIM)), k_ptr + head * tiles * TILE * DIM
    values = gl.allocate_shared_memory(gl.int8, (DIM, TILE), mma.shared_layout(TILE)), v_ptr + head * tiles * TILE * DIM
    _refill(keys, tile)
    _refill(values, tile)
    q_offsets = mma.row_numbers(ROWS, FIRST_OPERAND)[:, None] * DIM + mma.column_numbers(DEPTH, FIRST_OPERAND)[None, :]
    q: gl.tuple = ()
    for index in gl.static_range(DIM // DEPTH):
        part = gl.load(q_ptr + first_slot * DIM + index * DEPTH + q_offsets)
        if Q_IS_SHARED:
            q += (gl.allocate_shared_memory(gl.int8, (ROWS, DEPTH), mma.shared_layout(DEPTH), part),)
        else:
            q += (part,)
    q_scale = gl.load(scales.q + first_slot + mma.row_numbers(ROWS, SUMS))
    given = q, q_scale, scales.k + head * tiles, keys, values

    totals: gl.tuple = ()
    for _ in gl.static_range(DIM // WIDTH):
        totals += (gl.zeros((ROWS, WIDTH), gl.float32, SUMS),)
    zero = gl.zeros((ROWS,), gl.float32, BY_ROW)
    lowest = gl.full_like(zero, softmax.LOWEST)
    state = totals, zero, zero, lowest, lowest
    for start in range(0, count, TILES_PER_CLEARING):
        for step in range(start, gl.minimum(start + TILES_PER_CLEARING, count)):
            following = gl.load(units_ptr + gl.minimum(step + 1, count - 1)) if SPARSE else step + 1
            size = gl.load(sizes_ptr + tile) if SPARSE else None
            state = _add_tile(state, given, tile, size, following, Q_IS_SHARED)
            tile = following
        state = _clear_biases(state)
    if not SPARSE:
        state = _clear_biases(_add_tile(state, given, tile, gl.load(sizes_ptr + tile), tile, Q_IS_SHARED))
    async_copy.wait_group(0)

    totals, _bias, mass, _top, level = state
    inverse = COUNTED / mass
    if lists.tail is not None:
        tail_mass = gl.load(lists.tail_mass + listed)
        share = softmax.tail_share(mass / (COUNTED * softmax.INT8_TOP_WEIGHT), level, tail_mass)
    # Padding repeats a real query, so it stores the same result again.
    rows = gl.load(rows_ptr + gl.program_id(0) * ROWS + mma.row_numbers(ROWS, SUMS)).to(gl.int64)
    out_ptr += head // heads * batch_stride + head % heads * head_stride + rows[:, None] * token_stride
    for index in gl.static_range(len(totals)):
        channel = index * WIDTH + mma.column_numbers(WIDTH, SUMS)
        out = totals[index] * inverse[:, None] * gl.load(scales.v + head * DIM + channel)[None, :]
        out += gl.load(scales.v_offset + head * DIM + channel)[None, :]
        if lists.tail is not None:
            out += share[:, None] * (gl.load(lists.tail + listed * DIM + channel)[None, :] - out)
        gl.store(out_ptr + channel[None, :], out.to(out_ptr.dtype.element_ty))


@gluon.jit
def _refill(source: gl.tuple, tile: gl.tensor) -> None:
    """Start copying a tile of K or V into its buffer."""
    buffer, pointer = source
    HEIGHT: gl.constexpr = buffer.shape[0]
    WIDTH: gl.constexpr = buffer.shape[1]
    COPIED: gl.constexpr = mma.copy_layout(WIDTH, WARPS)
    AT_ONCE: gl.constexpr = WARPS * 32 * mma.COPY_BYTES // WIDTH  # rows
    row = mma.row_numbers(HEIGHT, COPIED)[:, None]
    column = mma.column_numbers(WIDTH, COPIED)[None, :]
    # In two parts, so that a thread's copies are at one address plus constants.
    first = pointer + (tile * (HEIGHT * WIDTH) + row % AT_ONCE * WIDTH + column)
    mma.copy_async(buffer, first + row // AT_ONCE * (AT_ONCE * WIDTH))
    async_copy.commit_group()


@gluon.jit
def _add_tile(
    state: gl.tuple, given: gl.tuple, tile: gl.tensor, size: gl.tensor, following: gl.tensor, Q_IS_SHARED: gl.constexpr
) -> gl.tuple:
    """Add the buffered tile to the running sums, and start copying the ``following``. A full tile has no ``size``."""
    totals, bias, mass, top, level = state
    q, q_scale, k_scale_ptr, keys, values = given
    scale = q_scale * gl.load(k_scale_ptr + tile)

    async_copy.wait_group(1)
    DEPTH: gl.constexpr = q[0].shape[1]
    scores = gl.full((ROWS, keys[0].shape[0]), BIAS_BITS, gl.int32, SUMS)
    for index in gl.static_range(len(q)):
        queries = q[index].load(FIRST_OPERAND) if Q_IS_SHARED else q[index]
        scores = _add_product(scores, queries, keys[0].slice(index * DEPTH, DEPTH, 1))
    _refill(keys, following)

    best = (_as_float(gl.max(scores, 1)) - ROUNDING_BIAS) * scale
    top, level, factor = softmax.rescale(best, top, level)
    weights, terms = _weights(scores, scale, level, size)
    sums = gl.convert_layout(gl.sum(terms, 1), BY_ROW, assert_trivial=True)
    mass = gl.fma(mass, factor, sums.to(gl.float32))

    async_copy.wait_group(1)
    WIDTH: gl.constexpr = totals[0].shape[1]
    new_totals: gl.tuple = ()
    for index in gl.static_range(len(totals)):
        part = gl.full((ROWS, WIDTH), BIAS_BITS, gl.int32, SUMS)
        part = _add_product(part, weights, values[0].slice(index * WIDTH, WIDTH))
        new_totals += (gl.fma(totals[index], factor[:, None], _as_float(part)),)
    _refill(values, following)
    bias = gl.fma(bias, factor, gl.full_like(bias, ROUNDING_BIAS))
    return new_totals, bias, mass, top, level


@gluon.jit
def _add_product(sums: gl.tensor, a: gl.tensor, b: gl.shared_memory_descriptor) -> gl.tensor:
    """Return ``sums + a @ b.T``."""
    return mma_v2(a, b.permute((1, 0)).load(SECOND_OPERAND), sums)


@gluon.jit
def _weights(scores: gl.tensor, scale: gl.tensor, level: gl.tensor, size: gl.tensor) -> gl.tuple:
    """Return a tile's weights as INT8 codes in V's order, and terms that add up to each row's sum of the real ones."""
    bits = scale * softmax.BITS_PER_STEP
    shift = gl.fma(bits, gl.full_like(bits, -ROUNDING_BIAS), softmax.int8_shift(bits, level))
    weights = gl.exp2(gl.fma(_as_float(scores), bits[:, None], shift[:, None]))
    weights = gl.convert_layout(softmax.in_stored_order(weights), FIRST_OPERAND, assert_trivial=True)

    # A register holds keys k, k + 1, k + 8 and k + 9. Each byte of size + 127 - key has its top bit set if key < size.
    column = mma.column_numbers(scores.shape[1], FIRST_OPERAND)[None, :]
    TOP_BITS: gl.constexpr = COUNTED * EVERY_BYTE - 2**32
    if size is None:
        counted = gl.full_like(column, TOP_BITS)
    else:
        four_keys = (column // 16 * 16 + column // 4 % 4 * 2) * EVERY_BYTE + 0x09080100
        counted = ((size + 127) * EVERY_BYTE - four_keys) & TOP_BITS
    return gl.inline_asm_elementwise(
        _PACK_AND_SUM, "=r,=r,=r,=r,=r,f,f,f,f,r,r,r,r", [weights, counted], (gl.int8, gl.int32), is_pure=True, pack=4
    )


@gluon.jit
def _clear_biases(state: gl.tuple) -> gl.tuple:
    """Take out of the output's sums the biases that the products have added since the last clearing."""
    totals, bias, mass, top, level = state
    cleared: gl.tuple = ()
    for index in gl.static_range(len(totals)):
        cleared += (totals[index] - bias[:, None],)
    return cleared, gl.zeros_like(bias), mass, top, level


@gluon.jit
def _as_float(sums: gl.tensor) -> gl.tensor:
    return sums.to(gl.float32, bitcast=True)
