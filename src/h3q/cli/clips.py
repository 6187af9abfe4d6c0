"""Commands that make clips."""

from pathlib import Path
from typing import Annotated

from typer import Option

import h3q
from h3q.cli.options import Device, Force, QkvOrder
from h3q.errors import H3QError
from h3q.model.budget import DEFAULT_BUDGET, check_budget
from h3q.pipeline import request

_BUDGET_ARG = "minimax_h3_attn_chunk_budget"


def generate(
    prompt: Annotated[str, Option("--prompt", "-p", help="What the clip shows and how it sounds.")],
    output: Annotated[Path, Option("--output", "-o", help="The clip to write.")] = Path("out.mp4"),
    model: Annotated[str, Option(help="A diffusers-layout folder or a hub id.")] = request.DEFAULT_MODEL,
    diffusion_model: Annotated[Path | None, Option(help="A transformer to use instead of the model's own.")] = None,
    width: Annotated[int, Option("--width", "-W", help="Rounded up to a multiple of 32.")] = request.DEFAULT_WIDTH,
    height: Annotated[int, Option("--height", "-H", help="Rounded up to a multiple of 32.")] = request.DEFAULT_HEIGHT,
    video_frames: Annotated[int | None, Option(help="Rounded up to 17k+5. [default: 124]")] = None,
    seconds: Annotated[float | None, Option(help="The length at 24 fps, instead of --video-frames.")] = None,
    steps: Annotated[int, Option(help="Model evaluations.")] = request.DEFAULT_STEPS,
    seed: Annotated[int, Option("--seed", "-s", help="Chooses the starting noise.")] = request.DEFAULT_SEED,
    quantize: Annotated[str, Option(help="The format that a float transformer gets as it loads, or none.")] = "int8",
    attention: Annotated[str, Option(help="exact, or int8: faster and approximate.")] = "exact",
    qkv_order: QkvOrder = None,
    attn_chunk_budget: Annotated[
        float | None,
        Option(
            help="GiB for a group of heads or a chunk of rows; 0 for no chunks. Never changes the clip. [default: 2]"
        ),
    ] = None,
    model_args: Annotated[str, Option(help=f"stable-diffusion.cpp's form of the budget: {_BUDGET_ARG}=N.")] = "",
    device: Device = None,
    force: Force = False,
) -> None:
    """Generate a clip with sound from a prompt."""
    budget = _budget(attn_chunk_budget, model_args)
    h3q.generate(
        prompt,
        output,
        model=model,
        diffusion_model=diffusion_model,
        width=width,
        height=height,
        video_frames=video_frames,
        seconds=seconds,
        steps=steps,
        seed=seed,
        quantize=quantize,
        attention=attention,
        qkv_order=qkv_order,
        attn_chunk_budget=budget,
        device=device,
        force=force,
    )


def _budget(option: float | None, model_args: str) -> float:
    budgets = set() if option is None else {check_budget(option)}
    for argument in filter(str.strip, model_args.replace(";", ",").split(",")):
        name, _, value = argument.partition("=")
        if name.strip() != _BUDGET_ARG:
            raise H3QError(f"--model-args has '{name}', which h3q doesn't know. It takes only {_BUDGET_ARG}=N.")
        try:
            budgets.add(check_budget(float(value)))
        except ValueError:
            raise H3QError(f"{_BUDGET_ARG} is '{value}'. Give a finite number of GiB, or 0 for no chunks.") from None
    if len(budgets) > 1:
        raise H3QError("the attention chunk budget is given twice, with different values. Give it once.")
    return budgets.pop() if budgets else DEFAULT_BUDGET
