"""Commands on checkpoint files."""

import json as json_text
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import h3q
from h3q.cli.options import Device, Force, Loras, QkvOrder, Unpruned, parse_loras
from h3q.errors import H3QError, listing, printable
from h3q.formats.layout import WRITABLE
from h3q.report import size_text

_Keep = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Block linears that stay dense, such as blocks.0 or '*.fc2'. Repeatable."),
]


def quantize(
    src: Annotated[
        Path, Argument(help="A BF16 ComfyUI file, the official shards, or a diffusers folder; or the text encoder.")
    ],
    dst: Annotated[Path, Argument(help="The safetensors file to write.")],
    format: Annotated[str, Option(help=f"One of {', '.join(WRITABLE)}.")] = "int8",
    prune: Annotated[bool, Option("--prune", help="Replace AdaLN's weights by a small curve table.")] = False,
    keep: _Keep = None,
    lora: Loras = None,
    unpruned: Unpruned = None,
    qkv_order: QkvOrder = None,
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
        device=device,
        force=force,
    )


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
    keep: _Keep = None,
    model: Annotated[Path | None, Option(help="A diffusers folder with a text encoder's or VAE's sizes.")] = None,
    qkv_order: QkvOrder = None,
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
        model=model,
        qkv_order=qkv_order,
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


def inspect(
    file: Annotated[Path, Argument(help="A checkpoint file or folder.")],
    json: Annotated[bool, Option("--json", help="Print JSON, with the metadata whole.")] = False,
) -> None:
    """Show what a checkpoint is, from its header and markers."""
    summary = h3q.inspect(file)
    if json:
        print(json_text.dumps(summary, indent=2))
        return
    for label, value in _rows(summary).items():
        print(printable(f"{label:<22}{value}"))


def _rows(summary: dict[str, Any]) -> dict[str, Any]:
    dtypes = ", ".join(f"{dtype} {size_text(size)}" for dtype, size in summary["bytes_by_dtype"].items())
    rows = {"component": summary["component"]}
    if arch := summary.get("architecture"):
        rows |= {
            "variant": summary["variant"],
            "layout": summary["layout"] + " (QKV order assumed)" * summary["qkv_order_assumed"],
            "architecture": (
                f"{arch['num_layers']} blocks, hidden {arch['hidden_size']}, {arch['num_attention_heads']} heads of "
                f"{arch['attention_head_dim']}, FFN {arch['ffn_hidden_size']}, text {arch['text_dim']}"
            ),
        }
    if "formats" in summary:
        rows["formats"] = ", ".join(f"{name} ({count} layers)" for name, count in summary["formats"].items()) or "float"
    rows["size"] = f"{size_text(summary['file_bytes'])} in {summary['tensor_count']} tensors: {dtypes}"
    rows |= summary.get("loads_in", {})
    if summary.get("faults"):
        rows["faults"] = f"{listing(summary['faults'], 3, '; ')}. `h3q validate` lists them all."
    if summary["metadata"]:
        rows["metadata"] = listing([f"{key}={value}"[:80] for key, value in summary["metadata"].items()])
    return rows
