"""Opening an H3 transformer, however it is stored, under native names and row orders."""

import json
import os
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from h3q.checkpoint.architecture import HEADS, PATCH, SETTINGS, Architecture, detect
from h3q.checkpoint.holes import guard_against_holes
from h3q.checkpoint.io.container import Container, parse_object, read_container, read_json
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.kinds import identify, transformer_prefix
from h3q.checkpoint.layer import Layer
from h3q.checkpoint.layouts import dit as dit_layout
from h3q.checkpoint.layouts import text_encoder
from h3q.checkpoint.provenance import QKV_ORDERS, Provenance, read_provenance
from h3q.errors import H3QError
from h3q.formats.layout import FLOATS
from h3q.paths import PathLike, user_path

CONTRACT = "fastvideo_inference.json"  # beside a FastH3 folder, and a metadata key in a single file


@dataclass
class Checkpoint:
    path: Path
    architecture: Architecture
    tensors: dict[str, Stored]
    metadata: dict[str, str] = field(default_factory=dict)
    container: Container = field(default_factory=Container)  # the tensors as they are stored
    layout: str = "native"  # or "official", "diffusers" or "gguf"
    prefix: str = ""
    record: Provenance = field(default_factory=Provenance)
    qkv_note: str | None = None  # says what was assumed, if nothing states the order of the QKV rows
    qkv_order: str = "native"  # the order in which the file's QKV rows were read
    allow_zeros: bool = False

    @property
    def files(self) -> list[Path]:
        return self.container.files

    @property
    def config(self) -> dict[str, Any]:
        return transformer_config(self.metadata)


def open_checkpoint(
    path: PathLike, qkv_order: str | None = None, *, allow_zeros: bool = False, probe: bool = True
) -> Checkpoint:
    """Open a native or GGUF file, the official shards, or a diffusers transformer folder or the folder around it."""
    if qkv_order not in (None, *QKV_ORDERS):
        raise H3QError(f"'{qkv_order}' is not a QKV order. Give native (all q, all k, all v) or official (by head).")
    path = locate(path)
    container = read_container(path)
    prefix, diffusers = _find_transformer(path, container)
    tensors = {name.removeprefix(prefix): tensor for name, tensor in container.tensors.items()}
    config_file = container.files[0].parent / "config.json"
    folder_config = read_json(config_file) if (diffusers or container.sharded) and config_file.exists() else {}
    try:
        if len(tensors) != len(container.tensors):
            raise H3QError(f"it holds some tensors both with and without the prefix {prefix}")
        record = read_provenance(container.metadata)
        order = qkv_order or record.qkv_order or ("official" if container.sharded else "native")
        if diffusers or order == "official":
            _require_float(tensors)
        if diffusers:
            tensors = dit_layout.from_diffusers(tensors, folder_config)
        metadata = _with_settings(container.metadata, folder_config)
        metadata = metadata | _contract(config_file.parent) if diffusers or container.sharded else metadata
        arch = detect(tensors, transformer_config(metadata))
    except H3QError as error:
        raise H3QError(f"{path} is not a usable H3 transformer: {error}. Get a complete, unaltered copy.") from None

    layout = "diffusers" if diffusers else "gguf" if container.gguf else order
    for name, shape in arch.linears().items():
        for key in (f"{name}.weight", f"{name}.bias"):
            if key in tensors and tensors[key].shape[:1] == shape[:1]:
                if not diffusers and order == "official" and name.endswith(".qkv_proj"):
                    tensors[key] = dit_layout.ungroup_heads(tensors[key], arch.attention_head_dim)
                if diffusers and arch.pdd_steps > 1 and name in HEADS:
                    tensors[key] = dit_layout.as_offsets(tensors[key], arch.pdd_steps)
    note = None
    if not (diffusers or qkv_order or record.qkv_order):
        why = "grouped by head, as in the official shards" if container.sharded else "as in every published single file"
        note = f"{path} doesn't record its QKV order; {order} is assumed, {why}. --qkv-order overrides this."
    if not allow_zeros:
        tensors |= _guarded_float_weights(path, arch, tensors)
    return Checkpoint(path, arch, tensors, metadata, container, layout, prefix, record, note, order, allow_zeros)


def _guarded_float_weights(path: Path, arch: Architecture, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Return the float linears' weights, guarded against holes. A bank of PDD offsets may well hold zeros."""
    layers = {}
    for name, shape in arch.linears().items():
        weight = tensors.get(f"{name}.weight")
        is_bank = arch.pdd_steps > 1 and name in HEADS
        if weight and weight.dtype in FLOATS and not is_bank:
            layers[name] = Layer(name, shape, None, {"weight": weight})
    return {f"{name}.weight": layer.tensors["weight"] for name, layer in guard_against_holes(layers, path).items()}


def locate(path: PathLike, task: str | None = None) -> Path:
    """Return the transformer inside a model folder, or else the path itself. "ref2va" prefers the Ref2VA weights."""
    path = user_path(path)
    fl2va = ("transformer", "FL2VA/transformer")
    ref2va = ("transformer_ref", "Ref2VA/transformer")
    names = (*ref2va, *fl2va) if task == "ref2va" else (*fl2va, *ref2va)
    folders = [path / name for name in names if os.path.isdir(path / name)]  # noqa: PTH112
    with_weights = [folder for folder in folders if any(folder.glob("*.safetensors"))]
    return next(iter(with_weights or folders), path)


def read_any_component(path: PathLike) -> Container:
    """Of a text encoder's shards, only those that H3 reads need be there."""
    return read_container(locate(path), partial(text_encoder.is_used, vision=False), others_if_present=True)


def _find_transformer(path: Path, container: Container) -> tuple[str, bool]:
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
    """Metadata whose ``config`` states these entries and lacks those that are None. Untouched if that is so already."""
    stated = transformer_config(metadata)
    wanted = {name: value for name, value in (stated | entries).items() if value is not None or name not in entries}
    if wanted == stated:
        return metadata
    return metadata | {"config": json.dumps(parse_object(metadata.get("config", "{}")) | {"transformer": wanted})}


def _contract(folder: Path) -> dict[str, str]:
    """A FastH3 folder's, with the shifts that it leaves to the schedulers' files."""
    for root in (folder, folder.absolute().parent):
        if (root / CONTRACT).exists():
            fields = read_json(root / CONTRACT)
            for stream, name in (("video", "scheduler"), ("audio", "audio_scheduler")):
                if (config := root / name / "scheduler_config.json").exists():
                    fields.setdefault(f"{stream}_scheduler_shift", read_json(config).get("shift"))
            return {CONTRACT: json.dumps(fields)}
    return {}


def _with_settings(metadata: dict[str, str], folder_config: dict[str, Any]) -> dict[str, str]:
    """Carry what only a folder's config.json says into the metadata, where a single file keeps it."""
    if folder_config.get("patch_size", list(PATCH)) != list(PATCH):
        raise H3QError(f"its config.json has a patch_size other than {list(PATCH)}")
    usual = Architecture()
    stated = {name: folder_config[name] for name in SETTINGS if name in folder_config}
    return with_config(metadata, {name: value for name, value in stated.items() if value != getattr(usual, name)})
