"""Telling whether a file has changed while the process runs, without reading it."""

from pathlib import Path
from typing import NamedTuple


class FileStatus(NamedTuple):
    """What changes whenever a file is written or replaced. It makes a cache key."""

    size: int
    modified_ns: int
    inode: int
    changed_ns: int  # also moves with its permissions, its owner or its links

    def has_contents_of(self, earlier: "FileStatus") -> bool:
        """Return whether nothing shows that the file has been written or replaced since."""
        return (self.size, self.modified_ns, self.inode) == (earlier.size, earlier.modified_ns, earlier.inode)


def file_status(path: Path) -> FileStatus:
    """Return a file's status now."""
    status = path.stat()
    return FileStatus(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)


def status_if_any(path: Path) -> FileStatus | None:
    """Return a file's status now, or None if it can't be reached."""
    try:
        return file_status(path)
    except OSError:
        return None
