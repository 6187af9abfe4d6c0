"""Comparing tensors."""

import torch

FLOAT_TYPES = [torch.bfloat16, torch.float16, torch.float32]


def error(value, reference):
    """Return the relative L2 error."""
    value = value.double().cpu()
    reference = reference.double().cpu()
    return float((value - reference).norm() / reference.norm())


def raw(tensor):
    """Return a tensor's bytes."""
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
