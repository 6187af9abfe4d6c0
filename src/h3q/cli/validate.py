"""``h3q validate``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import h3q
from h3q.cli.options import Device, Force, Keep, Loras, QkvOrder, Unpruned
from h3q.errors import H3QError, printable
from h3q.option_types import parse_loras


def validate(
    file: Annotated[Path | None, Argument(help="The checkpoint to check; the same as --dst.")] = None,
    dst: Annotated[Path | None, Option(help="The checkpoint to check.")] = None,
    src: Annotated[Path | None, Option(help="The BF16 checkpoint that it was made from.")] = None,
    format: Annotated[str | None, Option(help="The format that it must have.")] = None,
    receipt: Annotated[Path | None, Option(help="Write the outcome, with hashes, to this JSON file.")] = None,
    sha256: Annotated[str | None, Option(help="The hash that it must have.")] = None,
    execute: Annotated[bool, Option("--execute", help="Run every quantized layer through the kernels.")] = False,
    comfy_root: Annotated[Path | None, Option(help="A ComfyUI folder that must detect and load it.")] = None,
    comfy_python: Annotated[Path | None, Option(help="The Python that runs that ComfyUI.")] = None,
    keep: Keep = None,
    lora: Loras = None,
    unpruned: Unpruned = None,
    model: Annotated[Path | None, Option(help="A diffusers folder with a text encoder's or VAE's sizes.")] = None,
    qkv_order: QkvOrder = None,
    allow_zeros: Annotated[bool, Option("--allow-zeros", help="Don't look for zero-filled holes.")] = False,
    device: Device = None,
    force: Force = False,
) -> None:
    """Check a checkpoint, and list every faulty layer. Exits 1 if there is one."""
    path = dst or file
    if path is None or (file and dst and file != dst):
        raise H3QError("validate takes one checkpoint. Give it as FILE or as --dst FILE.")
    result = h3q.validate(
        path,
        src=src,
        format=format,
        keep=keep or (),
        loras=parse_loras(lora),
        unpruned=unpruned,
        model=model,
        qkv_order=qkv_order,
        allow_zeros=allow_zeros,
        sha256=sha256,
        execute=execute,
        device=device,
        comfy_root=comfy_root,
        comfy_python=comfy_python,
        receipt=receipt,
        force=force,
    )
    for line in result.lines():
        print(printable(line))
    raise Exit(0 if result.passed else 1)
