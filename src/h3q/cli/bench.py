"""``h3q bench``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from h3q.cli.options import Device, Force


def bench(
    tokens: Annotated[int | None, Option(min=1, max=1_000_000, help="[default: 32700, or 256 without Triton]")] = None,
    only: Annotated[
        list[str] | None, Option(help="linears, attention, block, sparse, formats, kernels or step.")
    ] = None,
    rounds: Annotated[int, Option(min=1, max=1000, help="Turns that each contender gets.")] = 5,
    json: Annotated[Path | None, Option(help="Also write every measurement to this file.")] = None,
    device: Device = None,
    force: Force = False,
) -> None:
    """Time real-size random weights beside whichever peers are installed."""
    from h3q.bench.run import run_bench

    run_bench(tokens=tokens, only=only, rounds=rounds, json_path=json, device=device, force=force)
