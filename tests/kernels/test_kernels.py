"""Each Triton kernel against its twin: on a GPU, and otherwise in Triton's interpreter."""

import os
from itertools import product

import gguf
import pytest
import torch

import h3q
from h3q.arithmetic import ceil_div
from h3q.kernels import selftest, trust
from h3q.kernels.activations import Encoding, Operand, quantize_activations, quantize_activations_torch
from h3q.kernels.attention8 import int8_attention, int8_attention_torch, value_type_of
from h3q.kernels.backend import OPERATIONS, backend_for, kernel_for
from h3q.kernels.elementwise import Norm, Residual
from h3q.kernels.gguf_blocks import BLOCK_VALUES, GgufBlocks, unpack_gguf
from h3q.kernels.matmul import matmul, matmul_torch
from h3q.kernels.requantize import to_rotated_int8, to_rotated_int8_torch
from h3q.kernels.rope import NormRope, Rotary, norm_rope_, norm_rope_torch_
from h3q.kernels.routing import Segment, sol_pattern, vsa_pattern
from h3q.kernels.sparse import sparse_attention, sparse_attention_torch
from h3q.kernels.unpack import Packed, unpack, unpack_torch
from support.attention_cases import exact
from support.convrot import outlier_heavy
from support.measures import FLOAT_TYPES, error
from support.offline_gpu import interpreting

pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


pytestmark = [] if INTERPRETED else [pytest.mark.gpu]  # test_interpreter.py runs this file where there is no GPU


@pytest.fixture(params=["auto"] if INTERPRETED else ["auto", "portable", "plain"])
def kernels(request, monkeypatch):
    """Make the default device one that runs kernels: its fastest, an RTX card's, or plain Triton alone."""
    monkeypatch.setenv("H3Q_KERNELS", "auto" if request.param == "auto" else "portable")
    if INTERPRETED:
        with interpreting():
            yield
        return
    # No kernel may be passed over here for failing its first check.
    monkeypatch.setattr(trust, "is_trusted", lambda _, variant, device: request.param != "plain" or variant == "plain")
    backend_for.cache_clear()
    with torch.device("cuda"):
        assert backend_for(torch.empty(0).device).triton
        yield
    backend_for.cache_clear()


one_path = pytest.mark.parametrize("kernels", ["auto"], indirect=True)


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert (a is None and b is None) or (a.dtype == b.dtype and torch.equal(a.float(), b.float()))


def random_norm(rows, width, dtype):
    table = torch.randn(3, 6, width).to(dtype)
    return Norm.modulated(torch.randn(width), table[:, 0], table[:, 1], torch.randint(3, (rows,)).int(), 1e-5)


@one_path
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("width", "rotation"), [(5376, 256), (14336, 256), (2688, 64), (48, 16), (12, 4), (77, 1), (8192, 4096)]
)
@pytest.mark.parametrize("prologue", ["plain", "norm", "swiglu"])
def test_quantize_activations(kernels, dtype, width, rotation, prologue):
    rows = 3 if INTERPRETED else 67
    x = outlier_heavy(rows, (2 if prologue == "swiglu" else 1) * width, None).div(1000).to(dtype)
    x[1] = 0
    options = {"norm": random_norm(rows, width, dtype)} if prologue == "norm" else {"swiglu": prologue == "swiglu"}
    encoding = Encoding(torch.int8, rotation)
    actual = quantize_activations(x, encoding, **options)
    expected = quantize_activations_torch(x, encoding, **options)
    if INTERPRETED and (prologue, dtype) == ("swiglu", torch.float32):  # a CPU's F.silu has an exp of its own
        assert error(actual.values * actual.scale[:, None], expected.values * expected.scale[:, None]) < 1e-3
    else:
        assert_same(actual, expected)


@one_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [64, 5376])
def test_norm_alone(kernels, dtype, width):
    x = outlier_heavy(5, width, None).to(dtype)
    norm = random_norm(5, width, dtype)
    assert_same(quantize_activations(x, None, norm=norm), quantize_activations_torch(x, None, norm=norm))


