"""Telling H3's parts apart by their tensors' names, since labels and file names are unreliable."""

import re
from collections.abc import Collection

TRANSFORMER, TEXT, VIDEO, AUDIO = "transformer", "text encoder", "video VAE", "audio VAE"
OTHER_COMPONENTS = (TEXT, VIDEO, AUDIO)
PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "transformer.", "model.")

_SIGNS = {
    "LoRA": r"[._]lora_(A|B|up|down)\b|\.lokr_w|\.hada_w",
    TEXT: r"embed_tokens\.weight$|^token_embd\.weight$",
    AUDIO: r"\.resblocks\.\d+\.",
    VIDEO: r"(^|\.)(post_quant_conv|decoder\.x_embedder|decoder\.conv_in)\.",
    "MiniMax-H3-Image transformer": r"(^|\.)video_patch_proj\.weight$",
}


def transformer_prefix(names: Collection[str]) -> tuple[str, bool] | None:
    """The prefix before an H3 transformer's keys, and whether the keys are diffusers'."""
    for prefix in PREFIXES:
        if f"{prefix}video_patch_proj.weight" in names and f"{prefix}audio_patch_proj.weight" in names:
            return prefix, False
        if all(f"{prefix}{layer}.weight" in names for layer in ("proj_in", "audio_proj_in", "context_embedder")):
            return prefix, True
    return None


def identify(names: Collection[str]) -> str | None:
    if transformer_prefix(names):
        return TRANSFORMER
    return next((kind for kind, sign in _SIGNS.items() if any(re.search(sign, name) for name in names)), None)
