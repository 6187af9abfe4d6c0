"""``h3q check``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option
from typer.core import TyperCommand

import h3q
from h3q.cli.declared import api_options, takes_options
from h3q.quality.check.options import CHECK_OPTIONS, DEFAULT_PROMPT

# The options whose defaults or meanings aren't those of `generate`.
_HELP = {
    "width": "Rounded up to a multiple of 32. [default: 832, or 256 on a CPU]",
    "height": "Rounded up to a multiple of 32. [default: 480, or 160 on a CPU]",
    "steps": "The length of the schedule that the step is taken from. [default: 4, 20 with --cache, or as trained]",
    "cache": "Also measure the step cache at this threshold, such as 0.04. It runs the whole schedule twice.",
    "model": "A model folder, or a hub id to download. [default: what is in the cache already]",
    "vae": "Accepted as by generate, but not read.",
    "audio_vae": "Accepted as by generate, but not read.",
    "force": "Replace the JSON file if it exists.",
}


class CheckCommand(TyperCommand):
    """A command that words some of the shared options in its own way."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameter: Any
        for parameter in self.params:
            parameter.help = _HELP.get(parameter.name, parameter.help)
        super().format_options(ctx, formatter)


@takes_options(CHECK_OPTIONS)
def check(
    prompt: Annotated[
        str, Option("--prompt", "-p", help="The prompt for the measured step.", show_default=False)
    ] = DEFAULT_PROMPT,
    json: Annotated[Path | None, Option(help="Also write every figure to this file.")] = None,
    **given: Any,
) -> None:
    """Check the kernels on this GPU, and measure each shortcut's error and speed-up on your weights."""
    report = h3q.check(prompt, json_path=json, **api_options(given))
    for line in report.lines():
        print(line)
    if not report.passed:
        raise Exit(1)
