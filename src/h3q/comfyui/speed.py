"""Telling when h3q would be slower than ComfyUI, because its kernels don't run."""

import os

import torch

from h3q.kernels.backend import backend_for, kernel_for
from h3q.models.dit.execution import ExecutionConfig


def slow_path_note(device: torch.device, execution: ExecutionConfig | None = None) -> str | None:
    """Return why a device can't run the kernels, with the remedy, or None if it can.

    ``execution`` adds the kernel of its attention. ``H3Q_KERNELS=torch`` asks for the slow path, so it is allowed.
    """
    if os.environ.get("H3Q_KERNELS") == "torch":
        return None
    backend = backend_for(device)
    if not backend.triton:
        remedy = f" {backend.remedy.rstrip('.')} (then restart ComfyUI)." if backend.remedy else ""
        return f"The model is unchanged, since h3q would run {backend.description}.{remedy}"
    if execution is None:
        return None
    for operation in _attention_operations(execution):
        if kernel_for(operation, device) is None:
            return f"The model is unchanged, since h3q's {operation} kernel fails its check. Choose exact attention."
    return None


def _attention_operations(execution: ExecutionConfig) -> list[str]:
    """Return the kernels that approximate attention needs. Exact attention has PyTorch's to fall back on."""
    operations = []
    if execution.int8:
        operations.append("int8_attention")
    if execution.router:
        operations.append("sparse_int8_attention" if execution.int8 else "sparse_attention")
    return operations
