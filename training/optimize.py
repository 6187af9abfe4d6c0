"""The training loop: it runs to a limit of time or steps, and saves as it goes."""

import math
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

_WARMUP_STEPS = 30
_DECAY_SHARE = 0.6  # the rate falls to zero over this last part of the run
_REPORT_SECONDS = 15


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalized updates, scaled to take AdamW's learning rates.

    ``torch.optim.Muon`` takes one matrix at a time, which for matrices this small is mostly kernel launches.
    """

    def __init__(self, matrices: list[nn.Parameter], lr: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            matrices = group["params"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            momentum = self.state[matrices[0]].setdefault("momentum", torch.zeros_like(gradients))
            momentum.lerp_(gradients, 0.05)
            updates = _orthogonalize(gradients.lerp(momentum, 0.95))
            rate = group["lr"] * 0.2 * max(matrices[0].shape) ** 0.5
            torch._foreach_mul_(matrices, 1 - 0.05 * group["lr"])
            torch._foreach_add_(matrices, updates.contiguous().unbind(), alpha=-rate)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values near 1, by Keller Jordan's Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


def optimize(
    name: str,
    parameters: dict[str, nn.Parameter],
    next_loss: Callable[[], Tensor],
    save: Callable[[], None],
    rate: float,
    seconds: float,
    steps: int | None = None,
) -> None:
    """Minimize a loss until either limit is reached. The learning rate follows whichever is nearer."""
    optimizers = _optimizers(parameters, rate)
    started = reported = time.monotonic()
    losses = []
    step = 0
    progress = 0.0
    while progress < 1:
        step += 1
        factor = min(step / _WARMUP_STEPS, 1, (1 - progress) / _DECAY_SHARE)
        loss = next_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * factor
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())

        now = time.monotonic()
        progress = max((now - started) / seconds, step / (steps or math.inf))
        if progress >= 1 or now - reported > _REPORT_SECONDS:
            mean = torch.stack(losses).mean().item()
            if not math.isfinite(mean):
                raise SystemExit(f"{name}: the loss is {mean} by step {step}. Lower --rate; the last save is kept.")
            print(f"{name}: {now - started:.0f} s, step {step}, loss {mean:.4f}", flush=True)
            save()
            losses.clear()
            reported = now


def _optimizers(parameters: dict[str, nn.Parameter], rate: float) -> list[torch.optim.Optimizer]:
    """Return Muon for the matrices of attention and feed-forward layers, and Adam for the rest."""
    matrices = []
    others = []
    for name, parameter in parameters.items():
        if parameter.ndim == 2 and "_blocks." in name and "adaln" not in name:
            matrices.append(parameter)
        else:
            others.append(parameter)
    adam = torch.optim.Adam(others, rate, betas=(0.9, 0.98), fused=True)
    return [adam, Muon(matrices, rate)] if matrices else [adam]
