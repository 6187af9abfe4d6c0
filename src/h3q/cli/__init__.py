"""The ``h3q`` command. Each subcommand imports its work when it runs, so that ``--help`` is quick."""

import atexit
import gc
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from h3q import __version__
from h3q.cli import bench, clips, demo, inspect, quantize, validate
from h3q.errors import H3QError, printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    quantize.quantize,
    validate.validate,
    inspect.inspect,
    clips.generate,
    clips.decode,
    clips.compare,
    demo.demo,
    bench.bench,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"h3q {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Quantize, validate and run MiniMax-H3."""


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"note: {printable(record.getMessage())}", file=sys.stderr)


def main() -> None:
    logger = logging.getLogger("h3q")
    logger.handlers, logger.propagate = [_Notices()], False
    # Unwinding, rather than dying on the spot, removes unfinished outputs.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # Importing PyTorch makes many lasting objects. Not walking them over and over saves most of a second.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if sys.platform == "linux":  # keeps PyTorch's reserved memory close to what it has handed out
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    try:
        app(prog_name="h3q")
    except H3QError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        sys.exit(f"error: {printable(cause)}. Check the path, its permissions and the free space.")
