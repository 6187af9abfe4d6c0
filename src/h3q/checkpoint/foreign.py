"""Recognising sound files whose format needs a runtime of its own, so that they are refused by name."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from h3q.checkpoint import kinds
from h3q.errors import H3QError

# Each pattern matches a tensor name that only that format has. The first to match wins.
_TENSOR_SIGNS = {
    "bitsandbytes NF4": r"\.quant_state\.bitsandbytes__nf4$",
    "bitsandbytes FP4": r"\.quant_state\.bitsandbytes__fp4$",
    "bitsandbytes NF4 or FP4": r"[._](absmax|quant_map)$",
    "bitsandbytes LLM.int8": r"\.SCB$",
    "quanto": r"\.weight\._data(\._data)?$",
    "torchao": r"\._weight_(qdata|int_data|scale)$",
    "OrbitQuant": r"\.packed_weight_indices$",
    "Nunchaku SVDQuant": r"\.(wscales|wcscales|wtscale|smooth_factor)$",
    "GPTQ, AWQ or AutoRound": r"\.(qweight|qzeros)$",
    "compressed-tensors": r"\.weight_packed$",
    "HQQ": r"\.W_q$",
    "SDNQ": r"\.(svd_up|svd_down|zero_point)$",
    "MLX": r"\.biases$",
    "VDN-H3 hybrid attention": r"\.attn\.(hybrid|linear_attention|to_out_linear)\.",
}
_METADATA_SIGNS = {
    "torchao": r'"_type": ?"\w+Tensor"',
    "ComfyUI-GGUF Q4_CR": r'"format": ?"int4_cr"',
    "ComfyUI-GGUF Q4_PT": r'"format": ?"int4_(compact_gemm|pytorch)"',
}
_SUFFIXES = {".cmf": "CMF", ".onnx": "ONNX", ".engine": "TensorRT"}

_WORKING_FILES = {
    kinds.TRANSFORMER: "minimax_h3_fl2va_pruned_int8_convrot.safetensors",
    kinds.TEXT: "qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors",
    kinds.VIDEO: "minimax_h3_video_vae_fp16.safetensors",
    kinds.AUDIO: "minimax_h3_audio_vae_fp32.safetensors",
}
# Looser than ``kinds.identify``, since these formats rename the weights that it looks for.
_COMPONENT_SIGNS = {
    kinds.TRANSFORMER: r"adaln_proj\.|patch_proj\.|context_embedder\.",
    kinds.TEXT: r"\.self_attn\.|embed_tokens\.",
    kinds.AUDIO: r"\.resblocks\.",
    kinds.VIDEO: r"decoder\.",
}


def refuse_foreign_format(path: Path, names: Collection[str], metadata: Mapping[str, str]) -> None:
    """Raise an error if a model's tensor names or metadata show a format that h3q doesn't run."""
    format_name = _first_match(_TENSOR_SIGNS, names)
    if format_name is None:
        # An embedded workflow could mention anything, so only the entries that describe a tensor count.
        descriptions = [value for key, value in metadata.items() if key.endswith(".weight")]
        format_name = _first_match(_METADATA_SIGNS, descriptions)
    if format_name:
        raise foreign_format_error(path, format_name, names)


def refuse_foreign_suffix(path: Path) -> None:
    """Raise an error if a file's name shows that it is in another program's container."""
    if format_name := _SUFFIXES.get(path.suffix.lower()):
        raise foreign_format_error(path, format_name, ())


def foreign_format_error(path: Path, format_name: str, names: Collection[str]) -> H3QError:
    """Return the error for a file in a format that h3q doesn't run. ``names`` are its tensors'."""
    kind = _first_match(_COMPONENT_SIGNS, names) or kinds.TRANSFORMER
    return H3QError(
        f"{path} is in the {format_name} format, which needs its own runtime. "
        f"Use a file such as {_WORKING_FILES[kind]}, from Comfy-Org/MiniMax-H3."
    )


def _first_match(signs: Mapping[str, str], texts: Collection[str]) -> str | None:
    for label, pattern in signs.items():
        if any(map(re.compile(pattern).search, texts)):
            return label
    return None
