"""Picking out H3's files from among other models, by their headers, and ranking them."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from h3q.checkpoint.architecture import BLOCK_LINEAR
from h3q.checkpoint.inventory import validated_layers
from h3q.checkpoint.io.container import MAX_JSON_BYTES, read_file
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.kinds import (
    AUDIO,
    IMAGE_TRANSFORMER,
    IMAGE_VAE,
    LATENT_UPSCALER,
    TEXT,
    TRANSFORMER,
    VIDEO,
    component_prefixes,
    identify,
    owner_of,
)
from h3q.checkpoint.layouts.text_encoder import LAYERS
from h3q.checkpoint.published import FAMILY_DEFAULTS, PUBLISHED_FILES, match_published
from h3q.checkpoint.source import open_checkpoint
from h3q.errors import H3QError, one_line
from h3q.file_status import FileStatus, status_if_any
from h3q.loading.model_folder import is_shard
from h3q.loading.variants import variant_of

# Parts of tensor names that few other models have. Searching a header for them is much quicker than parsing it.
_SIGNS = {
    TRANSFORMER: r"audio_patch_proj\.weight|audio_proj_in\.weight",
    TEXT: rf"(layers|blk)\.{LAYERS - 1}\.(self_attn\.q_norm|attn_q_norm)\.",
    VIDEO: r"decoder\.transformer_blocks\.0\.scale1",
    AUDIO: r"dec_in_proj\.weight",
    IMAGE_TRANSFORMER: r"video_patch_proj\.weight",
    IMAGE_VAE: r"decoder\.transformer_blocks\.0\.scale1",
    LATENT_UPSCALER: r"in_blocks\.0\.",
}
_H3_NAME = re.compile(r"minimax|(?<![a-z0-9])h3(?![0-9])", re.IGNORECASE)
_IMAGE_VAE_NAME = re.compile(r"(?<![a-z])(image|img|t1)(?![a-z0-9])|imagevae", re.IGNORECASE)
_VISION_MODEL_NAME = re.compile(r"vl|minimax|h3", re.IGNORECASE)
_PLAIN_QWEN_NAME = re.compile(r"qwen[-_ ]?3[-_ ]?32b", re.IGNORECASE)
_LANGUAGE_LAYER = re.compile(r"(?<!\bv\.)\b(?:layers|blk)\.(\d{1,9})\.")
_FP8_BITS = 6.0  # FP8's error lies between those of 5-bit and 6-bit block formats
_PUBLISHED_NAMES = {file.name for file in PUBLISHED_FILES} | {file.name for file in FAMILY_DEFAULTS.values()}


@dataclass(frozen=True)
class Candidate:
    """A file that looks like one of H3's components."""

    path: Path
    rank: tuple[float, ...] = ()  # lower is better
    variant: str | None = None  # a transformer's, if it is known
    problem: str | None = None  # why it can't be used


def find_candidates(paths: Iterable[Path], kind: str) -> list[Candidate]:
    """Return the files that look like a component, best first. Headers are read again only when a file changes."""
    found = (_examine(path, status_if_any(path), kind) for path in paths if not is_shard(path.name))
    return sorted(filter(None, found), key=lambda candidate: candidate.rank)


@lru_cache(maxsize=2**14)
def _examine(path: Path, status: FileStatus | None, kind: str) -> Candidate | None:
    """Return None for another model's file, whatever is wrong with it. ``status`` only keys the cache."""
    looks_like_h3 = _H3_NAME.search(path.name) is not None
    try:
        header = _raw_header(path)
        if header is not None:
            if not re.search(_SIGNS[kind].encode(), header):
                return None
            looks_like_h3 = looks_like_h3 or kind != TEXT
        file = read_file(path)
        if kind == LATENT_UPSCALER:
            return Candidate(path, (_familiarity(path),)) if identify(file.tensors) == kind else None
        prefixes = component_prefixes(file.tensors)
        if kind not in prefixes:
            return None
        looks_like_h3 = True
        if kind in (TRANSFORMER, IMAGE_TRANSFORMER):
            return _transformer(path, kind)
        tensors = {name: tensor for name, tensor in file.tensors.items() if owner_of(name, prefixes) == kind}
        if kind == TEXT:
            return _text_encoder(path, tensors, file.metadata)
        return _vae(path, tensors, kind)
    except Exception as error:  # no file, however odd, may stop the search
        problem = str(error) if isinstance(error, H3QError) else f"{path} can't be read ({one_line(error)})."
        return Candidate(path, problem=problem) if looks_like_h3 else None


