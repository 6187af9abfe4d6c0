"""A custom node for test_comfyui_node.py: seeded conditioning in place of the text encoder, and saved latents."""

import comfy.nested_tensor
import torch
from safetensors.torch import save_file


class Inputs:
    FUNCTION, RETURN_TYPES = "run", ("CONDITIONING", "LATENT")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"extras": ("STRING",)}}

    def run(self, extras):
        generator = torch.Generator().manual_seed(0)
        text, video, audio, picture = (
            torch.randn(shape, generator=generator)
            for shape in ((1, 70, 32), (1, 24, 7, 12, 20), (1, 32, 2, 37), (1, 24, 1, 12, 20))
        )
        if "nudged" in extras:
            text = text.nextafter(text + 1)
        fields, latent = {}, {"samples": comfy.nested_tensor.NestedTensor((video, audio))}
        if "keyframe" in extras:
            fields["minimax_keyframes"] = [{"resolved_frame_index": 0, "latent": picture}]
        if "mask" in extras:
            mask = torch.linspace(0, 1, 20).expand(1, 1, 7, 12, 20)
            latent["noise_mask"] = comfy.nested_tensor.NestedTensor((mask, torch.ones(1, 1, 2, 37)))
        return [[text, fields]], latent


class Save:
    FUNCTION, RETURN_TYPES, OUTPUT_NODE = "run", (), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",), "path": ("STRING",)}}

    def run(self, latent, path):
        save_file({"all": torch.cat([part.flatten() for part in latent["samples"].unbind()]).cpu()}, path)
        return ()


NODE_CLASS_MAPPINGS = {"TestInputs": Inputs, "TestSave": Save}
