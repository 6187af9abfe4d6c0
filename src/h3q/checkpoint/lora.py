"""Reading a LoRA in any producer's layout as changes to native tensors. Every key is used, or the file is refused."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from h3q.checkpoint.io.container import parse_object, read_file
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.kinds import PREFIXES
from h3q.checkpoint.layouts import dit as dit_layout
from h3q.checkpoint.source import Checkpoint
from h3q.errors import H3QError, listing
from h3q.formats.layout import FLOATS, Shape
from h3q.paths import PathLike

LoraSpec = PathLike | tuple[PathLike, float] | tuple[PathLike, float, float | None]

_KEY = re.compile(
    r"(?P<module>.+?)\.(?:(?P<factor>lora_A|lora_B|lora_down|lora_up|lora\.down|lora\.up)(?P<default>\.default)?(?:\.weight)?"
    r"|(?P<other>alpha|diff|diff_b|set_weight|set_bias))"
)
_PREFIXES = ("base_model.model.", "transformer_ref.", *filter(None, PREFIXES), "")


class Factors(NamedTuple):
    """``up @ down`` is added to a weight. They are in FP32, unrotated, and scaled."""

    down: Tensor  # [rank, K]
    up: Tensor  # [N, rank]


class Branch(NamedTuple):
    """A pair of factors, still in their file."""

    down: Stored
    up: Stored
    scale: float
    first_row: int  # of the layer's outputs: diffusers adapts q, k and v apart


@dataclass
class Lora:
    path: Path
    strength: float
    branches: dict[str, list[Branch]] = field(default_factory=dict)  # by layer
    additions: dict[str, Stored] = field(default_factory=dict)  # by tensor, to be scaled by the strength
    replacements: dict[str, Stored] = field(default_factory=dict)
    alpha_sources: set[str] = field(default_factory=set)

    def describe(self) -> str:
        scales = sorted({branch.scale for branches in self.branches.values() for branch in branches})
        text = f"LoRA {self.path.name}: {len(self.branches)} layers matched, strength {self.strength:g}"
        if scales:
            span = f"{scales[0]:g}" if len(scales) == 1 else f"{scales[0]:g} to {scales[-1]:g}"
            text += f", effective scale {span}, alpha from {' and '.join(sorted(self.alpha_sources))}"
        whole = len(self.additions) + len(self.replacements)
        return text + f", {whole} tensors patched" * bool(whole)


def read_loras(specs: Sequence[LoraSpec], checkpoint: Checkpoint) -> list[Lora]:
    if isinstance(specs, str | os.PathLike):
        specs = [specs]
    return [read_lora(checkpoint, *(spec if isinstance(spec, tuple | list) else (spec,))) for spec in specs]


def read_lora(checkpoint: Checkpoint, path: PathLike, strength: float = 1.0, alpha: float | None = None) -> Lora:
    lora, arch = Lora(Path(path).expanduser(), strength), checkpoint.architecture
    if not math.isfinite(strength) or (alpha is not None and not 0 < alpha < math.inf):
        raise H3QError(f"{path} has the strength {strength} and alpha {alpha}. Give finite numbers, alpha above 0.")
    file, linears, others = read_file(lora.path), arch.linears(), arch.other_tensors()
    shapes = others | {f"{name}.weight": shape for name, shape in linears.items()}
    targets = {name.rpartition(".")[0] for name in shapes}
    targets |= {name.replace("qkv_proj", f"to_{part}") for name in linears for part in "qkv"}
    flattened = {f"lora_unet_{name.replace('.', '_')}": name for name in targets}

    modules: dict[str, dict[str, Stored]] = {}
    unused, peft = [], False
    for key, tensor in file.tensors.items():
        if (found := _KEY.fullmatch(key)) and (tensor.dtype in FLOATS or found["other"] == "alpha"):
            role = found["other"] or ("down" if found["factor"].endswith(("A", "down")) else "up")
            if modules.setdefault(found["module"], {}).setdefault(role, tensor) is tensor:
                peft |= bool(found["default"])
                continue
        unused.append(key)

    for module, parts in modules.items():
        bare = flattened.get(module) or next(module.removeprefix(p) for p in _PREFIXES if module.startswith(p))
        name = dit_layout.native_name(f"{bare}.")[:-1]
        if name not in targets or ("down" in parts) != ("up" in parts) or parts.keys() == {"alpha"}:
            unused += [f"{module}.{role}" for role in parts]
            continue
        if "down" in parts:
            layer, part = re.subn(r"\.to_[qkv]$", ".qkv_proj", name)
            down, up = parts["down"], parts["up"]
            _check_factors(lora.path, module, down, up, linears.get(layer), 3 if part else 1, arch.pruned)
            if ".ff.net.0." in f"{bare}.":
                up = dit_layout.swap_halves(up)
            elif peft and name.endswith(".qkv_proj"):  # DiffSynth-Studio trains on the official shards
                up = dit_layout.ungroup_heads(up, arch.attention_head_dim)
            value, source = _alpha(lora.path, parts.get("alpha"), file.metadata, alpha, down.shape[0])
            first_row = "qkv".index(name[-1]) * up.shape[0] if part else 0
            lora.branches.setdefault(layer, []).append(Branch(down, up, strength * value / down.shape[0], first_row))
            lora.alpha_sources.add(source)
        for role in parts.keys() - {"down", "up", "alpha"}:
            target = f"{name}.{'bias' if role in ('diff_b', 'set_bias') else 'weight'}"
            if shapes.get(target) != parts[role].shape or ".ff.net.0." in f"{bare}.":
                raise H3QError(
                    f"{lora.path} has {module}.{role}, {parts[role]}, which doesn't fit this model. {_OTHER}"
                )
            (lora.additions if role.startswith("diff") else lora.replacements)[target] = parts[role]
    if unused or not modules:
        keys = f"{len(unused)} keys that nothing in H3 would use: {listing(unused, 3)}" if unused else "no tensors"
        raise H3QError(f"{lora.path} has {keys}. {_OTHER}")
    return lora


_OTHER = "Use a plain LoRA that was made for this model."


def _check_factors(
    path: Path, module: str, down: Stored, up: Stored, shape: Shape | None, parts: int, pruned: bool
) -> None:
    fits = shape and len(down.shape) == 2 and down.count and up.shape == (shape[0] // parts, down.shape[0])
    # An unpruned model's AdaLN input is wider than a pruned one's; `adapt` projects it.
    if not shape or not fits or (down.shape[1] != shape[1] and not (pruned and _is_adaln(module))):
        layer = list(shape) if shape else "not linear"
        raise H3QError(f"{path} has factors {down} and {up} for {module}, which is {layer} here. {_OTHER}")


def _is_adaln(module: str) -> bool:
    return "adaln_proj" in module or module.endswith("norm_out.linear")


def _alpha(
    path: Path, tensor: Stored | None, metadata: Mapping[str, str], override: float | None, rank: int
) -> tuple[float, str]:
    if override is not None:
        return override, "the command"
    try:
        if tensor is not None:
            value, source = float(tensor.load().item()), "its tensors"
        elif key := next((key for key in ("alpha", "lora_alpha", "ss_network_alpha") if key in metadata), None):
            value, source = float(metadata[key]), "its metadata"
        elif "lora_adapter_metadata" in metadata:
            value, source = _adapter_alpha(parse_object(metadata["lora_adapter_metadata"])), "its metadata"
        else:
            value, source = rank, "the rank, since the file has none"
    except (ValueError, TypeError, RuntimeError):
        value, source = math.nan, ""
    if not 0 <= value < math.inf:
        raise H3QError(f"{path} has no single, readable alpha. Give one, as --lora FILE:STRENGTH:ALPHA.")
    return value, source


def _adapter_alpha(config: dict[str, object]) -> float:
    """diffusers' saved PEFT settings. Patterns and rank-stabilised scaling would make one alpha wrong."""
    settings = {key.rpartition(".")[2]: value for key, value in config.items()}
    uneven = settings.get("alpha_pattern") or settings.get("use_rslora")
    return math.nan if uneven else float(str(settings.get("lora_alpha")))


def stacked_factors(branches: Sequence[tuple[Path, Branch]], outputs: int) -> Factors:
    """Every branch of a layer as one pair, of their summed rank."""
    downs, ups = [], []
    for path, branch in branches:
        down, up = branch.down.load().float(), branch.up.load().float() * branch.scale
        if not (down.isfinite().all() and up.isfinite().all()):
            raise H3QError(f"{path} holds NaN or infinity. Download it again.")
        downs.append(down)
        ups.append(torch.nn.functional.pad(up, (0, 0, branch.first_row, outputs - branch.first_row - len(up))))
    return Factors(torch.cat(downs), torch.cat(ups, dim=1))
