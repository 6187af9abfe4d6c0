"""What the Gluon kernels for ``mma.sync`` share. RTX cards have no other matrix instruction."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

COPY_BYTES = gl.constexpr(16)  # that a thread copies at once
copy_async = async_copy.async_copy_global_to_shared


@gluon.constexpr_function
def sums_layout(row_warps: int, column_warps: int) -> gl.NVMMADistributedLayout:
    """Return the layout of a product's sums, shared among a grid of warps."""
    return gl.NVMMADistributedLayout([2, 0], [row_warps, column_warps], [16, 8])


@gluon.constexpr_function
def operand_layout(index: int, sums: gl.NVMMADistributedLayout) -> gl.DotOperandLayout:
    """Return the layout of a product's first or second INT8 operand, in which a register holds four neighbours."""
    return gl.DotOperandLayout(index, sums, 4)


@gluon.constexpr_function
def shared_layout(row_bytes: int) -> gl.SwizzledSharedLayout:
    """Return a layout for rows of 32 to 128 bytes in shared memory that ``ldmatrix`` reads without bank conflicts."""
    return gl.SwizzledSharedLayout(16, 128 // row_bytes, row_bytes // 16, [1, 0])


@gluon.constexpr_function
def copy_layout(row_bytes: int, warps: int) -> gl.BlockedLayout:
    """Return the layout in which neighbouring threads copy neighbouring bytes."""
    threads_per_row = row_bytes // COPY_BYTES.value
    return gl.BlockedLayout([1, COPY_BYTES.value], [32 // threads_per_row, threads_per_row], [warps, 1], [1, 0])


@gluon.jit
def row_numbers(COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return 0 to ``COUNT - 1``, laid out as a matrix's rows are."""
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def column_numbers(COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return 0 to ``COUNT - 1``, laid out as a matrix's columns are."""
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))
