"""A diffusers or transformers model whose weights are checked at once, and read only while they are in use."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from h3q.checkpoint.component import identify
from h3q.checkpoint.container import Container, read_json
from h3q.checkpoint.declarations import read_declarations
from h3q.checkpoint.stored import Stored
from h3q.checkpoint.survey import Survey, survey_tensors
from h3q.errors import H3QError
from h3q.model.linear import Linear
from h3q.model.stream import Unit
from h3q.model.units import make_unit


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever another library raises about a part's settings into one line."""
    try:
        yield
    except H3QError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise H3QError(f"{path} can't be used ({cause}). Get it again from the MiniMax-H3 repository.") from error


def folder_config(folder: Path | None) -> dict[str, Any]:
    return read_json(folder / "config.json") if folder and (folder / "config.json").exists() else {}


def require_kind(path: Path, container: Container, kind: str) -> None:
    if (found := identify(container.tensors)) != kind:
        raise H3QError(
            f"{path} holds {f'the {found}' if found else 'something else'}, not H3's {kind}. Check the path."
        )


def empty_model(path: Path, build: Callable[[], nn.Module]) -> Any:
    """Parameters have shapes but no storage."""
    # The audio VAE uses a deprecated form of weight norm, about which users can do nothing.
    with reading(path), init_empty_weights(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        return build().eval().requires_grad_(False)


@dataclass
class Part:
    path: Path
    container: Container  # as it is stored
    model: Any
    tensors: dict[str, Stored]  # under the model's names
    survey: Survey
    dtype: Callable[[str], torch.dtype]  # of a layer or tensor, by name

    @staticmethod
    def of(
        path: Path,
        container: Container,
        model: Any,
        tensors: Mapping[str, Stored] | None,
        dtype: Callable[[str], torch.dtype],
        rename: Callable[[str], list[str]] = lambda layer: [layer],
    ) -> "Part":
        """With no ``tensors``, it stands in for weights that haven't been downloaded, and can only be planned.

        ``rename`` gives the model's names for a layer that the file's header declares.
        """
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        tensors = {name: Stored("BF16", shape) for name, shape in shapes.items()} if tensors is None else dict(tensors)
        kinds = nn.Linear | nn.Embedding
        linears = {
            name: shapes.pop(f"{name}.weight") for name, layer in model.named_modules() if isinstance(layer, kinds)
        }
        declared = read_declarations(tensors, container.metadata, rename)
        for name, weight in model.named_parameters():
            weight.data = weight.data.to(dtype(name))
        return Part(path, container, model, tensors, survey_tensors(declared, linears, shapes), dtype)

    @property
    def files(self) -> list[Path]:
        return self.container.files

    def checked(self) -> "Part":
        self.survey.sound(self.path)
        return self

    def unit(self, *prefixes: str, without: str = "\0") -> Unit[None]:
        """Building it puts the weights into the model, where they stay until ``unload``."""

        def inside(name: str) -> bool:
            return f"{name}.".startswith(tuple(f"{prefix}." for prefix in prefixes)) and not name.startswith(without)

        layers = {name: layer for name, layer in self.survey.layers.items() if inside(name)}
        others = {name: t for name, t in self.tensors.items() if inside(name) and name.rpartition(".")[0] not in layers}
        return make_unit(self.path, layers, others, self.dtype, self._assign)

    def _assign(self, linears: dict[str, Linear], others: dict[str, Tensor]) -> None:
        for name, layer in linears.items():
            if layer.format:
                self.model.set_submodule(name, layer)
            else:
                others |= {f"{name}.{suffix}": tensor for suffix, tensor in layer.tensors.items()}
        for name, tensor in others.items():
            owner, _, leaf = name.rpartition(".")
            module = self.model.get_submodule(owner)
            setattr(module, leaf, tensor.data if leaf in module._buffers else tensor)

    def unload(self, *prefixes: str) -> None:
        for prefix in prefixes:
            for module in self.model.get_submodule(prefix).modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    setattr(module, name, nn.Parameter(weight.to("meta"), requires_grad=False))
                vars(module).pop("weight", None)  # the product that weight norm keeps

    @contextmanager
    def loaded(self, device: torch.device, *prefixes: str, without: str = "\0") -> Iterator[Any]:
        try:
            self.unit(*prefixes, without=without).load(device)
            move_buffers(self.model, device)
            yield self.model
        finally:
            self.unload(*prefixes)

    def finite(self, result: Tensor) -> Tensor:
        if not result.isfinite().all():
            raise H3QError(f"{self.path} gave NaN or infinity, so it may be damaged. Download it again.")
        return result


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """They are small tables, such as rotary frequencies."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
