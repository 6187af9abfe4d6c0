"""Building a model without its weights."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from h3q.checkpoint.io.container import read_json
from h3q.errors import H3QError, one_line
from h3q.libraries import LIBRARY_LOCK

_INITIALIZERS = {"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "constant_", "zero_", "fill_"}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever another library raises about a component's settings into one line."""
    try:
        yield
    except H3QError:
        raise
    except Exception as error:
        remedy = "Get it again from the MiniMax-H3 repository"
        raise H3QError(f"{path} can't be used ({one_line(error)}). {remedy}.") from error


def folder_config(folder: Path | None) -> dict[str, Any]:
    """Return a folder's config.json, or nothing if there is no folder or it has none."""
    return read_json(folder / "config.json") if folder and (folder / "config.json").exists() else {}


class _UnallocatedWeights(TorchFunctionMode):
    """Makes ``torch.empty``, which layers use for their weights, give meta tensors. It affects only this thread.

    Tables such as rotary frequencies are computed by other functions, so they stay real. Initializing a meta tensor is
    skipped, since PyTorch would spend a millisecond in Python on each to change nothing.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        if func is torch.empty:
            options["device"] = "meta"
        subject = args[0] if args else options.get("tensor")
        if isinstance(subject, torch.Tensor) and subject.is_meta:
            if getattr(func, "__name__", "") in _INITIALIZERS:
                return subject
            if func is torch._weight_norm:
                return subject.data
            if func is torch.norm_except_dim and args[2:] == (0,):
                return subject.new_empty((len(subject),) + (1,) * (subject.ndim - 1))
        return func(*args, **options)


def empty_model(path: Path, build: Callable[[], nn.Module]) -> Any:
    """Return a model whose parameters have shapes but no storage."""
    with reading(path), _UnallocatedWeights():
        model = build()
    for module in model.modules():
        module.training = False
        for name, weight in module._parameters.items():
            if weight is not None and weight.is_meta:
                weight.requires_grad = False
            elif weight is not None:
                module._parameters[name] = nn.Parameter(weight.to("meta"), requires_grad=False)
    return model


def empty_library_model(path: Path, module: str, name: str, build: Callable[[Any], nn.Module]) -> Any:
    """Import a class of diffusers' or transformers', and return the empty model that ``build`` makes of it."""
    with LIBRARY_LOCK:  # they also patch torch.nn.init, and we the warning filters, for the whole process
        try:
            model_class = getattr(import_module(module), name)
        except Exception as error:  # a broken install fails in many ways
            remedy = f"Install {module} again, in a version that h3q's requirements allow"
            raise H3QError(f"{path} needs {module}, which can't be imported ({one_line(error)}). {remedy}.") from error
        # The audio VAE uses a deprecated form of weight norm, about which users can do nothing.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return empty_model(path, lambda: build(model_class))
