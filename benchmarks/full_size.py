"""Write a full-size H3 of random weights, for the other benchmarks that take a FOLDER.

python benchmarks/full_size.py FOLDER [FILE ...]

By default it writes 57 GB, the usual ComfyUI set: transformer (pruned INT8), llm (INT8), vae (FP16), vae_int8 and
audio_vae. The other files are llm_nvfp4 and omniref (INT8). Tensors of one shape share their values, which changes no
time and no memory figure.
"""

import re
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from h3q.checkpoint.architecture import BLOCK_LINEAR, Architecture
from h3q.checkpoint.io.container import writing_safetensors
from h3q.checkpoint.io.stored import Stored, bytes_of, dtype_name, torch_dtype
from h3q.checkpoint.layouts.text_encoder import LANGUAGE_LINEAR
from h3q.checkpoint.synthetic import random_checkpoint
from h3q.formats import codec
from h3q.formats.layout import format_to_write
from h3q.kernels.backend import pick_device
from h3q.loading.text_encoder import open_text_encoder
from h3q.loading.tokenizer import FIRST_SPECIAL_ID, VISION_TOKENS
from h3q.loading.vae import open_audio_vae, open_video_vae

DECODER_LINEAR = re.compile(r"transformer_blocks\.\d+\.(attn\.to|ff)")
PRUNED = Architecture(timestep_input_dim=0, time_embed_hidden_size=0, time_embed_dim=8, adaln_curve_grid=1025)


@cache
def values(dtype, shape, mean, fmt):
    deviation = (torch.Size(shape).numel() / shape[0]) ** -0.5 if len(shape) > 1 else 0.05
    tensor = (torch.randn(shape, device=pick_device(None)) * deviation + mean).to(torch_dtype(dtype))
    tensors = codec.encode(tensor, fmt, codec.largest_of(tensor)) if fmt else {"": tensor}
    marker = {"comfy_quant": torch.tensor(list(fmt.marker()), dtype=torch.uint8)} if fmt else {}
    return {suffix: tensor.cpu() for suffix, tensor in (tensors | marker).items()}


def write(path, layout, quantized=lambda layer: False, fixed=(), format="int8"):
    tensors = {}
    for name, stored in layout.items():
        layer, _, leaf = name.rpartition(".")
        fmt = format_to_write(format, layer, stored.shape[1]) if leaf == "weight" and quantized(layer) else None
        mean = float(("norm" in name and leaf == "weight") or leaf in ("weight_g", "alpha", "latents_std"))
        for suffix, tensor in values(stored.dtype, stored.shape, mean, fmt).items():
            tensors[f"{layer}.{suffix}" if suffix else name] = tensor
    tensors |= dict(fixed)
    header = {name: Stored(dtype_name(tensor.dtype), tuple(tensor.shape)) for name, tensor in tensors.items()}
    with writing_safetensors(path, header, {}) as append:
        for name, tensor in tensors.items():
            append(name, bytes_of(tensor))
    values.cache_clear()


def write_vae(path, dtype, quantized=lambda layer: False):
    part = (
        open_video_vae(path, None, torch.device("cpu"), absent=True)
        if dtype == "F16"
        else open_audio_vae(path, None, absent=True)
    )
    channels = part.model.config.latent_channels
    statistics = {"latents_mean": torch.zeros(channels), "latents_std": torch.ones(channels)}
    write(path, {key: Stored(dtype, tensor.shape) for key, tensor in part.tensors.items()}, quantized, statistics)


def write_transformer(path, architecture):
    tensors = random_checkpoint(architecture).tensors
    write(path, tensors, BLOCK_LINEAR.fullmatch, {"rope.inv_freq": tensors["rope.inv_freq"].load()})


def write_llm(path, format):
    tensors = open_text_encoder(path, None, torch.bfloat16, vision=True, absent=True).tensors
    layout = {name.replace("language_model", "model"): tensor for name, tensor in tensors.items()}
    write(path, layout, LANGUAGE_LINEAR.fullmatch, format=format)


USUAL = {
    "vae": partial(write_vae, dtype="F16"),
    "vae_int8": partial(write_vae, dtype="F16", quantized=DECODER_LINEAR.search),
    "audio_vae": partial(write_vae, dtype="F32"),
    "transformer": partial(write_transformer, architecture=PRUNED),
    "llm": partial(write_llm, format="int8"),
}
FILES = USUAL | {
    "llm_nvfp4": partial(write_llm, format="nvfp4"),
    "omniref": partial(write_transformer, architecture=replace(PRUNED, gate_compress=True, pdd_steps=32)),
}


def main(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    words = [*ByteLevel.alphabet(), "<|endoftext|>"]
    words += [f"word{i}" for i in range(FIRST_SPECIAL_ID - len(words))]
    for token, place in zip(VISION_TOKENS, (151652, 151653, 151655, 151656), strict=True):
        words[place] = token
    vocabulary = {word: i for i, word in enumerate(words)}
    Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder / "tokenizer")
    for name in names or USUAL:
        FILES[name](folder / f"{name}.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