def _raw_header(path: Path) -> bytes | None:
    """Return a safetensors file's header unparsed, or None if the file is anything else."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= MAX_JSON_BYTES else b""
    return header if header.startswith(b"{") and len(header) == length else None


def _familiarity(path: Path) -> int:
    """Return 0 for a published file, 1 for another file under a published name, and 2 for the rest."""
    if match_published(path.name, path.stat().st_size):
        return 0
    return 1 if path.name in _PUBLISHED_NAMES else 2


def _transformer(path: Path, kind: str) -> Candidate:
    """Rank the base model before a few-step one, then published files, INT8, the most exact, and the smallest.

    INT8 comes before floats because a float transformer is quantized to it as it loads.
    """
    checkpoint = open_checkpoint(path, probe=False, accept=(kind,))
    layers = [layer for name, layer in validated_layers(checkpoint).items() if BLOCK_LINEAR.fullmatch(name)]
    formats = {layer.format.name for layer in layers if layer.format}
    stored_bytes = sum(tensor.nbytes for layer in layers for tensor in layer.tensors.values())
    bits = min(8 * stored_bytes / sum(math.prod(layer.shape) for layer in layers), 16.0)
    if formats and formats <= {"fp8", "fp8_e5m2", "mxfp8"}:
        bits = _FP8_BITS
    architecture = checkpoint.architecture
    is_few_step = architecture.gate_compress or architecture.pdd_steps > 1
    is_int8 = formats == {"int8"}
    precision = 0.0 if is_int8 else round(bits, 1)
    rank = (is_few_step, _familiarity(path), not is_int8, -precision, _weight_bytes(checkpoint.tensors))
    return Candidate(path, rank, variant=None if architecture.is_image else variant_of(checkpoint))


def _text_encoder(path: Path, tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> Candidate | None:
    """Rank published files first, then those known to be Qwen3-VL, then the most exact."""
    has_vision = any("visual." in name for name in tensors)
    architecture = metadata.get("general.architecture", "")
    is_vision_model = has_vision or _VISION_MODEL_NAME.search(f"{path.name} {architecture}") is not None
    if not is_vision_model and (architecture == "qwen3" or _PLAIN_QWEN_NAME.search(path.name)):
        return None  # Qwen3-32B has the same shapes as Qwen3-VL-32B's language model, but other weights
    layer_bytes = 0
    for name, tensor in tensors.items():
        layer = _LANGUAGE_LAYER.search(name)
        if layer and int(layer[1]) < LAYERS:
            layer_bytes += tensor.nbytes
    return Candidate(path, (_familiarity(path), not is_vision_model, -layer_bytes))


def _vae(path: Path, tensors: Mapping[str, Stored], kind: str) -> Candidate:
    """Rank published files first, then those named for video, then the most exact."""
    named_for_video = "video" in path.name.lower()
    if kind == VIDEO and _IMAGE_VAE_NAME.search(path.stem) and not named_for_video:
        return Candidate(path, problem=f"{path} is named as a VAE for single images, which would harm a video.")
    return Candidate(path, (_familiarity(path), kind == VIDEO and not named_for_video, -_weight_bytes(tensors)))


def _weight_bytes(tensors: Mapping[str, Stored]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
