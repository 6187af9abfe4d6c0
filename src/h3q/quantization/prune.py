"""Replacing the time embedder and AdaLN's 26 GB by a table of the curve that the time embedding traces."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.arithmetic import relative_error
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.published_curves import PUBLISHED_RANK, PUBLISHED_ROWS, match_table, published_signs
from h3q.checkpoint.time_curve import TABLE, curve, interpolate, principal_basis, project

GRID = PUBLISHED_ROWS
RANK = PUBLISHED_RANK
# The times at which modulations are compared: both ends, and points that fall between the table's rows.
PROBES = (0.0, 0.0007, 0.013, 0.08, 0.19, 0.31, 0.44, 0.57, 0.71, 0.86, 0.999, 1.0)


@dataclass
class Pruner:
    """Iterating yields each pruned tensor by name. The work is done on the CPU, so the device never changes a byte."""

    tensors: Mapping[str, Stored]
    error: float = 0.0  # the worst relative L2 error of a pruned layer's modulation so far

    def layers(self) -> list[str]:
        """Return the names of the AdaLN projections."""
        return [name.removesuffix(".weight") for name in self.tensors if name.endswith(".adaln_proj.linear.weight")]

    def replaced(self) -> set[str]:
        """Return the names of the source's tensors that pruning drops or rewrites."""
        return {name for name in self.tensors if name.startswith("time_embedder.") or ".adaln_proj." in name}

    def written(self) -> dict[str, Stored]:
        """Return the dtypes and shapes of the new tensors, which are those of Comfy-Org's pruned files."""
        tensors = {TABLE: Stored("F32", (GRID, RANK))}
        for layer in self.layers():
            (rows,) = self.tensors[f"{layer}.bias"].shape
            tensors[f"{layer}.weight"] = Stored("F16", (rows, RANK))
            tensors[f"{layer}.bias"] = Stored("F16", (rows,))
        return tensors

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        points = curve(self.tensors, torch.linspace(0, 1, GRID))
        mean, basis = _oriented_basis(points)
        table = ((points - mean) @ basis.T).float()
        yield TABLE, table

        probes = torch.tensor(PROBES)
        inputs = torch.cat((basis, mean, curve(self.tensors, probes)))  # so that each weight is read only once
        for layer in self.layers():
            bias = self.tensors[f"{layer}.bias"].load()
            products = project(self.tensors[f"{layer}.weight"], inputs)
            on_basis, on_mean, on_probes = products.tensor_split((RANK, RANK + 1), dim=1)
            new_weight = on_basis.half()
            new_bias = (on_mean[:, 0] + bias).half()
            modulation = F.linear(interpolate(table, probes), new_weight.float(), new_bias.float())
            self.error = max(self.error, relative_error(modulation, on_probes.T + bias))
            yield f"{layer}.weight", new_weight
            yield f"{layer}.bias", new_bias


def _oriented_basis(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the curve's mean and ``RANK`` axes.

    An SVD's signs are arbitrary. These are the published tables', so that LoRAs trained on those act alike here.
    """
    mean, basis = principal_basis(points, RANK)
    basis = F.pad(basis, (0, 0, 0, RANK - len(basis)))
    variant = match_table((points - mean) @ basis.T)
    return mean, basis * torch.tensor(published_signs(variant)[:RANK])[:, None]
