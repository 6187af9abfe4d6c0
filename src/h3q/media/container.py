"""Opening a video or audio file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av

from h3q.errors import H3QError


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """As a file object, with no protocol allowed, so that a playlist can't make FFmpeg open anything else."""
    try:
        with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise H3QError(f"{path} can't be read: {error.strerror}. Give a video or audio file that plays.") from error
