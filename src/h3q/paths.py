"""Paths as users give them."""

import os
from pathlib import Path

from h3q.errors import H3QError

PathLike = str | os.PathLike[str]


def user_path(path: PathLike) -> Path:
    """Turn a user's path into a ``Path``, with a leading ``~`` expanded."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise H3QError(f"{path!r} is not a path. Give the name of a file or folder.")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise H3QError(f"{path} starts with a home folder that doesn't exist. Give its full path.") from None
