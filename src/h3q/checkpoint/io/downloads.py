"""Naming what a failed download leaves in a file's place."""

from h3q.checkpoint.io.stored import OpenFile
from h3q.errors import H3QError

DOWNLOAD_AGAIN = "Download or copy it again."
_UTF8_MARK = b"\xef\xbb\xbf"
_ZIP_OR_PICKLE = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def refuse_failed_download(file: OpenFile) -> None:
    """Raise an error if a file is empty, zero-filled, a pointer, a web page or a pickle."""
    path = file.path
    start = file.read(0, 64)
    if not start:
        raise H3QError(f"{path} is empty. {DOWNLOAD_AGAIN}")
    if not any(start):
        raise H3QError(f"{path} starts with zeros, as an unfinished download does. {DOWNLOAD_AGAIN}")
    if start.startswith(b"version https://git-lfs"):
        raise H3QError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download the file.")
    if b"\0" in start[:8] and start[8:9] == b"{":
        return  # a safetensors header's length, which could begin with any of the bytes below
    if start.removeprefix(_UTF8_MARK).lstrip().startswith(b"<"):
        raise H3QError(f"{path} is an HTML page, not a model. Download the file itself, logged in if the site asks.")
    if start.startswith(_ZIP_OR_PICKLE):
        raise H3QError(f"{path} is a zip archive or a pickle, which h3q never opens. Get the safetensors version.")
