"""Replacing the time embedder and AdaLN's 26 GB by a table of the curve that the time embedding traces."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.time_curve import curve, interpolate, project

GRID, RANK = 1025, 8
# Where modulations are compared: both ends, and points that fall between the table's rows.
PROBES = (0.0, 0.0007, 0.013, 0.08, 0.19, 0.31, 0.44, 0.57, 0.71, 0.86, 0.999, 1.0)


@dataclass
class Pruner:
    """A centred rank-8 basis of the curve, fitted on the CPU so that the device never changes the bytes."""

    tensors: Mapping[str, Stored]
    error: float = 0.0  # the worst relative L2 error of a pruned layer's modulation so far

    def layers(self) -> list[str]:
        return [name.removesuffix(".weight") for name in self.tensors if name.endswith(".adaln_proj.linear.weight")]

    def replaced(self) -> set[str]:
        return {name for name in self.tensors if name.startswith("time_embedder.") or ".adaln_proj." in name}

    def written(self) -> dict[str, Stored]:
        """In the dtypes of Comfy-Org's pruned files."""
        tensors = {"adaln_t_table": Stored("F32", (GRID, RANK))}
        for layer in self.layers():
            (rows,) = self.tensors[f"{layer}.bias"].shape
            tensors |= {f"{layer}.weight": Stored("F16", (rows, RANK)), f"{layer}.bias": Stored("F16", (rows,))}
        return tensors

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        points, probes = curve(self.tensors, torch.linspace(0, 1, GRID)), torch.tensor(PROBES)
        mean = points.mean(0, keepdim=True)
        basis = torch.linalg.svd((points - mean).nan_to_num(), full_matrices=False).Vh[:RANK]
        basis = basis * basis.gather(1, basis.abs().argmax(1, keepdim=True)).sign()  # an SVD's signs are arbitrary
        basis = F.pad(basis, (0, 0, 0, RANK - len(basis)))
        table = ((points - mean) @ basis.T).float()
        yield "adaln_t_table", table
        inputs = torch.cat((basis, mean, curve(self.tensors, probes)))
        for layer in self.layers():
            products, bias = project(self.tensors[f"{layer}.weight"], inputs), self.tensors[f"{layer}.bias"].load()
            new_weight, new_bias = products[:, :RANK].half(), (products[:, RANK] + bias).half()
            exact = products[:, RANK + 1 :].T + bias
            pruned = F.linear(interpolate(table, probes), new_weight.float(), new_bias.float())
            self.error = max(self.error, float((pruned - exact).norm() / exact.norm().clamp(min=1e-30)))
            yield f"{layer}.weight", new_weight
            yield f"{layer}.bias", new_bias
