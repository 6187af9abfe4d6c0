"""``h3q image``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import h3q
from h3q.cli.declared import api_options, takes_options
from h3q.cli.ranks import own_device, under_torchrun
from h3q.cli.running import PromptFiles, gather_prompts, print_plan, prompt_option
from h3q.config import IMAGE_OPTIONS, ImageConfig


@takes_options(IMAGE_OPTIONS, ImageConfig)
def image(
    prompt: Annotated[list[str] | None, prompt_option("What the image shows, or how to change the references.")] = None,
    prompt_file: PromptFiles = None,
    output: Annotated[Path, Option("--output", "-o", help="A .png, .jpg or .webp.")] = Path("out.png"),
    **given: Any,
) -> None:
    """Make a still image with MiniMax-H3-Image, from a prompt and from reference pictures if there are any."""
    with own_device(given.pop("device"), "Repeat the command.") as device:
        options = api_options(given, ImageConfig)
        prompts = gather_prompts(prompt, prompt_file, output)
        result = h3q.image(prompts, output, device=device, parallel=under_torchrun(), **options)
        if options["dry_run"]:
            print_plan(result)
