"""The inputs on which each kernel is compared with its twin.

The quick cases have H3's widths, so a model reuses what they compile. The thorough ones add other dtypes, ragged
sizes and longer sequences. Cases call the launchers directly, because the dispatchers are waiting for the verdict.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.kernels import activations, attention8, exact_attention, gguf_blocks, matmul, requantize, rope, sparse, unpack
from h3q.kernels.activations import Encoding, Operand
from h3q.kernels.backend import Variant
from h3q.kernels.elementwise import Norm, Residual
from h3q.kernels.routing import Segment, sol_pattern, vsa_pattern
from h3q.kernels.triton import activations as activations_kernel
from h3q.kernels.triton import exact_attention as exact_attention_kernel
from h3q.kernels.triton import gguf_blocks as gguf_kernel
from h3q.kernels.triton import matmul as matmul_kernel
from h3q.kernels.triton import requantize as requantize_kernel
from h3q.kernels.triton import rope as rope_kernel
from h3q.kernels.triton import unpack as unpack_kernel

# On the cards that were tried, the row-wise kernels and INT8 products have their twins' bits. This leaves room for
# another vendor's exp or square root, whose last bit may flip a few roundings.
LAST_BIT = 1e-3
# Float sums in another order, rounded to BF16; or a few flipped 8-bit codes. Quantization itself costs 2% to 4%.
ROUNDING = 6e-3
_FP16_EXPONENT = 0x7C00


class Case(NamedTuple):
    """One input. ``kernel`` and ``twin`` each compute the result for it."""

    name: str
    kernel: Callable[[], Tensor]
    twin: Callable[[], Tensor]
    tolerance: float


class Random:
    """Seeded tensors that leave the caller's random state alone."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return values.to(self.device, dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype, device="cpu").to(self.device)

    def operand(self, rows: int, width: int, dtype: torch.dtype) -> Operand:
        if dtype == torch.int8:
            return Operand(self.integers(-128, 128, rows, width, dtype=dtype), self.normal(rows).abs() / 500)
        values = (self.normal(rows, width) * width**-0.25).to(dtype)
        return Operand(values, self.normal(rows).abs() if dtype.itemsize == 1 else None)

    def qkv(self, tokens: int, heads: int, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Return Q, K and V laid out as a block has them. Neighbouring tokens are alike, so routes are clear-cut."""
        shared = self.normal(ceil_div(tokens, 58), 3, heads, head_dim).repeat_interleave(58, 0)[:tokens]
        rows = self.normal(tokens, 3, heads, head_dim) + shared / 2
        q, k, v = rows.to(dtype)[None].permute(2, 0, 3, 1, 4)
        return q, k, v


def cases_for(operation: str, variant: Variant, device: torch.device, thorough: bool) -> Iterator[Case]:
    """Yield the quick cases of an operation, and then the thorough ones if they are asked for."""
    make, quick, extra = _CASES[operation]
    random = Random(device)
    for arguments in quick + extra if thorough else quick:
        if torch.float8_e4m3fn not in arguments or _has_fp8(device):
            yield make(random, variant, *arguments)


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)


def _dequantized(operand: Operand) -> Tensor:
    assert operand.scale is not None
    return operand.values.float() * operand.scale[:, None]


def _quantize(random: Random, variant: Variant, width: int, rotation: int, prologue: str, dtype: torch.dtype) -> Case:
    rows = 5
    swiglu = prologue == "SwiGLU"
    x = random.normal(rows, 2 * width if swiglu else width, dtype=dtype)
    encoding = Encoding(torch.int8, rotation)
    norm = None
    if prologue == "norm":
        entry = random.integers(0, 3, rows, dtype=torch.int32)
        norm = Norm(random.normal(3, width), random.normal(3, width, dtype=dtype), entry, 1e-5)

    def run(function: Callable[..., Operand]) -> Callable[[], Tensor]:
        return lambda: _dequantized(function(x, encoding, norm=norm, swiglu=swiglu))

    name = f"{width} columns of {dtype} after {prologue}"
    return Case(
        name, run(activations_kernel.quantize_activations), run(activations.quantize_activations_torch), LAST_BIT
    )


def _norm_rope(random: Random, variant: Variant, head_dim: int, pairs: int, dtype: torch.dtype) -> Case:
    qkv = random.normal(9, 3, 11, head_dim, dtype=dtype)
    angles = 9 * random.normal(9, pairs)
    q_weight, k_weight = random.normal(2, head_dim, dtype=dtype)
    settings = rope.NormRope(q_weight, k_weight, 1e-5, rope.Rotary(angles.cos(), angles.sin()))

    def run(function: Callable[[Tensor, rope.NormRope], None]) -> Callable[[], Tensor]:
        def updated_copy() -> Tensor:
            copy = qkv.clone()
            function(copy, settings)
            return copy

        return updated_copy

    return Case(f"heads of {head_dim} in {dtype}", run(rope_kernel.norm_rope_), run(rope.norm_rope_torch_), LAST_BIT)


def _matmul(random: Random, variant: Variant, m: int, n: int, k: int, epilogue: str, dtype: torch.dtype) -> Case:
    x = random.operand(m, k, dtype)
    w = random.operand(n, k, dtype)
    out_dtype = torch.float32 if dtype == torch.float32 else torch.bfloat16
    bias = random.normal(n, dtype=out_dtype) if epilogue == "bias" else None
    addend = random.normal(m, n, dtype=out_dtype) if epilogue == "addend" else None
    stream = random.normal(m, n, dtype=out_dtype)
    gate = random.normal(3, n, dtype=out_dtype)
    entry = random.integers(0, 3, m, dtype=torch.int32)

    def run(function: Callable[..., Tensor], **options: Variant) -> Tensor:
        residual = Residual(stream.clone(), gate, entry) if epilogue == "residual" else None
        swiglu = epilogue == "SwiGLU"
        return function(x, w, out_dtype, bias=bias, addend=addend, swiglu=swiglu, residual=residual, **options)

    return Case(
        f"{m}x{n}x{k} in {dtype} with {epilogue}",
        lambda: run(matmul_kernel.matmul, variant=variant),
        lambda: run(matmul.matmul_torch),
        LAST_BIT if dtype == torch.int8 else ROUNDING,
    )


def _exact_attention(random: Random, variant: Variant, tokens: int, head_dim: int, dtype: torch.dtype) -> Case:
    q, k, v = random.qkv(tokens, 2, head_dim, dtype)
    return Case(
        f"{tokens} tokens with heads of {head_dim} in {dtype}",
        lambda: exact_attention_kernel.attend(q, k, v),
        lambda: exact_attention.tiled_attention(q.float(), k, v),
        ROUNDING,
    )


def _int8_attention(random: Random, variant: Variant, tokens: int, head_dim: int, dtype: torch.dtype) -> Case:
    q, k, v = random.qkv(tokens, 2, head_dim, dtype)
    return Case(
        f"{tokens} tokens with heads of {head_dim} in {dtype}",
        lambda: attention8.int8_attention_kernel(q, k, v, torch.full_like(q, torch.nan), variant),
        lambda: attention8.int8_attention_torch(q, k, v, attention8.value_type_of(variant)),
        ROUNDING,
    )


def _sparse(
    random: Random,
    variant: Variant,
    router: str,
    tile: int,
    int8: bool,
    head_dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
) -> Case:
    q, k, v = random.qkv(580, 2, head_dim, dtype)
    segments = [Segment(range(70)), Segment(range(70, 130), (2, 5, 6)), Segment(range(130, 580), (5, 9, 10))]
    if router == "Sol-Attn":
        pattern = sol_pattern(segments, 0.3, random.device)
    else:
        pattern = vsa_pattern(segments, tile, 0.7, 0.5, random.device)

    def run(function: Callable[..., Tensor], *arguments: object) -> Tensor:
        out = torch.full_like(q, torch.nan)
        pooled = function(q, k, v, out, pattern, *arguments)
        return torch.cat((out.float(), pooled), dim=2)

    return Case(
        f"{router} on tiles of {tile}, with heads of {head_dim} in {dtype}",
        lambda: run(sparse.sparse_attention_kernel, variant, int8),
        lambda: run(sparse.sparse_attention_torch, attention8.value_type_of(variant) if int8 else None),
        ROUNDING,
    )


def _packed(random: Random, bits: int, run: int, columns: int) -> unpack.Packed:
    rows = 5
    codes = random.integers(0, 256, rows, ceil_div(columns * bits, 8), dtype=torch.uint8)
    scale = 30 * random.normal(rows, ceil_div(columns, run))
    return unpack.Packed(codes, random.normal(2**bits), scale, run, columns)


def _unpack(random: Random, variant: Variant, bits: int, run: int, columns: int, dtype: torch.dtype) -> Case:
    packed = _packed(random, bits, run, columns)
    return Case(
        f"{bits}-bit codes to {dtype}",
        lambda: unpack_kernel.unpack(packed, dtype),
        lambda: unpack.unpack_torch(packed, dtype),
        0,
    )


def _gguf_weight(random: Random, name: str, columns: int) -> gguf_blocks.GgufBlocks:
    """Return random blocks. Every word is made a finite FP16 number, since some of them are scales."""
    import gguf

    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    words = random.integers(-(2**15), 2**15, 5, columns // block_values, block_bytes // 2, dtype=torch.int16)
    not_finite = (words & _FP16_EXPONENT) == _FP16_EXPONENT
    return gguf_blocks.GgufBlocks(torch.where(not_finite, words ^ 0x4000, words).view(torch.uint8), name)


def _unpack_gguf(random: Random, variant: Variant, name: str) -> Case:
    weight = _gguf_weight(random, name, 1024)
    return Case(name, lambda: gguf_kernel.unpack_gguf(weight), lambda: gguf_blocks.unpack_gguf_torch(weight), 0)


def _requantize(random: Random, variant: Variant, bits: int, run: int, columns: int) -> Case:
    packed = _packed(random, bits, run, columns)._replace(even_is_high=bits == 4)
    return _requantize_case(f"{bits}-bit codes", packed)


def _requantize_gguf(random: Random, variant: Variant, name: str, columns: int) -> Case:
    return _requantize_case(name, _gguf_weight(random, name, columns))


def _requantize_case(name: str, source: requantize.Source) -> Case:
    return Case(
        f"{source.columns} columns of {name}",
        lambda: _dequantized(requantize_kernel.to_rotated_int8(source, 256)),
        lambda: _dequantized(requantize.to_rotated_int8_torch(source, 256)),
        LAST_BIT,
    )


_BF16, _FP16, _FP32, _INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
_Arguments = list[tuple[object, ...]]

# For each operation: the function that makes a case, its quick arguments, and its further thorough ones.
_CASES: dict[str, tuple[Callable[..., Case], _Arguments, _Arguments]] = {
    "quantize": (
        _quantize,
        [(5376, 256, "norm", _BF16), (14336, 256, "nothing", _BF16)],
        [(14336, 256, "SwiGLU", _BF16), (2688, 64, "norm", _FP16), (77, 1, "nothing", _FP32)],
    ),
    "norm_rope": (_norm_rope, [(128, 48, _BF16)], [(64, 24, _FP16), (128, 48, _FP32)]),
    "matmul": (
        _matmul,
        [(130, 384, 1024, "SwiGLU", _INT8), (130, 384, 1024, "residual", _INT8), (130, 384, 1024, "bias", _BF16)],
        [
            (4500, 5376, 7168, "residual", _INT8),
            (300, 144, 77, "bias", _INT8),
            (300, 384, 1024, "addend", _INT8),
            (300, 384, 1024, "SwiGLU", _FP16),
            (300, 96, 1024, "bias", _FP32),
            (300, 384, 1024, "nothing", torch.float8_e4m3fn),
        ],
    ),
    "exact_attention": (_exact_attention, [(700, 128, _BF16)], [(9000, 128, _BF16), (257, 64, _FP16)]),
    "int8_attention": (
        _int8_attention,
        [(700, 128, _BF16)],
        [(9000, 128, _BF16), (100, 128, _BF16), (257, 64, _FP16)],
    ),
    "sparse_attention": (
        _sparse,
        [("VSA", 64, False), ("Sol-Attn", 64, False)],
        [("VSA", 128, False), ("Sol-Attn", 64, False, 64, _FP16)],
    ),
    "sparse_int8_attention": (
        _sparse,
        [("VSA", 64, True), ("Sol-Attn", 64, True)],
        [("VSA", 128, True), ("Sol-Attn", 64, True, 64, _FP16)],
    ),
    "unpack": (
        _unpack,
        [(4, 16, 5376, _BF16), (4, 16, 5376, _INT8)],
        [(6, 32, 2176, _INT8), (8, 32, 77, _BF16), (8, 300, 300, _FP32)],
    ),
    # Each GGUF type has code of its own, so the quick check covers them all; the two operations share that code.
    "unpack_gguf": (_unpack_gguf, [(name,) for name in gguf_blocks.BLOCK_VALUES], []),
    "requantize": (_requantize, [(4, 16, 5376), (8, 5376, 5376)], [(4, 16, 14336), (8, 32, 7168)]),
    "requantize_gguf": (
        _requantize_gguf,
        [("Q4_K", 5376)],
        [("Q6_K", 14336), *((name, 7168) for name in gguf_blocks.BLOCK_VALUES)],
    ),
}
