"""Write a full-size H3 of random weights, 56 GB, for whole_run.py, streaming.py and decode_speed.py.

python benchmarks/full_size.py FOLDER

The transformer is pruned INT8, the text encoder INT8 and the video VAE FP16, as in the usual ComfyUI set. Tensors of
one shape share their values, which changes no time and no memory figure.
"""

import re
import sys
from functools import cache
from pathlib import Path

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from h3q.checkpoint.architecture import BLOCK_LINEAR, Architecture
from h3q.checkpoint.container import writing_safetensors
from h3q.checkpoint.stored import Stored, bytes_of, dtype_name, torch_dtype
from h3q.checkpoint.synthetic import random_checkpoint
from h3q.checkpoint.text_encoder import LANGUAGE_LINEAR
from h3q.formats import codec
from h3q.formats.layout import format_to_write
from h3q.kernels.backend import pick_device
from h3q.parts.text import open_text_encoder
from h3q.parts.tokenizer import FIRST_SPECIAL_ID, VISION_TOKENS
from h3q.parts.vae import open_audio_vae, open_video_vae

DECODER_LINEAR = re.compile(r"transformer_blocks\.\d+\.(attn\.to|ff)")
PRUNED = Architecture(timestep_input_dim=0, time_embed_hidden_size=0, time_embed_dim=8, adaln_curve_grid=1025)


@cache
def values(dtype, shape, mean, fmt):
    deviation = (torch.Size(shape).numel() / shape[0]) ** -0.5 if len(shape) > 1 else 0.05
    tensor = (torch.randn(shape, device=pick_device(None)) * deviation + mean).to(torch_dtype(dtype))
    tensors = codec.encode(tensor, fmt, codec.largest_of(tensor)) if fmt else {"": tensor}
    marker = {"comfy_quant": torch.tensor(list(fmt.marker()), dtype=torch.uint8)} if fmt else {}
    return {suffix: tensor.cpu() for suffix, tensor in (tensors | marker).items()}


def write(path, layout, quantized=lambda layer: False, fixed=()):
    tensors = {}
    for name, stored in layout.items():
        layer, _, leaf = name.rpartition(".")
        fmt = format_to_write("int8", layer, stored.shape[1]) if leaf == "weight" and quantized(layer) else None
        mean = float(("norm" in name and leaf == "weight") or leaf in ("weight_g", "alpha", "latents_std"))
        for suffix, tensor in values(stored.dtype, stored.shape, mean, fmt).items():
            tensors[f"{layer}.{suffix}" if suffix else name] = tensor
    tensors |= dict(fixed)
    header = {name: Stored(dtype_name(tensor.dtype), tuple(tensor.shape)) for name, tensor in tensors.items()}
    with writing_safetensors(path, header, {}) as append:
        for name, tensor in tensors.items():
            append(name, bytes_of(tensor))
    values.cache_clear()


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    words = [*ByteLevel.alphabet(), "<|endoftext|>", *VISION_TOKENS]
    words += [f"word{i}" for i in range(FIRST_SPECIAL_ID - len(words))]
    tokenizer = Qwen2Tokenizer(vocab={word: i for i, word in enumerate(words)}, merges=[])
    tokenizer.save_pretrained(folder / "tokenizer")
    for name, part, dtype in (
        ("vae", open_video_vae(folder, None, torch.device("cpu"), absent=True), "F16"),
        ("audio_vae", open_audio_vae(folder, None, absent=True), "F32"),
    ):
        channels = part.model.config.latent_channels
        statistics = {"latents_mean": torch.zeros(channels), "latents_std": torch.ones(channels)}
        layout = {key: Stored(dtype, tensor.shape) for key, tensor in part.tensors.items()}
        write(folder / f"{name}.safetensors", layout, fixed=statistics)
        if name == "vae":
            write(folder / "vae_int8.safetensors", layout, DECODER_LINEAR.search, statistics)
    tensors = random_checkpoint(PRUNED).tensors
    rope = {"rope.inv_freq": tensors["rope.inv_freq"].load()}
    write(folder / "transformer.safetensors", tensors, BLOCK_LINEAR.fullmatch, rope)
    encoder = open_text_encoder(folder, None, torch.bfloat16, vision=False, absent=True).tensors
    layout = {name.replace("language_model", "model"): tensor for name, tensor in encoder.items()}
    write(folder / "llm.safetensors", layout, LANGUAGE_LINEAR.fullmatch)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
