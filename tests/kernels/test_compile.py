"""Every kernel that a real-width model launches, compiled for each GPU generation without a GPU."""

import dataclasses
import importlib
import pkgutil
from unittest import mock

import pytest
import torch

import h3q
from h3q.checkpoint import synthetic
from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.io.stored import torch_dtype
from h3q.formats.layout import WRITABLE
from h3q.loading.dit_loader import DitLoader
from h3q.models.dit.execution import ExecutionConfig
from support.helpers import packed_inputs, predict
from support.offline_gpu import compiling

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="swaps Triton's driver, which a GPU's tests need"),
]

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
CPU = torch.device("cpu")


def real_width_model(quantize, **execution):
    """Its weights are never written or read, so they take no memory."""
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


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_kernels_fit_each_generation(capability):
    from h3q.kernels.triton import exact_attention
    from h3q.kernels.triton.launch import probe

    with compiling(capability) as kernels:
        probe(CPU)
        exact_attention.attend(*torch.empty(3, 1, 2, 200, 128).bfloat16())
        for format in WRITABLE:
            predict(real_width_model(format), packed_inputs(40, text_dim=5120))
        predict(real_width_model("int8", attention="int8"), packed_inputs(40, text_dim=5120))
        for kind, tile in (("vsa", 128), ("vsa-int8", 128), ("sol", 64), ("sol-int8", 64)):
            h3q.attention(*torch.empty(3, 1, 2, 200, 128).bfloat16(), kind=kind, grid=(2, 9, 9), vsa_tile=tile)
        if capability in (86, 90):  # the rarer dtypes, on the least shared memory and on Gluon
            h3q.attention(*torch.empty(3, 1, 2, 200, 128), kind="sol")
            for dtype, head_dim in ((torch.float32, 128), (torch.float16, 64)):
                h3q.attention(*torch.empty(3, 1, 2, 200, head_dim, dtype=dtype), kind="int8")
        weight = torch.empty(5376, 14336, dtype=torch.int8)
        x = torch.empty(3, 2 * 14336, dtype=torch.float16)
        h3q.int8_linear(x, weight, torch.ones(1), x[0, :5376], input_act="swiglu")
    others = set() if capability == 90 else {"_hopper_attention8_kernel", "_hopper_matmul_kernel"}
    assert {kernel.name for kernel in kernels.values()} == launched_kernel_names() - others
    for kernel in kernels.values():
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name
        if "mma." in (ptx := kernel.asm["ptx"]) and kernel.name not in ("_rotate_kernel", "_scores_kernel"):
            load = "cp.async.bulk.tensor" if "hopper" in kernel.name else "cp.async.cg"
            assert load in ptx, f"{kernel.name} isn't pipelined"


@pytest.mark.parametrize("attention", ["exact", "int8"])
def test_a_new_length_compiles_nothing(attention):
    with compiling(90) as kernels:
        model = real_width_model("int8", attention=attention)
        predict(model, packed_inputs(40, text=7, text_dim=5120))
        first = set(kernels)
        for tokens, text in ((64, 16), (33, 1), (129, 100)):
            predict(model, packed_inputs(tokens, text=text, text_dim=5120))
        model.execution = ExecutionConfig(attn_chunk_budget=1e-4, attention=attention)
        predict(model, packed_inputs(257, text_dim=5120))
    assert set(kernels) == first
