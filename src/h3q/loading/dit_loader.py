"""Building the transformer from a checkpoint. Every tensor is applied or refused by name."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from h3q.checkpoint.apply_loras import Adapter, adapt
from h3q.checkpoint.architecture import BLOCK_LINEAR, HEADS
from h3q.checkpoint.inventory import ATTENTION_HINT, Layer, validated_layers
from h3q.checkpoint.io.stored import Stored, torch_dtype
from h3q.checkpoint.lora import Lora, LoraSpec, read_loras
from h3q.checkpoint.source import Checkpoint
from h3q.errors import H3QError, listing, printable
from h3q.formats.codec import activation_encoding
from h3q.formats.int8_at_use import Int8AtUse, int8_at_use
from h3q.formats.layout import Format
from h3q.kernels.attention import check_kind
from h3q.kernels.backend import backend_for
from h3q.loading.lora import lora_tensors, merging, merging_bytes
from h3q.loading.overlay import BaseStacks, Overlay, overlaid_spec, runnable_blocks
from h3q.models.dit.adaln import AdaLN, StoredAdaLN, TimeCurve, TimeEmbedder
from h3q.models.dit.block import BlockWeights
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.footprint import BlockFootprint
from h3q.models.dit.placement import MemoryEstimator, TransformerPlacement
from h3q.models.dit.transformer import Transformer
from h3q.models.layer_spec import Recoding, make_layer_spec, under
from h3q.models.linear import Linear, frozen
from h3q.paths import PathLike
from h3q.quantization.encode import plan_formats
from h3q.runtime.memory import StackFootprint
from h3q.runtime.offload import LayerOffloader, LayerSpec, Placement

log = logging.getLogger(__name__)

RESIDENT_ADALN_BYTES = 2**28  # a pruned model's projections take 87 to 165 MB, an unpruned one's 13 to 26 GB

# Each maps a member of BlockWeights or Transformer to its name in a checkpoint.
_BLOCK_LINEARS = {
    "qkv_proj": "attn.qkv_proj",
    "out_proj": "attn.out_proj",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
    "to_gate_compress": "attn.to_gate_compress",
}
_BLOCK_NORMS = {"norm1": "norm1", "q_norm": "attn.q_norm", "k_norm": "attn.k_norm", "norm2": "norm2"}
_FP32_LINEARS = {
    "video_patch_proj": "video_patch_proj",
    "audio_patch_proj": "audio_patch_proj",
    "video_out": "final_layer.video_out",
    "audio_out": "final_layer.audio_out",
}


@dataclass(frozen=True)
class DitLoader:
    """A checked checkpoint, and how each of its components becomes a module."""

    checkpoint: Checkpoint  # with any gates, PDD heads, small patches and schedule that the adapters bring
    layers: dict[str, Layer]
    formats: dict[str, Format]  # for float layers that are quantized as they load
    loras: list[Lora]
    adapters: dict[str, Adapter]  # by layer
    dtype: torch.dtype
    base_tensors: Mapping[str, Stored]  # the checkpoint's, before any adapter

    @staticmethod
    def plan(
        checkpoint: Checkpoint,
        dtype: torch.dtype = torch.bfloat16,
        quantize: str | None = None,
        loras: Sequence[LoraSpec] = (),
        unpruned: PathLike | None = None,
    ) -> "DitLoader":
        """Return a loader, after making every check that needs no large tensor."""
        if dtype not in (torch.bfloat16, torch.float32):
            raise H3QError(f"H3 can't run in {dtype}: its activations overflow FP16. Use bfloat16 or float32.")
        layers = validated_layers(checkpoint)
        _check_extras(checkpoint, layers)
        found = read_loras(loras, checkpoint)
        adapted, adapters = adapt(checkpoint, found, unpruned)
        for lora in found:
            log.warning("%s", printable(lora.describe()))
        if found:
            layers = validated_layers(adapted)
        formats = plan_formats(layers, quantize) if quantize else {}
        if quantize == "int8":
            layers = {name: _multiplied_in_int8(layer) for name, layer in layers.items()}
        return DitLoader(adapted, layers, formats, found, adapters, dtype, checkpoint.tensors)

    def block_formats(self) -> list[Format | None]:
        """Return the format that each of the blocks' linear layers runs in; None for a float one."""
        return [self._format(name) for name in self.layers if BLOCK_LINEAR.fullmatch(name)]

    def describe(self) -> str:
        """Return a phrase that names the blocks' formats."""
        names = " and ".join(sorted({fmt.name if fmt else "float" for fmt in self.block_formats()}))
        phrases = [f"{names} weights"]
        if self.formats:
            phrases.append("quantized while loading")
        if any(isinstance(fmt, Int8AtUse) for fmt in self.block_formats()):
            phrases.append("run as INT8")
        return ", ".join(phrases)

    def memory_estimator(self, device: torch.device) -> MemoryEstimator:
        """Return what the transformer takes in memory, adapters included, without reading a weight."""
        architecture = self.checkpoint.architecture
        blocks = StackFootprint.of([self.block(name, device) for name in self._stacks["blocks"]], device)
        refiner = StackFootprint.of([self.block(name, device) for name in self._stacks["refiner"]], device)

        small_layers = [name for name in self.layers if "blocks." not in name and "adaln" not in name]
        fixed = sum(self._linear_spec(name, device).nbytes for name in small_layers)
        fixed += max((merging_bytes(self.layers[name].shape) for name in self._merges), default=0)
        projections = self._adaln_specs(device)
        adaln = StackFootprint.of(projections, device)
        adaln_is_resident = adaln.count * adaln.stored <= RESIDENT_ADALN_BYTES
        if adaln_is_resident:
            fixed += sum(spec.nbytes for spec in projections)

        # The first block is the likeliest to have been kept dense, and a LoRA may adapt any few.
        sampled = {"blocks.0", f"blocks.{architecture.num_layers // 2}", self._most_adapted_block()}
        formats = {name: fmt for name in self.layers if (fmt := self._format(name))}
        head_dim = architecture.attention_head_dim
        footprints = [
            BlockFootprint.of(self._layers_with_factors(name, device), formats, head_dim, self.dtype, device)
            for name in sorted(sampled)
        ]
        stored_adaln = None if adaln_is_resident else adaln
        return MemoryEstimator(
            self.checkpoint, self.dtype, blocks, refiner, stored_adaln, fixed, footprints, bool(self.formats)
        )

    def transformer(
        self,
        device: torch.device,
        execution: ExecutionConfig,
        placement: TransformerPlacement | None = None,
        vram: float | None = None,
        advance: Callable[[float], None] = lambda blocks: None,
        reuse: Transformer | None = None,
    ) -> Transformer:
        """Load the transformer.

        Args:
            placement: where the blocks wait; by default all are resident.
            vram: bytes of device memory that a step must stay within.
            advance: called with 1 as each block is loaded.
            reuse: a transformer from the same file, ``quantize`` and ``dtype``, with any adapters. Its base blocks are
                taken over, unless an adapter of either is merged into them; the bits are those of a fresh load. It is
                emptied to make room and can't run afterwards, but can be given again if this load fails.
        """
        architecture = self.checkpoint.architecture
        estimator = self.memory_estimator(device)
        check_kind(execution.attention, architecture.attention_head_dim)
        backend = backend_for(device)  # a slow path says so now, not after the wait
        self._warn_of_costs(device)
        placement = placement or TransformerPlacement(
            Placement(estimator.blocks.count), Placement(estimator.refiner.count)
        )

        overlay_specs = {stack: self._overlay_specs(names, device) for stack, names in self._stacks.items()}
        _encode_factors(spec for specs in overlay_specs.values() for spec in specs)
        reusable = self._make_room(reuse, device)
        members: dict[str, Any] = {}
        base_stacks = {}
        # The refiner goes first: it is resident only when everything is, so it may have memory to give up.
        for stack, where in (("refiner", placement.refiner), ("blocks", placement.blocks)):
            progress = advance if stack == "blocks" else lambda blocks: None
            base = self._base_stack(stack, device, where, progress, reusable.get(stack))
            overlays = LayerOffloader(overlay_specs[stack], device, where) if overlay_specs[stack] else None
            members[stack] = runnable_blocks(base, overlays)
            if not self._has_merges(stack):
                base_stacks[stack] = base

        members |= self._small_members(device)
        members["base_stacks"] = BaseStacks(base_stacks)
        members["adaln"] = self._adaln(device, is_resident=estimator.adaln is None)
        members["fit"] = partial(estimator.fit, placement, vram)
        model = Transformer(architecture, self.dtype, execution, **members)
        if backend.triton:
            model.compile_kernels()
        reusable.clear()  # only now does `reuse` let go, so that a load that was cut short can be tried again
        return model.eval()

    def block(self, name: str, device: torch.device) -> LayerSpec[BlockWeights]:
        """Return the spec of one block, with its adapters."""
        base = self._base_spec(name)
        if not self._has_overlays:
            return base
        return overlaid_spec(base, self._overlay_spec(name, device))

    # The stacks of blocks

    @cached_property
    def _stacks(self) -> dict[str, list[str]]:
        """The names of the blocks in each of the transformer's two stacks."""
        architecture = self.checkpoint.architecture
        return {
            "blocks": [f"blocks.{i}" for i in range(architecture.num_layers)],
            "refiner": [f"token_refiner.blocks.{i}" for i in range(architecture.token_refiner_num_layers)],
        }

    @cached_property
    def _has_overlays(self) -> bool:
        """Whether the adapters give any block factors, new norms or a new gate."""
        for block in (*self._stacks["blocks"], *self._stacks["refiner"]):
            if any(self._has_factors(layer.name) or self._is_new(layer) for layer in self._linears_of(block).values()):
                return True
            if _norms_of(block, self.checkpoint.tensors) != _norms_of(block, self.base_tensors):
                return True
        return False

    def _has_merges(self, stack: str) -> bool:
        """Return whether an adapter is merged into any weight of a stack's base blocks."""
        layers = (layer for block in self._stacks[stack] for layer in self._linears_of(block).values())
        return any(layer.name in self._merges and not self._is_new(layer) for layer in layers)

    def _make_room(self, model: Transformer | None, device: torch.device) -> dict[str, LayerOffloader[BlockWeights]]:
        """Strip a transformer down to the base stacks that this loader would load the same, and return them."""
        if model is None:
            return {}
        for member in ("blocks", "refiner", "adaln", "condition_proj", *_FP32_LINEARS):
            if hasattr(model, member):
                delattr(model, member)
        held = getattr(model, "base_stacks", None)
        stacks = held.stacks if isinstance(held, BaseStacks) else {}
        for name in list(stacks):
            if model.dtype != self.dtype or stacks[name].device != device or self._has_merges(name):
                del stacks[name]
        return stacks

    def _base_stack(
        self,
        stack: str,
        device: torch.device,
        placement: Placement,
        advance: Callable[[float], None],
        loaded: LayerOffloader[BlockWeights] | None,
    ) -> LayerOffloader[BlockWeights]:
        if loaded is None:
            return LayerOffloader([self._base_spec(name) for name in self._stacks[stack]], device, placement, advance)
        loaded.move_to(placement, advance)
        return loaded

    def _base_spec(self, block: str) -> LayerSpec[BlockWeights]:
        """Return the spec of what the checkpoint itself has for a block. It refers to no adapter that isn't merged."""
        architecture = self.checkpoint.architecture
        dtype = self.dtype
        layers = {key: layer for key, layer in self._linears_of(block).items() if not self._is_new(layer)}
        norms = _norms_of(block, self.base_tensors)

        def build(linears: dict[str, Any], vectors: dict[str, Any]) -> BlockWeights:
            return BlockWeights(
                **linears, **vectors, norm_eps=architecture.norm_eps, qk_norm_eps=architecture.qk_norm_eps
            )

        return make_layer_spec(
            self.checkpoint.path, layers, norms, lambda key: dtype, build, self.formats, self._merges
        )

    def _overlay_specs(self, blocks: Sequence[str], device: torch.device) -> list[LayerSpec[Overlay]]:
        return [self._overlay_spec(block, device) for block in blocks] if self._has_overlays else []

    def _overlay_spec(self, block: str, device: torch.device) -> LayerSpec[Overlay]:
        """Return the spec of what the adapters lay over a block: its norms, any new gate, and LoRAs' factors."""
        linears = self._linears_of(block)
        new_layers = {key: layer for key, layer in linears.items() if self._is_new(layer)}
        adapted = [key for key, layer in linears.items() if self._has_factors(layer.name)]
        factors = {
            f"{key}_lora.{suffix}": tensor
            for key in adapted
            for suffix, tensor in self._factors(linears[key].name, device).items()
        }
        others = _norms_of(block, self.checkpoint.tensors) | factors

        def dtype(key: str) -> torch.dtype:
            return torch_dtype(factors[key].dtype) if key in factors else self.dtype

        def build(gates: dict[str, Linear], tensors: dict[str, Tensor]) -> Overlay:
            norms = {key: tensors[key] for key in _BLOCK_NORMS}
            return Overlay({**norms, **gates}, {key: under(f"{key}_lora", tensors) for key in adapted})

        return make_layer_spec(self.checkpoint.path, new_layers, others, dtype, build, self.formats, self._merges)

    def _linears_of(self, block: str) -> dict[str, Layer]:
        names = {key: f"{block}.{name}" for key, name in _BLOCK_LINEARS.items()}
        return {key: self.layers[name] for key, name in names.items() if name in self.layers}

    def _layers_with_factors(self, block: str, device: torch.device) -> dict[str, Layer]:
        return {key: self._with_factors(layer, device) for key, layer in self._linears_of(block).items()}

    def _most_adapted_block(self) -> str:
        def adapted_layers(block: str) -> int:
            return sum(self._has_factors(layer.name) for layer in self._linears_of(block).values())

        return max(self._stacks["blocks"], key=adapted_layers)

    # Everything outside the blocks

    def _small_members(self, device: torch.device) -> dict[str, Linear | Tensor]:
        linears = {"condition_proj": "condition_proj", **_FP32_LINEARS}
        return {
            **{key: self._linear_spec(name, device).load(device) for key, name in linears.items()},
            "inv_freq": self._parameter("rope.inv_freq", device, torch.float32),
            "refiner_norm": self._parameter("token_refiner.final_norm.weight", device, self.dtype),
            "final_norm": self._parameter("final_layer.norm.weight", device, self.dtype),
        }

    def _adaln(self, device: torch.device, is_resident: bool) -> AdaLN:
        time: nn.Module
        if self.checkpoint.architecture.pruned:
            time = TimeCurve(self._parameter("adaln_t_table", device, torch.float32))
        else:
            proj_in = self._linear_spec("time_embedder.proj_in", device).load(device)
            proj_out = self._linear_spec("time_embedder.proj_out", device).load(device)
            time = TimeEmbedder(proj_in, proj_out)
        dtype = self._dtype("final_layer.adaln_proj.linear")
        if is_resident:
            return AdaLN(time, [spec.load(device) for spec in self._adaln_specs(device)], dtype)
        return StoredAdaLN(time, lambda device: LayerOffloader(self._adaln_specs(device), device, Placement()), dtype)

    def _adaln_specs(self, device: torch.device) -> list[LayerSpec[Linear]]:
        return [self._linear_spec(name, device) for name in self.layers if name.endswith(".adaln_proj.linear")]

    def _linear_spec(self, name: str, device: torch.device) -> LayerSpec[Linear]:
        layers = {"layer": self._with_factors(self.layers[name], device)}
        dtype = self._dtype(name)

        def build(linears: dict[str, Linear], others: dict[str, Tensor]) -> Linear:
            return linears["layer"]

        return make_layer_spec(self.checkpoint.path, layers, {}, lambda key: dtype, build, recodings=self._merges)

    def _parameter(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        return frozen(self.checkpoint.tensors[name].load().to(dtype).to(device))

    # One layer

    @cached_property
    def _merges(self) -> dict[str, Recoding]:
        """How each adapter that can't run beside its layer is merged into it, by layer."""
        return {
            name: merging(self.checkpoint.path, self.layers[name], adapter, self.formats.get(name), self._dtype(name))
            for name, adapter in self.adapters.items()
            if not adapter.is_low_rank
        }

    def _format(self, name: str) -> Format | None:
        if name in self._merges:
            return self._merges[name].format
        return self.formats.get(name, self.layers[name].format)

    def _dtype(self, name: str) -> torch.dtype:
        is_pruned_adaln = self.checkpoint.architecture.pruned and "adaln" in name
        if is_pruned_adaln or name in _FP32_LINEARS.values() or name.startswith("time_embedder."):
            return torch.float32
        return self.dtype

    def _is_new(self, layer: Layer) -> bool:
        """Return whether an adapter brought a layer that the checkpoint lacks."""
        return f"{layer.name}.weight" not in self.base_tensors

    def _has_factors(self, name: str) -> bool:
        return name in self.adapters and name not in self._merges

    def _factors(self, name: str, device: torch.device) -> dict[str, Stored]:
        fmt = self._format(name)
        encoding = activation_encoding(fmt, device) if fmt else None
        return lora_tensors(self.adapters[name], self.layers[name].shape, encoding, self._dtype(name))

    def _with_factors(self, layer: Layer, device: torch.device) -> Layer:
        if not self._has_factors(layer.name):
            return layer
        return replace(layer, tensors=layer.tensors | self._factors(layer.name, device))

    def _warn_of_costs(self, device: torch.device) -> None:
        slow = [fmt.name for fmt in self.block_formats() if fmt and not activation_encoding(fmt, device)]
        if slow:
            names = " and ".join(sorted(set(slow)))
            log.warning(
                "%d layers in %s are dequantized at every step, which is slower than INT8; "
                'quantize="int8" runs them as INT8',
                len(slow),
                names,
            )
        requantized = [name for name in self._merges if self.layers[name].format]
        if requantized:
            log.warning(
                "%d quantized layers take an adapter that is not a plain LoRA, so it is merged into them as they load "
                "and they are rounded again, to INT8; `h3q quantize --lora` on a BF16 model rounds only once",
                len(requantized),
            )


def _check_extras(checkpoint: Checkpoint, layers: Mapping[str, Layer]) -> None:
    """Refuse quantized PDD heads, and name the hints for other runtimes that h3q doesn't apply."""
    quantized_heads = [name for name in HEADS if layers[name].format]
    if checkpoint.architecture.pdd_steps > 1 and quantized_heads:
        raise H3QError(
            f"{checkpoint.path} quantizes {quantized_heads[0]}, a bank of PDD heads. Use a file that doesn't."
        )
    hints = [name for name in checkpoint.tensors if ATTENTION_HINT.fullmatch(name)]
    if hints:
        log.warning("h3q picks its own attention, so it doesn't apply %s", listing(hints, 2))
    input_scales = [f"{name}.input_scale" for name, layer in layers.items() if "input_scale" in layer.tensors]
    if input_scales:
        log.warning("h3q scales each token by itself or not at all, so it doesn't apply %s", listing(input_scales, 2))


def _multiplied_in_int8(layer: Layer) -> Layer:
    """Mark a block's packed layer to become INT8 at each use. Any other layer is returned as it is."""
    if layer.format is None or not BLOCK_LINEAR.fullmatch(layer.name):
        return layer
    return replace(layer, format=int8_at_use(layer.format, layer.shape[1]))


def _norms_of(block: str, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    return {key: tensors[f"{block}.{name}.weight"] for key, name in _BLOCK_NORMS.items()}


def _encode_factors(specs: Iterable[LayerSpec[Overlay]]) -> None:
    """Read and encode every LoRA's factors now, on one thread, so that a bad file is refused before anything loads."""
    for spec in specs:
        for name, tensor in spec.stored.items():
            if name.endswith(".lora_up"):
                tensor.rows(0, 1).read()
