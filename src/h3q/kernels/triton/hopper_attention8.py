"""Dense 8-bit attention for Hopper, in Gluon.

Three warpgroups share a program and its loads. Each takes 64 queries, and while one works on its scores the others
keep the tensor cores busy. They take turns at the product with V, which keeps them out of step with one another.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from h3q.arithmetic import ceil_div
from h3q.kernels.triton import hopper, hopper_softmax
from h3q.kernels.triton.attention8_inputs import Inputs
from h3q.kernels.triton.hopper_softmax import ROWS, SUM_COLUMNS, SUMS, TOP_CODE, for_summing, product, to_weights
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.softmax import LOWEST, rescale

GROUPS = gl.constexpr(3)
STAGES = gl.constexpr(4)

# A turn is a named barrier of two warpgroups' threads: the one that waits, and the one before it.
_FIRST_TURN = gl.constexpr(8)  # Triton uses the lower numbers
_WAIT_FOR_TURN = gl.constexpr("bar.sync $1, 256;")
_GIVE_TURN = gl.constexpr("bar.arrive $1, 256;")


def attend(inputs: Inputs, out: Tensor) -> None:
    """Launch the loop over all the keys."""
    heads, slots, _ = inputs.q.shape
    launch(
        _hopper_attention8_kernel, (ceil_div(slots, GROUPS.value * ROWS.value), heads), out.device,
        *hopper_softmax.descriptors(inputs), tuple(inputs.scales or ()), out, inputs.queries.rows,
        slots, len(inputs.keys.sizes), out.shape[1], *out.stride()[:3],
        num_warps=4, maxnreg=128, enable_reflect_ftz=True,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["slots", "tiles", "heads"])
def _hopper_attention8_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    ones: tma.tensor_descriptor,
    scales: gl.tuple,
    out_ptr: gl.tensor,
    rows_ptr: gl.tensor,
    slots: gl.tensor,
    tiles: gl.tensor,
    heads: gl.tensor,
    batch_stride: gl.tensor,
    head_stride: gl.tensor,
    token_stride: gl.tensor,
) -> None:
    TILE: gl.constexpr = k.block_type.shape[0]
    DIM: gl.constexpr = k.block_type.shape[1]
    q_tiles = gl.allocate_shared_memory(q.dtype, (GROUPS, ROWS, DIM), q.layout)
    q_full = hopper.barriers(1, 1)
    ring = (
        gl.allocate_shared_memory(k.dtype, (STAGES, TILE, DIM), k.layout),
        gl.allocate_shared_memory(v.dtype, (STAGES, DIM, TILE), v.layout),
        gl.allocate_shared_memory(ones.dtype, (STAGES, SUM_COLUMNS, TILE), ones.layout),
        hopper.barriers(STAGES, 1),
        hopper.barriers(STAGES, GROUPS),
    )
    fence_async_shared()
    head = gl.program_id(1)
    first_slot = gl.program_id(0) * GROUPS * ROWS
    mbarrier.expect(q_full.index(0), GROUPS * ROWS * DIM)
    for group in gl.static_range(GROUPS):
        hopper.load(q, [head * slots + first_slot + group * ROWS, 0], q_full.index(0), q_tiles.index(group))
    out_ptr += (head // heads).to(gl.int64) * batch_stride + (head % heads).to(gl.int64) * head_stride
    work = q_tiles, q_full, ring, tiles, scales, (out_ptr, rows_ptr, token_stride, slots)
    gl.warp_specialize(
        [(_attend, (work, 0)), (_attend, (work, 1)), (_attend, (work, 2)), (_load, (ring, (k, v, ones), tiles))],
        [4, 4, 1],  # warps of the last three parts
        [160, 160, 24],  # and their registers
    )


@gluon.jit
def _load(ring: gl.tuple, sources: gl.tuple, tiles: gl.tensor) -> None:
    """Fill the ring with every tile's K, V and ones, in order. One warp does this."""
    k_tiles, v_tiles, one_tiles, full, empty = ring
    k, v, ones = sources
    TILE: gl.constexpr = k_tiles.shape[1]
    DIM: gl.constexpr = k_tiles.shape[2]
    for tile in range(tiles):
        stage = hopper.claim(full, empty, tile, (2 * DIM + SUM_COLUMNS) * TILE)
        number = gl.program_id(1) * tiles + tile
        hopper.load(k, [number * TILE, 0], full.index(stage), k_tiles.index(stage))
        hopper.load(v, [number * DIM, 0], full.index(stage), v_tiles.index(stage))
        hopper.load(ones, [tile * SUM_COLUMNS, 0], full.index(stage), one_tiles.index(stage))


