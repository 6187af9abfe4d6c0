"""``h3q generate``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import h3q
from h3q.cli.declared import api_options, takes_options
from h3q.cli.options import Output
from h3q.cli.ranks import own_device, under_torchrun
from h3q.cli.running import PromptFiles, gather_prompts, print_plan, prompt_option
from h3q.config import MEMORY
from h3q.errors import H3QError

_BUDGET_ARG = "minimax_h3_attn_chunk_budget"


@takes_options()
def generate(
    prompt: Annotated[list[str] | None, prompt_option("What the clip shows and sounds like.")] = None,
    prompt_file: PromptFiles = None,
    output: Output = Path("out.mp4"),
    model_args: Annotated[
        str, Option(help=f"stable-diffusion.cpp's form of the chunk budget: {_BUDGET_ARG}=N.", rich_help_panel=MEMORY)
    ] = "",
    **given: Any,
) -> None:
    """Generate a clip with audio from a prompt, and from keyframes or references if there are any."""
    with own_device(given.pop("device"), "Repeat the command with --resume.") as device:
        options = api_options(given)
        options["attn_chunk_budget"] = _chunk_budget(options.get("attn_chunk_budget"), model_args)
        prompts = gather_prompts(prompt, prompt_file, output)
        if not (prompts or options.get("shots") or options.get("from_clip")):
            raise H3QError("the prompt is empty. Describe the clip and its sound, with -p or --prompt-file.")
        result = h3q.generate(prompts, output, device=device, parallel=under_torchrun(), **options)
        if options["dry_run"]:
            print_plan(result)


def _chunk_budget(option: float | None, model_args: str) -> float | None:
    """Return the budget from ``--attn-chunk-budget`` or ``--model-args``, or None if neither gives one."""
    budgets = set() if option is None else {option}
    for argument in filter(str.strip, model_args.replace(";", ",").split(",")):
        name, _, value = argument.partition("=")
        if name.strip() != _BUDGET_ARG:
            raise H3QError(f"--model-args has '{name}', which h3q doesn't know. It takes only {_BUDGET_ARG}=N.")
        try:
            budgets.add(float(value))
        except ValueError:
            raise H3QError(f"{_BUDGET_ARG} is '{value}'. Give a finite number of GiB, or 0 for no chunks.") from None
    if len(budgets) > 1:
        raise H3QError("the attention chunk budget is given twice, with different values. Give it once.")
    return budgets.pop() if budgets else None
