"""The server's options and limits. Needs neither PyTorch nor FastAPI."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from h3q.arithmetic import GIB
from h3q.errors import H3QError
from h3q.option_types import number, whole_number

MODEL_NAME = "MiniMaxAI/MiniMax-H3"
MAX_CLIPS = 10  # of one job
MAX_FILES = 64  # of one request
MAX_FIELDS = 256
MAX_LORAS = 16
MAX_PAGE = 100  # jobs in one page of the list

CLIP_DEFAULTS = ("width", "height", "video_frames", "preset")  # generate's options, for requests that give none


@dataclass(frozen=True)
class ServerSettings:
    """Where the server listens, what requests may read, and how much it keeps."""

    host: str = "127.0.0.1"
    port: int = 30010
    data_dir: Path = Path("h3q-jobs")
    api_key: str | None = None
    media_dir: Path | None = None
    lora_dir: Path | None = None
    allowed_hosts: tuple[str, ...] = ()
    max_queue: int = 128  # unfinished jobs
    max_request: float = 256  # MiB
    keep_hours: float = 168
    keep_size: float = 20  # GiB

    def __post_init__(self) -> None:
        whole_number(0, 65535).check("--port", self.port)
        whole_number(1, 10_000).check("--max-queue", self.max_queue)
        for name in ("max_request", "keep_hours", "keep_size"):
            number(1e-9, 1e6, "a positive number, up to a million").check(name, getattr(self, name))
        if self.api_key is not None and not _fits_a_header(self.api_key):
            raise H3QError("--api-key must be ASCII letters, digits and punctuation, with no spaces. Choose another.")
        if not is_loopback(self.host) and self.api_key is None:
            raise H3QError(f"--host {self.host} lets other machines in. Give --api-key too, or set H3Q_API_KEY.")
        for flag, folder in (("--media-dir", self.media_dir), ("--lora-dir", self.lora_dir)):
            if folder and not folder.is_dir():
                raise H3QError(f"{folder} is not a folder. Give {flag} one that exists.")
        for host in self.allowed_hosts:
            if split_host(host) is None:
                raise H3QError(f"--allow-host is {host}. Give a name or address alone, or with :PORT.")

    @property
    def max_request_bytes(self) -> int:
        return int(self.max_request * 2**20)

    @property
    def keep_bytes(self) -> int:
        return int(self.keep_size * GIB)

    @property
    def keep_seconds(self) -> float:
        return self.keep_hours * 3600


def _fits_a_header(key: str) -> bool:
    return bool(key) and all("!" <= character <= "~" for character in key)


def is_loopback(host: str) -> bool:
    """Return whether a name or address can only mean this machine. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def split_host(text: str) -> tuple[str, int | None] | None:
    """Return the lower-case name and the port of ``HOST[:PORT]``, or None if the text is anything else."""
    try:
        parts = urlsplit(f"//{text}")
        if not parts.hostname or parts.netloc != text or "@" in text or "*" in text:
            return None
        return parts.hostname, parts.port
    except ValueError:
        return None
