"""Custom nodes for test_comfyui_node.py: seeded inputs, a record of the run, and stand-ins for other people's nodes."""

import json
import os
import sys
from pathlib import Path
from types import MethodType, SimpleNamespace

import comfy.ldm.minimax.model as h3
import comfy.nested_tensor
import torch
from comfy.patcher_extension import WrappersMP
from safetensors.torch import save_file
from server import PromptServer

FACTOR = -12  # by which the stand-ins scale an output, so that their effect is far above BF16's rounding

record = {"modulations": 0, "notes": []}
original_modulate = h3._mod_scale_shift
original_send = PromptServer.instance.send_sync


def count_modulation(*args):
    """Count the calls that only ComfyUI's own blocks make, two each."""
    record["modulations"] += 1
    return original_modulate(*args)


def keep_notes(event, data, *args):
    """Keep the last text that was sent to a node's box."""
    if event == "executed" and data["output"]:
        record["notes"] = data["output"].get("text", [])
    original_send(event, data, *args)


h3._mod_scale_shift = count_modulation
PromptServer.instance.send_sync = keep_notes


class Inputs:
    """Seeded conditioning and latents, in place of the text encoder and the VAEs."""

    FUNCTION = "run"
    RETURN_TYPES = ("CONDITIONING", "LATENT")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"extras": ("STRING",)}}

    def run(self, extras):
        generator = torch.Generator().manual_seed(0)
        text = torch.randn(1, 70, 32, generator=generator)
        video = torch.randn(1, 24, 7, 12, 20, generator=generator)
        audio = torch.randn(1, 32, 2, 37, generator=generator)
        image = torch.randn(1, 24, 1, 12, 20, generator=generator)
        fields = {}
        latent = {"samples": comfy.nested_tensor.NestedTensor((video, audio))}
        if "nudged" in extras:
            text = text.nextafter(text + 1)
        if "keyframe" in extras:
            fields["minimax_keyframes"] = [{"resolved_frame_index": 0, "latent": image}]
        if "mask" in extras:
            mask = torch.linspace(0, 1, 20).expand(1, 1, 7, 12, 20)
            latent["noise_mask"] = comfy.nested_tensor.NestedTensor((mask, torch.ones(1, 1, 2, 37)))
        return [[text, fields]], latent


class Save:
    """Saves the latents, and beside them the record since the last save."""

    FUNCTION = "run"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",), "path": ("STRING",)}}

    def run(self, latent, path):
        streams = [stream.flatten() for stream in latent["samples"].unbind()]
        save_file({"all": torch.cat(streams).cpu()}, path)
        Path(path).with_suffix(".json").write_text(json.dumps(record))
        record.update(modulations=0, notes=[])
        return ()


class Neighbour:
    """Applies one of the functions below to a clone of the model."""

    FUNCTION = "run"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "name": ("STRING",)}, "hidden": {"node_id": "UNIQUE_ID"}}

    def run(self, model, name, node_id):
        clone = model.clone()
        globals()[name](clone)
        return (clone,)


def blocks_of(patcher):
    return patcher.get_model_object("diffusion_model").blocks


def slots_of(options):
    return options.get("patches_replace", {}).get("dit", {})


def with_control(previous):
    """Return a slot's patch that adds a function of the block's input to whatever the slot's earlier holder gives."""

    def patch(arguments, extras):
        control = arguments["img"].roll(1, 0).tanh()
        output = previous(arguments, extras) if previous else extras["original_block"](arguments)
        output["img"].add_(control)
        return output

    return patch


def controlnet(patcher):
    """Chain two slots and add a wrapper, as Fun ControlNet does."""
    patcher.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda executor, *args, **kwargs: executor(*args, **kwargs))
    for index in (0, 3):
        previous = slots_of(patcher.model_options["transformer_options"]).get(("double_block", index))
        patcher.set_model_patch_replace(with_control(previous), "dit", "double_block", index)


def late_slot(patcher):
    """Take the last slot at run time, in a copy of the options, as Spectrum does."""

    def wrapper(executor, x, timestep, context, options, **kwargs):
        key = ("double_block", len(executor.class_obj.blocks) - 1)
        slots = {**slots_of(options), key: with_control(slots_of(options).get(key))}
        return executor(x, timestep, context, {**options, "patches_replace": {"dit": slots}}, **kwargs)

    patcher.add_wrapper(WrappersMP.DIFFUSION_MODEL, wrapper)


def install_sparse_attention(patcher, patch):
    """Overwrite every slot and the override, as Model Sparse Attention does. Its first two blocks stay dense."""

    def override(attend, *args, **kwargs):
        assert patch
        return attend(*args, **kwargs)

    def slot_patch(index):
        def attention(*args, **kwargs):
            assert patch
            return blocks_of(patcher)[index].attn(*args, **kwargs)

        sparse = {"attention": attention} if index >= 2 else {}
        return lambda arguments, extras: extras["original_block"](arguments | sparse)

    patcher.model_options["transformer_options"]["optimized_attention_override"] = override
    for index in range(len(blocks_of(patcher))):
        patcher.set_model_patch_replace(slot_patch(index), "dit", "double_block", index)


def sol_node(patcher):
    install_sparse_attention(patcher, SimpleNamespace(vsa=False, tau=1.3, topk_ratio=0.0))


def sla_node(patcher):
    install_sparse_attention(patcher, SimpleNamespace(vsa=False, tau=1.3, topk_ratio=0.1))


def chunk_feed_forward(patcher):
    def forward(mlp, x):
        return torch.cat([type(mlp).forward(mlp, rows) for rows in x.chunk(2)])

    for index, block in enumerate(blocks_of(patcher)):
        patcher.add_object_patch(f"diffusion_model.blocks.{index}.mlp.forward", MethodType(forward, block.mlp))


def scale_one_mlp(patcher):
    mlp = blocks_of(patcher)[4].mlp
    patcher.add_object_patch("diffusion_model.blocks.4.mlp.forward", lambda x: FACTOR * type(mlp).forward(mlp, x))


def scale_layers(patcher):
    for path in ("0.attn.qkv_proj", "1.attn.out_proj", "2.mlp.fc1"):
        layer = blocks_of(patcher).get_submodule(path)

        def forward(x, layer=layer):
            return FACTOR * type(layer).forward(layer, x)

        patcher.add_object_patch(f"diffusion_model.blocks.{path}.forward", forward)


def negate_values(patcher):
    def override(attend, q, k, v, *args, **kwargs):
        return attend(q, k, -v, *args, **kwargs)

    patcher.model_options["transformer_options"]["optimized_attention_override"] = override


def set_kernels(value):
    os.environ["H3Q_KERNELS"] = value
    sys.modules["h3q.kernels.backend"].backend_for.cache_clear()


def usual_kernels(patcher):
    set_kernels("auto")


def pytorch_kernels(patcher):
    set_kernels("torch")


NODE_CLASS_MAPPINGS = {"TestInputs": Inputs, "TestSave": Save, "TestNeighbour": Neighbour}
