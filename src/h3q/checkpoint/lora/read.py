"""Reading an adapter's file into a ``Lora``: the patches that it makes to each native tensor."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path

from h3q.checkpoint import recipe
from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.lora import foreign, heads
from h3q.checkpoint.lora.changes import OTHER_MODEL, ModuleReader
from h3q.checkpoint.lora.files import AdapterFile, open_adapter
from h3q.checkpoint.lora.keys import Module, Target, find_target, group_by_module, tensor_shapes
from h3q.checkpoint.lora.patches import Change, Dense, LowRank, Patch, Replacement, RowOrder
from h3q.checkpoint.lora.scale import Scale, ScaleFinder
from h3q.checkpoint.releases import Release, recognise_release
from h3q.checkpoint.source import CONTRACT, Checkpoint
from h3q.errors import H3QError
from h3q.paths import PathLike, user_path

LoraSpec = PathLike | tuple[PathLike, float] | tuple[PathLike, float | None, float | None]

GATE = ".attn.to_gate_compress.weight"
ADALN_WEIGHT = ".adaln_proj.linear.weight"

_PDD_CONFIG = "pdd_config.json"
_GROUPED_QKV = re.compile(r"grouped|official|(native_)?interleaved|per[-_ ]head|head_qkv", re.IGNORECASE)


@dataclass
class Lora:
    """An adapter of any kind, checked against a model. Its weights are still in its file."""

    path: Path  # of its weights
    strength: float
    name: str = ""
    files: list[Path] = field(default_factory=list)  # every file that it was read from, side files included
    patches: dict[str, list[Patch]] = field(default_factory=dict)  # by native tensor
    scales: dict[str, set[Scale]] = field(default_factory=dict)  # of the tensors that it has factors for
    pdd_steps: int = 1  # heads in its bank
    metadata: dict[str, str] = field(default_factory=dict)  # what it says about the schedule, in a checkpoint's terms
    release: Release | None = None  # if it is a published one that needs a way of sampling of its own

    @property
    def has_gates(self) -> bool:
        """Whether the adapter brings or changes the gates of video sparse attention."""
        return any(name.endswith(GATE) for name in self.patches)

    def describe(self) -> str:
        """Return one line on what the adapter changes, how strongly, and where its scale came from."""
        text = f"LoRA {self.name}: {len(self.scales)} layers matched, strength {self.strength:g}"
        scales = {scale for of_tensor in self.scales.values() for scale in of_tensor}
        if scales:
            values = sorted({self.strength * scale.value for scale in scales})
            span = f"{values[0]:g}" if len(values) == 1 else f"{values[0]:g} to {values[-1]:g}"
            text += f", effective scale {span}, alpha from {' and '.join(sorted({scale.source for scale in scales}))}"
        if whole := len(self.patches) - len(self.scales):
            text += f", {whole} tensors patched"
        if self.pdd_steps > 1:
            text += f", {self.pdd_steps} PDD heads"
        if self.release:
            text += f"; it is {self.release}"
        return text


def read_loras(specs: Sequence[LoraSpec], checkpoint: Checkpoint) -> list[Lora]:
    """Read adapters, each given as a path, ``(path, strength)`` or ``(path, strength, alpha)``."""
    if isinstance(specs, str | os.PathLike):
        specs = [specs]
    loras = []
    for spec in specs:
        arguments = spec if isinstance(spec, tuple | list) else (spec,)
        if not 1 <= len(arguments) <= 3:
            raise H3QError(f"{spec!r} is not a LoRA. Give a path, (path, strength) or (path, strength, alpha).")
        loras.append(read_lora(checkpoint, *arguments))
    return loras


def release_of(path: PathLike) -> Release | None:
    """Return which published LoRA an adapter's file or folder is, if it is one that has its own way of sampling."""
    file = open_adapter(user_path(path))
    return recognise_release(file.path, file.tensors, file.metadata)


