"""``h3q quantize``: a float checkpoint to a quantized ComfyUI file, one tensor at a time."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from h3q.arithmetic import round_up
from h3q.checkpoint.apply_loras import adapt, merged
from h3q.checkpoint.architecture import BLOCK_LINEAR
from h3q.checkpoint.inventory import Layer, validated_layers
from h3q.checkpoint.io.container import Container, read_container, writing_safetensors
from h3q.checkpoint.io.stored import Stored, bytes_of
from h3q.checkpoint.kinds import TEXT, identify
from h3q.checkpoint.layouts import text_encoder
from h3q.checkpoint.lora import Lora, LoraSpec, read_loras
from h3q.checkpoint.provenance import Provenance
from h3q.checkpoint.quant_metadata import read_quant_metadata
from h3q.checkpoint.recipe import named_contract
from h3q.checkpoint.source import Checkpoint, locate, open_checkpoint, with_config
from h3q.console import ConsoleReporter, size_text
from h3q.errors import H3QError, printable
from h3q.formats import codec
from h3q.formats.layout import FLOATS, MARKER, WRITABLE, Format, format_to_write
from h3q.kernels.backend import pick_device
from h3q.kernels.elementwise import chunk_slices
from h3q.outputs import atomic_write, check_output
from h3q.paths import PathLike
from h3q.quantization.keep import matching
from h3q.quantization.prune import Pruner
from h3q.quantization.threads import Map, threaded_map

log = logging.getLogger(__name__)

MAX_PRUNING_ERROR = 0.01


def quantize(
    src: PathLike,
    dst: PathLike,
    *,
    format: str = "int8",
    prune: bool = False,
    keep: Sequence[str] = (),
    loras: Sequence[LoraSpec] = (),
    unpruned: PathLike | None = None,
    qkv_order: str | None = None,
    device: str | torch.device | None = None,
    force: bool = False,
    progress: bool = True,
) -> Path:
    """Quantize the block linears of ``src`` and copy everything else. The same input gives the same bytes.

    Args:
        src: a float checkpoint: a native file, the official shards or a diffusers folder; or the text encoder.
        dst: the safetensors file to write.
        format: ``"int8"``, ``"fp8"``, ``"nvfp4"`` or ``"w4a8"``.
        prune: replace the time embedder and AdaLN's weights by a curve table.
        keep: patterns of block linears to leave dense, such as ``"blocks.0"`` or ``"*.fc2"``.
        loras, unpruned: as in ``load_transformer``, but merged in float before quantizing.
        qkv_order: ``"native"`` or ``"official"``, the order of the source's QKV rows, if not the usual one.
        device: where to do the arithmetic; by default the GPU if there is one.
        force: replace ``dst`` if it exists.
        progress: show a progress bar and a summary on standard error.
    """
    dst, report = Path(dst).expanduser(), ConsoleReporter(progress)
    if identify((container := read_container(locate(src), text_encoder.is_used)).tensors) == TEXT:
        if prune or loras or qkv_order:
            raise H3QError(f"{src} is a text encoder, which takes no --prune, --lora or --qkv-order. Leave them out.")
        plan = plan_text_encoder(locate(src), container, format, keep)
    else:
        source = open_checkpoint(src, qkv_order)
        plan = plan_conversion(source, format, prune, keep, read_loras(loras, source), unpruned)
    size = sum(tensor.nbytes for tensor in plan.tensors.values())
    check_output(dst, force=force, size=size, inputs=plan.inputs)
    place = pick_device(device)
    place = place if place.type == "cuda" else torch.device("cpu")  # other accelerators lack the 8-bit float types
    for note in plan.notes:
        log.warning("%s", printable(note))
    with (
        atomic_write(dst, force=force) as partial,
        writing_safetensors(partial, plan.tensors, plan.metadata) as append,
        report.bar("quantizing", size) as advance,
        threaded_map() as ordered_map,
    ):
        for name, data in plan.contents(place, ordered_map):
            append(name, data)
            advance(len(data))
    if plan.pruner:
        report.say(f"pruned AdaLN: the modulation error is at most {plan.pruner.error:.1e} (relative L2, by layer)")
    report.say(f"wrote {dst}: {len(plan.formats)} layers in {format}, {size_text(size)}")
    return dst


@dataclass(frozen=True)
class Conversion:
    path: Path
    inputs: list[Path]
    layers: dict[str, Layer]
    formats: dict[str, Format]
    tensors: dict[str, Stored]  # all of the output; those that are copied have spans
    metadata: dict[str, str]
    pruner: Pruner | None = None
    notes: Sequence[str] = ()

    def contents(self, device: torch.device, ordered_map: Map) -> Iterator[tuple[str, memoryview | bytearray]]:
        for name, tensor in self.pruner or ():
            assert self.pruner is not None
            if not tensor.isfinite().all() or self.pruner.error > MAX_PRUNING_ERROR:
                cause = f"would be off by {self.pruner.error:.1%}" if tensor.isfinite().all() else "is not finite"
                raise H3QError(f"{self.path} can't be pruned: {name} {cause}. Quantize it without --prune.")
            yield name, bytes_of(tensor)
        for name in self.formats:
            yield from self._encoded(name, device, ordered_map)
        for name, stored in self.tensors.items():
            if stored.spans:
                yield from ((name, piece.read()) for piece in stored.pieces())

    def _encoded(self, name: str, device: torch.device, ordered_map: Map) -> Iterator[tuple[str, memoryview]]:
        fmt, weight = self.formats[name], self.layers[name].tensors["weight"]
        step = round_up((2**21 if device.type == "cpu" else 2**23) // weight.shape[1], codec.ROW_MULTIPLE)
        pieces = [weight.rows(rows.start, rows.stop) for rows in chunk_slices(weight.shape[0], step)]
        largest = None
        if fmt.name in codec.ONE_SCALE:
            largest = torch.stack(list(ordered_map(lambda piece: codec.largest_of(piece.load()), pieces))).max()

        def encode(piece: Stored) -> dict[str, memoryview]:
            tensors = encode_weight(self.path, name, piece.load(device), fmt, largest)
            return {suffix: bytes_of(tensor) for suffix, tensor in tensors.items()}

        for i, encoded in enumerate(ordered_map(encode, pieces)):
            for suffix, data in encoded.items():
                if i == 0 or suffix != codec.SHARED.get(fmt.name):
                    yield f"{name}.{suffix}", data


def plan_conversion(
    source: Checkpoint,
    format: str,
    prune: bool = False,
    keep: Sequence[str] = (),
    loras: Sequence[Lora] = (),
    unpruned: PathLike | None = None,
) -> Conversion:
    formats, kept = _choose(source.path, validated_layers(source), format, keep, BLOCK_LINEAR)
    source = merged(*adapt(source, loras, unpruned), exact=set(formats))
    layers = validated_layers(source)
    if prune and source.architecture.pruned:
        log.warning("%s is pruned already, so its AdaLN is copied", source.path)
    pruner = Pruner(source.tensors) if prune and not source.architecture.pruned else None

    tensors = dict(source.tensors)
    if pruner:
        replaced = pruner.replaced()
        tensors = {name: tensor for name, tensor in tensors.items() if name not in replaced} | pruner.written()
    tensors |= _quantized_tensors(layers, formats)

    pruned_by_h3q = True if pruner else source.record.pruned_by_h3q
    record = Provenance("native", tuple(sorted(kept)), pruned_by_h3q)
    metadata = source.metadata | named_contract(source) | record.as_metadata()
    if source.architecture.pdd_steps > 1:  # ComfyUI can't tell a head bank from wider latents without it
        metadata = with_config(metadata, {"pdd_steps": source.architecture.pdd_steps})
    if pruner:  # a config that states these would override ComfyUI's detector with the unpruned sizes
        metadata = with_config(metadata, dict.fromkeys(("time_embed_dim", "adaln_curve_grid")))
    notes = [*filter(None, [source.qkv_note]), *(lora.describe() for lora in loras)]
    inputs = [*source.files, *(lora.path for lora in loras), *([Path(unpruned)] if unpruned else [])]
    return Conversion(source.path, inputs, layers, formats, tensors, metadata, pruner, notes)


def plan_text_encoder(path: Path, container: Container, format: str, keep: Sequence[str] = ()) -> Conversion:
    """ComfyUI's form: its names, and only the layers that H3 reads."""
    tensors, layers = text_encoder.as_comfyui(container).tensors, {}
    declared = read_quant_metadata(tensors, container.metadata)
    for i, linear in product(range(text_encoder.LAYERS), text_encoder.LINEARS):
        weight = tensors.get(f"{(name := f'model.layers.{i}.{linear}')}.weight")
        if weight is None or len(weight.shape) != 2 or not weight.count:
            raise H3QError(f"{path} lacks {name}, so it is not H3's text encoder. Use the Qwen3-VL that comes with H3.")
        fmt = Format("int8") if declared.markers or weight.dtype not in FLOATS else None  # any format is refused
        layers[name] = Layer(name, weight.shape, fmt, {"weight": weight})
    formats, kept = _choose(path, layers, format, keep, text_encoder.LANGUAGE_LINEAR)
    if format != "int8":  # as in the published file: a prompt is too short for 8-bit inputs to save any time
        formats = {name: replace(fmt, full_precision=format != "w4a8") for name, fmt in formats.items()}
    metadata = container.metadata | Provenance("native", tuple(sorted(kept))).as_metadata()
    return Conversion(path, container.files, layers, formats, tensors | _quantized_tensors(layers, formats), metadata)


