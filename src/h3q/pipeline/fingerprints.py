"""Telling whether files have changed: within a process by their status, and between runs by their contents."""

import hashlib
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from h3q.checkpoint.io.stored import OpenFile
from h3q.digests import short_digest
from h3q.file_status import FileStatus, file_status

WHOLE_HASH_BYTES = 2**26  # a larger file is sampled, since hashing 20 GB would take longer than several steps
_SAMPLES = 64
_SAMPLE_BYTES = 2**14
_MAX_FOLDER_FILES = 1000


def snapshot(paths: Iterable[Path | None]) -> dict[Path, FileStatus]:
    """Return the status of some files, and of those directly inside any folder among them. Missing ones have none."""
    statuses: dict[Path, FileStatus] = {}
    for path in filter(None, paths):
        with suppress(OSError):
            files = islice(path.iterdir(), _MAX_FOLDER_FILES) if path.is_dir() else [path]
            statuses |= {file: file_status(file) for file in files if file.is_file()}
    return statuses


def status_key(paths: Iterable[Path | None]) -> Hashable:
    """Return a cache key that changes whenever one of some files does."""
    return tuple(sorted(snapshot(paths).items()))


def fingerprint(files: Iterable[Path]) -> str:
    """Return a hash of some files' contents, which is the same for a copy of them."""
    return short_digest(" ".join(_content_hash(path, file_status(path)) for path in files))


def modification_times(files: Iterable[Path]) -> str:
    """Return a hash of when the files that ``fingerprint`` only samples were last written."""
    statuses = [file_status(path) for path in files]
    return short_digest(" ".join(str(status.modified_ns) for status in statuses if status.size > WHOLE_HASH_BYTES))


@lru_cache(maxsize=256)
def _content_hash(path: Path, status: FileStatus) -> str:
    """Hash a file. ``status`` is there to key the cache."""
    file = OpenFile(path)
    digest = hashlib.sha256(str(file.size).encode())
    if file.size <= WHOLE_HASH_BYTES:
        digest.update(file.read(0, file.size))
    else:
        for start in range(0, file.size, file.size // _SAMPLES):
            digest.update(file.read(start, _SAMPLE_BYTES))
    return digest.hexdigest()
