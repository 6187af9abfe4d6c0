"""Short hashes that tell inputs and settings apart. Clips, latents and file names hold them, so they mustn't change."""

import hashlib
from pathlib import Path

DIGITS = 16


def short_digest(*parts: bytes | memoryview | str) -> str:
    """Return the start of the SHA-256 of some parts, end to end. Text counts as UTF-8."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()[:DIGITS]


def source_digest(package: Path) -> str:
    """Return a hash of all the Python files under a folder, for caches that must not outlast a change of code."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def short_file_digest(path: Path) -> str:
    """Return the ``short_digest`` of a file's contents, without holding them all."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGITS]