@gluon.jit
def _attend(work: gl.tuple, GROUP: gl.constexpr) -> None:
    """Attend for one warpgroup's queries."""
    q_tiles, q_full, ring, tiles, scales, target = work
    k_tiles, v_tiles, one_tiles, full, empty = ring
    q_scale_ptr, k_scale_ptr, _, _ = scales
    out_ptr, rows_ptr, token_stride, slots = target
    TILE: gl.constexpr = k_tiles.shape[1]
    DIM: gl.constexpr = k_tiles.shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 32])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 32])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)

    head = gl.program_id(1)
    first_slot = (gl.program_id(0) * GROUPS + GROUP) * ROWS
    slot = first_slot + gl.arange(0, ROWS, BY_ROW)
    q_scale = gl.load(q_scale_ptr + head * slots + slot, slot < slots, 0.0)
    k_scale_ptr += head * tiles
    total = gl.zeros((ROWS, DIM), gl.float32, OUT)
    mass = gl.zeros((ROWS,), gl.float32, BY_ROW)
    top = gl.full((ROWS,), LOWEST, gl.float32, BY_ROW)
    level = top
    mbarrier.wait(q_full.index(0), 0)
    if GROUP == GROUPS - 1:
        _turn(_GIVE_TURN, 0)
    for tile in range(tiles):
        k_scale = gl.load(k_scale_ptr + tile)
        stage = hopper.filled(full, tile)
        scores = warpgroup_mma_wait(0, [product(q_tiles.index(GROUP), k_tiles.index(stage), gl.int32, SCORES)])
        scale = q_scale * k_scale
        top, level, factor = rescale(gl.max(scores, 1).to(gl.float32) * scale, top, level)
        weights = to_weights(scores, scale, TOP_CODE - level, OUT)
        _turn(_WAIT_FOR_TURN, GROUP)
        part = product(weights, v_tiles.index(stage), gl.float32, OUT)
        sums = product(for_summing(weights), one_tiles.index(stage), gl.float32, SUMS)
        part, sums, factor = warpgroup_mma_wait(0, [part, sums, factor])
        _turn(_GIVE_TURN, (GROUP + 1) % GROUPS)
        mbarrier.arrive(empty.index(stage))
        total, mass = hopper_softmax.accumulate(total, mass, factor, part, sums)
    if GROUP == 0:  # takes the last turn that was given, so that no barrier is left half open
        _turn(_WAIT_FOR_TURN, 0)

    out = hopper_softmax.output(total, mass, scales, head)
    slot = first_slot + gl.arange(0, ROWS, gl.SliceLayout(1, OUT))
    channel = gl.arange(0, DIM, gl.SliceLayout(0, OUT))
    # Padding repeats a real query, so it stores the same result again.
    out_ptr += gl.load(rows_ptr + slot, slot < slots).to(gl.int64)[:, None] * token_stride + channel[None, :]
    gl.store(out_ptr, out.to(out_ptr.dtype.element_ty), (slot < slots)[:, None])


@gluon.jit
def _turn(INSTRUCTION: gl.constexpr, GROUP: gl.constexpr) -> None:
    """Wait for a warpgroup's turn, or give it."""
    barrier = gl.to_tensor(_FIRST_TURN + GROUP)
    gl.inline_asm_elementwise(INSTRUCTION, "=r,n", [barrier], dtype=gl.int32, is_pure=False, pack=1)
