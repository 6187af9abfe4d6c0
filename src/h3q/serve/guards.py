"""Who may talk to the server: the Host, the Origin and the key. Every response also gets the page's protections."""

import hmac
import re
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from h3q.serve.refusals import Refusal
from h3q.serve.replies import error_reply
from h3q.serve.settings import is_loopback, split_host

_PUBLIC = re.compile(r"/|/health|/docs|/openapi\.json|/page/[\w.-]+")  # the same for everyone, and without secrets
_JOB_FILE = re.compile(r"/v1/videos/(\w+)/(?:content|preview)")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
        "media-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Access:
    """Decides which requests are let in."""

    def __init__(self, key: str | None) -> None:
        self._key = key
        self._secret = secrets.token_bytes(32)

    def token(self, job_id: str) -> str | None:
        """Return what lets a URL read one job's files until a restart, since ``<video>`` can't send the key."""
        if self._key is None:
            return None
        return hmac.new(self._secret, job_id.encode(), "sha256").hexdigest()[:32]

    def check(self, request: Request) -> None:
        """Refuse a request that another site made, or that lacks the key."""
        path = request.scope["path"]
        is_read = request.method in ("GET", "HEAD")
        self._check_host(request)
        if is_read and _PUBLIC.fullmatch(path):
            return
        _check_site(request)
        if self._key is None or _has_key(request, self._key):
            return
        job_file = _JOB_FILE.fullmatch(path)
        if is_read and job_file and _same(request.query_params.get("token", ""), self.token(job_file[1]) or ""):
            return
        raise Refusal(401, "the key is missing or wrong. Send the server's --api-key as `Authorization: Bearer KEY`.")

    def _check_host(self, request: Request) -> None:
        """Refuse a name that a web page could point at this machine. With a key, such a page gains nothing."""
        host = split_host(request.headers.get("host", ""))
        if self._key is None and not (host and is_loopback(host[0])):
            raise Refusal(403, "the Host is not this machine. Use localhost, or start the server with --api-key.")


def _has_key(request: Request, key: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and _same(given.strip(), key)


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _check_site(request: Request) -> None:
    """Refuse what a browser sends on behalf of any page but the server's own."""
    origin = request.headers.get("origin")
    is_own = request.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
    if origin is not None:
        is_own = is_own and _authority(origin) == request.headers.get("host", "").lower()
    if not is_own:
        raise Refusal(403, "the request comes from another site's page. Use the server's own page, or a script.")


def _authority(origin: str) -> str | None:
    try:
        return urlsplit(origin).netloc.lower() or None
    except ValueError:
        return None


class GuardMiddleware:
    """Applies an ``Access`` before any of a request's body is read."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_protected(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        responder = self._app
        if scope["type"] == "http":
            try:
                self._access.check(Request(scope))
            except Refusal as refusal:
                responder = error_reply(refusal.status, str(refusal))
        await responder(scope, receive, send_protected)