def read_lora(
    checkpoint: Checkpoint, path: PathLike, strength: float | None = None, alpha: float | None = None
) -> Lora:
    """Read an adapter's file or folder, and check it against a checkpoint's dimensions."""
    path = user_path(path)
    if strength is None:
        strength = 1.0
    is_valid_alpha = alpha is None or (_is_finite(alpha) and alpha > 0)
    if not _is_finite(strength) or not is_valid_alpha:
        raise H3QError(f"{path} has the strength {strength} and alpha {alpha}. Give finite numbers, alpha above 0.")
    file = open_adapter(path)
    if not file.tensors:
        raise H3QError(f"{file.path} has no tensors. {OTHER_MODEL}")
    modules, unused = group_by_module(file.tensors)
    foreign.refuse_foreign(file, modules)

    release = recognise_release(file.path, file.tensors, file.metadata)
    if release:
        foreign.refuse_unusable_release(file, release, checkpoint)

    lora = Lora(file.path, float(strength), file.name, file.files, release=release)
    builder = _PatchBuilder(lora, file, modules, checkpoint.architecture, alpha)
    for module in modules:
        unused += builder.add(module)
    if unused:
        raise foreign.unused_keys_error(file, unused)
    lora.metadata = release.as_metadata() if release else _schedule_metadata(lora, file)
    return lora


def _is_finite(number: object) -> bool:
    return isinstance(number, Real) and math.isfinite(number)


