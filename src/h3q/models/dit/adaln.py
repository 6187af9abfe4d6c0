"""AdaLN: each timestep's shifts, scales and gates for every block.

They depend on nothing but the timestep. An unpruned model's 26 GB of projections therefore stay in the checkpoint,
and are read once for a whole schedule.
"""

import logging
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from h3q.checkpoint.time_curve import interpolate, time_features
from h3q.kernels.backend import backend_for
from h3q.models.linear import Linear, frozen

log = logging.getLogger(__name__)

_REMEMBERED = 256  # timesteps kept beyond those asked for, at 10 MB of host memory each


class TimeEmbedder(nn.Module):
    """The projections' input in an unpruned model."""

    def __init__(self, proj_in: Linear, proj_out: Linear) -> None:
        super().__init__()
        self.proj_in, self.proj_out = proj_in, proj_out

    def forward(self, t: Tensor) -> Tensor:
        return F.silu(self.proj_out(F.silu(self.proj_in(time_features(t, self.proj_in.shape[1])))))


class TimeCurve(nn.Module):
    """The projections' input in a pruned model: a table over t, interpolated."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = frozen(table)

    def forward(self, t: Tensor) -> Tensor:
        return interpolate(self.table, t)


class AdaLN(nn.Module):
    """Projections that are small enough to stay on the device: the blocks' in order, then the final layer's."""

    def __init__(self, time: nn.Module, projections: Sequence[Linear], dtype: torch.dtype) -> None:
        super().__init__()
        self.time, self.projections, self.dtype = time, nn.ModuleList(projections), dtype

    def prepare(self, timesteps: Tensor) -> None:
        """Do ahead of time whatever is slow about these timesteps."""

    def forward(self, timesteps: Tensor) -> Tensor:
        """``[timesteps, the projections' outputs end to end]``."""
        return torch.cat(list(self._project(timesteps, self.projections)), dim=1)

    def _project(self, timesteps: Tensor, projections: Iterable[nn.Module]) -> Iterable[Tensor]:
        # A timestep's bits must not depend on its company. The Triton product sees to that; PyTorch's gets one row.
        batches = [timesteps] if backend_for(timesteps.device).triton else timesteps.split(1)
        inputs = [self.time(t).to(self.dtype) for t in batches]
        return (torch.cat([projection(x) for x in inputs]) for projection in projections)


class StoredAdaLN(AdaLN):
    """Projections that are read when a new timestep needs them. Their results wait in host memory."""

    def __init__(self, time: nn.Module, read: Callable[[torch.device], Iterable[Linear]], dtype: torch.dtype) -> None:
        super().__init__(time, [], dtype)
        self._read = read
        self._known: dict[float, Tensor] = {}
        self._warned = False

    def prepare(self, timesteps: Tensor) -> None:
        wanted = dict.fromkeys(timesteps.tolist())
        if new := [t for t in wanted if t not in self._known]:
            for t in [t for t in self._known if t not in wanted][:-_REMEMBERED]:
                del self._known[t]
            results = self._project(timesteps.new_tensor(new), self._read(timesteps.device))
            table = torch.cat([result.cpu() for result in results], dim=1)
            self._known |= {t: row.clone() for t, row in zip(new, table, strict=True)}

    def forward(self, timesteps: Tensor) -> Tensor:
        values = timesteps.tolist()
        if not self._warned and not all(t in self._known for t in values):
            self._warned = True
            log.warning(
                "each new timestep reads the AdaLN weights from the checkpoint, which is slow; "
                "call transformer.prepare(timesteps) with the whole schedule to read them once"
            )
        self.prepare(timesteps)
        return torch.stack([self._known[t].to(timesteps.device) for t in values])
