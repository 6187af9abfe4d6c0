"""Downloading media from the hosts that ``--allow-host`` names, and from no other.

``http.client`` follows no redirect and no proxy by itself, so it connects only to the very name that was checked.
"""

import http.client
import string
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from urllib.parse import quote, urljoin, urlsplit

from h3q.errors import H3QError
from h3q.serve.settings import split_host

MAX_REDIRECTS = 5
MAX_SECONDS = 120

_IDLE_SECONDS = 20
_CHUNK_BYTES = 2**18
_REDIRECTS = (301, 302, 303, 307, 308)
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


def fetch(label: str, url: str, allowed_hosts: Sequence[str]) -> Iterator[bytes]:
    """Yield the bytes at a URL. ``label`` names it in errors."""
    deadline = time.monotonic() + MAX_SECONDS
    try:
        for _ in range(1 + MAX_REDIRECTS):
            with closing(_connection(label, url, allowed_hosts)) as connection:
                connection.request("GET", _target_of(url), headers={"User-Agent": "h3q"})
                with connection.getresponse() as response:
                    if response.status not in _REDIRECTS:
                        yield from _body(label, response, deadline)
                        return
                    url = urljoin(url, response.getheader("Location", ""))
    except H3QError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise H3QError(f"{label} can't be fetched: {cause}. Check its URL, or upload the file.") from None
    raise H3QError(f"{label} redirects more than {MAX_REDIRECTS} times. Give its final URL, or upload the file.")


def _connection(label: str, url: str, allowed_hosts: Sequence[str]) -> http.client.HTTPConnection:
    """Return an unopened connection for a URL, if its host is allowed."""
    parts = urlsplit(url)
    host = split_host(parts.netloc)
    if parts.scheme not in _CONNECTIONS or host is None:
        raise H3QError(f"{label} leads to something other than a plain http(s) URL. Upload the file instead.")
    kind = _CONNECTIONS[parts.scheme]
    name, port = host
    if port is None:
        port = kind.default_port
    if not {(name, None), (name, port)} & set(map(split_host, allowed_hosts)):
        raise H3QError(
            f"{label} leads to {parts.netloc[:80]}, which the server doesn't fetch from. "
            "Upload the file, or start the server with --allow-host."
        )
    return kind(name, port, timeout=_IDLE_SECONDS)


def _target_of(url: str) -> str:
    """Return a URL's path and query, as a request line holds them."""
    parts = urlsplit(url)
    target = parts.path or "/"
    if parts.query:
        target += f"?{parts.query}"
    return quote(target, safe=string.punctuation)


def _body(label: str, response: http.client.HTTPResponse, deadline: float) -> Iterator[bytes]:
    if response.status != 200:
        raise H3QError(f"{label} can't be fetched: its host answers {response.status}. Check its URL.")
    while chunk := response.read1(_CHUNK_BYTES):
        if time.monotonic() > deadline:
            raise H3QError(f"{label} takes over {MAX_SECONDS} s to fetch, the limit. Upload the file instead.")
        yield chunk
    if response.length:
        raise H3QError(f"{label} was cut short by its host. Try again, or upload the file.")
