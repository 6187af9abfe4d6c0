"""``h3q compare``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import h3q
from h3q.cli.options import Force


def compare(
    a: Annotated[Path, Argument(help="The reference: a clip, or a .latents.safetensors file.")],
    b: Annotated[Path, Argument(help="Another of the same kind, size and length.")],
    picture: Annotated[
        Path | None, Option("--picture", "-o", help="Write a PNG of frames side by side, with the error over time.")
    ] = None,
    force: Force = False,
) -> None:
    """Measure how far one clip is from another: video PSNR and SSIM, and audio SNR."""
    for line in h3q.compare(a, b, picture=picture, force=force).lines():
        print(line)
