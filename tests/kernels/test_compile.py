"""The kernels, compiled for each GPU generation without a GPU, and what their machine code must look like."""

import dataclasses
import importlib
import pkgutil
import re
from unittest import mock

import pytest
import torch

import h3q
from h3q.checkpoint import synthetic
from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.io.stored import torch_dtype
from h3q.kernels import attention8
from h3q.kernels.activations import Encoding, Operand, quantize_activations
from h3q.kernels.backend import kernel_for
from h3q.kernels.elementwise import Norm, Residual
from h3q.kernels.gguf_blocks import BLOCK_VALUES, GgufBlocks, unpack_gguf
from h3q.kernels.matmul import matmul
from h3q.kernels.requantize import to_rotated_int8
from h3q.kernels.rope import NormRope, Rotary, norm_rope_
from h3q.kernels.routing import UNIT, Segment, sol_pattern
from h3q.kernels.sparse import sparse_attention_kernel, sparse_launcher_of
from h3q.kernels.tiles import consecutive_tiles
from h3q.kernels.unpack import Packed, unpack
from h3q.loading.dit_loader import DitLoader
from h3q.models.dit.execution import ExecutionConfig
from support.inputs import packed_inputs, predict
from support.offline_gpu import compiling, inner_loop, listing_compilations, registers_of

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="swaps Triton's driver, which a GPU's tests need"),
]

SHARED_KB = {86: 99, 89: 99, 90: 227, 120: 99, "gfx1100": 64, "gfx1201": 64, "gfx942": 64}
RTX = (86, 89, 120)
AMD_INT8_PRODUCT = {"gfx1100": "v_wmma_i32", "gfx1201": "v_wmma_i32", "gfx942": "v_mfma_i32"}
REGISTERS = 65536  # in a multiprocessor
CPU = torch.device("cpu")
# Only the kernels with a matrix product differ between a vendor's generations, or come near a limit on shared memory.
# Compiling is slow, so the rest are compiled once for each vendor and width of warp.
PRODUCTS = "matmul|attention|rotate|scores"


def real_width_model(quantize, **execution):
    """Return a one-block model whose weights are never written or read, so they take no memory."""
    arch = dataclasses.replace(
        Architecture(), num_layers=1, token_refiner_num_layers=1, adaln_curve_grid=1025, time_embed_dim=8
    )

    def blank(self, device="cpu"):
        return torch.empty(self.shape, dtype=torch_dtype(self.dtype))

    def blank_layer(path, layer, weight, fmt):
        slots = fmt.written(*weight.shape).items()
        return {name: torch.empty(slot.shapes[0], dtype=torch_dtype(slot.dtypes[0])) for name, slot in slots}

    with (
        mock.patch.object(synthetic._Random, "load", blank),
        mock.patch("h3q.models.layer_spec.encode_weight", blank_layer),
    ):
        return DitLoader.plan(synthetic.random_checkpoint(arch), quantize=quantize).transformer(
            CPU, ExecutionConfig(**execution)
        )


def launched_kernel_names():
    package = importlib.import_module("h3q.kernels.triton")
    modules = (importlib.import_module(f"{package.__name__}.{m.name}") for m in pkgutil.iter_modules(package.__path__))
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}


def multiply_int8():
    x = torch.empty(32, 5376).bfloat16()
    entry = torch.zeros(32).int()
    codes = quantize_activations(x, Encoding(torch.int8, 256), norm=Norm(x.float(), x, entry, 1e-5))
    weight = Operand(torch.empty(5376, 5376, dtype=torch.int8), torch.empty(5376))
    matmul(codes, weight, x.dtype, swiglu=True)
    matmul(codes, weight, x.dtype, residual=Residual(x, x, entry))


