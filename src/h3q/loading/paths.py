"""Where each part comes from: the file that was named, a ComfyUI models folder, or ``--model``."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from h3q.checkpoint.kinds import AUDIO, TEXT, TRANSFORMER, VIDEO
from h3q.checkpoint.layouts.text_encoder import is_used
from h3q.config import ModelConfig
from h3q.console import ConsoleReporter
from h3q.errors import printable
from h3q.loading import comfy_folder
from h3q.loading.hub import DEFAULT_MODEL, model_folder

log = logging.getLogger(__name__)

TOKENIZER = "tokenizer"
EVERYTHING = (TRANSFORMER, TEXT, VIDEO, AUDIO, TOKENIZER)
_COMFY_TOKENIZER = "comfy/text_encoders/qwen25_tokenizer"


@dataclass(frozen=True)
class ModelPaths:
    paths: dict[str, Path]
    settings: dict[str, Path]  # folders that may hold a part's config.json
    downloads: dict[str, int]  # bytes that a dry run left on the hub
    notes: list[str]  # what was chosen and why, for the user


def locate_components(config: ModelConfig, kinds: tuple[str, ...], task: str) -> ModelPaths:
    """Find each component, fetching no weights. Those that are still on the hub are listed in ``downloads``."""
    return _locate(config, kinds, task, fetch=False)


def download_components(
    config: ModelConfig, kinds: tuple[str, ...], task: str, on_progress: Callable[[int, int], None]
) -> ModelPaths:
    """Fetch what ``locate_components`` left on the hub. ``on_progress`` gets the bytes done and in all."""
    return _locate(config, kinds, task, fetch=True)


def _locate(sources: ModelConfig, kinds: tuple[str, ...], task: str, *, fetch: bool) -> ModelPaths:
    model, report, notes = sources.model or DEFAULT_MODEL, ConsoleReporter(), []
    files = {TRANSFORMER: sources.diffusion_model, TEXT: sources.llm, VIDEO: sources.vae, AUDIO: sources.audio_vae}
    paths = {kind: path for kind, path in files.items() if path and kind in kinds}
    if sources.comfy_models:
        models = Path(sources.comfy_models).expanduser()
        for kind, path in comfy_folder.choose(models, set(kinds) - paths.keys(), task).items():
            notes.append(f"{kind}: {path}")
            paths[kind] = path
        beside = [folder / _COMFY_TOKENIZER for folder in (models, models.resolve().parent)]
        if model == DEFAULT_MODEL and (tokenizer := next(filter(Path.is_dir, beside), None)):
            paths[TOKENIZER] = tokenizer

    subfolders = {TEXT: "text_encoder", VIDEO: "vae", AUDIO: "audio_vae", TOKENIZER: "tokenizer"}
    subfolders[TRANSFORMER] = "transformer_ref" if task == "ref2va" else "transformer"
    wanted = {TEXT: partial(is_used, vision=task != "t2va")}
    missing = {subfolders[kind]: wanted.get(kind, lambda name: True) for kind in kinds if kind not in paths}
    folder = Path(model).expanduser()
    downloads: dict[str, int] = {}
    if missing or model != DEFAULT_MODEL:
        folder, downloads = model_folder(model, missing, report, fetch=fetch)
    settings = {kind: folder / name for kind, name in subfolders.items()}
    return ModelPaths(
        {kind: settings[kind] for kind in kinds} | paths,
        settings | {kind: path for kind, path in paths.items() if path.is_dir()},
        {kind: downloads[name] for kind, name in subfolders.items() if downloads.get(name)},
        notes,
    )


def check_task(path: Path, metadata: dict[str, str], task: str) -> None:
    label = comfy_folder.trained_for(path, metadata)
    if label and (label == "ref2va") != (task == "ref2va"):
        needed = "Ref2VA" if task == "ref2va" else "FL2VA"
        log.warning("%s looks like %s weights, but this request needs %s ones", printable(path), label, needed)
