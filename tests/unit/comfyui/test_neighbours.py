"""Recognising other nodes' patches, on stand-ins for ComfyUI's modules."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from h3q.comfyui.layers import bypass_loras
from h3q.comfyui.neighbours import Job, attention_overrides, identify, survey_blocks

KJNODES = "/home/me/sageattn_low_vram/custom_nodes/ComfyUI-KJNodes.nodes.minimax_nodes"


def named(function, module, name):
    function.__module__ = module
    function.__qualname__ = name
    return function


def function_named(module, name):
    return named(lambda *args: None, module, name)


class Part(nn.Module):
    """Passes for any of ComfyUI's modules."""

    __module__ = "comfy.ldm.minimax.model"
    forward = function_named(__module__, "Part.forward")

    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)


@pytest.fixture
def blocks():
    def block():
        attention = Part(qkv_proj=Part(), q_norm=Part(), k_norm=Part(), out_proj=Part())
        return Part(norm1=Part(), attn=attention, mlp=Part(fc1=Part(), fc2=Part()), adaln_proj=Part(linear=Part()))

    return [block() for _ in range(3)]


def backend_override(name):
    optimized_attention = function_named("comfy.ldm.modules.attention", name)
    return named(lambda: optimized_attention, "comfy.model_patcher", "ModelPatcher.set_model_optimized_attention.f")


def sparse_override(previous=None, **settings):
    patch = SimpleNamespace(**{"vsa": False, "tau": 1.3, "topk_ratio": 0.0} | settings)
    return named(lambda: (patch, previous), "/ComfyUI/comfy_extras/nodes_sparse_attention", "override")


@pytest.mark.parametrize(
    ("patch", "job"),
    [
        (backend_override("attention_pytorch"), Job.EXACT),
        (backend_override("attention_new"), Job.EXACT),
        (backend_override("attention_comfy_kitchen_int8"), Job.INT8),
        (function_named(KJNODES, "Loader.attention_override_sage"), Job.INT8),
        (function_named(KJNODES, "Loader.attention_override_flash"), Job.EXACT),
        (partial(function_named(KJNODES, "minimax_sageattn_forward")), Job.INT8),
        (function_named(KJNODES, "MiniMaxFFNChunkPatch.__get__.<locals>.wrapped_forward"), Job.CHUNKS),
        (function_named(KJNODES, "minimax_block_lowmem_forward"), Job.CHUNKS),
        (function_named(r"C:\nodes\ComfyUI-SolAttn_triton", "make_override.<locals>.override"), Job.SOL),
        (sparse_override(), Job.SOL),
        (sparse_override(vsa=True, topk_ratio=0.1), Job.VSA),
        (sparse_override(topk_ratio=0.1), Job.OTHER_SPARSE),
        (function_named(KJNODES, "negative_guidance"), Job.UNKNOWN),  # whatever the folders above it are called
        (nn.Identity(), Job.UNKNOWN),
    ],
)
def test_a_patch_is_known_by_its_name(patch, job):
    assert identify(patch).job is job


def test_the_sparse_nodes_settings_and_its_fallback_are_found():
    override = sparse_override(backend_override("attention_sage"), vsa=True, topk_ratio=0.25)
    sparse, fallback = attention_overrides(override)
    assert (sparse.sparsity, sparse.picks_blocks) == (0.75, True)
    assert fallback.job is Job.INT8


def test_untouched_blocks_and_patched_linear_layers_are_no_obstacle(blocks):
    blocks[0].attn.qkv_proj.forward = function_named(KJNODES, "anything")
    blocks[1].mlp.fc2 = nn.Sequential(nn.Identity())
    blocks[2].adaln_proj.linear.register_forward_hook(lambda *args: None)
    blocks[2].mlp.forward = blocks[2].mlp.forward  # as a patch that was taken off leaves it
    assert survey_blocks(blocks) == ([], {})


def test_an_unknown_patch_costs_only_its_own_block(blocks):
    for block in blocks:
        block.forward = function_named(KJNODES, "minimax_block_lowmem_forward")
    blocks[1].attn.q_norm.forward = function_named(KJNODES, "rescale")
    blocks[2].norm1 = nn.LayerNorm(4)
    survey = survey_blocks(blocks)
    assert [neighbour.job for neighbour in survey.neighbours] == [Job.CHUNKS]
    assert survey.obstacles == {
        1: "attn.q_norm is patched by ComfyUI-KJNodes.nodes.minimax_nodes.rescale",
        2: "norm1 is another node's LayerNorm",
    }


def test_a_forward_replaced_on_the_class_is_found(blocks, monkeypatch):
    monkeypatch.setattr(Part, "forward", function_named(KJNODES, "forward"))
    assert list(survey_blocks(blocks).obstacles) == [0, 1, 2]


def test_a_speed_nodes_hooks_ask_for_nothing_and_run_on_all_blocks_or_none(blocks):
    for block in blocks:
        block.register_forward_pre_hook(function_named("ComfyUI-SolAttn_triton._morton_h3", "pre_hook"))
    assert survey_blocks(blocks) == ([], {})
    blocks[0].mlp.forward = function_named(KJNODES, "rescale")
    assert sorted(survey_blocks(blocks).obstacles) == [0, 1, 2]


class LoRAAdapter(SimpleNamespace):
    pass


class BypassForwardHook:
    def __init__(self, module, adapter):
        self.adapter = adapter
        self.original_forward = module.forward
        module.forward = self.run

    def run(self, x):
        return self.original_forward(x)


def test_stacked_bypass_loras_are_read_with_their_scales():
    layer = Part()
    up = torch.ones(8, 4)
    down = torch.ones(4, 6)
    assert bypass_loras(layer) == []
    BypassForwardHook(layer, LoRAAdapter(weights=(up, down, 2.0, None, None, None), multiplier=0.5))
    BypassForwardHook(layer, LoRAAdapter(weights=(up, down, None, None, None, None), multiplier=3.0))
    assert [lora.scale for lora in bypass_loras(layer)] == [3.0, 0.25]

    dora_scale = torch.ones(8)
    BypassForwardHook(layer, LoRAAdapter(weights=(up, down, None, None, dora_scale, None), multiplier=1.0))
    assert bypass_loras(layer) is None