def launch_each_kernel():
    """Launch every kernel at least once, at H3's head size."""
    from h3q.kernels.triton import exact_attention
    from h3q.kernels.triton.launch import probe

    probe(CPU)
    multiply_int8()
    x = torch.empty(32, 256).bfloat16()
    matmul(Operand(x), Operand(x), x.dtype)
    matmul(Operand(x.float()), Operand(x.float()), torch.float32)
    norm_rope_(torch.empty(4, 3, 8, 128).bfloat16(), NormRope(x[0], x[0], 1e-5, Rotary(*torch.empty(2, 4, 48))))
    qkv = torch.empty(3, 1, 2, 200, 128).bfloat16()
    exact_attention.attend(*qkv)
    for kind in ("int8", "sol", "sol-int8"):
        h3q.attention(*qkv, kind=kind)
    sparse_attention_kernel(*qkv, qkv[0], sol_pattern([Segment(range(200))], 1, CPU), "plain", int8=False)
    packed = Packed(torch.empty(4, 512, dtype=torch.uint8), torch.empty(16), torch.empty(4, 64), 16, 1024)
    unpack(packed, x.dtype)
    to_rotated_int8(packed, 256)
    blocks = GgufBlocks(torch.empty(4, 4, 144, dtype=torch.uint8), "Q4_K")
    unpack_gguf(blocks)
    to_rotated_int8(blocks, 256)


def assert_fit(kernels, architecture):
    for kernel in kernels.values():
        assert kernel.metadata.shared <= SHARED_KB[architecture] * 1024, kernel.name
        ptx = kernel.asm.get("ptx", "")
        if "mma." in ptx and kernel.name not in ("_rotate_kernel", "_scores_kernel"):
            load = "cp.async.bulk.tensor" if "hopper" in kernel.name else "cp.async.cg"
            assert load in ptx, f"{kernel.name} isn't pipelined"


def attend_on_blank_tiles(kind):
    """Launch attention's loop alone: "dense" or "sparse" in 8 bits, or "bf16", which is sparse."""
    from h3q.kernels.triton.attention8_inputs import Inputs, Scales
    from h3q.kernels.triton.routing import Lists

    tiles = consecutive_tiles(range(256), attention8.KEY_TILE if kind == "dense" else UNIT, CPU)
    out = torch.empty(1, 2, 256, 128).bfloat16()
    floats = torch.empty(2, 256)
    counts = torch.empty(2, 4).int()
    lists = None if kind == "dense" else Lists(counts, counts, floats, floats)
    variant = kernel_for("sparse_attention" if kind == "bf16" else "int8_attention", CPU)
    if kind == "bf16":
        inputs = Inputs(out, out[0], out[0], tiles, tiles, k_centre=floats)
    else:
        codes = out[0].to(torch.int8)
        values = codes.view(2, len(tiles.sizes), 128, -1).view(attention8.value_type_of(variant))
        inputs = Inputs(codes, codes, values, tiles, tiles, Scales(floats, floats, floats, floats))
    if lists:
        sparse_launcher_of(variant, inputs.k.dtype)(inputs, out, lists)
    else:
        attention8.launcher_of(variant)(inputs, out)


@pytest.mark.parametrize(
    ("architecture", "unused", "only"),
    [
        (89, ("_hopper",), ""),
        pytest.param(90, ("_mma",), PRODUCTS, marks=pytest.mark.exhaustive),
        pytest.param("gfx942", ("_hopper", "_mma"), "", marks=pytest.mark.exhaustive),
    ],
    ids=["89", "90", "gfx942"],
)
def test_every_kernel_compiles_for_each_path(architecture, unused, only):
    with compiling(architecture, only) as kernels:
        launch_each_kernel()
    expected = {name for name in launched_kernel_names() if re.search(only, name) and not name.startswith(unused)}
    assert {kernel.name for kernel in kernels.values()} == expected
    assert_fit(kernels, architecture)


@pytest.mark.parametrize("architecture", SHARED_KB)
def test_the_int8_kernels_fit_each_generation(architecture):
    with compiling(architecture, "" if architecture in ("gfx1100", "gfx942") else PRODUCTS) as kernels:
        multiply_int8()
        if architecture == 86:  # the passes before the loop are those of sm_89
            attend_on_blank_tiles("dense")
        else:
            h3q.attention(*torch.empty(3, 1, 2, 200, 128).bfloat16(), kind="int8")
        attend_on_blank_tiles("sparse")
        if architecture == 90:
            attend_on_blank_tiles("bf16")
    assert_fit(kernels, architecture)
    if architecture in AMD_INT8_PRODUCT:
        products = [kernel for kernel in kernels.values() if kernel.name in ("_matmul_kernel", "_attention8_kernel")]
        assert [AMD_INT8_PRODUCT[architecture] in kernel.asm["amdgcn"] for kernel in products] == [True] * 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", [89, 90])
