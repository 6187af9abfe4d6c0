"""Comparing the kernels with their twins on the user's own GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from h3q.arithmetic import relative_error
from h3q.errors import one_line
from h3q.kernels import trust
from h3q.kernels.backend import OPERATIONS, Variant, pick_device, unchecked_backend

__all__ = ["KernelCheck", "check_kernel", "check_kernels"]


@dataclass(frozen=True)
class KernelCheck:
    """How one kernel compared with its twin."""

    operation: str  # a key of ``backend.OPERATIONS``
    variant: Variant
    cases: int  # how many inputs were tried
    error: float  # the largest relative L2 distance from the twin; 0 means the same bits
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None

    def describe(self) -> str:
        """Return the result as one line."""
        name = f"{self.operation} ({self.variant})"
        if self.failure:
            return f"{name} {self.failure}"
        agreement = f"is within {self.error:.1e} of PyTorch" if self.error else "has PyTorch's bits"
        return f"{name} {agreement} in {self.cases} {'case' if self.cases == 1 else 'cases'}"


def check_kernels(device: str | torch.device | None = None, *, thorough: bool = True) -> list[KernelCheck]:
    """Compare every kernel that suits the device with its twin, whatever earlier checks found.

    The list is empty where no kernel can run, as on a CPU; ``backend_for(device)`` says why.
    """
    device = pick_device(device)
    backend = unchecked_backend(device)
    kernels = [(operation, variant) for operation in OPERATIONS for variant in backend.variants(operation)]
    if kernels:
        precompile(kernels, device, thorough=thorough)
    results = [check_kernel(operation, variant, device, thorough=thorough) for operation, variant in kernels]
    for result in results:
        if not result.passed:
            trust.forget(result.operation, result.variant, device)
    return results


def check_kernel(operation: str, variant: Variant, device: torch.device, *, thorough: bool) -> KernelCheck:
    """Compare one kernel with its twin. A kernel that raises has failed, unless it only ran out of memory."""
    count = 0
    worst = 0.0
    try:
        from h3q.kernels.selftest.cases import cases_for

        precompile([(operation, variant)], device, thorough=thorough)
        with _plain_settings(device):
            for case in cases_for(operation, variant, device, thorough):
                count += 1
                error = relative_error(case.kernel().double(), case.twin().double())
                if not error <= case.tolerance:  # true of NaN too
                    failure = f"is wrong on this GPU: {error:.1e} from PyTorch for {case.name}"
                    return KernelCheck(operation, variant, count, error, failure)
                worst = max(worst, error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and launcher raise many kinds
        return KernelCheck(operation, variant, count, worst, f"doesn't run here ({one_line(error, 160)})")
    return KernelCheck(operation, variant, count, worst)


def precompile(kernels: Sequence[tuple[str, Variant]], device: torch.device, *, thorough: bool) -> None:
    """Compile the checks' launches side by side. Any fault is left for the check itself to meet and report."""
    with suppress(Exception), _plain_settings(device):
        from h3q.kernels.selftest.cases import cases_for
        from h3q.kernels.triton.launch import compiling_side_by_side

        with compiling_side_by_side():
            for operation, variant in kernels:
                for case in cases_for(operation, variant, device, thorough):
                    case.kernel()


@contextmanager
def _plain_settings(device: torch.device) -> Iterator[None]:
    """Set aside the caller's autocast, gradients and held launches, since a check can start inside any operation."""
    from h3q.kernels.triton.launch import launching_at_once

    with torch.no_grad(), torch.autocast(device.type, enabled=False), launching_at_once():
        yield
