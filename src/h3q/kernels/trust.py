"""Checking each kernel the first time that it is used, and remembering the ones that pass.

A pass is kept as an empty file in Triton's cache, named after the card, the toolchain and h3q's kernel sources. A
failure is not kept, so every run tries again and repeats its notice.
"""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from h3q.digests import source_digest
from h3q.kernels import requirements

if TYPE_CHECKING:
    from h3q.kernels.backend import Variant

log = logging.getLogger(__name__)


@cache
def is_trusted(operation: str, variant: Variant, device: torch.device) -> bool:
    """Return whether a kernel agrees with its twin on this device. A failure is announced."""
    if has_passed(operation, variant, device):
        return True
    from h3q.kernels import selftest

    result = selftest.check_kernel(operation, variant, device, thorough=False)
    if result.passed:
        with suppress(OSError):  # with a read-only cache, every run checks again
            record = _record(operation, variant, device)
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    else:
        log.warning("kernels: %s. Slower code runs in its place; please report this", result.describe())
    return result.passed


def precompile(kernels: Sequence[tuple[str, Variant]], device: torch.device) -> None:
    """Compile together whatever the first checks of these kernels will launch."""
    unchecked = [kernel for kernel in kernels if not has_passed(*kernel, device)]
    if unchecked:
        from h3q.kernels import selftest

        selftest.precompile(unchecked, device, thorough=False)


def forget(operation: str, variant: Variant, device: torch.device) -> None:
    """Drop a kernel's recorded pass."""
    with suppress(OSError):
        _record(operation, variant, device).unlink()
    is_trusted.cache_clear()


def has_passed(operation: str, variant: Variant, device: torch.device) -> bool:
    """Return whether a pass is on record. This doesn't import Triton."""
    try:
        return _record(operation, variant, device).exists()
    except OSError:
        return False


def _record(operation: str, variant: Variant, device: torch.device) -> Path:
    setup = (
        torch.cuda.get_device_name(device),
        torch.__version__,
        requirements.describe_toolchain(),
        os.environ.get("DISABLE_MMA_V3"),
        _sources_digest(),
    )
    digest = hashlib.sha256(repr(setup).encode()).hexdigest()[:24]
    return requirements.triton_cache(os.environ) / "h3q-checked" / digest / f"{operation}.{variant}"


@cache
def _sources_digest() -> str:
    return source_digest(Path(__file__).parent)