def test_rarer_dtypes_fit(architecture):
    """On the least shared memory, and on Hopper's own kernels."""
    with compiling(architecture, PRODUCTS) as kernels:
        codes = quantize_activations(torch.empty(32, 256).bfloat16(), Encoding(torch.float8_e4m3fn))
        matmul(codes, codes, torch.bfloat16)
        qkv = torch.empty(3, 1, 2, 200, 128)
        h3q.attention(*qkv[..., :64].half(), kind="int8")
        if architecture == 89:
            h3q.attention(*qkv, kind="sol")
            h3q.attention(*qkv, kind="int8")
    assert_fit(kernels, architecture)


def test_compiling_side_by_side_loads_each_kind_of_kernel_and_launches_none():
    from triton.runtime import JITFunction, driver

    from h3q.kernels.triton.launch import compiling_side_by_side

    real_run = JITFunction.run
    with compiling(89), mock.patch.object(JITFunction, "run", real_run):
        fake = driver.active
        fake.utils.get_device_properties.return_value = {"max_shared_mem": 99 * 1024}
        fake.utils.load_binary.return_value = ("module", "function", 32, 0, 1024)
        with compiling_side_by_side():
            multiply_int8()
            multiply_int8()
    assert fake.utils.load_binary.call_count == 3  # the quantizer, and a product with each epilogue
    fake.launcher_cls.return_value.assert_not_called()


def test_every_gguf_type_compiles():
    import gguf

    with compiling(89) as kernels:
        for name in BLOCK_VALUES:
            _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
            unpack_gguf(GgufBlocks(torch.empty(4, 4, block_bytes, dtype=torch.uint8), name))
    assert len(kernels) == len(BLOCK_VALUES)


@pytest.mark.parametrize("architecture", RTX)
@pytest.mark.parametrize("kind", ["dense", "sparse", "bf16"])
def test_attention_suits_rtx_cards(architecture, kind):
    """Two programs fit a multiprocessor, the loop spills nothing, and the tensor cores do at most 4% extra work."""
    with compiling(architecture) as kernels:
        attend_on_blank_tiles(kind)
    (kernel,) = kernels.values()
    assert 2 * kernel.metadata.shared <= 99 * 1024
    assert 2 * registers_of(kernel) * 32 * kernel.metadata.num_warps <= REGISTERS
    loop = inner_loop(kernel)
    assert (loop["LDL"], loop["STL"]) == (0, 0)
    # A warp's 16 queries take two products with each key. An instruction does 16 x 8 of those, 32 bytes deep.
    keys = attention8.KEY_TILE if kind == "dense" else UNIT
    depth = 16 if kind == "bf16" else 32
    needed = 2 * 16 * keys * 128 // (16 * 8 * depth)
    assert needed <= loop["IMMA"] + loop["HMMA"] <= 1.04 * needed


@pytest.mark.parametrize("architecture", RTX)
def test_the_int8_product_spills_nothing_in_its_loop(architecture):
    with compiling(architecture, "_mma_matmul_kernel") as kernels:
        multiply_int8()
    loops = [inner_loop(kernel) for kernel in kernels.values()]
    assert [(loop["IMMA"], loop["LDL"], loop["STL"]) for loop in loops] == [(128, 0, 0)] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("attention", ["exact", "int8"])
def test_a_new_length_compiles_nothing(attention):
    with listing_compilations(90) as kernels:
        model = real_width_model("int8", attention=attention)
        predict(model, packed_inputs(40, text=7, text_dim=5120))
        first = set(kernels)
        for tokens, text in ((64, 16), (33, 1), (129, 100)):
            predict(model, packed_inputs(tokens, text=text, text_dim=5120))
        model.execution = ExecutionConfig(attn_chunk_budget=1e-4, attention=attention)
        predict(model, packed_inputs(257, text_dim=5120))
    assert kernels == first
    assert sum("matmul" in name for name, _ in first) >= 3  # one for each epilogue
