"""``h3q quantize``: a float checkpoint to a quantized ComfyUI file, one tensor at a time."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from h3q.checkpoint.architecture import BLOCK_LINEAR
from h3q.checkpoint.container import writing_safetensors
from h3q.checkpoint.parallel import Map, threaded_map
from h3q.checkpoint.prune import Pruner
from h3q.checkpoint.record import Record, matching
from h3q.checkpoint.source import Checkpoint, PathLike, open_checkpoint, with_config
from h3q.checkpoint.stored import Stored, bytes_of
from h3q.checkpoint.survey import Layer, sound_layers
from h3q.errors import H3QError
from h3q.formats import codec
from h3q.formats.layout import MARKER, WRITABLE, Format, format_to_write, round_up
from h3q.kernels.backend import pick_device
from h3q.kernels.steps import spans
from h3q.outputs import check_output, whole_file
from h3q.report import Report, size_text

log = logging.getLogger(__name__)

MAX_PRUNING_ERROR = 0.01


def quantize(
    src: PathLike,
    dst: PathLike,
    *,
    format: str = "int8",
    prune: bool = False,
    keep: Sequence[str] = (),
    qkv_order: str | None = None,
    device: str | torch.device | None = None,
    force: bool = False,
    progress: bool = True,
) -> Path:
    """Quantize the block linears of ``src`` and copy everything else. The same input gives the same bytes.

    Args:
        src: a float checkpoint: a native file, the official shards or a diffusers folder.
        dst: the safetensors file to write.
        format: ``"int8"``, ``"fp8"``, ``"nvfp4"`` or ``"w4a8"``.
        prune: replace the time embedder and AdaLN's weights by a curve table.
        keep: patterns of block linears to leave dense, such as ``"blocks.0"`` or ``"*.fc2"``.
        qkv_order: ``"native"`` or ``"official"``, the order of the source's QKV rows, if not the usual one.
        device: where to do the arithmetic; by default the GPU if there is one.
        force: replace ``dst`` if it exists.
        progress: show a progress bar and a summary on standard error.
    """
    dst, report = Path(dst).expanduser(), Report(progress)
    plan = plan_conversion(open_checkpoint(src, qkv_order), format, prune, keep)
    size = sum(tensor.nbytes for tensor in plan.tensors.values())
    check_output(dst, force=force, size=size, inputs=plan.source.files)
    place = pick_device(device)
    place = place if place.type == "cuda" else torch.device("cpu")  # other accelerators lack the 8-bit float types
    if plan.source.qkv_note:
        log.warning("%s", plan.source.qkv_note)
    with (
        whole_file(dst, force=force) as partial,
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
    source: Checkpoint
    layers: dict[str, Layer]
    formats: dict[str, Format]
    pruner: Pruner | None
    tensors: dict[str, Stored]  # all of the output; those that are copied have spans
    metadata: dict[str, str]

    def contents(self, device: torch.device, ordered_map: Map) -> Iterator[tuple[str, memoryview | bytearray]]:
        for name, tensor in self.pruner or ():
            assert self.pruner is not None
            if not tensor.isfinite().all() or self.pruner.error > MAX_PRUNING_ERROR:
                cause = f"would be off by {self.pruner.error:.1%}" if tensor.isfinite().all() else "is not finite"
                raise H3QError(f"{self.source.path} can't be pruned: {name} {cause}. Quantize it without --prune.")
            yield name, bytes_of(tensor)
        for name in self.formats:
            yield from self._encoded(name, device, ordered_map)
        for name, stored in self.tensors.items():
            if stored.spans:
                yield from ((name, piece.read()) for piece in stored.pieces())

    def _encoded(self, name: str, device: torch.device, ordered_map: Map) -> Iterator[tuple[str, memoryview]]:
        fmt, weight = self.formats[name], self.layers[name].tensors["weight"]
        step = round_up((2**21 if device.type == "cpu" else 2**23) // weight.shape[1], codec.ROW_MULTIPLE)
        pieces = [weight.rows(rows.start, rows.stop) for rows in spans(weight.shape[0], step)]
        largest = None
        if fmt.name in codec.ONE_SCALE:
            largest = torch.stack(list(ordered_map(lambda piece: codec.largest_of(piece.load()), pieces))).max()

        def encode(piece: Stored) -> dict[str, memoryview]:
            tensors = encode_weight(self.source, name, piece.load(device), fmt, largest)
            return {suffix: bytes_of(tensor) for suffix, tensor in tensors.items()}

        for i, encoded in enumerate(ordered_map(encode, pieces)):
            for suffix, data in encoded.items():
                if i == 0 or suffix != codec.SHARED.get(fmt.name):
                    yield f"{name}.{suffix}", data


def plan_conversion(source: Checkpoint, format: str, prune: bool = False, keep: Sequence[str] = ()) -> Conversion:
    layers = sound_layers(source)
    if any(layer.format for layer in layers.values()):
        raise H3QError(f"{source.path} is already quantized, and a second rounding would add error. Start from BF16.")
    formats = plan_formats(layers, format)
    kept = matching(formats, keep)
    formats = {name: fmt for name, fmt in formats.items() if name not in kept}
    if prune and source.architecture.pruned:
        log.warning("%s is pruned already, so its AdaLN is copied", source.path)
    pruner = Pruner(source.tensors) if prune and not source.architecture.pruned else None

    tensors = dict(source.tensors)
    if pruner:
        replaced = pruner.replaced()
        tensors = {name: tensor for name, tensor in tensors.items() if name not in replaced} | pruner.written()
    for name, fmt in formats.items():
        tensors[f"{name}.{MARKER}"] = Stored.computed("U8", (len(fmt.marker()),), fmt.marker)
        slots = fmt.written(*layers[name].shape)
        tensors |= {f"{name}.{suffix}": Stored(slot.dtypes[0], slot.shapes[0]) for suffix, slot in slots.items()}

    metadata = source.metadata | Record("native", tuple(sorted(kept))).as_metadata()
    if source.architecture.pdd_steps > 1:  # ComfyUI can't tell a head bank from wider latents without it
        metadata = with_config(metadata, {"pdd_steps": source.architecture.pdd_steps})
    if pruner:  # a config that states these would override ComfyUI's detector with the unpruned sizes
        metadata = with_config(metadata, dict.fromkeys(("time_embed_dim", "adaln_curve_grid")))
    return Conversion(source, layers, formats, pruner, tensors, metadata)


def plan_formats(layers: dict[str, Layer], format: str) -> dict[str, Format]:
    """The format for each float block linear."""
    if format not in WRITABLE:
        raise H3QError(f"'{format}' is not a format that h3q writes. Choose from {', '.join(WRITABLE)}.")
    chosen = [layer for layer in layers.values() if BLOCK_LINEAR.fullmatch(layer.name) and not layer.format]
    if format == "w4a8" and (odd := [layer.name for layer in chosen if layer.shape[1] % 16]):
        raise H3QError(f"w4a8 needs inputs in groups of 16, which {odd[0]} doesn't have. Choose another format.")
    return {layer.name: format_to_write(format, layer.name, layer.shape[1]) for layer in chosen}


def encode_weight(
    source: Checkpoint, layer: str, weight: Tensor, fmt: Format, largest: Tensor | None = None
) -> dict[str, Tensor]:
    largest = codec.largest_of(weight) if largest is None else largest.to(weight.device)
    if not largest.isfinite():
        raise H3QError(f"{source.path} is damaged: {layer} holds NaN or infinity. Download it again.")
    return codec.encode(weight, fmt, largest)
