"""``h3q bench``."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from h3q.cli.options import Device, Force

_SUITES = "linears, attention, block, sparse, formats, kernels or step. Repeatable."
_RTX = "On an H100 or H200, run the kernels that RTX cards run (mma.sync)."


def bench(
    tokens: Annotated[int | None, Option(min=1, max=1_000_000, help="[default: 32700, or 256 without Triton]")] = None,
    only: Annotated[list[str] | None, Option(help=_SUITES)] = None,
    rounds: Annotated[int, Option(min=1, max=1000, help="Turns that each contender gets.")] = 5,
    rtx: Annotated[bool, Option("--rtx", help=_RTX)] = False,
    json: Annotated[Path | None, Option(help="Also write every measurement to this file.")] = None,
    device: Device = None,
    force: Force = False,
) -> None:
    """Time real-size random weights beside whichever peers are installed."""
    if rtx:
        from h3q.bench.rtx import run_on_rtx_path

        given = {"tokens": tokens, "rounds": rounds, "json": json, "device": device}
        arguments = [f"--{name}={value}" for name, value in given.items() if value is not None]
        arguments += [f"--only={suite}" for suite in only or []]
        if force:
            arguments.append("--force")
        raise Exit(run_on_rtx_path(arguments))

    from h3q.bench.run import run_bench

    run_bench(tokens=tokens, only=only, rounds=rounds, json_path=json, device=device, force=force)
