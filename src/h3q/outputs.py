"""Output files, which appear whole or not at all and never replace anything unasked."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from h3q.console import size_text
from h3q.errors import H3QError


def check_output(path: Path, *, force: bool, size: int = 0, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any slow work, an output that couldn't or mustn't be written."""
    if path.exists():
        if any(source.exists() and path.samefile(source) for source in inputs):
            raise H3QError(f"{path} is one of the inputs, which h3q never overwrites. Choose another output name.")
        if not path.is_file():
            raise H3QError(f"{path} is a folder or a device. Give the name of a file to write.")
        if not force:
            raise H3QError(f"{path} already exists. Choose another name, or pass --force to replace it.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise H3QError(f"{path} can't be written: {folder} is not a writable folder. Choose another place.")
    if size > (free := shutil.disk_usage(folder).free):
        raise H3QError(f"{path} needs {size_text(size)}, but its disk has {size_text(free)} free. Free some space.")


@contextmanager
def atomic_write(path: Path, *, force: bool) -> Iterator[Path]:
    """Yield a ``.partial`` path beside ``path``, which takes its name only if the block ends well."""
    target = path.resolve()
    partial = target.with_name(f"{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        check_output(path, force=force)  # another run may have taken the name meanwhile
        partial.replace(target)
    except OSError as error:
        raise H3QError(f"{path} was not written: {error.strerror or error}. Check the disk and its space.") from error
    finally:
        partial.unlink(missing_ok=True)