class _PatchBuilder:
    """Turns each of an adapter's modules into patches."""

    def __init__(
        self, lora: Lora, file: AdapterFile, modules: Sequence[Module], model: Architecture, alpha: float | None
    ) -> None:
        self._lora = lora
        self._model = model
        self._scales = ScaleFinder(file, modules, alpha)
        foreign.refuse_changed_base(file, self._scales.peft)
        self._trainer = file.metadata.get("ss_network_module", "")
        self._qkv_layout = file.metadata.get("qkv_layout") or self._scales.peft.get("qkv_layout")
        # An adapter may have gates or a time embedder that this model lacks. Heads are measured one at a time.
        widest = replace(model, gate_compress=True, pdd_steps=1)
        self._shapes = tensor_shapes(replace(widest, adaln_curve_grid=0)) | tensor_shapes(widest)

    def add(self, module: Module) -> list[str]:
        """Add a module's patches to the adapter, and return the keys that they don't use."""
        target = find_target(module.name, self._shapes)
        if target is None:
            return list(module.keys.values())
        if target.tensor in heads.HEAD_TENSORS:
            module = heads.with_native_bank(module, target, target.shape[0])
        reader = ModuleReader(self._lora.path, module)
        bias = self._bias_of(target)

        for role, tensor in (("set_weight", target), ("set_bias", bias)):
            if tensor and reader.has(role):
                self._add_patch(reader, tensor, Replacement(reader.matrix(role)))
        self._add_factors(reader, target, bias)
        if reader.has("oft_blocks"):
            is_lycoris = module.written.startswith("lycoris") or self._trainer.startswith("lycoris")
            self._add_patch(reader, target, reader.rotation(self._trained_shape(target), is_lycoris=is_lycoris))
        for role, tensor in (("diff", target), ("diff_b", bias)):
            if tensor and reader.has(role):
                self._add_patch(reader, tensor, Dense(reader.matrix(role)))
        if len(reader.unused_keys()) < len(module.keys):
            reader.numbers("alpha")  # LyCORIS writes one beside whole tensors too, and nothing applies it
        return reader.unused_keys()

    def _add_factors(self, reader: ModuleReader, target: Target, bias: Target | None) -> None:
        factored = reader.factored_change()
        if factored is None:
            return
        change, rank = factored
        new_shape = reader.numbers("reshape_weight")
        if new_shape is not None and (*new_shape, 1)[:2] != change.shape:
            raise reader.misfit()
        scale = self._scales.find(reader, rank, is_resized=new_shape is not None)
        self._add_patch(reader, target, change, scale)
        if bias and isinstance(change, LowRank) and reader.has("up_bias"):
            self._add_patch(reader, bias, Dense(reader.matrix("up_bias")), scale)

    def _add_patch(self, reader: ModuleReader, target: Target, change: Change, scale: Scale | None = None) -> None:
        self._check_shape(reader, target, change)
        patch = Patch(self._lora.path, change, self._row_order(reader.module, target, change), self._lora.strength)
        if scale is not None:
            patch = replace(patch, scale=scale.value, magnitude=reader.magnitude(change.shape))
            self._lora.scales.setdefault(target.tensor, set()).add(scale)
        self._lora.patches.setdefault(target.tensor, []).append(patch)

    def _bias_of(self, target: Target) -> Target | None:
        name = f"{target.tensor.removesuffix('.weight')}.bias"
        return target._replace(tensor=name, shape=self._shapes[name]) if name in self._shapes else None

    def _trained_shape(self, target: Target) -> tuple[int, int]:
        """Return the target's shape as a matrix, or that of its q, k or v."""
        rows, columns = (*target.shape, 1)[:2]
        return (rows, columns) if target.qkv_part is None else (rows // 3, columns)

    def _check_shape(self, reader: ModuleReader, target: Target, change: Change) -> None:
        if self._model.pruned and target.tensor.startswith("time_embedder."):
            return  # checked against the unpruned model's, once that is found
        rows, columns = self._trained_shape(target)
        if target.tensor.endswith(ADALN_WEIGHT):
            columns = change.shape[1]  # pruning changes this width, and `adaln` maps one to another
        if target.tensor in heads.HEAD_TENSORS and change.shape[0] > rows:
            rows *= self._count_heads(reader, target, change)
        if change.shape != (rows, columns):
            raise reader.misfit(str([self._trained_shape(target)[0], *target.shape[1:]]))

    def _count_heads(self, reader: ModuleReader, target: Target, change: Change) -> int:
        """Note how many heads a patch to a bank has, and return that."""
        count = change.shape[0] // target.shape[0]
        if count > heads.MAX_HEADS or self._lora.pdd_steps not in (1, count):
            raise reader.misfit()
        if target.diffusers_name and not isinstance(change, Replacement):
            raise H3QError(
                f"{self._lora.path} adds to a bank of PDD heads under diffusers' name {reader.module.written}. "
                "Use a version with whole heads, or one converted for ComfyUI."
            )
        self._lora.pdd_steps = count
        return count

    def _row_order(self, module: Module, target: Target, change: Change) -> RowOrder:
        length = change.shape[0]
        if target.qkv_part is not None:
            return RowOrder(target.qkv_part * length, length)
        if target.tensor.endswith(".qkv_proj.weight") and self._is_grouped_by_head(module, target):
            return RowOrder(0, length, head_dim=self._model.attention_head_dim)
        return RowOrder(0, length, target.swapped_halves)

    def _is_grouped_by_head(self, module: Module, target: Target) -> bool:
        if self._qkv_layout:
            return bool(_GROUPED_QKV.match(str(self._qkv_layout)))
        # DiffSynth-Studio trains on the official shards. Only it writes PEFT's "default" after native names.
        return module.slot == "default" and not target.diffusers_name


def _schedule_metadata(lora: Lora, file: AdapterFile) -> dict[str, str]:
    """Return what a few-step adapter says of its schedule, as the metadata of a checkpoint with it built in."""
    if file.owns_folder and (contract := file.side_file(CONTRACT)):
        return {CONTRACT: json.dumps(contract)}
    if CONTRACT in file.metadata:
        return {CONTRACT: file.metadata[CONTRACT]}
    if lora.pdd_steps > 1:
        key = recipe.PDD_BLOCK_SIZE
        block_size = file.metadata.get(key) or file.side_file(_PDD_CONFIG).get(key)
        return {key: str(block_size)} if block_size else {}
    # FastVideo keeps each variant in a subfolder of a repository whose name has the steps.
    location = "/".join(file.path.absolute().parts[-3:]) if file.owns_folder else file.name
    return recipe.adapter_contract(f"{file.metadata.get('finetuned_model', '')} {location}", has_gates=lora.has_gates)
