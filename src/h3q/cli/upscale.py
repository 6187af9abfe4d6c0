"""``h3q upscale``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import h3q
from h3q.cli.declared import api_options, takes_options
from h3q.cli.ranks import own_device, under_torchrun
from h3q.cli.running import PromptFiles, gather_prompts, print_plan, prompt_option
from h3q.config import UPSCALE_OPTIONS, UpscaleConfig


@takes_options(UPSCALE_OPTIONS, UpscaleConfig)
def upscale(
    clip: Annotated[Path, Argument(help="A video, or a .latents.safetensors file.")],
    prompt: Annotated[
        list[str] | None, prompt_option("What the clip shows; by default its own, if h3q made it.")
    ] = None,
    prompt_file: PromptFiles = None,
    output: Annotated[Path, Option("--output", "-o", help="A .mp4, .mkv, .webm, .mov or DIR/%05d.png.")] = Path(
        "upscaled.mp4"
    ),
    **given: Any,
) -> None:
    """Enlarge a clip with the latent upscaler, refine it in a few steps, and keep its sound."""
    with own_device(given.pop("device"), "Repeat the command with --resume.") as device:
        options = api_options(given, UpscaleConfig)
        prompts = gather_prompts(prompt, prompt_file, output)
        result = h3q.upscale(clip, output, prompts, device=device, parallel=under_torchrun(), **options)
        if options["dry_run"]:
            print_plan(result)
