"""Device functions that repeat ``kernels.elementwise`` and ``kernels.rotation`` operation for operation."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

# 1.5 * 2**23. FP32 numbers near it are one apart, so adding it rounds to an integer and leaves that in the low bits.
ROUNDING_BIAS = tl.constexpr(12582912.0)


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return 1 / rms of each row of FP32 ``[rows, padded width]``. Sums of two are the same in any register layout."""
    total = x * x
    for _ in tl.static_range(16):
        if total.shape[1] > 1:
            total = tl.sum(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)), 2)
    return tl.div_rn(1.0, tl.sqrt_rn(total * (1 / WIDTH) + eps))


@triton.jit
def swiglu(gate: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Return ``silu(gate) * value``, rounding each as the twin does."""
    g = gate.to(tl.float32)
    divisor = 1 + libdevice.exp(-g)
    if gate.dtype == tl.float32:
        silu = tl.div_rn(g, divisor)
    else:
        # One Newton step makes the quotient right to 16 bits, without the branches of IEEE division.
        inverse = 1 / divisor
        silu = g * inverse
        remainder = tl.fma(-divisor, silu, g)
        silu = tl.where(tl.abs(remainder) > 0, tl.fma(remainder, inverse, silu), silu)
    return (silu.to(gate.dtype).to(tl.float32) * value.to(tl.float32)).to(gate.dtype)


@triton.jit
def butterflies(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Apply one radix-4 pass of the rotation, unscaled, to a flat tensor. Fast where a thread holds all four values."""
    SIZE: tl.constexpr = x.numel
    even, odd = tl.split(tl.permute(tl.reshape(x, (SIZE // (4 * STRIDE), 2, 2, STRIDE)), (0, 3, 1, 2)))
    a, c = tl.split(even + odd)
    b, d = tl.split(even - odd)
    x = tl.join(tl.join(a + d, c + b), tl.join(a - d, c - b))
    return tl.reshape(tl.permute(x, (0, 2, 3, 1)), (SIZE,))


@triton.jit
def butterflies_across_lanes(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Apply that pass to values in four threads. It leaves the second and third of each four results swapped."""
    SIZE: tl.constexpr = x.numel
    x = tl.reshape(x, (SIZE // (4 * STRIDE), 2, 2, STRIDE))
    high, low = tl.arange(0, 2)[None, :, None, None], tl.arange(0, 2)[None, None, :, None]
    # Products with 1 and -1 are exact, so these are the same sums: first a, b, -d, c, then a + d, c + b, a - d, c - b.
    x = tl.fma(x, tl.where(low == high, 1.0, -1.0), _partner(x, 2))
    x = tl.fma(_partner(x, 1), tl.where(low == high, -1.0, 1.0), x)
    return tl.reshape(x, (SIZE,))


@triton.jit
def _partner(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Swap along an axis of two, which compiles to one shuffle and keeps the layout."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits ^ tl.xor_sum(bits, axis, keep_dims=True)).to(tl.float32, bitcast=True)


@triton.jit
def largest(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Return the largest magnitude along an axis, or NaN if there is one."""
    return tl.reduce(tl.abs(x), axis, _maximum)


@triton.jit
def _maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divide by a shared divisor as IEEE does, in three instructions a value: a product, then a correction."""
    inverse = tl.div_rn(1.0, divisor)
    quotient = x * inverse
    return tl.fma(tl.fma(quotient, -divisor, x), inverse, quotient)


@triton.jit
def round_to_int8(x: tl.tensor) -> tl.tensor:
    """Round to INT8, ties to even, at four times the rate of a conversion."""
    return (x + ROUNDING_BIAS).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def to_codes(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to INT8 or FP8."""
    return round_to_int8(x) if tl.int8 == DTYPE else x.to(DTYPE)
