"""Where each part comes from: the file that was named, a ComfyUI models folder, or ``--model``."""

import logging
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from h3q.checkpoint.component import AUDIO, TEXT, TRANSFORMER, VIDEO
from h3q.checkpoint.source import PathLike
from h3q.checkpoint.text_encoder import is_used
from h3q.errors import printable
from h3q.pipeline import comfy_folder
from h3q.pipeline.hub import model_folder
from h3q.pipeline.request import DEFAULT_MODEL
from h3q.report import Report

log = logging.getLogger(__name__)

TOKENIZER = "tokenizer"
EVERYTHING = (TRANSFORMER, TEXT, VIDEO, AUDIO, TOKENIZER)
_COMFY_TOKENIZER = "comfy/text_encoders/qwen25_tokenizer"


@dataclass(frozen=True)
class Sources:
    model: PathLike = DEFAULT_MODEL
    files: dict[str, PathLike] = field(default_factory=dict)  # by part
    comfy_models: PathLike | None = None


@dataclass(frozen=True)
class Located:
    paths: dict[str, Path]
    settings: dict[str, Path]  # folders that may hold a part's config.json
    downloads: dict[str, int]  # bytes that a dry run left on the hub


def locate_parts(sources: Sources, kinds: tuple[str, ...], task: str, report: Report, *, fetch: bool = True) -> Located:
    paths = {kind: Path(path).expanduser() for kind, path in sources.files.items() if kind in kinds}
    if sources.comfy_models:
        models = Path(sources.comfy_models).expanduser()
        for kind, path in comfy_folder.choose(models, set(kinds) - paths.keys(), task).items():
            report.say(f"{kind}: {path}")
            paths[kind] = path
        beside = [folder / _COMFY_TOKENIZER for folder in (models, models.resolve().parent)]
        if sources.model == DEFAULT_MODEL and (tokenizer := next(filter(Path.is_dir, beside), None)):
            paths[TOKENIZER] = tokenizer

    subfolders = {TEXT: "text_encoder", VIDEO: "vae", AUDIO: "audio_vae", TOKENIZER: "tokenizer"}
    subfolders[TRANSFORMER] = "transformer_ref" if task == "ref2va" else "transformer"
    wanted = {TEXT: partial(is_used, vision=task != "t2va")}
    missing = {subfolders[kind]: wanted.get(kind, lambda name: True) for kind in kinds if kind not in paths}
    folder = Path(sources.model).expanduser()
    downloads: dict[str, int] = {}
    if missing or sources.model != DEFAULT_MODEL:
        folder, downloads = model_folder(sources.model, missing, report, fetch=fetch)
    settings = {kind: folder / name for kind, name in subfolders.items()}
    return Located(
        {kind: settings[kind] for kind in kinds} | paths,
        settings | {kind: path for kind, path in paths.items() if path.is_dir()},
        {kind: downloads[name] for kind, name in subfolders.items() if downloads.get(name)},
    )


def check_task(path: Path, metadata: dict[str, str], task: str) -> None:
    label = comfy_folder.trained_for(path, metadata)
    if label and (label == "ref2va") != (task == "ref2va"):
        needed = "Ref2VA" if task == "ref2va" else "FL2VA"
        log.warning("%s looks like %s weights, but this request needs %s ones", printable(path), label, needed)
