"""Choosing a set of H3 files from a ComfyUI models folder, by what their headers say they are."""

import re
from collections.abc import Collection
from pathlib import Path

from h3q.checkpoint.io.container import Container, read_file
from h3q.checkpoint.kinds import AUDIO, TEXT, TRANSFORMER, VIDEO, identify
from h3q.checkpoint.layouts.text_encoder import LAYERS, as_comfyui
from h3q.errors import H3QError

FOLDERS = {
    TRANSFORMER: ("diffusion_models", "unet"),
    TEXT: ("text_encoders", "clip"),
    VIDEO: ("vae",),
    AUDIO: ("vae",),
}
_SIGNS = {VIDEO: r"decoder\.transformer_blocks\.0\.scale1", AUDIO: r"dec_in_proj\.weight"}


def trained_for(path: Path, metadata: dict[str, str]) -> str | None:
    """FL2VA and Ref2VA weights have the same shapes, so only a name or a label can tell them apart."""
    for text in (path.name, " ".join(value for key, value in metadata.items() if len(value) < 200)):
        found = {
            task
            for task, sign in (("fl2va", "fl2v"), ("ref2va", "ref2v|omniref|transformer_ref"))
            if re.search(sign, text, re.I)
        }
        if len(found) == 1:
            return found.pop()
    return None


def choose(models: Path, kinds: Collection[str], task: str) -> dict[str, Path]:
    """For the transformer: one for the task, the base model before FastH3, INT8 first, then the smallest.

    For the rest: the smallest text encoder that the transformer and task can use, and the most exact VAEs.
    """
    if not models.is_dir():
        raise H3QError(f"{models} is not a folder. Give ComfyUI's models folder.")
    models = models / "models" if (models / "models" / "vae").is_dir() else models
    chosen, text_dim = {}, None
    for kind in (kind for kind in FOLDERS if kind in kinds):
        ranked, unreadable = [], ""
        for path in sorted(path for folder in FOLDERS[kind] for path in (models / folder).rglob("*")):
            if path.suffix in (".safetensors", ".sft", ".gguf"):
                try:
                    file = read_file(path)
                except H3QError as error:
                    unreadable = unreadable or f" ({error})"
                    continue
                if identify(file.tensors) == kind and (rank := _rank(kind, path, file, task, text_dim)) is not None:
                    ranked.append((rank, path, file))
        if not ranked:
            raise H3QError(f"{models / FOLDERS[kind][0]} has no H3 {kind} that fits {task}{unreadable}. Put one there.")
        _, chosen[kind], file = min(ranked, key=lambda entry: entry[:2])
        if kind == TRANSFORMER:
            text_dim = next(
                (t.shape[-1] for name, t in file.tensors.items() if name.endswith("condition_proj.weight")), None
            )
    return chosen


def _rank(kind: str, path: Path, file: Container, task: str, text_dim: int | None) -> tuple[int, ...] | None:
    """Lower is better; None can't be used."""
    size = sum(tensor.nbytes for tensor in file.tensors.values())
    if kind == TRANSFORMER:
        label, wanted = trained_for(path, file.metadata), "ref2va" if task == "ref2va" else "fl2va"
        fc2 = next((t for name, t in file.tensors.items() if name.endswith("blocks.0.mlp.fc2.weight_scale")), None)
        return (
            0 if label == wanted else 1 if label is None else 2,
            any("to_gate_compress" in name for name in file.tensors),
            not (fc2 and len(fc2.shape) == 2 and fc2.dtype == "F32"),
            size,
        )
    if kind == TEXT:
        tensors = as_comfyui(file).tensors
        norm = tensors.get(f"model.layers.{LAYERS - 1}.input_layernorm.weight")
        sees = task == "t2va" or any(name.startswith("visual.deepstack") for name in tensors)
        is_qwen3 = "model.layers.0.self_attn.q_norm.weight" in tensors and not any(
            "pre_feedforward" in n for n in tensors
        )
        return (size,) if norm and sees and is_qwen3 and text_dim in (None, *norm.shape) else None
    return (-size,) if any(re.fullmatch(_SIGNS[kind], name) for name in file.tensors) else None
