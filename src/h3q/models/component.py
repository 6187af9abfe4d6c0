"""A text encoder or a VAE whose weights are checked at once, and read only while they are in use."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from h3q.checkpoint.inventory import Layer, TensorInventory, guard_against_holes
from h3q.checkpoint.io.container import Container
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layouts.component_rows import dequantized
from h3q.errors import H3QError
from h3q.formats import codec
from h3q.libraries import LIBRARY_LOCK
from h3q.models.embedding import EMBEDDING
from h3q.models.layer_spec import make_layer_spec
from h3q.models.linear import Linear
from h3q.runtime.offload import LayerSpec
from h3q.runtime.transfer import Tensors

# The small convolutions beside a VAE's latents. Their rows for the variance may never have been trained.
_LATENT_HEADS = ("encoder.conv_out.", "quant_conv.", "post_quant_conv.", "logs_proj.")


class DeferredModel:
    """A library's model that is built, and its library imported, only when it is first used."""

    def __init__(self, config: Any, build: Callable[[], nn.Module]) -> None:
        self.config = config
        self._build = build
        self._model: nn.Module | None = None

    @property
    def is_built(self) -> bool:
        return self._model is not None

    def built(self) -> nn.Module:
        """Return the model, waiting for any other thread that is building it."""
        if self._model is None:
            with LIBRARY_LOCK:
                if self._model is None:
                    self._model = self._build()
        return self._model


