"""Hugging Face's cache on disk, which h3q shares with every other tool. Nothing here uses the network."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants


def cache_folder() -> Path:
    """Return the cache's folder, which ``HF_HOME`` or ``HF_HUB_CACHE`` moves."""
    return Path(constants.HF_HUB_CACHE)


def _repo_folder(repo: str) -> Path:
    return cache_folder() / f"models--{repo.replace('/', '--')}"


def snapshot_folder(repo: str, commit: str) -> Path:
    """Return the folder that holds a commit's files under their own names."""
    return _repo_folder(repo) / "snapshots" / commit


def cached_snapshots(repo: str) -> list[Path]:
    """Return the folder of each cached commit: that of ``main`` first, then the newest."""
    main = None
    with suppress(OSError, ValueError):
        main = (_repo_folder(repo) / "refs" / "main").read_text(encoding="ascii").strip()
    try:
        folders = [folder for folder in (_repo_folder(repo) / "snapshots").iterdir() if folder.is_dir()]
        return sorted(folders, key=lambda folder: (folder.name != main, -folder.stat().st_mtime_ns))
    except OSError:
        return []


def write_ref(repo: str, name: str, commit: str) -> None:
    """Give a commit a name, without which ``hf cache prune`` would delete its files."""
    with suppress(OSError):  # a cache may be read-only
        ref = _repo_folder(repo) / "refs" / name
        ref.parent.mkdir(exist_ok=True)
        draft = ref.with_name(f"{name}.{os.getpid()}.tmp")
        draft.write_text(commit, encoding="ascii")
        draft.replace(ref)


def size_on_disk(path: Path) -> int | None:
    """Return a file's size, or None if it is absent or a broken link."""
    try:
        return path.stat().st_size
    except OSError:
        return None


@dataclass(frozen=True)
class HubFile:
    """One file of one commit, and its places in the cache."""

    repo: str
    commit: str
    name: str  # its path in the repository
    size: int
    etag: str | None = None  # names its content, across commits; for weights it is their SHA-256

    @property
    def path(self) -> Path:
        """Where it is opened: a link to its blob, or the file itself where there are no links."""
        return snapshot_folder(self.repo, self.commit) / self.name

    @property
    def blob(self) -> Path:
        """Where its content is kept."""
        return _repo_folder(self.repo) / "blobs" / str(self.etag)

    @property
    def partial(self) -> Path:
        """Where an unfinished download is kept."""
        return self.blob.with_name(f"{self.etag}.h3q.incomplete")

    @property
    def lock(self) -> Path:
        """The lock that huggingface_hub, too, holds while it downloads this content."""
        return cache_folder() / ".locks" / _repo_folder(self.repo).name / f"{self.etag}.lock"

    def bytes_left(self) -> int:
        """Return how much of a file that isn't cached has yet to be fetched."""
        fetched = size_on_disk(self.partial) or 0
        return self.size - fetched if fetched <= self.size else self.size

    def find_cached(self) -> bool:
        """Return whether ``path`` can be opened, after linking it to a blob that another commit may have left."""
        if size_on_disk(self.path) == self.size:
            return True
        return size_on_disk(self.blob) == self.size and (self._link(self.blob) or self.adopt(self.blob))

    def unlinked_copies(self) -> list[Path]:
        """Return other commits' files of this name and size. A cache without links, as on Windows, has no blobs."""
        copies = (snapshot / self.name for snapshot in cached_snapshots(self.repo))
        return [copy for copy in copies if not copy.is_symlink() and size_on_disk(copy) == self.size]

    def adopt(self, copy: Path) -> bool:
        """Make ``path`` a hard link to a file with the same content, and return whether that worked."""
        try:
            self._clear_path()
            self.path.hardlink_to(copy)
        except OSError:
            return False
        return True

    def finish(self) -> None:
        """Move a complete download into place."""
        self.partial.replace(self.blob)
        if not self._link(self.blob):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.blob.replace(self.path)

    def _link(self, blob: Path) -> bool:
        if getattr(constants, "HF_HUB_DISABLE_SYMLINKS", False):
            return False
        try:
            self._clear_path()
            self.path.symlink_to(os.path.relpath(blob, self.path.parent))
        except OSError:
            return size_on_disk(self.path) == self.size  # another process may just have linked it
        return True

    def _clear_path(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if size_on_disk(self.path) != self.size:
            self.path.unlink(missing_ok=True)
