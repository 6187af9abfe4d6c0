"""Choosing the kernels that a device runs. A slow path announces itself, once."""

import logging
import os
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

from h3q.errors import H3QError, one_line
from h3q.kernels import requirements, trust

log = logging.getLogger(__name__)

# "hopper" is Gluon on wgmma, "mma" is Gluon on the mma.sync that RTX cards have, and "plain" is Triton for any GPU.
Variant = Literal["hopper", "mma", "plain"]

# Each operation's kernels, the fastest first.
OPERATIONS: dict[str, tuple[Variant, ...]] = {
    "quantize": ("plain",),
    "norm_rope": ("plain",),
    "matmul": ("hopper", "mma", "plain"),
    "exact_attention": ("plain",),
    "int8_attention": ("hopper", "mma", "plain"),
    "sparse_attention": ("hopper", "plain"),
    "sparse_int8_attention": ("hopper", "mma", "plain"),
    "unpack": ("plain",),
    "unpack_gguf": ("plain",),
    "requantize": ("plain",),
    "requantize_gguf": ("plain",),
}
# Every block needs these, so they are checked before the backend is chosen. The rest are checked at their first use.
ESSENTIAL_OPERATIONS = ("quantize", "norm_rope", "matmul")


@dataclass(frozen=True)
class Backend:
    """The kernel path of one device."""

    description: str
    triton: bool = False  # without it, the twins run
    hopper: bool = False
    blackwell: bool = False  # the RTX 50 generation
    fp8: bool = False  # the card has FP8 tensor cores
    amd: bool = False
    remedy: str | None = None  # on the slow path: what would bring the kernels back, as a sentence

    def variants(self, operation: str) -> list[Variant]:
        """Return the operation's kernels that suit this device, the fastest first."""
        suits = {"hopper": self.hopper, "mma": not self.amd, "plain": True}
        return [variant for variant in OPERATIONS[operation] if self.triton and suits[variant]]


def pick_device(device: str | torch.device | None = None) -> torch.device:
    """Return the named device after checking that it works. The default is the GPU, if there is one."""
    if device is None:
        device = _default_device()
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = one_line(error, 120)
        raise H3QError(f"device '{device}' can't be used ({cause}). Name another, such as cpu or cuda:0.") from error


def kernel_for(operation: str, device: torch.device) -> Variant | None:
    """Return the operation's fastest kernel that agrees with its twin on this device, or None to run the twin."""
    return _first_trusted(backend_for(device), operation, device)


@cache
def backend_for(device: torch.device) -> Backend:
    """Return the kernel path of a device. ``H3Q_KERNELS=portable`` or ``torch`` asks for a slower one."""
    backend = unchecked_backend(device)
    if backend.triton:
        backend = _checked(backend, device)
    if not backend.triton:
        remedy = f". {backend.remedy}" if backend.remedy else ""
        log.warning("kernels: %s%s", backend.description, remedy)
    return backend


def unchecked_backend(device: torch.device) -> Backend:
    """Return the path that the device and the installed Triton allow, before any kernel is compared with its twin."""
    wanted = os.environ.get("H3Q_KERNELS") or "auto"
    if wanted not in ("auto", "portable", "torch"):
        raise H3QError(f"H3Q_KERNELS is '{wanted}'. Set it to auto, portable or torch.")
    if wanted == "torch":
        return _slow_backend(device, "H3Q_KERNELS=torch", "Unset H3Q_KERNELS.")
    if not requirements.is_supported(device):
        return _slow_backend(device, *requirements.UNSUPPORTED)
    if torch.version.hip:
        backend = Backend(f"Triton for AMD on {torch.cuda.get_device_name(device)}", triton=True, amd=True)
    else:
        backend = _nvidia_backend(device, allow_hopper=wanted == "auto")
    # Passes on record show that this Triton builds kernels, so planning a run need not import it.
    if all(trust.has_passed(*kernel, device) for kernel in _essential_kernels(backend)):
        return backend
    obstacle = requirements.find_obstacle(device)
    return _slow_backend(device, *obstacle) if obstacle else backend


def _essential_kernels(backend: Backend) -> list[tuple[str, Variant]]:
    return [(operation, backend.variants(operation)[0]) for operation in ESSENTIAL_OPERATIONS]


def _nvidia_backend(device: torch.device, allow_hopper: bool) -> Backend:
    name = torch.cuda.get_device_name(device)
    capability = torch.cuda.get_device_capability(device)
    fp8 = capability >= (8, 9)
    if capability[0] == 9 and allow_hopper:
        return Backend(f"Triton and Gluon for Hopper on {name}", triton=True, hopper=True, fp8=fp8)
    # Unless told not to, Triton gives Hopper's own wgmma to every kernel that isn't written for mma.sync.
    is_mixed = capability[0] == 9 and os.environ.get("DISABLE_MMA_V3") != "1"
    instructions = "mma.sync and wgmma" if is_mixed else "mma.sync"
    return Backend(
        f"Triton and Gluon for {instructions} on {name}", triton=True, blackwell=capability[0] >= 10, fp8=fp8
    )


def _checked(backend: Backend, device: torch.device) -> Backend:
    """Return the backend if its essential kernels are right, and otherwise a slower one."""
    trust.precompile(_essential_kernels(backend), device)
    for operation in ESSENTIAL_OPERATIONS:
        if _first_trusted(backend, operation, device) is None:
            return _slow_backend(device, f"the {operation} kernel fails its check", requirements.wrong_kernel_remedy())
    if backend.hopper and _first_trusted(backend, "matmul", device) != "hopper":
        return _nvidia_backend(device, allow_hopper=False)
    return backend


def _first_trusted(backend: Backend, operation: str, device: torch.device) -> Variant | None:
    for variant in backend.variants(operation):
        if trust.is_trusted(operation, variant, device):
            return variant
    return None


def _slow_backend(device: torch.device, cause: str, remedy: str | None) -> Backend:
    return Backend(f"plain PyTorch on {device}, the slow path: {cause}", remedy=remedy)


def _default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return "cpu"