def _choose(
    path: Path, layers: dict[str, Layer], format: str, keep: Sequence[str], pattern: re.Pattern[str]
) -> tuple[dict[str, Format], set[str]]:
    if any(layer.format for layer in layers.values()):
        raise H3QError(f"{path} is already quantized, and a second rounding would add error. Start from BF16.")
    formats = plan_formats(layers, format, pattern)
    kept = matching(formats, keep)
    return {name: fmt for name, fmt in formats.items() if name not in kept}, kept


def _quantized_tensors(layers: dict[str, Layer], formats: dict[str, Format]) -> dict[str, Stored]:
    tensors = {}
    for name, fmt in formats.items():
        tensors[f"{name}.{MARKER}"] = Stored.computed("U8", (len(fmt.marker()),), fmt.marker)
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in written_tensors(layers[name], fmt).items()}
    return tensors


def written_tensors(layer: Layer, fmt: Format) -> dict[str, Stored]:
    return {suffix: Stored(slot.dtypes[0], slot.shapes[0]) for suffix, slot in fmt.written(*layer.shape).items()}


def plan_formats(layers: dict[str, Layer], format: str, pattern: re.Pattern[str] = BLOCK_LINEAR) -> dict[str, Format]:
    """The format for each float layer that matches."""
    if format not in WRITABLE:
        raise H3QError(f"'{format}' is not a format that h3q writes. Choose from {', '.join(WRITABLE)}.")
    chosen = [layer for layer in layers.values() if pattern.fullmatch(layer.name) and not layer.format]
    if format == "w4a8" and (odd := [layer.name for layer in chosen if layer.shape[1] % 16]):
        raise H3QError(f"w4a8 needs inputs in groups of 16, which {odd[0]} doesn't have. Choose another format.")
    return {layer.name: format_to_write(format, layer.name, layer.shape[1]) for layer in chosen}


def encode_weight(
    path: Path, layer: str, weight: Tensor, fmt: Format, largest: Tensor | None = None
) -> dict[str, Tensor]:
    largest = codec.largest_of(weight) if largest is None else largest.to(weight.device)
    if not largest.isfinite():
        raise H3QError(f"{path} is damaged: {layer} holds NaN or infinity. Download it again.")
    return codec.encode(weight, fmt, largest)
