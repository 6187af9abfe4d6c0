"""Opening an H3 transformer, however it is stored, under native names and row orders."""

import json
import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from h3q.checkpoint import layouts
from h3q.checkpoint.architecture import PATCH, SETTINGS, Architecture, detect
from h3q.checkpoint.component import identify, transformer_prefix
from h3q.checkpoint.container import Container, parse_object, read_container, read_json
from h3q.checkpoint.stored import Stored
from h3q.errors import H3QError
from h3q.formats.layout import FLOATS

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


@dataclass
class Checkpoint:
    path: Path
    architecture: Architecture
    tensors: dict[str, Stored]
    metadata: dict[str, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Open a native file, the official shards, or a diffusers transformer folder or the model folder around it."""
    path = Path(path).expanduser()
    if (path / "transformer").is_dir():
        path /= "transformer"
    container = read_container(path)
    prefix, diffusers = _locate(path, container)
    tensors = {name.removeprefix(prefix): tensor for name, tensor in container.tensors.items()}
    config_file = container.files[0].parent / "config.json"
    folder_config = read_json(config_file) if (diffusers or container.sharded) and config_file.exists() else {}
    try:
        if len(tensors) != len(container.tensors):
            raise H3QError(f"it holds some tensors both with and without the prefix {prefix}")
        if diffusers or container.sharded:
            _require_float(tensors)
        if diffusers:
            tensors = layouts.from_diffusers(tensors, folder_config)
        metadata = _with_settings(container.metadata, folder_config)
        architecture = detect(tensors, transformer_config(metadata))
    except H3QError as error:
        raise H3QError(f"{path} is not a usable H3 transformer: {error}. Get a complete, unaltered copy.") from None
    if container.sharded and not diffusers:
        for name, tensor in tensors.items():
            if name.endswith(".qkv_proj.weight") and tensor.shape == architecture.linears().get(name[:-7]):
                tensors[name] = layouts.ungroup_heads(tensor, architecture.attention_head_dim)
    return Checkpoint(path, architecture, tensors, metadata, container.files)


def _locate(path: Path, container: Container) -> tuple[str, bool]:
    if found := transformer_prefix(container.tensors):
        return found
    if re.search(r"-\d+-of-\d+\.safetensors$", path.name):
        raise H3QError(f"{path} is one shard of several. Give the folder that holds them all and their index.")
    kind = identify(container.tensors)
    what = f"{'an' if kind.startswith('a') else 'a'} {kind}, not" if kind else "not"
    raise H3QError(f"{path} is {what} a MiniMax-H3 transformer. Give an H3 file such as those in diffusion_models.")


def _require_float(tensors: dict[str, Stored]) -> None:
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.dtype not in FLOATS:
            raise H3QError(f"{name} is {tensor.dtype}, but quantized weights are read only in native names and order")


def transformer_config(metadata: dict[str, str]) -> dict[str, Any]:
    """The entries of ``config`` that ComfyUI lays over its detector's result."""
    try:
        config = parse_object(metadata.get("config", "{}")).get("transformer", {})
    except ValueError as error:
        raise H3QError(f"its config metadata is not valid JSON ({error})") from None
    if not isinstance(config, dict):
        raise H3QError("its config metadata has a transformer entry that is not an object")
    return config


def with_config(metadata: dict[str, str], entries: dict[str, Any]) -> dict[str, str]:
    """Metadata whose ``config`` states these entries, and is untouched if it does already."""
    stated = transformer_config(metadata)
    if stated | entries == stated:
        return metadata
    config = parse_object(metadata.get("config", "{}")) | {"transformer": stated | entries}
    return metadata | {"config": json.dumps(config)}


def _with_settings(metadata: dict[str, str], folder_config: dict[str, Any]) -> dict[str, str]:
    """Carry what only a folder's config.json says into the metadata, where a single file keeps it."""
    if folder_config.get("patch_size", list(PATCH)) != list(PATCH):
        raise H3QError(f"its config.json has a patch_size other than {list(PATCH)}")
    usual = Architecture()
    stated = {name: folder_config[name] for name in SETTINGS if name in folder_config}
    return with_config(metadata, {name: value for name, value in stated.items() if value != getattr(usual, name)})
