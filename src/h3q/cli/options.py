"""Options that several commands share, beside those that ``config`` declares."""

from pathlib import Path
from typing import Annotated

from typer import Option

Output = Annotated[Path, Option("--output", "-o", help="A .mp4, .mkv, .webm, .mov, .wav, .flac or DIR/%05d.png.")]
Device = Annotated[str | None, Option(help="Where to run, such as cuda:1 or cpu. [default: the GPU if there is one]")]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]
QkvOrder = Annotated[
    str | None,
    Option(help="The QKV rows: native (all q, all k, all v) or official (grouped by head). [default: detected]"),
]
Loras = Annotated[list[str] | None, Option("--lora", metavar="FILE[:STRENGTH[:ALPHA]]", help="Repeatable.")]
Unpruned = Annotated[Path | None, Option(help="An unpruned file of the model, for a LoRA that adapts its AdaLN.")]
Keep = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Block linears that stay dense, such as blocks.0 or '*.fc2'. Repeatable."),
]
