"""Block-sparse 8-bit attention for Hopper, in Gluon.

A *job* is one unit of 64 queries in one head. Each multiprocessor runs three warpgroups, and each of those has a warp
that takes the next job from a counter and loads its keys. A step takes two units of keys, which share one level.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from h3q.kernels.triton import hopper, hopper_softmax
from h3q.kernels.triton.attention8_inputs import Inputs, row_offsets
from h3q.kernels.triton.hopper_softmax import (
    ROWS,
    SUM_COLUMNS,
    SUMS,
    TOP_CODE,
    TOP_WEIGHT,
    for_summing,
    product,
    relabel,
    to_weights,
)
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.routing import Lists
from h3q.kernels.triton.softmax import LOWEST, rescale, tail_share

STAGES = gl.constexpr(2)  # of two units each. Three such rings fill the shared memory


def attend(inputs: Inputs, out: Tensor, lists: Lists) -> None:
    """Launch the loop over the keys that ``lists`` names."""
    units = len(inputs.keys.sizes)
    next_job = lists.counts.new_zeros(1)
    launch(
        _hopper_sparse_attention8_kernel, (hopper.multiprocessors(out.device),), out.device,
        *hopper_softmax.descriptors(inputs), tuple(inputs.scales or ()), lists, next_job, out, out.stride()[:3],
        *inputs.queries, units, len(inputs.q) * units, out.shape[1],
        PARTS=units // lists.counts.shape[1], num_warps=4, maxnreg=128, enable_reflect_ftz=True,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["units", "jobs", "heads"])
def _hopper_sparse_attention8_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    ones: tma.tensor_descriptor,
    scales: gl.tuple,
    lists: gl.tuple,
    next_job_ptr: gl.tensor,
    out_ptr: gl.tensor,
    out_strides: gl.tuple,
    rows_ptr: gl.tensor,
    sizes_ptr: gl.tensor,
    units: gl.tensor,
    jobs: gl.tensor,
    heads: gl.tensor,
    PARTS: gl.constexpr,  # units in a tile, which share its list
) -> None:
    sources = q, k, v, ones
    first, second, third = _rings(sources), _rings(sources), _rings(sources)
    fence_async_shared()
    target = out_ptr, out_strides, rows_ptr, heads
    queue = next_job_ptr, sizes_ptr
    gl.warp_specialize(
        [
            (_attend_jobs, (first, lists, scales, target, units, jobs, PARTS)),
            (_attend_jobs, (second, lists, scales, target, units, jobs, PARTS)),
            (_attend_jobs, (third, lists, scales, target, units, jobs, PARTS)),
            (_load_jobs, (first, lists, sources, queue, units, jobs, PARTS)),
            (_load_jobs, (second, lists, sources, queue, units, jobs, PARTS)),
            (_load_jobs, (third, lists, sources, queue, units, jobs, PARTS)),
        ],
        [4, 4, 1, 1, 1],  # warps of the last five parts
        [160, 160, 32, 32, 32],  # and their registers
    )


@gluon.jit
def _rings(sources: gl.tuple) -> gl.tuple:
    """Allocate one warpgroup's shared memory: for a job's number and queries, for keys, and for values with their ones.

    Each of the three ends with the barriers that say a stage is full, and empty.
    """
    q, k, v, ones = sources
    DIM: gl.constexpr = k.block_type.shape[1]
    job_number = gl.allocate_shared_memory(gl.int32, (1,), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    q_tile = gl.allocate_shared_memory(q.dtype, (ROWS, DIM), q.layout)
    k_tiles = gl.allocate_shared_memory(k.dtype, (STAGES * 2, ROWS, DIM), k.layout)
    v_tiles = gl.allocate_shared_memory(v.dtype, (STAGES * 2, DIM, ROWS), v.layout)
    one_tiles = gl.allocate_shared_memory(ones.dtype, (STAGES * 2, SUM_COLUMNS, ROWS), ones.layout)
    return (
        (job_number, q_tile, hopper.barriers(1, 1), hopper.barriers(1, 1)),
        (k_tiles, hopper.barriers(STAGES, 1), hopper.barriers(STAGES, 1)),
        (v_tiles, one_tiles, hopper.barriers(STAGES, 1), hopper.barriers(STAGES, 1)),
    )


@gluon.jit
def _load_jobs(
    rings: gl.tuple,
    lists: gl.tuple,
    sources: gl.tuple,
    queue: gl.tuple,
    units: gl.tensor,
    jobs: gl.tensor,
    PARTS: gl.constexpr,
) -> None:
    """Take jobs until none is left, and fill one warpgroup's rings for each. One warp does this."""
    _, q_tile, q_full, _ = rings[0]
    next_job_ptr, sizes_ptr = queue
    turn = 0
    step = 0
    job = gl.atomic_add(next_job_ptr, 1, sem="relaxed")
    while job < jobs:
        following = gl.atomic_add(next_job_ptr, 1, sem="relaxed")
        count = gl.load(lists.counts + job // PARTS)
        if gl.load(sizes_ptr + job % units) > 0:
            _hand_over(rings[0], turn, job)
            mbarrier.expect(q_full.index(0), ROWS * q_tile.shape[1])
            hopper.load(sources[0], [job * ROWS, 0], q_full.index(0), q_tile)
            turn += 1
            list_ptr = lists.units + (job // PARTS).to(gl.int64) * units
            for place in range(0, count, 2):
                _load_pair(rings, sources, step, job - job % units, _pair_at(list_ptr, place, count))
                step += 1
        job = following
    _hand_over(rings[0], turn, job)  # a number past the last job ends the warpgroup's loop
    mbarrier.arrive(q_full.index(0))


@gluon.jit
def _hand_over(ring: gl.tuple, turn: gl.tensor, job: gl.tensor) -> None:
    """Wait until the warpgroup has finished with its queries, and write the number of its next job."""
    job_number, _, _, empty = ring
    mbarrier.wait(empty.index(0), (turn & 1) ^ 1)
    job_number.store(gl.zeros((1,), gl.int32, gl.BlockedLayout([1], [32], [1], [0])) + job)
    hopper.barrier()


@gluon.jit
def _receive(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    """Wait for the next job's queries, and return its number."""
    job_number, _, full, _ = ring
    mbarrier.wait(full.index(0), turn & 1)
    return gl.max(job_number.load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _pair_at(list_ptr: gl.tensor, place: gl.tensor, count: gl.tensor) -> gl.tuple:
    """Return two units of a list. Beyond its end, the last is repeated."""
    return gl.load(list_ptr + gl.minimum(place, count - 1)), gl.load(list_ptr + gl.minimum(place + 1, count - 1))


@gluon.jit
def _load_pair(rings: gl.tuple, sources: gl.tuple, step: gl.tensor, first_unit: gl.tensor, pair: gl.tuple) -> None:
    """Start loading a step's two units. ``first_unit`` is their head's."""
    k_tiles, k_full, k_empty = rings[1]
    v_tiles, one_tiles, v_full, v_empty = rings[2]
    _, k, v, ones = sources
    DIM: gl.constexpr = k_tiles.shape[2]
    stage = hopper.claim(k_full, k_empty, step, 2 * ROWS * DIM)
    for half in gl.static_range(2):
        hopper.load(k, [(first_unit + pair[half]) * ROWS, 0], k_full.index(stage), k_tiles.index(2 * stage + half))
    hopper.claim(v_full, v_empty, step, 2 * ROWS * (DIM + SUM_COLUMNS))
    for half in gl.static_range(2):
        hopper.load(v, [(first_unit + pair[half]) * DIM, 0], v_full.index(stage), v_tiles.index(2 * stage + half))
        hopper.load(ones, [pair[half] * SUM_COLUMNS, 0], v_full.index(stage), one_tiles.index(2 * stage + half))


@gluon.jit
def _attend_jobs(
    rings: gl.tuple,
    lists: gl.tuple,
    scales: gl.tuple,
    target: gl.tuple,
    units: gl.tensor,
    jobs: gl.tensor,
    PARTS: gl.constexpr,
) -> None:
    """Attend for each job that one warpgroup is handed."""
    turn = 0
    step = 0
    job = _receive(rings[0], turn)
    while job < jobs:
        listed = (job // PARTS).to(gl.int64)
        total, mass, level, step = _sum_over_keys(rings, lists, scales, units, job, listed, step)
        out = hopper_softmax.output(total, mass, scales, job // units)
        if lists.tail is not None:
            out = _with_tail(out, lists, listed, mass, level)
        _store(out, target, job // units, job % units)
        turn += 1
        job = _receive(rings[0], turn)


@gluon.jit
def _sum_over_keys(
    rings: gl.tuple,
    lists: gl.tuple,
    scales: gl.tuple,
    units: gl.tensor,
    job: gl.tensor,
    listed: gl.tensor,
    step: gl.tensor,
) -> gl.tuple:
    """Return a job's weighted sum of values, its mass and its level, and the number of the rings' next step."""
    _, q_tile, _, q_empty = rings[0]
    k_tiles, k_full, k_empty = rings[1]
    v_tiles, one_tiles, v_full, v_empty = rings[2]
    q_scale_ptr, k_scale_ptr, _, _ = scales
    DIM: gl.constexpr = k_tiles.shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 32])
    PAIR_SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * ROWS, 32])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 32])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)

    k_pairs = k_tiles._reinterpret(k_tiles.dtype, [STAGES, 2 * ROWS, DIM], k_tiles.layout)
    count = gl.load(lists.counts + listed)
    list_ptr = lists.units + listed * units
    q_scale = gl.load(q_scale_ptr + job * ROWS + gl.arange(0, ROWS, BY_ROW))
    k_scale_ptr += job - job % units
    total = gl.zeros((ROWS, DIM), gl.float32, OUT)
    mass = gl.zeros((ROWS,), gl.float32, BY_ROW)
    top = gl.full((ROWS,), LOWEST, gl.float32, BY_ROW)
    level = top
    pair = _pair_at(list_ptr, 0, count)
    for place in range(0, count, 2):
        k_scales = gl.load(k_scale_ptr + pair[0]), gl.load(k_scale_ptr + pair[1])
        pair = _pair_at(list_ptr, place + 2, count)
        stage = hopper.filled(k_full, step)
        scores = warpgroup_mma_wait(0, [product(q_tile, k_pairs.index(stage), gl.int32, PAIR_SCORES)])
        mbarrier.arrive(k_empty.index(stage))

        left, right = gl.split(scores.reshape(ROWS, 2, ROWS).permute(0, 2, 1))
        left = relabel(left, SCORES)
        right = relabel(right, SCORES)
        left_scale = q_scale * k_scales[0]
        right_scale = q_scale * k_scales[1]
        left_best = gl.max(left, 1).to(gl.float32) * left_scale
        right_best = gl.max(right, 1).to(gl.float32) * right_scale
        top, level, factor = rescale(gl.maximum(left_best, right_best, tl.PropagateNan.ALL), top, level)
        shift = TOP_CODE - level
        left = to_weights(left, left_scale, shift, OUT)
        right = to_weights(right, right_scale, gl.where(place + 1 < count, shift, LOWEST), OUT)  # a repeat weighs 0

        hopper.filled(v_full, step)
        part = product(left, v_tiles.index(2 * stage), gl.float32, OUT)
        part = warpgroup_mma(right, v_tiles.index(2 * stage + 1).permute((1, 0)), part, is_async=True)
        sums = product(for_summing(left), one_tiles.index(2 * stage), gl.float32, SUMS)
        sums = warpgroup_mma(for_summing(right), one_tiles.index(2 * stage + 1).permute((1, 0)), sums, is_async=True)
        part, sums = warpgroup_mma_wait(0, [part, sums])
        mbarrier.arrive(v_empty.index(stage))
        total, mass = hopper_softmax.accumulate(total, mass, factor, part, sums)
        step += 1
    mbarrier.arrive(q_empty.index(0))
    return total, mass, level, step


