"""What ``generate``, ``upscale`` and ``image`` share: their prompts, and showing a dry run's plan."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from h3q.cli.ranks import under_torchrun
from h3q.errors import printable
from h3q.outputs import check_output
from h3q.paths import user_path
from h3q.prompt_files import read_prompt_file

PromptFiles = Annotated[
    list[Path] | None, Option("--prompt-file", metavar="PATH", help="A UTF-8 file that holds one prompt. Repeatable.")
]


def prompt_option(help: str) -> Any:
    """Return the option for prompts that are typed."""
    return Option("--prompt", "-p", metavar="TEXT", help=f"{help} Repeatable.")


def gather_prompts(typed: list[str] | None, files: list[Path] | None, output: Path) -> list[str]:
    """Return the prompts that were typed, then those in files, none of which may be the output."""
    paths = [user_path(path) for path in files or ()]
    prompts = [*(typed or ()), *map(read_prompt_file, paths)]
    if paths:
        check_output(user_path(output), force=True, inputs=paths)
    return prompts


def print_plan(plan: Any) -> None:
    """Print the result of a dry run, on one rank."""
    if not under_torchrun() or os.environ["RANK"] == "0":
        for line in plan.lines():
            print(printable(line))
