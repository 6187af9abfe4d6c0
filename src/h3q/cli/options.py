"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

Device = Annotated[str | None, Option(help="Where to run, such as cuda:1 or cpu. [default: the GPU if there is one]")]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]
QkvOrder = Annotated[
    str | None,
    Option(help="A float source's QKV rows: native (all q, all k, all v) or official (grouped by head)."),
]
Loras = Annotated[list[str] | None, Option("--lora", metavar="FILE[:STRENGTH[:ALPHA]]", help="Repeatable.")]
Unpruned = Annotated[Path | None, Option(help="The unpruned model, which a pruned one needs for a LoRA on AdaLN.")]
Keep = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Block linears that stay dense, such as blocks.0 or '*.fc2'. Repeatable."),
]

_NUMBER = r":([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"


def parse_loras(texts: list[str] | None) -> list[tuple[str, float, float | None]]:
    """Only numbers at the end are split off, so a drive letter stays in its path."""
    matches = (re.fullmatch(rf"(.*?)(?:{_NUMBER}(?:{_NUMBER})?)?", text, re.DOTALL) for text in texts or ())
    return [(m[1], float(m[2] or 1), float(m[3]) if m[3] else None) for m in matches if m]
