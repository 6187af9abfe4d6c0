"""How the blocks are run: the choices that change no bit, and the shortcuts that do."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from h3q.checkpoint.recipe import VSA_TILES, Recipe, Vsa
from h3q.errors import H3QError, printable
from h3q.kernels.attention import check_kind
from h3q.kernels.routing import Pattern, Segment, sol_pattern, vsa_pattern
from h3q.models.dit.budget import DEFAULT_BUDGET, check_budget

log = logging.getLogger(__name__)

# Sol-Attn's authors keep these dense on H3.
_DENSE_BLOCKS, _DENSE_PROGRESS = 2, 0.2


@dataclass(frozen=True)
class ExecutionConfig:
    """The first two fields never change the output."""

    attn_chunk_budget: float = DEFAULT_BUDGET
    fuse: bool = True
    attention: str = "exact"
    vsa: Vsa = Vsa()  # noqa: RUF009, since it is immutable
    sol_tau: float = 1.0
    cache: float = 0.0

    def __post_init__(self) -> None:
        check_budget(self.attn_chunk_budget)
        check_kind(self.attention)
        if self.vsa.tile not in VSA_TILES or not 0 <= self.vsa.sparsity <= 1:
            raise H3QError(
                f"VSA's tile is {self.vsa.tile} and its sparsity {self.vsa.sparsity}. Give 64, 128 or 256, and 0 to 1."
            )
        if not abs(self.sol_tau) <= 1e6:
            raise H3QError(f"Sol-Attn's tau is {self.sol_tau}. Give a number such as 1; higher is sparser.")
        if not 0 <= self.cache < math.inf:
            raise H3QError(f"the cache's threshold is {self.cache}. Give a number such as 0.04, or 0 for no cache.")

    @property
    def int8(self) -> bool:
        return self.attention.endswith("int8")

    @property
    def router(self) -> str | None:
        return self.attention[:3] if self.attention.startswith(("vsa", "sol")) else None

    def pattern(self, segments: Sequence[Segment], device: torch.device) -> Pattern:
        if self.router == "sol":
            return sol_pattern(segments, self.sol_tau, device)
        return vsa_pattern(segments, *self.vsa, device)

    def is_sparse(self, block: int, progress: float) -> bool:
        """``progress`` is the share of the steps that came before this one."""
        return self.router == "vsa" or (
            self.router == "sol" and block >= _DENSE_BLOCKS and progress > _DENSE_PROGRESS - 1e-4
        )

    def describe(self) -> str:
        tile, sparsity, references = self.vsa
        details = {
            "vsa": f" (tiles of {tile}, sparsity {sparsity:g}, {references:g} in references)",
            "sol": f" (tau {self.sol_tau:g})",
        }
        return f"{self.attention} attention{details.get(self.router or '', '')}" + f", cache {self.cache:g}" * (
            self.cache > 0
        )


class Shortcuts(NamedTuple):
    """As the user gave them. None leaves the choice to the checkpoint."""

    attention: str | None = None
    sparsity: float | None = None
    vsa_tile: int | None = None
    sol_tau: float | None = None
    cache: float | None = None

    def applied_to(self, exact: ExecutionConfig, trained: Vsa | None = None) -> ExecutionConfig:
        """``trained`` makes VSA the default, and what 8-bit attention means."""
        kind = self.attention or ("vsa" if trained else "exact")
        kind = "vsa-int8" if trained and kind == "int8" else kind
        vsa = trained or Vsa(**_given(tile=self.vsa_tile, sparsity=self.sparsity, reference_sparsity=self.sparsity))
        return replace(exact, attention=kind, vsa=vsa, **_given(sol_tau=self.sol_tau, cache=self.cache))

    def for_model(
        self, name: object, recipe: Recipe | None, exact: ExecutionConfig, *, strict: bool
    ) -> ExecutionConfig:
        """Unless ``strict``, a model that was trained sparse may be run another way, with a notice."""
        trained = recipe.vsa if recipe else None
        execution = self.applied_to(exact, trained)
        if execution.router != "vsa" and (self.sparsity, self.vsa_tile) != (None, None):
            raise H3QError("the sparsity and tile are for VSA. Leave them out, or choose vsa attention.")
        if execution.router != "sol" and self.sol_tau is not None:
            raise H3QError("tau is for Sol-Attn. Leave it out, or choose sol attention.")
        if recipe and execution.cache:
            raise H3QError(f"{name} was trained to need each of its {recipe.steps} steps. Leave out the cache.")
        if trained and execution.router != "vsa":
            if strict:
                raise H3QError(
                    f"{name} was trained for VSA, not {execution.attention} attention. Choose vsa or vsa-int8."
                )
            log.warning("%s was trained for VSA, and to_gate_compress isn't applied without it", printable(name))
        if execution.router == "vsa" and not trained:
            log.warning("%s wasn't trained for VSA, so expect damage; sol is meant for such models", printable(name))
        return execution


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
