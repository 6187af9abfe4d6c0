"""A diffusers or transformers model whose weights are checked at once and read only while they are in use."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from h3q.checkpoint.stored import Stored
from h3q.errors import H3QError, listing
from h3q.formats.layout import FLOATS


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever another library raises about a folder's small files into one line."""
    try:
        yield
    except H3QError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise H3QError(f"{path} can't be used ({cause}). Copy it again from the MiniMax-H3 repository.") from error


class Component:
    """``model`` has no storage, except for the submodules inside a ``loaded`` block.

    Args:
        build: makes the model.
        tensors: its weights, by their names in the model.
        needed: which of the model's weights must be among them.
        dtype: the dtype that a weight runs in.
    """

    def __init__(
        self,
        path: Path,
        build: Callable[[], nn.Module],
        tensors: Mapping[str, Stored],
        needed: Callable[[str], bool],
        dtype: Callable[[str], torch.dtype],
    ) -> None:
        # The audio VAE uses a deprecated form of weight norm, about which users can do nothing.
        with reading(path), init_empty_weights(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            self.model: Any = build().eval().requires_grad_(False)
        self.path, self._tensors, self._dtype = path, tensors, dtype
        expected = self.model.state_dict(keep_vars=True)
        faults = [f"{name}: missing" for name in expected if needed(name) and name not in tensors]
        for name, tensor in tensors.items():
            if name not in expected:
                faults.append(f"{name}: a stray tensor, which nothing would apply")
            elif tensor.dtype not in FLOATS or tensor.shape != expected[name].shape:
                faults.append(f"{name}: is {tensor}, not float {list(expected[name].shape)}")
        if faults:
            raise H3QError(f"{path} doesn't fit its config.json. {listing(faults, separator='; ')}. Download it again.")
        for name, weight in self.model.named_parameters():
            weight.data = weight.data.to(dtype(name))

    def load(self, name: str, device: torch.device) -> None:
        part = self.model.get_submodule(name)
        weights = {key: self._tensors[f"{name}.{key}"].load(device) for key in part.state_dict()}
        part.load_state_dict({key: w.to(self._dtype(f"{name}.{key}")) for key, w in weights.items()}, assign=True)
        part.to(device)

    def unload(self, name: str) -> None:
        part = self.model.get_submodule(name)
        part.load_state_dict({key: w.to("meta") for key, w in part.named_parameters()}, strict=False, assign=True)

    @contextmanager
    def loaded(self, device: torch.device, *names: str) -> Iterator[Any]:
        try:
            for name in names:
                self.load(name, device)
            yield self.model
        finally:
            for name in names:
                self.unload(name)
