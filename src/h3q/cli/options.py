"""Options that several commands share."""

from typing import Annotated

from typer import Option

Device = Annotated[str | None, Option(help="Where to run, such as cuda:1 or cpu. [default: the GPU if there is one]")]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]
QkvOrder = Annotated[
    str | None,
    Option(help="A float source's QKV rows: native (all q, all k, all v) or official (grouped by head)."),
]
