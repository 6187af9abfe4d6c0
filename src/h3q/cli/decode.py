"""``h3q decode``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import h3q
from h3q.cli.declared import api_options, takes_options
from h3q.cli.options import Output
from h3q.config import DECODE_OPTIONS


@takes_options(DECODE_OPTIONS)
def decode(
    latents: Annotated[Path, Argument(help="A .latents.safetensors file from generate.")],
    output: Output = Path("out.mp4"),
    **given: Any,
) -> None:
    """Finish a run whose latents were saved."""
    h3q.decode(latents, output, **api_options(given))
