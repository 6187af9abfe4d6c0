"""Reading a text encoder's vision tower from a file of its own, which llama.cpp calls an mmproj."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from h3q.checkpoint import kinds
from h3q.checkpoint.io.container import Container, read_container
from h3q.checkpoint.io.stored import is_folder
from h3q.checkpoint.layouts.text_encoder import VISION, as_comfyui, short_name
from h3q.errors import H3QError, listing, printable

log = logging.getLogger(__name__)

_SUFFIXES = (".gguf", ".safetensors", ".sft")
_PRECISION = re.compile(r"[-_.](ud-)?(i?q\d\w*|b?f(p)?\d\d)$")  # as in -Q4_K_M, -UD-IQ2_XXS and _bf16


def read_mmproj(path: Path, width: int) -> Container:
    """Return a file's vision tower under ComfyUI's names. It must feed a language model of this width."""
    container = read_container(path, lambda name: short_name(name).startswith(VISION))
    stored = container.tensors
    if any(name.startswith("deepstack_merger_list.") for name in stored):  # the tower, saved as a model of its own
        stored = {VISION + name: tensor for name, tensor in stored.items()}
    tensors = as_comfyui(replace(container, tensors=stored)).tensors

    if not any(name.startswith(VISION) for name in tensors):
        found = kinds.identify(container.tensors)
        holds = f"the {found}, with" if found else "something else, with"
        raise H3QError(f"{path} holds {holds} no vision tower. Give --llm-vision the mmproj file of Qwen3-VL-32B.")
    output = tensors.get("visual.merger.linear_fc2.bias")
    has_deepstack = any(name.startswith("visual.deepstack") for name in tensors)
    if not has_deepstack or (output and output.shape != (width,)):
        raise H3QError(f"{path} is the vision tower of another model. Use the mmproj file of Qwen3-VL-32B.")
    if kinds.TEXT in kinds.component_prefixes(stored):  # a whole encoder lends its tower
        tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(VISION)}
    return replace(container, tensors=tensors)


def find_mmproj(encoder: Path, width: int) -> Container:
    """Return the one vision tower beside a text encoder that fits it. Among several, its name must match."""
    towers = {}
    refusals = []
    for path in _mmproj_files(encoder):
        try:
            towers[path] = read_mmproj(path, width)
        except H3QError as error:
            refusals.append(f" {error}")
    model_name = _PRECISION.sub("", encoder.stem.lower())
    chosen = [path for path in towers if model_name in path.name.lower()] or list(towers)

    problem = f"{encoder} has no vision tower, which images and videos need"
    if not chosen:
        remedy = "Put its mmproj file beside it, name one with --llm-vision, or use H3's whole text encoder."
        raise H3QError(f"{problem}. {remedy}{''.join(refusals[:1])}")
    if len(chosen) > 1:
        names = listing([path.name for path in chosen])
        raise H3QError(f"{problem}, and several beside it fit: {names}. Name one with --llm-vision.")
    log.warning("%s has no vision tower, so %s is used", printable(encoder.name), printable(chosen[0]))
    return towers[chosen[0]]


def _mmproj_files(encoder: Path) -> list[Path]:
    folder = encoder if is_folder(encoder) else encoder.parent
    try:
        paths = sorted(folder.iterdir())
    except OSError:
        return []
    return [path for path in paths if "mmproj" in path.name.lower() and path.suffix.lower() in _SUFFIXES]