@one_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_silu_on_every_value(kernels, dtype):
    gate = torch.arange(65536).to(torch.int16).view(dtype).view(16, 4096)
    x = torch.cat((gate, torch.ones_like(gate)), dim=1)
    expected = torch.nn.functional.silu(gate)
    torch.testing.assert_close(
        quantize_activations(x, None, swiglu=True).values, expected, rtol=0, atol=0, equal_nan=True
    )


@one_path
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_value_reaches_its_rows_scale(kernels, poison):
    x = torch.randn(3, 512).bfloat16()
    x[1, 300] = poison
    assert quantize_activations(x, Encoding(torch.int8, 256)).scale.isfinite().tolist() == [True, False, True]


@one_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("heads", "head_dim", "pairs"), [(11, 128, 48), (1, 64, 24), (2, 24, 9)])
def test_norm_rope(kernels, dtype, heads, head_dim, pairs):
    qkv = torch.randn(9, 3, heads, head_dim).to(dtype)
    angles = 9 * torch.randn(9, pairs)
    settings = NormRope(*torch.randn(2, head_dim).to(dtype), 1e-5, Rotary(angles.cos(), angles.sin()))
    expected = qkv.clone()
    norm_rope_torch_(expected, settings)
    norm_rope_(qkv, settings)
    assert torch.equal(qkv, expected)


# The interpreter is slow, so it gets the smaller shapes, and `test_matmul_past_one_band_of_rows`.
MATMUL_SHAPES = [(1, 6, 24), (130, 144, 77)]
if not INTERPRETED:
    MATMUL_SHAPES += [(130, 320, 384), (2200, 144, 77), (300, 768, 128)]


def random_operand(kind, *shape):
    if kind == torch.int8:
        return Operand(torch.randint(-128, 128, shape, dtype=kind), torch.rand(shape[:-1]) / 500)
    return Operand((torch.randn(shape) * shape[-1] ** -0.25).to(kind))


