"""The GEMM for Hopper, in Gluon: each multiprocessor walks tiles of 128 rows by two strips of 128 columns.

The card runs at its power limit here, so speed comes from moving fewer bytes for each product.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from h3q.arithmetic import ceil_div
from h3q.kernels.triton import elementwise, hopper
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.matmul_tile import STRIP, Scaling, Target, locate_strip, locate_tile, scale_sums, store_tile

ROWS = hopper.WARPGROUP_ROWS
DEPTH_BYTES = gl.constexpr(128)
GROUPS = gl.constexpr(2)
STAGES = gl.constexpr(4)


def multiply(a: Tensor, b: Tensor, scaling: Scaling, target: Target, swiglu: bool) -> None:
    """Launch the kernel on ``[M, K]`` and ``[parts, n, K]``."""
    m, k = a.shape
    parts, n, _ = b.shape
    part_rows = b.stride(0) // b.stride(1)
    all_rows = b.as_strided(((parts - 1) * part_rows + n, k), b.stride()[1:])
    across = ceil_div(parts * ceil_div(n, STRIP.value), 2)
    depth = DEPTH_BYTES.value // a.element_size()
    tiles = ceil_div(m, GROUPS.value * ROWS.value) * across
    launch(
        _hopper_matmul_kernel, (min(hopper.multiprocessors(a.device), tiles),), a.device,
        hopper.tiles_of(a, ROWS.value, depth), hopper.tiles_of(all_rows, STRIP.value, depth), scaling, target,
        m, n, k, parts, part_rows, across, SWIGLU=swiglu, num_warps=4, maxnreg=168,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["m", "parts", "part_rows", "across"])
def _hopper_matmul_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    scaling: gl.tuple,
    target: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    parts: gl.tensor,
    part_rows: gl.tensor,
    across: gl.tensor,
    SWIGLU: gl.constexpr,
) -> None:
    DEPTH: gl.constexpr = a.block_type.shape[1]
    shared = (
        gl.allocate_shared_memory(a.dtype, (STAGES * GROUPS, ROWS, DEPTH), a.layout),
        gl.allocate_shared_memory(b.dtype, (STAGES * 2, STRIP, DEPTH), b.layout),
        hopper.barriers(STAGES, 1),
        hopper.barriers(STAGES, GROUPS),
    )
    fence_async_shared()
    sizes = m, n, k, across
    gl.warp_specialize(
        [
            (_multiply, (shared, sizes, parts, scaling, target, 0, SWIGLU)),
            (_multiply, (shared, sizes, parts, scaling, target, 1, SWIGLU)),
            (_load, (shared, sizes, a, b, part_rows, SWIGLU)),
        ],
        [4, 1],  # warps of the second and third parts
        [232, 40],  # and their registers
    )


@gluon.jit
def _load(
    shared: gl.tuple,
    sizes: gl.tuple,
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    part_rows: gl.tensor,
    SWIGLU: gl.constexpr,
) -> None:
    """Fill the ring with this multiprocessor's tiles. One warp does this."""
    a_tiles, b_tiles, full, empty = shared
    m, n, k, across = sizes
    down = gl.cdiv(m, GROUPS * ROWS)
    step = 0
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        row_tile, column_tile = locate_tile(tile, down, across)
        left_part, left = locate_strip(column_tile, 0, n, SWIGLU)
        right_part, right = locate_strip(column_tile, 1, n, SWIGLU)
        b_rows = left_part * part_rows + left, right_part * part_rows + right
        for start in range(0, k, a_tiles.shape[2]):
            stage = hopper.claim(full, empty, step, (GROUPS * ROWS + 2 * STRIP) * DEPTH_BYTES)
            for group in gl.static_range(GROUPS):
                row = (row_tile * GROUPS + group) * ROWS
                hopper.load(a, [row, start], full.index(stage), a_tiles.index(stage * GROUPS + group))
            for half in gl.static_range(2):
                hopper.load(b, [b_rows[half], start], full.index(stage), b_tiles.index(stage * 2 + half))
            step += 1


@gluon.jit
def _multiply(
    shared: gl.tuple,
    sizes: gl.tuple,
    parts: gl.tensor,
    scaling: gl.tuple,
    target: gl.tuple,
    GROUP: gl.constexpr,
    SWIGLU: gl.constexpr,
) -> None:
    """Multiply and store one warpgroup's rows of each tile."""
    a_tiles, b_tiles, full, empty = shared
    m, n, k, across = sizes
    DEPTH: gl.constexpr = a_tiles.shape[2]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, STRIP, DEPTH // 4])
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    down = gl.cdiv(m, GROUPS * ROWS)
    step = 0
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        zeros = gl.zeros((ROWS, STRIP), gl.int32 if a_tiles.dtype == gl.int8 else gl.float32, SUMS)
        left, right = warpgroup_mma_init(zeros), warpgroup_mma_init(zeros)
        for start in range(0, k, DEPTH):
            stage = hopper.filled(full, step)
            a = a_tiles.index(stage * GROUPS + GROUP)
            left = warpgroup_mma(a, b_tiles.index(stage * 2).permute((1, 0)), left, is_async=True)
            right = warpgroup_mma(a, b_tiles.index(stage * 2 + 1).permute((1, 0)), right, is_async=True)
            # These two run on while the pair before them finishes and frees its stage.
            running = warpgroup_mma_wait(2, [left, right])
            left, right = warpgroup_mma_init(running[0]), warpgroup_mma_init(running[1])
            mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES), pred=start > 0)
            step += 1
        halves = warpgroup_mma_wait(0, [left, right])
        mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES))

        row_tile, column_tile = locate_tile(tile, down, across)
        first_row = (row_tile * GROUPS + GROUP) * ROWS
        for half in gl.static_range(2):
            part, first = locate_strip(column_tile, half, n, SWIGLU)
            end = gl.where(part < parts, n, 0)  # an odd number of strips leaves the last half empty
            rows, columns = _indices(first_row, first, SUMS)
            y = scale_sums(halves[half], scaling, rows, part, columns, m, end).to(target.out.dtype.element_ty)
            if SWIGLU and half == 0:
                gate = y
            else:
                y = gl.convert_layout(elementwise.swiglu(gate, y) if SWIGLU else y, STORED)
                rows, columns = _indices(first_row, first, STORED)
                store_tile(y, target, rows, 0 if SWIGLU else part, columns, m, end)


@gluon.jit
def _indices(row: gl.tensor, column: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """Return the rows and columns of a strip that starts at ``row`` and ``column``."""
    return row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), column + gl.arange(0, STRIP, gl.SliceLayout(0, LAYOUT))
