"""Building the transformer from a checkpoint. Every tensor is applied or refused by name."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from h3q.checkpoint.apply_loras import Adapter, adapt
from h3q.checkpoint.architecture import BLOCK_LINEAR, HEADS
from h3q.checkpoint.inventory import ATTENTION_HINT, Layer, validated_layers
from h3q.checkpoint.lora import Lora, LoraSpec, read_loras
from h3q.checkpoint.source import Checkpoint
from h3q.errors import H3QError, listing, printable
from h3q.formats.codec import activation_encoding
from h3q.formats.layout import Format
from h3q.kernels.attention import check_kind
from h3q.kernels.backend import backend_for
from h3q.loading.lora import lora_tensors
from h3q.models.dit.adaln import AdaLN, StoredAdaLN, TimeCurve, TimeEmbedder
from h3q.models.dit.block import BlockWeights
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.footprint import BlockFootprint
from h3q.models.dit.pdd import Schedule
from h3q.models.dit.placement import MemoryEstimator, TransformerPlacement
from h3q.models.dit.transformer import Transformer
from h3q.models.layer_spec import make_layer_spec
from h3q.models.linear import Linear, frozen
from h3q.paths import PathLike
from h3q.quantization.convert import plan_formats
from h3q.runtime.memory import StackFootprint
from h3q.runtime.offload import LayerOffloader, LayerSpec, Placement

log = logging.getLogger(__name__)

RESIDENT_ADALN_BYTES = 2**28  # a pruned model's projections take 87 to 165 MB, an unpruned one's 13 to 26 GB
_BLOCK_LINEARS = ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2", "attn.to_gate_compress")
_BLOCK_NORMS = ("norm1", "attn.q_norm", "attn.k_norm", "norm2")
_FP32_LINEARS = {
    "video_patch_proj": "video_patch_proj",
    "audio_patch_proj": "audio_patch_proj",
    "video_out": "final_layer.video_out",
    "audio_out": "final_layer.audio_out",
}


@dataclass(frozen=True)
class DitLoader:
    """A checked checkpoint, and how each of its parts becomes a module."""

    checkpoint: Checkpoint
    layers: dict[str, Layer]
    formats: dict[str, Format]  # for float layers that are quantized as they load
    loras: list[Lora]
    adapters: dict[str, Adapter]
    dtype: torch.dtype

    @staticmethod
    def plan(
        checkpoint: Checkpoint,
        dtype: torch.dtype = torch.bfloat16,
        quantize: str | None = None,
        loras: Sequence[LoraSpec] = (),
        unpruned: PathLike | None = None,
    ) -> "DitLoader":
        """Make every check that needs no weights."""
        if dtype not in (torch.bfloat16, torch.float32):
            raise H3QError(f"H3 can't run in {dtype}: its activations overflow FP16. Use bfloat16 or float32.")
        layers, arch = validated_layers(checkpoint), checkpoint.architecture
        if arch.pdd_steps > 1 and (packed := [name for name in HEADS if layers[name].format]):
            raise H3QError(f"{checkpoint.path} quantizes {packed[0]}, a bank of PDD heads. Use a file that doesn't.")
        if hints := [name for name in checkpoint.tensors if ATTENTION_HINT.fullmatch(name)]:
            log.warning("h3q picks its own attention, so it doesn't apply %s", listing(hints, 2))
        if fixed := [f"{name}.input_scale" for name, layer in layers.items() if "input_scale" in layer.tensors]:
            log.warning("h3q scales each token by itself or not at all, so it doesn't apply %s", listing(fixed, 2))
        found = read_loras(loras, checkpoint)
        checkpoint, adapters = adapt(checkpoint, found, unpruned)
        for lora in found:
            log.warning("%s", printable(lora.describe()))
        layers = validated_layers(checkpoint) if found else layers
        return DitLoader(checkpoint, layers, plan_formats(layers, quantize) if quantize else {}, found, adapters, dtype)

    def block_formats(self) -> list[Format | None]:
        return [self._format(name) for name in filter(BLOCK_LINEAR.fullmatch, self.layers)]

    def describe(self) -> str:
        names = " and ".join(sorted({fmt.name if fmt else "float" for fmt in self.block_formats()}))
        return f"{names} weights{', quantized while loading' if self.formats else ''}"

    def needs(self, device: torch.device) -> MemoryEstimator:
        arch = self.checkpoint.architecture
        blocks, refiner = (StackFootprint.of(units, device) for units in self._stacks(device))
        projections = self._adaln_units(device)
        adaln = StackFootprint.of(projections, device)
        stays = adaln.count * adaln.stored <= RESIDENT_ADALN_BYTES
        small = [name for name in self.layers if "blocks." not in name and "adaln" not in name]
        fixed = sum(self._linear_unit(name, device).nbytes for name in small)
        fixed += sum(unit.nbytes for unit in projections) * stays
        footprints = [
            BlockFootprint.of(
                self._block_layers(f"blocks.{i}", device), self.formats, arch.attention_head_dim, self.dtype, device
            )
            for i in {0, arch.num_layers // 2}  # the first is the likeliest to have been kept dense
        ]
        stored_adaln = None if stays else adaln
        return MemoryEstimator(
            self.checkpoint, self.dtype, blocks, refiner, stored_adaln, fixed, footprints, bool(self.formats)
        )

    def transformer(
        self,
        device: torch.device,
        execution: ExecutionConfig,
        residence: TransformerPlacement | None = None,
        vram: float | None = None,
        advance: Callable[[float], None] = lambda blocks: None,
    ) -> Transformer:
        """Everything is resident unless ``residence`` says otherwise. Steps stay within ``vram`` bytes, if given."""
        arch, needs = self.checkpoint.architecture, self.needs(device)
        check_kind(execution.attention, arch.attention_head_dim)
        backend = backend_for(device)  # a slow path says so now, not after the wait
        if slow := [fmt.name for fmt in self.block_formats() if fmt and not activation_encoding(fmt, device)]:
            names = " and ".join(sorted(set(slow)))
            log.warning("%d layers in %s are dequantized at every step, which is slower than INT8", len(slow), names)
        residence = residence or TransformerPlacement(Placement(needs.blocks.count), Placement(needs.refiner.count))
        blocks, refiner = self._stacks(device)
        parts: dict[str, Any] = {
            "blocks": _modules_if_resident(LayerOffloader(blocks, device, residence.blocks, advance)),
            "refiner": _modules_if_resident(LayerOffloader(refiner, device, residence.refiner)),
            "condition_proj": self._linear_unit("condition_proj", device).load(device),
            "inv_freq": self._vector("rope.inv_freq", device, torch.float32),
            "refiner_norm": self._vector("token_refiner.final_norm.weight", device, self.dtype),
            "final_norm": self._vector("final_layer.norm.weight", device, self.dtype),
            "adaln": self._adaln(device, resident=needs.adaln is None),
            "schedule": Schedule((), arch.sigma_shift_video, arch.sigma_shift_audio),
            "fit": partial(needs.fit, residence, vram),
        }
        parts |= {key: self._linear_unit(name, device).load(device) for key, name in _FP32_LINEARS.items()}
        model = Transformer(arch, self.dtype, execution, **parts)
        if backend.triton:
            model.compile_kernels()
        return model.eval()

    def block(self, name: str, device: torch.device) -> LayerSpec[BlockWeights]:
        arch = self.checkpoint.architecture
        norms = {part.rpartition(".")[2]: self.checkpoint.tensors[f"{name}.{part}.weight"] for part in _BLOCK_NORMS}

        def build(linears: dict[str, Any], vectors: dict[str, Any]) -> BlockWeights:
            return BlockWeights(**linears, **vectors, norm_eps=arch.norm_eps, qk_norm_eps=arch.qk_norm_eps)

        layers = self._block_layers(name, device)
        return make_layer_spec(self.checkpoint.path, layers, norms, lambda key: self.dtype, build, self.formats)

    def _stacks(self, device: torch.device) -> tuple[list[LayerSpec[BlockWeights]], list[LayerSpec[BlockWeights]]]:
        arch = self.checkpoint.architecture
        refiner = [self.block(f"token_refiner.blocks.{i}", device) for i in range(arch.token_refiner_num_layers)]
        return [self.block(f"blocks.{i}", device) for i in range(arch.num_layers)], refiner

    def _block_layers(self, block: str, device: torch.device) -> dict[str, Layer]:
        names = (name for part in _BLOCK_LINEARS if (name := f"{block}.{part}") in self.layers)
        return {name.rpartition(".")[2]: self._layer(name, device) for name in names}

    def _adaln_units(self, device: torch.device) -> list[LayerSpec[Linear]]:
        return [self._linear_unit(name, device) for name in self.layers if name.endswith(".adaln_proj.linear")]

    def _adaln(self, device: torch.device, resident: bool) -> AdaLN:
        time: nn.Module
        if self.checkpoint.architecture.pruned:
            time = TimeCurve(self._vector("adaln_t_table", device, torch.float32))
        else:
            time = TimeEmbedder(
                *(self._linear_unit(f"time_embedder.proj_{x}", device).load(device) for x in ("in", "out"))
            )
        dtype = self._dtype("final_layer.adaln_proj.linear")
        if resident:
            return AdaLN(time, [unit.load(device) for unit in self._adaln_units(device)], dtype)
        return StoredAdaLN(time, lambda device: LayerOffloader(self._adaln_units(device), device, Placement()), dtype)

    def _linear_unit(self, name: str, device: torch.device) -> LayerSpec[Linear]:
        layers = {"layer": self._layer(name, device)}
        return make_layer_spec(
            self.checkpoint.path, layers, {}, lambda key: self._dtype(name), lambda built, _: built["layer"]
        )

    def _format(self, name: str) -> Format | None:
        return self.formats.get(name, self.layers[name].format)

    def _dtype(self, name: str) -> torch.dtype:
        in_fp32 = name in _FP32_LINEARS.values() or name.startswith("time_embedder.")
        return torch.float32 if in_fp32 or (self.checkpoint.architecture.pruned and "adaln" in name) else self.dtype

    def _layer(self, name: str, device: torch.device) -> Layer:
        layer, fmt = self.layers[name], self._format(name)
        if name not in self.adapters:
            return layer
        encoding = activation_encoding(fmt, device) if fmt else None
        factors = lora_tensors(self.adapters[name], layer.shape, encoding, self._dtype(name))
        return replace(layer, tensors=layer.tensors | factors)

    def _vector(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        return frozen(self.checkpoint.tensors[name].load().to(dtype).to(device))


def _modules_if_resident(stream: LayerOffloader[BlockWeights]) -> Iterable[nn.Module]:
    """As a ModuleList they move with ``.to()`` and show in ``state_dict()``."""
    return nn.ModuleList(stream) if len(stream.resident) == len(stream) else stream
