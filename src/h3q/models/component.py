"""A diffusers or transformers model whose weights are checked at once, and read only while they are in use."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from h3q.checkpoint.inventory import TensorInventory, inventory_of_tensors
from h3q.checkpoint.io.container import Container
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.quant_metadata import read_quant_metadata
from h3q.errors import H3QError
from h3q.models.layer_spec import make_layer_spec
from h3q.models.linear import Linear
from h3q.runtime.offload import LayerSpec


@dataclass
class Component:
    path: Path
    container: Container  # as it is stored
    model: Any
    tensors: dict[str, Stored]  # under the model's names
    inventory: TensorInventory
    dtype: Callable[[str], torch.dtype]  # of a layer or tensor, by name

    @staticmethod
    def of(
        path: Path,
        container: Container,
        model: Any,
        tensors: Mapping[str, Stored] | None,
        dtype: Callable[[str], torch.dtype],
        rename: Callable[[str], list[str]] = lambda layer: [layer],
    ) -> "Component":
        """With no ``tensors``, it stands in for weights that haven't been downloaded, and can only be planned.

        ``rename`` gives the model's names for a layer that the file's header declares.
        """
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        tensors = {name: Stored("BF16", shape) for name, shape in shapes.items()} if tensors is None else dict(tensors)
        kinds = nn.Linear | nn.Embedding
        linears = {
            name: shapes.pop(f"{name}.weight") for name, layer in model.named_modules() if isinstance(layer, kinds)
        }
        declared = read_quant_metadata(tensors, container.metadata, rename)
        for name, weight in model.named_parameters():
            weight.data = weight.data.to(dtype(name))
        return Component(path, container, model, tensors, inventory_of_tensors(declared, linears, shapes), dtype)

    @property
    def files(self) -> list[Path]:
        return self.container.files

    def checked(self, allow_zeros: bool = False) -> "Component":
        self.inventory.sound(self.path)
        return self

    def unit(self, *prefixes: str, without: str = "\0") -> LayerSpec[None]:
        """Building it puts the weights into the model, where they stay until ``unload``."""

        def inside(name: str) -> bool:
            return f"{name}.".startswith(tuple(f"{prefix}." for prefix in prefixes)) and not name.startswith(without)

        layers = {name: layer for name, layer in self.inventory.layers.items() if inside(name)}
        others = {name: t for name, t in self.tensors.items() if inside(name) and name.rpartition(".")[0] not in layers}
        return make_layer_spec(self.path, layers, others, self.dtype, self._assign)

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
