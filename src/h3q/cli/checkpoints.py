"""Commands on checkpoint files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import h3q
from h3q.cli.options import Device, Force


def quantize(
    src: Annotated[Path, Argument(help="A BF16 ComfyUI file, the official shards, or a diffusers folder.")],
    dst: Annotated[Path, Argument(help="The safetensors file to write.")],
    format: Annotated[str, Option(help="int8")] = "int8",
    device: Device = None,
    force: Force = False,
) -> None:
    """Write a quantized checkpoint that ComfyUI loads."""
    h3q.quantize(src, dst, format=format, device=device, force=force)
