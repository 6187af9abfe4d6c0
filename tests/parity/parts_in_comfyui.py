"""Run by ComfyUI's Python, in its folder: save its own text encoder and VAEs with random weights, and their results."""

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
from comfy.text_encoders import minimax, qwen3vl  # noqa: E402

folder = Path(sys.argv[1])
torch.manual_seed(0)
torch.set_grad_enabled(False)


def saved(model, name):
    for key, weight in model.state_dict().items():
        if not key.endswith("filter"):
            is_gain = ("norm" in key and key.endswith("weight")) or key.endswith(("alpha", "latents_std"))
            weight.normal_(float(is_gain), weight[0].numel() ** -0.5 / 2 if weight.ndim > 1 and not is_gain else 0.1)
        if "zero_k_bias" in key:
            weight.zero_()
    save_file(model.state_dict(), folder / f"{name}.safetensors")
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
text = minimax.MiniMaxQwen3VL(sizes | {"num_key_value_heads": 1}, torch.float32, "cpu", comfy.ops.disable_weight_init)
saved(text, "llm")

io = {
    "latents": torch.randn(1, 24, 12, 3, 18),
    "picture": torch.rand(1, 3, 1, 32, 64),
    "audio_latents": torch.randn(1, 32, 2, 5),
    "wave": torch.randn(1, 2, 2400) / 4,
    "ids": torch.randint(256, (1, 9)),
    "patches": torch.randn(16, 1536),
}
io |= {
    "pixels": video.decode(io["latents"]),
    "picture_latents": video.encode(2 * io["picture"] - 1),
    "sound": audio.decode(io["audio_latents"]),
    "wave_latents": audio.encode(io["wave"]),
    "hidden": text(io["ids"], dtype=torch.float32)[0],
    "seen": text.visual(io["patches"], torch.tensor([[1, 4, 4]]))[0],
}
save_file({name: tensor.contiguous() for name, tensor in io.items()}, folder / "io.safetensors")
