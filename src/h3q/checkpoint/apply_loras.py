"""Applying adapters to a checkpoint: to run with its weights, or merged into float ones."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.io.stored import Stored, bytes_of, torch_dtype
from h3q.checkpoint.lora import Lora, lazy
from h3q.checkpoint.lora.adaln import AdaLNFitter
from h3q.checkpoint.lora.heads import HEAD_TENSORS
from h3q.checkpoint.lora.keys import tensor_shapes
from h3q.checkpoint.lora.patches import Dense, LowRank, Patch, Replacement
from h3q.checkpoint.lora.read import GATE
from h3q.checkpoint.source import CONTRACT, Checkpoint, with_config
from h3q.errors import H3QError
from h3q.formats.layout import FLOATS, Shape
from h3q.paths import PathLike


class Factors(NamedTuple):
    """``up @ down`` is added to a weight. They are in FP32, unrotated, and scaled."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


@dataclass(frozen=True, eq=False)
class Adapter:
    """Every adapter's patches to one tensor, in the order in which they apply."""

    shape: Shape
    patches: tuple[Patch, ...]

    @property
    def is_low_rank(self) -> bool:
        """Whether the patches are all plain LoRAs, whose ``factors`` can run beside the weight."""
        return all(patch.is_plain_lora for patch in self.patches)

    @property
    def rank(self) -> int:
        """The sum of the plain LoRAs' ranks."""
        return sum(patch.change.rank for patch in self.patches if isinstance(patch.change, LowRank))

    def factors(self) -> Factors:
        """Read a low-rank adapter's LoRAs as one pair of factors."""
        downs = []
        ups = []
        for patch in self.patches:
            assert isinstance(patch.change, LowRank)
            down = patch.load(patch.change.down)
            if patch.column_signs:
                down *= torch.tensor(patch.column_signs)
            downs.append(down)
            up = patch.load(patch.rows.to_native(patch.change.up)) * (patch.strength * patch.scale)
            ups.append(F.pad(up, (0, 0, patch.rows.start, self.shape[0] - patch.rows.start - len(up))))
        return Factors(torch.cat(downs), torch.cat(ups, dim=1))

    def merge_into_(self, values: Tensor) -> Tensor:
        """Patch the tensor's FP32 values in place, and return them."""
        for patch in self.patches:
            patch.merge_into_(values.view(len(values), -1))
        return values

    def merged_with(self, base: Stored) -> Tensor:
        """Return a float tensor with the patches merged, in FP32. A single head grows into a bank with zeros."""
        values = base.load().float()
        if len(values) < self.shape[0]:
            values = torch.cat((values, values.new_zeros((self.shape[0] - len(values), *self.shape[1:]))))
        return self.merge_into_(values)


@dataclass(frozen=True)
class _Patched(Stored):
    """A small tensor with its patches merged in FP32, and the dtype that a file should hold it in."""

    file_dtype: str = "F32"


def adapt(
    checkpoint: Checkpoint, loras: Sequence[Lora], unpruned: PathLike | None = None
) -> tuple[Checkpoint, dict[str, Adapter]]:
    """Return the adapted checkpoint, and by layer the adapters that its weights still lack.

    The checkpoint has any gates, PDD heads and schedule that the adapters bring, and their patches to norms, biases
    and other small tensors. No large tensor is read yet. An adapter of strength 0 is left out whole.
    """
    loras = [lora for lora in loras if lora.strength != 0]
    if not loras:
        return checkpoint, {}
    patches = AdaLNFitter(checkpoint, unpruned).fit(loras)
    architecture = _adapted_architecture(checkpoint, loras, patches)
    tensors = dict(checkpoint.tensors)
    linears = architecture.linears()
    adapters = {}
    for name, shape in tensor_shapes(architecture).items():
        # A replacement goes first, so that it can't wipe out another adapter.
        own_patches = sorted(patches.get(name, ()), key=lambda patch: not isinstance(patch.change, Replacement))
        if name not in tensors:
            tensors[name], own_patches = _new_gate(shape, own_patches)
        adapter = Adapter(shape, tuple(own_patches))
        layer = name.removesuffix(".weight")
        is_resized = name in HEAD_TENSORS and architecture.pdd_steps != checkpoint.architecture.pdd_steps
        if is_resized or (own_patches and layer not in linears):
            tensors[name] = _patched(checkpoint, name, adapter)
        elif own_patches:
            adapters[layer] = adapter
    metadata = _adapted_metadata(checkpoint, loras, architecture)
    return replace(checkpoint, architecture=architecture, tensors=tensors, metadata=metadata), adapters


