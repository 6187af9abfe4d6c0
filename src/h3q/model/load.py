"""Building the transformer from a checkpoint. Every tensor is applied or refused by name."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from h3q.checkpoint.architecture import BLOCK_LINEAR
from h3q.checkpoint.convert import encode_weight, plan_formats
from h3q.checkpoint.source import Checkpoint, PathLike, open_checkpoint
from h3q.checkpoint.survey import ATTENTION_HINT, Layer, sound_layers
from h3q.errors import H3QError, listing
from h3q.formats.codec import activation_encoding
from h3q.formats.layout import Format
from h3q.kernels.attention import check_kind
from h3q.kernels.backend import backend_for, pick_device
from h3q.model.adaln import AdaLN, StoredAdaLN, TimeCurve, TimeEmbedder
from h3q.model.block import BlockWeights, Execution
from h3q.model.budget import DEFAULT_BUDGET
from h3q.model.linear import Linear, frozen
from h3q.model.transformer import Transformer

log = logging.getLogger(__name__)

RESIDENT_ADALN_BYTES = 2**28  # a pruned model's projections take 87 to 165 MB, an unpruned one's 13 to 26 GB


def load_transformer(
    path: PathLike,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.bfloat16,
    attn_chunk_budget: float = DEFAULT_BUDGET,
    fuse: bool = True,
    attention: str = "exact",
    quantize: str | None = None,
    qkv_order: str | None = None,
) -> Transformer:
    """Load an H3 transformer that diffusers' pipeline accepts in place of its own.

    Args:
        path: a ComfyUI or GGUF file, the official shards or a diffusers folder; float or quantized, full or pruned.
        device: by default the GPU if there is one.
        dtype: BF16 or FP32, for activations and float weights.
        attn_chunk_budget: GiB for one group of heads' queries and one chunk of the MLP's rows; 0 for no chunks.
        fuse: False runs a block's steps one by one, more slowly and with the same result.
        attention: ``"int8"`` is faster and approximate.
        quantize: a format, such as ``"int8"``, that float block linears get as they load, as from ``h3q quantize``.
        qkv_order: ``"native"`` or ``"official"``, the order of a float file's QKV rows, if not the usual one.
    """
    execution = Execution(attn_chunk_budget, fuse, attention)
    return Loader.plan(open_checkpoint(path, qkv_order), dtype, quantize).transformer(pick_device(device), execution)


@dataclass(frozen=True)
class Loader:
    """A checked checkpoint, and how each of its parts becomes a module."""

    checkpoint: Checkpoint
    layers: dict[str, Layer]
    formats: dict[str, Format]  # for float layers that are quantized as they load
    dtype: torch.dtype

    @staticmethod
    def plan(checkpoint: Checkpoint, dtype: torch.dtype = torch.bfloat16, quantize: str | None = None) -> "Loader":
        """Make every check that needs no weights."""
        if dtype not in (torch.bfloat16, torch.float32):
            raise H3QError(f"H3 can't run in {dtype}: its activations overflow FP16. Use bfloat16 or float32.")
        layers, arch = sound_layers(checkpoint), checkpoint.architecture
        if arch.gate_compress or arch.pdd_steps > 1:
            name = "blocks.0.attn.to_gate_compress" if arch.gate_compress else "final_layer.video_out"
            raise H3QError(
                f"{checkpoint.path} is a FastH3 model: {name} needs sparse attention or few-step heads, "
                "which h3q doesn't run. Use a base or pruned checkpoint."
            )
        if hints := [name for name in checkpoint.tensors if ATTENTION_HINT.fullmatch(name)]:
            log.warning("h3q picks its own attention, so it doesn't apply %s", listing(hints, 2))
        if fixed := [f"{name}.input_scale" for name, layer in layers.items() if "input_scale" in layer.tensors]:
            log.warning("h3q scales each token by itself or not at all, so it doesn't apply %s", listing(fixed, 2))
        return Loader(checkpoint, layers, plan_formats(layers, quantize) if quantize else {}, dtype)

    def block_formats(self) -> list[Format | None]:
        names = filter(BLOCK_LINEAR.fullmatch, self.layers)
        return [self.formats.get(name, self.layers[name].format) for name in names]

    def describe(self) -> str:
        names = " and ".join(sorted({fmt.name if fmt else "float" for fmt in self.block_formats()}))
        return f"{names} weights{', quantized while loading' if self.formats else ''}"

    def transformer(
        self, device: torch.device, execution: Execution, advance: Callable[[float], None] = lambda blocks: None
    ) -> Transformer:
        check_kind(execution.attention, self.checkpoint.architecture.attention_head_dim)
        backend = backend_for(device)  # a slow path says so now, not after the wait
        if slow := [fmt.name for fmt in self.block_formats() if fmt and not activation_encoding(fmt, device)]:
            names = " and ".join(sorted(set(slow)))
            log.warning("%d layers in %s are dequantized at every step, which is slower than INT8", len(slow), names)
        arch, blocks = self.checkpoint.architecture, nn.ModuleList()
        for i in range(arch.num_layers):
            blocks.append(self.block(f"blocks.{i}", device))
            advance(1)
        refiner = (self.block(f"token_refiner.blocks.{i}", device) for i in range(arch.token_refiner_num_layers))
        model = Transformer(
            arch,
            self.dtype,
            execution,
            video_patch_proj=self.linear("video_patch_proj", device, torch.float32),
            audio_patch_proj=self.linear("audio_patch_proj", device, torch.float32),
            condition_proj=self.linear("condition_proj", device, self.dtype),
            inv_freq=self.vector("rope.inv_freq", device, torch.float32),
            refiner=nn.ModuleList(refiner),
            refiner_norm=self.vector("token_refiner.final_norm.weight", device, self.dtype),
            adaln=self.adaln(device),
            blocks=blocks,
            final_norm=self.vector("final_layer.norm.weight", device, self.dtype),
            video_out=self.linear("final_layer.video_out", device, torch.float32),
            audio_out=self.linear("final_layer.audio_out", device, torch.float32),
        )
        if backend.triton:
            model.compile_kernels()
        return model.eval()

    def block(self, name: str, device: torch.device) -> BlockWeights:
        return BlockWeights(
            norm1=self.vector(f"{name}.norm1.weight", device, self.dtype),
            qkv_proj=self.linear(f"{name}.attn.qkv_proj", device, self.dtype),
            q_norm=self.vector(f"{name}.attn.q_norm.weight", device, self.dtype),
            k_norm=self.vector(f"{name}.attn.k_norm.weight", device, self.dtype),
            out_proj=self.linear(f"{name}.attn.out_proj", device, self.dtype),
            norm2=self.vector(f"{name}.norm2.weight", device, self.dtype),
            fc1=self.linear(f"{name}.mlp.fc1", device, self.dtype),
            fc2=self.linear(f"{name}.mlp.fc2", device, self.dtype),
            norm_eps=self.checkpoint.architecture.norm_eps,
            qk_norm_eps=self.checkpoint.architecture.qk_norm_eps,
        )

    def adaln(self, device: torch.device) -> AdaLN:
        time: nn.Module
        if self.checkpoint.architecture.pruned:
            time, dtype = TimeCurve(self.vector("adaln_t_table", device, torch.float32)), torch.float32
        else:
            halves = (self.linear(f"time_embedder.proj_{end}", device, torch.float32) for end in ("in", "out"))
            time, dtype = TimeEmbedder(*halves), self.dtype
        names = [name for name in self.layers if name.endswith(".adaln_proj.linear")]

        def read(device: torch.device) -> Iterator[Linear]:
            return (self.linear(name, device, dtype) for name in names)

        if sum(self.layers[name].tensors["weight"].nbytes for name in names) > RESIDENT_ADALN_BYTES:
            return StoredAdaLN(time, read, dtype)
        return AdaLN(time, list(read(device)), dtype)

    def linear(self, name: str, device: torch.device, dtype: torch.dtype) -> Linear:
        layer = self.layers[name]
        if fmt := self.formats.get(name):
            weight = layer.tensors["weight"].load(device)
            return Linear(encode_weight(self.checkpoint, name, weight, fmt), fmt, layer.shape)
        tensors = layer.load(device)
        if layer.format is None:
            tensors = {suffix: tensor.to(dtype) for suffix, tensor in tensors.items()}
        return Linear(tensors, layer.format, layer.shape)

    def vector(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        return frozen(self.checkpoint.tensors[name].load().to(dtype).to(device))
