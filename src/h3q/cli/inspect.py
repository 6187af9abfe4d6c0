"""``h3q inspect``."""

import json as json_text
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import h3q
from h3q.console import size_text
from h3q.errors import listing, printable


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
