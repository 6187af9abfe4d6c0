"""How a few-step checkpoint was trained to be sampled: its noise levels, shifts and sparse attention."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from h3q.checkpoint.io.container import parse_object
from h3q.checkpoint.source import CONTRACT, Checkpoint
from h3q.errors import H3QError
from h3q.kernels.tiles import CUBES
from h3q.spec import shift_sigma

VSA_TILES = tuple(CUBES)
_PDD_TOP = 0.999


class Vsa(NamedTuple):
    tile: int = 64
    sparsity: float = 0.9
    reference_sparsity: float = 0.9


@dataclass(frozen=True)
class Recipe:
    name: str
    times: tuple[float, ...]  # unshifted, falling to 0
    flow_shift: float = 12.0
    audio_shift: float = 3.0
    vsa: Vsa | None = None
    noise_scale: float = 1.0  # of the starting noise and of every level

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    @property
    def sigmas(self) -> tuple[float, ...]:
        return tuple(self.noise_scale * shift_sigma(time, self.flow_shift) for time in self.times)

    def __str__(self) -> str:
        sparse = f", sparsity {self.vsa.sparsity:g} on tiles of {self.vsa.tile}" if self.vsa else ""
        return f"{self.steps} steps, shifts {self.flow_shift:g} and {self.audio_shift:g}{sparse}"


def _dmd_times(levels: Sequence[int]) -> tuple[float, ...]:
    return (*(level / 1000 for level in levels), 0.0)


_DMD = (
    Recipe("FastH3 4-step preview", _dmd_times((999, 749, 500, 250)), vsa=Vsa()),
    Recipe("FastH3 8-step V2", _dmd_times((999, 874, 749, 624, 500, 375, 250, 125)), 10.0, vsa=Vsa(64, 0.8, 0.8)),
)


def pick_recipe(
    checkpoint: Checkpoint,
    steps: int | None = None,
    flow_shift: float | None = None,
    sigmas: Sequence[float] | None = None,
    sparsity: float | None = None,
    vsa_tile: int | None = None,
) -> Recipe | None:
    """The one that agrees with what was asked for, or None for a checkpoint that takes any schedule."""

    def agrees(recipe: Recipe) -> bool:
        vsa, levels = recipe.vsa, sigmas or recipe.sigmas
        return (
            steps in (None, recipe.steps)
            and flow_shift in (None, recipe.flow_shift)
            and len(levels) == len(recipe.sigmas)
            and all(abs(given - trained) < 2e-3 for given, trained in zip(levels, recipe.sigmas, strict=True))
            and (vsa is None or (sparsity in (None, vsa.sparsity) and vsa_tile in (None, vsa.tile)))
        )

    known = _recipes(checkpoint)
    fitting = list(filter(agrees, known))
    if known and not fitting:
        raise H3QError(
            f"{checkpoint.path} ({known[0].name if len(known) == 1 else 'a few-step model'}) was trained for "
            f"{'; or '.join(map(str, known))}. Leave out the steps, sigmas, shift and sparsity, or give those."
        )
    if len(fitting) > 1 and checkpoint.architecture.pdd_steps == 1:
        raise H3QError(
            f"{checkpoint.path} has FastH3's gates, but doesn't say which model it is. "
            "Put 4step or 8step in its name, for the preview or V2, or give their sparsity: 0.9 or 0.8."
        )
    return fitting[0] if fitting else None


def named_contract(checkpoint: Checkpoint) -> dict[str, str]:
    """Metadata that says what only the file's name does, for a copy that may be called something else."""
    if CONTRACT in checkpoint.metadata or checkpoint.architecture.pdd_steps > 1:
        return {}
    if len(known := _recipes(checkpoint)) != 1:
        return {}
    recipe, fields = known[0], dict[str, Any](dmd_denoising_steps=[round(1000 * t) for t in known[0].times[:-1]])
    fields |= {"video_scheduler_shift": recipe.flow_shift, "audio_scheduler_shift": recipe.audio_shift}
    fields |= {"vsa_tile_size": recipe.vsa.tile, "vsa_sparsity": recipe.vsa.sparsity} if recipe.vsa else {}
    return {CONTRACT: json.dumps(fields)}


def _recipes(checkpoint: Checkpoint) -> list[Recipe]:
    """From FastVideo's contract; or from the tensors and, where those are alike, the name. The usual one is first."""
    arch, path = checkpoint.architecture, checkpoint.path
    if CONTRACT in checkpoint.metadata:
        try:
            return [_from_contract(parse_object(checkpoint.metadata[CONTRACT]), arch.pdd_steps, arch.gate_compress)]
        except (ValueError, TypeError, KeyError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            raise H3QError(f"{path} has a {CONTRACT} that can't be used: {cause}. Download it again.") from None
    if (heads := arch.pdd_steps) > 1:
        counts = sorted((n for n in range(1, heads + 1) if heads % n == 0), key=lambda n: abs(n - 8))
        name, vsa = ("OmniRef", Vsa(128)) if arch.gate_compress else ("PDD", None)
        shifts = arch.sigma_shift_video, arch.sigma_shift_audio
        grids = (tuple(1 - i / n for i in range(n + 1)) for n in counts[: 1 if vsa else None])
        return [Recipe(name, times, *shifts, vsa, _PDD_TOP) for times in grids]
    name = f"{path.parent.name}/{path.name}" if path.is_dir() else path.name
    named = [recipe for recipe in _DMD if re.search(rf"(?<!\d){recipe.steps}[-_ ]?step", name, re.I)]
    if arch.gate_compress:
        return named or list(_DMD)
    return [replace(recipe, vsa=None) for recipe in named[:1] if re.search("fast_?h3|fastvideo", name, re.I)]


def _from_contract(fields: dict[str, Any], heads: int, gated: bool) -> Recipe:
    def number(key: str, least: float, most: float, default: float | None = None) -> float:
        value = fields[key] if default is None else fields.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most:
            raise ValueError(f"{key} is not from {least:g} to {most:g}")
        return float(value)

    number("guidance_scale", 1, 1, 1)
    number("pdd_steps", heads, heads, 1)
    key = "pdd_step_indices" if heads > 1 else "dmd_denoising_steps"
    if not 0 < len(fields[key]) <= 1000 or any(type(entry) is not int or abs(entry) > 1000 for entry in fields[key]):
        raise ValueError(f"{key} is not a list of small whole numbers")
    times = tuple(1 - index / heads for index in fields[key]) if heads > 1 else _dmd_times(fields[key])
    if not (0.9 < times[0] <= 1 and times[-1] == 0 and all(high > low for high, low in pairwise(times))):
        raise ValueError(f"{key} doesn't go in order from noise to the clip")
    vsa = None
    if gated or fields.get("attention_backend") == "VIDEO_SPARSE_ATTN_H3":
        if (tile := fields["vsa_tile_size"]) not in VSA_TILES:
            raise ValueError("vsa_tile_size is not 64, 128 or 256")
        sparsity = number("vsa_sparsity", 0, 1)
        vsa = Vsa(
            int(tile), sparsity, 1 - number("vsa_ref_keep_rate", 0, 1) if "vsa_ref_keep_rate" in fields else sparsity
        )
    shifts = number("video_scheduler_shift", 0.1, 100, 12), number("audio_scheduler_shift", 0.1, 100, 3)
    return Recipe(
        f"FastH3, by its {CONTRACT}", times, *shifts, vsa, number("grid_max_t", 0.998, 1, _PDD_TOP) if heads > 1 else 1
    )