@dataclass
class Component:
    """A text encoder or a VAE. If its container has no files, it stands in for a download and can only be planned."""

    path: Path
    container: Container  # as it is stored
    module: nn.Module | DeferredModel
    tensors: dict[str, Stored]  # under the model's names
    inventory: TensorInventory
    dtype: Callable[[str], torch.dtype]  # of a layer or tensor, by name
    config_files: list[Path] = field(default_factory=list)
    dequantized_layers: frozenset[str] = frozenset()  # those that the model can only use as floats
    keeps_parts: bool = False  # what ``loaded`` reads stays on the device, until ``forget_parts``
    _specs: dict[Hashable, LayerSpec[None]] = field(default_factory=dict, init=False, repr=False, compare=False)
    _in_ram: dict[tuple[str, ...], Tensors] = field(default_factory=dict, init=False, repr=False, compare=False)
    _on_device: dict[tuple[str, ...], Tensors] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def model(self) -> Any:
        """The model, without weights except while they are loaded. Planning must not ask for it."""
        return _built(self.module)

    @property
    def is_built(self) -> bool:
        """Whether ``model`` can be had at once."""
        return not isinstance(self.module, DeferredModel) or self.module.is_built

    @property
    def config(self) -> Any:
        """The model's settings."""
        return self.module.config

    @property
    def files(self) -> list[Path]:
        """Every file that is read: the weights, any index or mmproj, and the configs."""
        return self.container.files + self.config_files

    def validated(self, allow_zeros: bool = False) -> "Component":
        """Return the component, or raise an error that names its faulty tensors.

        Unless ``allow_zeros`` is set, a weight with a zero-filled hole raises one too, when it is read.
        """
        layers = self.inventory.require_valid(self.path)
        if allow_zeros:
            return self
        self._specs.clear()
        layers.update(guard_against_holes(layers, self.path))
        convolutions = {
            name: Layer(name.rpartition(".")[0], tensor.shape, None, {"weight": tensor})
            for name, tensor in self.tensors.items()
            if len(tensor.shape) > 2 and name.endswith((".weight", ".weight_v")) and not name.startswith(_LATENT_HEADS)
        }
        for name, convolution in guard_against_holes(convolutions, self.path).items():
            self.tensors[name] = convolution.tensors["weight"]
        return self

    def unpacking_bytes(self) -> int:
        """Return the most device memory that unpacking one quantized layer takes, its float weight included."""
        sizes = [
            codec.decode_bytes(layer.format, layer.shape, self.dtype(name))
            for name, layer in self.inventory.layers.items()
            if layer.format and name != EMBEDDING
        ]
        return max(sizes, default=0)

    def layer_spec(self, *prefixes: str, without: str | None = None) -> LayerSpec[None]:
        """Return the spec of some submodules. Building it puts their weights into the model, until ``unload``."""
        key = prefixes, without
        if key not in self._specs:
            self._specs[key] = self._make_spec(prefixes, without)
        return self._specs[key]

    def _make_spec(self, prefixes: tuple[str, ...], without: str | None) -> LayerSpec[None]:
        inside = (name for prefix in prefixes for name in self._names_by_module.get(prefix, ()))
        names = [name for name in inside if without is None or not name.startswith(without)]
        layers = {name: self.inventory.layers[name] for name in names if name in self.inventory.layers}
        for name in self.dequantized_layers & layers.keys():
            layers[name] = dequantized(layers[name])
        loose = (name for name in names if name in self.tensors and name.rpartition(".")[0] not in layers)
        others = {name: self.tensors[name] for name in loose}
        return make_layer_spec(self.path, layers, others, self.dtype, partial(_assign, self.module))

    @cached_property
    def _names_by_module(self) -> dict[str, list[str]]:
        """The layers and tensors inside each submodule, at any depth."""
        index: dict[str, list[str]] = {}
        for name in (*self.inventory.layers, *self.tensors):
            module = name
            while module:
                index.setdefault(module, []).append(name)
                module = module.rpartition(".")[0]
        return index

    def keep_in_ram(self, *prefixes: str) -> None:
        """Read some submodules' weights now, so that ``loaded`` has only to copy them to the device."""
        if prefixes not in self._in_ram:
            self._in_ram[prefixes] = {name: tensor.load() for name, tensor in self.layer_spec(*prefixes).stored.items()}

    def unload(self, *prefixes: str) -> None:
        """Free the weights of some submodules."""
        for prefix in prefixes:
            for module in self.model.get_submodule(prefix).modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    setattr(module, name, nn.Parameter(weight.to("meta"), requires_grad=False))
                vars(module).pop("weight", None)  # the product that weight norm keeps

    @contextmanager
    def loaded(self, device: torch.device, *prefixes: str, without: str | None = None) -> Iterator[Any]:
        """Yield the model with some submodules' weights on a device, and free them afterwards."""
        model = self.model
        try:
            spec = self.layer_spec(*prefixes, without=without)
            spec.build(spec.convert(self._read_part(prefixes, spec, device)))
            for prefix in prefixes:
                _move_buffers(model.get_submodule(prefix), device)
            yield model
        finally:
            self.unload(*prefixes)

    def _read_part(self, prefixes: tuple[str, ...], spec: LayerSpec[None], device: torch.device) -> Tensors:
        """Return some submodules' stored tensors on a device, from the nearest place that has them."""
        kept = self._on_device.get(prefixes) or self._in_ram.get(prefixes)
        tensors = {name: kept[name].to(device) if kept else tensor.load(device) for name, tensor in spec.stored.items()}
        if self.keeps_parts:
            self._on_device[prefixes] = dict(tensors)
        return tensors

    def forget_parts(self) -> None:
        """Free what ``loaded`` has kept on the device, and keep no more."""
        self.keeps_parts = False
        self._on_device.clear()

    def require_finite(self, result: Tensor) -> Tensor:
        """Return one of the component's results, or raise an error if it holds NaN or infinity."""
        if not result.isfinite().all():
            raise self.non_finite_error()
        return result

    def non_finite_error(self) -> H3QError:
        """Return the error for a result that holds NaN or infinity."""
        return H3QError(f"{self.path} gave NaN or infinity, so it may be damaged. Download it again.")


def _built(module: nn.Module | DeferredModel) -> nn.Module:
    return module.built() if isinstance(module, DeferredModel) else module


def _assign(target: nn.Module | DeferredModel, linears: dict[str, Linear], others: dict[str, Tensor]) -> None:
    """Put loaded tensors into a model. A quantized layer replaces the model's own module."""
    model = _built(target)
    tensors = dict(others)
    for name, layer in linears.items():
        if layer.format:
            model.set_submodule(name, layer)
        else:
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in layer.tensors.items()}
    for name, tensor in tensors.items():
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        setattr(module, attribute, tensor.data if attribute in module._buffers else tensor)


def _move_buffers(model: nn.Module, device: torch.device) -> None:
    """Move a model's buffers, which are small tables such as rotary frequencies, to a device."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