@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"),
    [
        (torch.int8, torch.bfloat16, 0),
        (torch.int8, torch.float32, 0),
        (torch.bfloat16, torch.bfloat16, 3e-3),
        (torch.float32, torch.float32, 1e-6),
    ],
)
@pytest.mark.parametrize(("m", "n", "k"), MATMUL_SHAPES)
@pytest.mark.parametrize(
    "epilogue", ["bias", "swiglu", "residual", "heads", "swiglu and addend", "residual and addend"]
)
def test_matmul(kernels, kind, dtype, tolerance, m, n, k, epilogue):
    x = random_operand(kind, m, k)
    w = random_operand(kind, n, k)
    if epilogue == "heads":
        w = Operand(*(part if part is None else part[:, 1:3] for part in random_operand(kind, 3, 4, n // 2, k)))
    stream = torch.randn(m, n).to(dtype)
    gate = torch.randn(3, 6, n).to(dtype)[:, 2]
    index = torch.randint(3, (m,))
    bias = torch.randn(n).to(dtype) if epilogue == "bias" else None
    addend = torch.randn(m, n).to(dtype) if "addend" in epilogue else None

    def run(function):
        residual = Residual(stream.clone(), gate, index.int()) if "residual" in epilogue else None
        return function(x, w, dtype, bias=bias, addend=addend, swiglu="swiglu" in epilogue, residual=residual)

    actual = run(matmul)
    expected = run(matmul_torch)
    assert actual.shape == expected.shape
    assert error(actual, expected) <= tolerance


def test_matmul_past_one_band_of_rows(kernels):
    x = random_operand(torch.int8, 2200, 128)
    w = random_operand(torch.int8, 320, 128)
    assert torch.equal(matmul(x, w, torch.bfloat16), matmul_torch(x, w, torch.bfloat16))


@pytest.mark.parametrize(("m", "n", "k"), [(3, 8, 32), (130, 320, 512 if INTERPRETED else 5376)])
def test_fp8(kernels, m, n, k):
    if not INTERPRETED and not backend_for(torch.empty(0).device).fp8:
        pytest.skip("needs FP8 tensor cores")
    encoding = Encoding(torch.float8_e4m3fn)
    dense = outlier_heavy(m, k, None).bfloat16()
    x = quantize_activations(dense, encoding)
    w = quantize_activations(torch.randn(n, k), encoding)
    assert_same(x, quantize_activations_torch(dense, encoding))
    # FP8 tensor cores keep about 14 bits while they add.
    assert error(matmul(x, w, torch.float32), matmul_torch(x, w, torch.float32)) < 5e-3


@one_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize(("bits", "run", "k"), [(4, 16, 5376), (4, 16, 77), (6, 32, 2176), (8, 32, 77), (8, 300, 300)])
def test_unpack(kernels, dtype, bits, run, k):
    codes = torch.randint(256, (5, ceil_div(k * bits, 8)), dtype=torch.uint8)
    scale = 90 * torch.rand(ceil_div(k, run), 5).T
    packed = Packed(codes, torch.randn(2**bits), scale, run, k, k == 77, torch.rand(k) if k == 77 else None)
    assert torch.equal(unpack(packed, dtype), unpack_torch(packed, dtype))


@one_path
@pytest.mark.parametrize(
    ("bits", "run", "k", "rotation", "smoothed"),
    [
        (4, 16, 5376, 256, False),
        (4, 16, 320, 64, True),
        (8, 32, 14336, 256, False),
        (8, 48, 48, 16, False),
        (8, 32, 76, 4, False),  # these two are unpacked first
        (6, 32, 256, 256, False),
    ],
)
def test_requantize(kernels, bits, run, k, rotation, smoothed):
    codes = torch.randint(256, (3, ceil_div(k * bits, 8)), dtype=torch.uint8)
    scale = torch.rand(ceil_div(k, run), 3).T
    packed = Packed(codes, torch.randn(2**bits), scale, run, k, k == 5376, torch.rand(k) if smoothed else None)
    assert_same(to_rotated_int8(packed, rotation), to_rotated_int8_torch(packed, rotation))


@one_path
@pytest.mark.parametrize("name", BLOCK_VALUES)
def test_gguf_types(kernels, name):
    kind = gguf.GGMLQuantizationType[name]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    finite_words = torch.randn(3, 1280 // block_values, block_bytes // 2).half()
    weight = GgufBlocks(finite_words.view(torch.uint8), name)
    expected = gguf.dequantize(weight.blocks.flatten(1).cpu().numpy(), kind)
    assert torch.equal(unpack_gguf(weight).cpu(), torch.from_numpy(expected))
    assert_same(to_rotated_int8(weight, 256), to_rotated_int8_torch(weight, 256))


@pytest.mark.parametrize(
    ("dtype", "batch", "heads", "queries", "keys", "head_dim"),
    [
        (torch.bfloat16, 2, 3, 200, 700, 128),
        (torch.bfloat16, 1, 1, 1, 1, 128),
        (torch.bfloat16, 1, 1, 64, 129 if INTERPRETED else 4500, 128),
        (torch.bfloat16, 1, 2, 130, 128, 128),
        (torch.float32, 1, 2, 193, 300, 128),
        (torch.float16, 1, 2, 70, 257, 64),
    ],
)
def test_int8_attention(kernels, dtype, batch, heads, queries, keys, head_dim):
    q = torch.randn(batch, heads, queries, head_dim).to(dtype)
    k, v = (
        (torch.randn(2, batch, keys, heads, head_dim) + torch.randn(2, 1, 1, heads, head_dim)).to(dtype).transpose(2, 3)
    )
    value_type = value_type_of(kernel_for("int8_attention", q.device))
    expected = int8_attention_torch(q.float(), k.float(), v.float(), value_type)
    actual = int8_attention(q, k, v, torch.full(q.shape, torch.nan))
    # A last bit in a scale flips a few codes. Quantization itself costs five to ten times this.
    assert (actual - expected).norm() <= 4e-3 * (expected - v.float().mean(2, keepdim=True)).norm() + 1e-5


SEGMENTS = [Segment(range(70)), Segment(range(70, 130), (2, 5, 6)), Segment(range(130, 580), (5, 9, 10))]
SPARSE_CASES = [("int8", "vsa 128"), ("int8", "sol"), ("bfloat16", "vsa 64"), ("float32", "sol")]
if not INTERPRETED:
    SPARSE_CASES = list(product(["int8", "bfloat16", "float32"], ["vsa 64", "vsa 128", "sol"]))


@pytest.mark.parametrize(("kind", "router"), SPARSE_CASES)
def test_sparse_attention(kernels, router, kind):
    dtype = torch.float32 if kind == "float32" else torch.bfloat16
    device = torch.empty(0).device
    batch, heads = (1, 1) if INTERPRETED else (2, 9)
    rows = torch.randn(3, batch, 580, heads, 128) + torch.randn(3, 1, 1, heads, 128) / 2
    q, k, v = (rows + torch.randn(3, 1, 10, heads, 128).repeat_interleave(58, 2) / 2).to(dtype).transpose(2, 3)
    is_sol = router == "sol"
    slots = 64 if "64" in router else 128
    pattern = sol_pattern(SEGMENTS, 0.3, device) if is_sol else vsa_pattern(SEGMENTS, slots, 0.7, 0.5, device)
    actual, expected = torch.full((2, *q.shape), torch.nan)
    value_type = value_type_of(kernel_for("sparse_int8_attention", device)) if kind == "int8" else None
    pooled = sparse_attention(q, k, v, actual, pattern, int8=kind == "int8")
    assert error(pooled, sparse_attention_torch(q, k, v, expected, pattern, value_type)) < 1e-5
    mean = v.float().mean(2, keepdim=True)
    assert error(actual - mean, expected - mean) < (1e-5 if kind == "float32" else 4e-3)


def test_equal_scores_keep_the_earliest_tiles(kernels):
    q, k, v = torch.randn(3, 1, 1, 512, 64)
    pattern = vsa_pattern([Segment(range(512), (32, 4, 4))], 64, 0.75, 0, q.device)
    sparse_attention(torch.zeros_like(q), k, v, q, pattern, int8=False)
    assert error(q, v[:, :, :128].mean(2, keepdim=True).expand_as(q)) < 1e-5


@pytest.mark.parametrize("kernels", ["auto"] if INTERPRETED else ["portable", "plain"], indirect=True)
@pytest.mark.parametrize("kind", ["int8", "sol-int8"])
def test_huge_scores_still_pick_their_best_key(kernels, kind):
    """With INT8 weights, even where one unit of an integer score is worth hundreds of bits."""
    k, v = torch.randn(2, 1, 1, 256, 128)
    assert error(h3q.attention(3000 * k, 3000 * k, v, kind=kind, sol_tau=-1e4), v) < 0.04


@pytest.mark.parametrize("part", range(3))
def test_int8_attention_passes_a_nan_on(kernels, part):
    qkv = torch.randn(3, 1, 1, 600, 128).bfloat16()
    qkv[part, 0, 0, 301, 5] = torch.nan
    assert h3q.attention(*qkv, kind="int8")[0, 0, 301].isnan().any()


@one_path
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.bfloat16, 128), (torch.float16, 64)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (130, 128), (200, 333)])
def test_exact_attention(kernels, dtype, head_dim, queries, keys):
    from h3q.kernels.triton.exact_attention import attend

    q = torch.randn(2, 3, queries, head_dim).to(dtype)
    k, v = torch.randn(2, 2, keys, 3, head_dim).to(dtype).transpose(2, 3)
    whole = attend(q, k, v)
    assert error(whole, exact(q, k, v)) < 4e-3
    assert torch.equal(attend(*(x[:, 1:2].contiguous() for x in (q, k, v))), whole[:, 1:2])


@one_path
@pytest.mark.parametrize("operation", [name for name in OPERATIONS if not (INTERPRETED and "attention" in name)])
def test_right_kernels_pass_their_own_check(kernels, operation):
    device = torch.empty(0).device
    for variant in ["plain"] if INTERPRETED else backend_for(device).variants(operation):
        result = selftest.check_kernel(operation, variant, device, thorough=not INTERPRETED)
        assert result.passed, result.describe()
        assert result.cases > 0
