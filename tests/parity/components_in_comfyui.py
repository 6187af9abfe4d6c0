"""Run by ComfyUI's Python, in its folder: save its own text encoder and VAEs with random weights, and their results."""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path.cwd()))
import comfy.cli_args

comfy.cli_args.args.cpu = True
import comfy.ops  # noqa: E402
from comfy.ldm.minimax import audio_vae, vae  # noqa: E402
from comfy.quant_ops import QuantizedTensor  # noqa: E402
from comfy.text_encoders import minimax, qwen3vl  # noqa: E402

ROTATION = {"convrot_groupsize": 64}
FORMATS = {  # comfy-kitchen's layout, its options, and the marker
    "nvfp4_awq": ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4", "full_precision_matrix_mult": True}),
    "int8": (
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True} | ROTATION,
        {"format": "int8_tensorwise", "convrot": True} | ROTATION,
    ),
    "w4a8": ("AsymW4A8Int8Layout", ROTATION, {"format": "asym_w4a8_int8"} | ROTATION),
}

folder = Path(sys.argv[1])
torch.manual_seed(0)
torch.set_grad_enabled(False)


def saved(model, name):
    """Fill a model with random weights, save them, and return the model."""
    for key, weight in model.state_dict().items():
        if not key.endswith("filter"):
            is_gain = ("norm" in key and key.endswith("weight")) or key.endswith(("alpha", "latents_std"))
            if is_gain:
                weight.normal_(1, 0.1)
            elif weight.ndim > 1:
                weight.normal_(0, weight[0].numel() ** -0.5 / 2)
            else:
                weight.normal_(0, 0.1)
        if "zero_k_bias" in key:
            weight.zero_()
    save_file(model.state_dict(), folder / f"{name}.safetensors")
    return model


def quantized_layer(weight, layout, options, marker):
    tensors = QuantizedTensor.from_float(weight, layout, **options).state_dict("weight")
    return tensors | {"comfy_quant": torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)}


def quantized_encoder(state, name):
    """Save a text encoder in a published form, and return it as ComfyUI loads that file."""
    state = {key: tensor.bfloat16().float() for key, tensor in state.items()}
    tensors = dict(state)
    for key, weight in state.items():
        layer = key.removesuffix("weight")
        if "embed_tokens" in key and name == "nvfp4_awq":
            stored = quantized_layer(
                weight, "TensorWiseINT8Layout", {"per_channel": True}, {"format": "int8_tensorwise"}
            )
        elif not key.startswith("model.layers.") or weight.ndim != 2:
            continue
        elif name == "nvfp4_awq" and key.endswith(("o_proj.weight", "down_proj.weight")):
            smoothing = (0.5 + torch.rand(weight.shape[1])).bfloat16()
            stored = quantized_layer(weight / smoothing, *FORMATS[name]) | {"pre_quant_scale": smoothing}
        else:
            stored = quantized_layer(weight, *FORMATS[name])
        tensors |= {layer + suffix: tensor.contiguous() for suffix, tensor in stored.items()}
    save_file(tensors, folder / f"llm_{name}.safetensors")
    # ComfyUI holds an encoder in BF16 and feeds it FP32, which is what makes it dequantize INT8 weights. NVFP4 is
    # dequantized in any case, and FP32 keeps its embedding from being rounded.
    dtype = torch.float32 if name == "nvfp4_awq" else torch.bfloat16
    operations = comfy.ops.mixed_precision_ops({"mixed_ops": True}, dtype, full_precision_mm=True)
    model = minimax.MiniMaxQwen3VL(sizes, torch.float32, "cpu", operations)
    model.load_state_dict(tensors)
    return model


vae.ViT3DDecoder = partial(vae.ViT3DDecoder, num_layers=2, heads=4)
video = saved(vae.MiniMaxH3VideoVAE(ch=32, ch_mult=(1, 1, 1, 2, 2, 2), num_res_blocks=1), "vae")
audio = saved(audio_vae.MiniMaxH3AudioVAE(encoder_dim=8, latent_dim=256, decoder_dim=128), "audio_vae")
qwen3vl.QWEN3VL_VISION["qwen3vl_32b"] = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "depth": 2,
    "deepstack_visual_indexes": [0],
}
sizes = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
sizes |= {"num_key_value_heads": 1}
text = saved(minimax.MiniMaxQwen3VL(sizes, torch.float32, "cpu", comfy.ops.disable_weight_init), "llm")

io = {
    "latents": torch.randn(1, 24, 12, 3, 18),
    "image": torch.rand(1, 3, 1, 32, 64),
    "audio_latents": torch.randn(1, 32, 2, 5),
    "wave": torch.randn(1, 2, 2400) / 4,
    "ids": torch.randint(256, (1, 9)),
    "patches": torch.randn(16, 1536),
}
io |= {
    "pixels": video.decode(io["latents"]),
    "image_latents": video.encode(2 * io["image"] - 1),
    "audio": audio.decode(io["audio_latents"]),
    "wave_latents": audio.encode(io["wave"]),
    "hidden": text(io["ids"], dtype=torch.float32)[0],
    "seen": text.visual(io["patches"], torch.tensor([[1, 4, 4]]))[0],
}
for name in FORMATS:
    encoder = quantized_encoder(text.state_dict(), name)
    io[f"hidden_{name}"] = encoder(io["ids"], dtype=torch.float32)[0]
    io[f"seen_{name}"] = encoder.visual(io["patches"], torch.tensor([[1, 4, 4]]))[0]
save_file({name: tensor.contiguous() for name, tensor in io.items()}, folder / "io.safetensors")
