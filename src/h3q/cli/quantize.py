"""``h3q quantize``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import h3q
from h3q.cli.options import Device, Force, Keep, Loras, QkvOrder, Unpruned
from h3q.formats.layout import WRITABLE
from h3q.option_types import parse_loras


def quantize(
    src: Annotated[
        Path,
        Argument(
            help="A BF16 ComfyUI file, the official shards, or a diffusers folder; or a ControlNet or the text encoder."
        ),
    ],
    dst: Annotated[Path, Argument(help="The safetensors file to write.")],
    format: Annotated[str, Option(help=f"One of {', '.join(WRITABLE)}.")] = "int8",
    prune: Annotated[bool, Option("--prune", help="Replace AdaLN's weights by a small curve table.")] = False,
    keep: Keep = None,
    lora: Loras = None,
    unpruned: Unpruned = None,
    qkv_order: QkvOrder = None,
    allow_zeros: Annotated[bool, Option("--allow-zeros", help="Accept a source that has zero-filled holes.")] = False,
    device: Device = None,
    force: Force = False,
) -> None:
    """Write a quantized checkpoint that ComfyUI loads."""
    h3q.quantize(
        src,
        dst,
        format=format,
        prune=prune,
        keep=keep or (),
        loras=parse_loras(lora),
        unpruned=unpruned,
        qkv_order=qkv_order,
        allow_zeros=allow_zeros,
        device=device,
        force=force,
    )
