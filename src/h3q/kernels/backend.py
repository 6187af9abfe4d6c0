"""Which kernels a device runs, decided once and announced when it is the slow path."""

import logging
import os
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import torch

from h3q.errors import H3QError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    description: str
    triton: bool = False
    hopper: bool = False  # the products are Gluon kernels fed by the copy engine, rather than plain Triton
    fp8: bool = False  # the card has FP8 tensor cores


def pick_device(device: str | torch.device | None = None) -> torch.device:
    """The named device, checked; by default the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0][:120]
        raise H3QError(f"device '{device}' can't be used ({cause}). Name another, such as cpu or cuda:0.") from error


@cache
def backend_for(device: torch.device) -> Backend:
    """The kernel path of a device. ``H3Q_KERNELS=portable`` or ``torch`` asks for a slower one."""
    wanted = os.environ.get("H3Q_KERNELS") or "auto"
    if wanted not in ("auto", "portable", "torch"):
        raise H3QError(f"H3Q_KERNELS is '{wanted}'. Set it to auto, portable or torch.")
    obstacle = "H3Q_KERNELS=torch" if wanted == "torch" else _obstacle(device)
    if obstacle:
        backend = Backend(f"PyTorch twins on {device}, the slow path: {obstacle}")
        log.warning("kernels: %s", backend.description)
        return backend
    capability = torch.cuda.get_device_capability(device)
    hopper = capability[0] == 9 and wanted == "auto"
    if hopper and (failure := _failure("hopper_matmul", device)):
        hopper = False
        log.warning("kernels: those for Hopper don't run on this Triton (%s), so slower ones do", failure)
    kind = "Triton and Gluon for Hopper" if hopper else "Triton with pipelined loads"
    return Backend(f"{kind} on {torch.cuda.get_device_name(device)}", True, hopper, capability >= (8, 9))


def _obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need an NVIDIA GPU of the RTX 30 generation or later"
    failure = _failure("launch", device)
    return failure and f"Triton doesn't run ({failure}); install triton, or triton-windows, and a C compiler"


def _failure(module: str, device: torch.device) -> str | None:
    try:
        import_module(f"h3q.kernels.triton.{module}").probe(device)
    except Exception as error:  # a missing package, C compiler or header: each fails in its own way
        return f"{type(error).__name__}: {error}".splitlines()[0][:160]
    return None
