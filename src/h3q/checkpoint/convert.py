"""``h3q quantize``: a float checkpoint to a quantized ComfyUI file, one tensor at a time."""

from pathlib import Path

import torch
from torch import Tensor

from h3q.checkpoint.architecture import BLOCK_LINEAR
from h3q.checkpoint.container import writing_safetensors
from h3q.checkpoint.source import Checkpoint, PathLike, open_checkpoint
from h3q.checkpoint.stored import Stored, bytes_of
from h3q.checkpoint.survey import Layer, sound_layers
from h3q.errors import H3QError
from h3q.formats import codec
from h3q.formats.layout import MARKER, Format, format_to_write
from h3q.kernels.backend import pick_device
from h3q.outputs import check_output, whole_file
from h3q.report import Report, size_text


def quantize(
    src: PathLike,
    dst: PathLike,
    *,
    format: str = "int8",
    device: str | torch.device | None = None,
    force: bool = False,
    progress: bool = True,
) -> Path:
    """Quantize the block linears of ``src`` and copy everything else. The same input gives the same bytes.

    Args:
        src: a float checkpoint: a native file, the official shards or a diffusers folder.
        dst: the safetensors file to write.
        format: ``"int8"``.
        device: where to do the arithmetic; by default the GPU if there is one.
        force: replace ``dst`` if it exists.
        progress: show a progress bar and a summary on standard error.
    """
    dst, report, source = Path(dst).expanduser(), Report(progress), open_checkpoint(src)
    layers = sound_layers(source)
    if any(layer.format for layer in layers.values()):
        raise H3QError(f"{source.path} is already quantized, and a second rounding would add error. Start from BF16.")
    formats = plan_formats(layers, format)
    copies = {name: tensor for name, tensor in source.tensors.items() if name.removesuffix(".weight") not in formats}
    encoded: dict[str, Stored] = {}
    for name, fmt in formats.items():
        copies[f"{name}.{MARKER}"] = Stored.in_memory("U8", (len(fmt.marker()),), fmt.marker())
        encoded |= {f"{name}.{suffix}": tensor for suffix, tensor in written_tensors(layers[name], fmt).items()}
    size = sum(tensor.nbytes for tensor in (copies | encoded).values())
    check_output(dst, force=force, size=size, inputs=source.files)

    device = pick_device(device)
    with (
        whole_file(dst, force=force) as partial,
        writing_safetensors(partial, copies | encoded, source.metadata) as append,
        report.bar("quantizing", size) as advance,
    ):
        for name, fmt in formats.items():
            for suffix, values in encode_layer(source, layers[name], fmt, device).items():
                append(f"{name}.{suffix}", bytes_of(values))
                advance(values.nbytes)
        for name, tensor in copies.items():
            for piece in tensor.pieces():
                append(name, piece.read())
                advance(piece.nbytes)
    report.say(f"wrote {dst}: {len(formats)} layers in {format}, {size_text(size)}")
    return dst


def plan_formats(layers: dict[str, Layer], format: str) -> dict[str, Format]:
    """The format for each float block linear."""
    if format != "int8":
        raise H3QError(f"'{format}' is not a format that h3q writes. Choose int8.")
    chosen = (layer for layer in layers.values() if BLOCK_LINEAR.fullmatch(layer.name) and not layer.format)
    return {layer.name: format_to_write(format, layer.shape[1]) for layer in chosen}


def written_tensors(layer: Layer, fmt: Format) -> dict[str, Stored]:
    slots = fmt.slots(*layer.shape)
    return {suffix: Stored(slot.dtypes[0], slot.shapes[0]) for suffix, slot in slots.items() if not slot.optional}


def encode_layer(source: Checkpoint, layer: Layer, fmt: Format, device: torch.device) -> dict[str, Tensor]:
    weight = layer.tensors["weight"].load(device)
    if not torch.stack(weight.aminmax()).isfinite().all():
        raise H3QError(f"{source.path} is damaged: {layer.name} holds NaN or infinity. Download it again.")
    return codec.encode(weight, fmt)