def _adapted_architecture(
    checkpoint: Checkpoint, loras: Sequence[Lora], patches: Mapping[str, Sequence[Patch]]
) -> Architecture:
    architecture = checkpoint.architecture
    banks = [lora for lora in loras if lora.pdd_steps > 1]
    if len(banks) > 1:
        raise H3QError(f"{banks[0].path} and {banks[1].path} each bring a bank of PDD heads. Use one of them.")
    if banks and architecture.pdd_steps not in (1, banks[0].pdd_steps):
        raise H3QError(
            f"{banks[0].path} has {banks[0].pdd_steps} PDD heads, and {checkpoint.path} has {architecture.pdd_steps} "
            "of its own. Use the LoRA with the base model."
        )
    if banks:
        architecture = replace(architecture, pdd_steps=banks[0].pdd_steps)

    gate_patches = [patch for name in patches if name.endswith(GATE) for patch in patches[name]]
    if gate_patches and not architecture.gate_compress:
        if not any(isinstance(patch.change, Replacement | Dense) for patch in gate_patches):
            raise H3QError(
                f"{gate_patches[0].path} adapts VSA gates, which {checkpoint.path} lacks. "
                "Use it with the FastH3 or OmniRef model that it was trained on."
            )
        architecture = replace(architecture, gate_compress=True)
    return architecture


def _adapted_metadata(checkpoint: Checkpoint, loras: Sequence[Lora], architecture: Architecture) -> dict[str, str]:
    """Return the checkpoint's metadata with the schedule of whatever brought its heads or gates, or else a LoRA's."""
    metadata = dict(checkpoint.metadata)
    if architecture.pdd_steps != checkpoint.architecture.pdd_steps:
        metadata = with_config(metadata, {"pdd_steps": architecture.pdd_steps})
        deciding = [lora for lora in loras if lora.pdd_steps > 1]
    elif architecture.gate_compress != checkpoint.architecture.gate_compress:
        deciding = [lora for lora in loras if lora.has_gates and architecture.pdd_steps == 1]
    elif CONTRACT in metadata or architecture.gate_compress or architecture.pdd_steps > 1:
        return metadata
    else:
        deciding = list(loras)
    metadata.pop(CONTRACT, None)  # it was for the model without these heads or gates
    for lora in deciding:
        metadata |= lora.metadata
    return metadata


def _new_gate(shape: Shape, patches: list[Patch]) -> tuple[Stored, list[Patch]]:
    """Return a gate that the checkpoint lacks, and the patches still to be applied. Untrained gates are zeros."""
    if patches and isinstance(patches[0].change, Replacement):
        return patches[0].change.values, patches[1:]
    return lazy.zeros("BF16", shape), patches


def _patched(checkpoint: Checkpoint, name: str, adapter: Adapter) -> Stored:
    base = checkpoint.tensors[name]
    if base.dtype not in FLOATS:
        raise H3QError(f"{checkpoint.path} quantizes {name}, so it can't take PDD heads. Use a file that doesn't.")
    # These run in FP32, and their patches can be far smaller than a 16-bit rounding.
    needs_fp32 = name in HEAD_TENSORS or (checkpoint.architecture.pruned and "adaln" in name)
    values = lazy.kept("F32", adapter.shape, partial(adapter.merged_with, base))
    return _Patched(values.dtype, values.shape, values.spans, file_dtype="F32" if needs_fp32 else base.dtype)


def merged(checkpoint: Checkpoint, adapters: Mapping[str, Adapter], exact: Collection[str]) -> Checkpoint:
    """Return a float checkpoint with ``adapt``'s adapters merged in, one layer at a time as it is read.

    The layers in ``exact`` come in FP32, so that the only rounding is the quantizer's. The rest keep their dtype.
    """
    tensors = dict(checkpoint.tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, _Patched):
            tensors[name] = lazy.kept(tensor.file_dtype, tensor.shape, tensor.load)
    latest_weight = lazy.LatestOnly()
    latest_factors = lru_cache(maxsize=1)(Adapter.factors)
    for layer, adapter in adapters.items():
        base = tensors[f"{layer}.weight"]
        if base.dtype not in FLOATS:
            raise H3QError(f"{checkpoint.path} quantizes {layer}, so nothing can be merged into it. Start from BF16.")
        dtype = "F32" if layer in exact else base.dtype
        if adapter.is_low_rank:
            weight = lazy.from_source(dtype, base.shape, _PlusFactors(base, partial(latest_factors, adapter), dtype))
        else:
            weight = latest_weight.stored(dtype, base.shape, partial(adapter.merged_with, base))
        tensors[f"{layer}.weight"] = weight
    return replace(checkpoint, tensors=tensors)


@dataclass(frozen=True)
class _PlusFactors:
    """The bytes of a weight plus a LoRA, worked out for just the rows that are read."""

    base: Stored
    factors: Callable[[], Factors]
    dtype: str

    def read_into(self, offset: int, buffer: memoryview) -> None:
        row_bytes = Stored(self.dtype, self.base.shape[1:]).nbytes
        first_row, skipped = divmod(offset, row_bytes)
        stop_row = ceil_div(offset + len(buffer), row_bytes)
        down, up = self.factors()
        change = (up[first_row:stop_row].double() @ down.double()).float()
        total = self.base.rows(first_row, stop_row).load().float() + change
        buffer[:] = bytes_of(total.to(torch_dtype(self.dtype)))[skipped : skipped + len(buffer)]
