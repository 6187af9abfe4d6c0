"""How the blocks are run: the choices that change no bit, and the shortcuts that do."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from h3q.checkpoint.recipe import VSA_TILES, Recipe, Vsa
from h3q.config import DEFAULT_BUDGET, ShortcutConfig
from h3q.errors import H3QError, printable
from h3q.kernels.attention import check_kind
from h3q.kernels.routing import Pattern, Segment, sol_pattern, vsa_pattern
from h3q.models.dit.budget import check_budget

log = logging.getLogger(__name__)

# Sol-Attn's authors keep the first blocks and the first steps dense on H3.
_DENSE_BLOCKS = 2
_DENSE_PROGRESS = 0.2


@dataclass(frozen=True)
class ExecutionConfig:
    """Every choice about running a block. The first two never change the output."""

    attn_chunk_budget: float = DEFAULT_BUDGET
    fuse: bool = True
    attention: str = "exact"
    vsa: Vsa = field(default_factory=Vsa)
    sol_tau: float = 1.0
    cache: float = 0.0  # the step cache's threshold; 0 for none

    def __post_init__(self) -> None:
        check_budget(self.attn_chunk_budget)
        check_kind(self.attention)
        if self.vsa.tile not in VSA_TILES:
            raise H3QError(f"VSA's tile is {self.vsa.tile}. Give 64, 128 or 256.")

    @property
    def int8(self) -> bool:
        """Whether attention runs in 8 bits."""
        return self.attention.endswith("int8")

    @property
    def router(self) -> str | None:
        """What chooses the tiles of sparse attention: ``"vsa"``, ``"sol"``, or None if it is dense."""
        name = self.attention.removesuffix("-int8")
        return name if name in ("vsa", "sol") else None

    def pattern(self, segments: Sequence[Segment], device: torch.device) -> Pattern:
        """Cut a sequence into the router's tiles."""
        if self.router == "sol":
            return sol_pattern(segments, self.sol_tau, device)
        return vsa_pattern(segments, *self.vsa, device)

    def is_sparse(self, block: int, progress: float) -> bool:
        """Return whether a block is sparse, in a step that has a share ``progress`` of the steps before it."""
        if self.router == "sol":
            return block >= _DENSE_BLOCKS and progress > _DENSE_PROGRESS - 1e-4
        return self.router == "vsa"

    def describe(self) -> str:
        """Name the choices that change the output."""
        text = f"{self.attention} attention"
        if self.router == "vsa":
            tile, sparsity, reference_sparsity = self.vsa
            text += f" (tiles of {tile}, sparsity {sparsity:g}, {reference_sparsity:g} in references)"
        if self.router == "sol":
            text += f" (tau {self.sol_tau:g})"
        if self.cache:
            text += f", cache {self.cache:g}"
        return text


def with_shortcuts(exact: ExecutionConfig, shortcuts: ShortcutConfig, trained: Vsa | None = None) -> ExecutionConfig:
    """Apply the user's shortcuts. On a model that was ``trained`` with VSA, that is the default, in 8 bits too."""
    attention = shortcuts.attention or "exact"
    vsa = Vsa()
    if trained:
        attention = {None: "vsa", "int8": "vsa-int8"}.get(shortcuts.attention, attention)
        vsa = trained
    else:
        if shortcuts.vsa_tile is not None:
            vsa = vsa._replace(tile=shortcuts.vsa_tile)
        if shortcuts.sparsity is not None:
            vsa = vsa._replace(sparsity=shortcuts.sparsity, reference_sparsity=shortcuts.sparsity)
    sol_tau = exact.sol_tau if shortcuts.sol_tau is None else shortcuts.sol_tau
    return replace(exact, attention=attention, vsa=vsa, sol_tau=sol_tau, cache=shortcuts.cache or 0.0)


def execution_for_model(
    name: object, recipe: Recipe | None, exact: ExecutionConfig, shortcuts: ShortcutConfig, *, strict: bool
) -> ExecutionConfig:
    """Apply the user's shortcuts, and refuse those that don't suit the model called ``name``.

    Unless ``strict``, a model that was trained sparse may be run another way, with a notice.
    """
    trained = recipe.vsa if recipe else None
    execution = with_shortcuts(exact, shortcuts, trained)
    if execution.router != "vsa" and (shortcuts.sparsity is not None or shortcuts.vsa_tile is not None):
        raise H3QError("the sparsity and tile are for VSA. Leave them out, or choose vsa attention.")
    if execution.router != "sol" and shortcuts.sol_tau is not None:
        raise H3QError("tau is for Sol-Attn. Leave it out, or choose sol attention.")
    if recipe and execution.cache:
        raise H3QError(f"{name} was trained to need each of its {recipe.steps} steps. Leave out the cache.")
    if trained and execution.router != "vsa":
        if strict:
            raise H3QError(f"{name} was trained for VSA, not {execution.attention} attention. Choose vsa or vsa-int8.")
        log.warning("%s was trained for VSA, and to_gate_compress isn't applied without it", printable(name))
    if execution.router == "vsa" and not trained:
        log.warning("%s wasn't trained for VSA, so expect damage; sol is meant for such models", printable(name))
    return execution