@gluon.jit
def _with_tail(out: gl.tensor, lists: gl.tuple, listed: gl.tensor, mass: gl.tensor, level: gl.tensor) -> gl.tensor:
    """Mix in Sol-Attn's attention to the tiles that it pooled."""
    OUT: gl.constexpr = out.type.layout
    BY_OUT_ROW: gl.constexpr = gl.SliceLayout(1, OUT)
    DIM: gl.constexpr = out.shape[1]
    share = relabel(tail_share(mass / TOP_WEIGHT, level, gl.load(lists.tail_mass + listed)), BY_OUT_ROW)
    tail = gl.load(lists.tail + listed * DIM + gl.arange(0, DIM, gl.SliceLayout(0, OUT)))
    return out + share[:, None] * (tail[None, :] - out)


@gluon.jit
def _store(out: gl.tensor, target: gl.tuple, head: gl.tensor, unit: gl.tensor) -> None:
    """Store a job's rows. Padding repeats a real query, so it stores the same result again."""
    OUT: gl.constexpr = out.type.layout
    out_ptr, out_strides, rows_ptr, heads = target
    rows = gl.load(rows_ptr + unit * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, OUT)))
    channel = gl.arange(0, out.shape[1], gl.SliceLayout(0, OUT))
    out_ptr += row_offsets(out_strides, head, heads, rows)[:, None] + channel[None, :]
    gl.store(out_ptr, out.to(out_ptr.dtype.element_ty))
