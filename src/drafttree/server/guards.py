"""Who may use the server: its key, and the origins of web pages. Each wraps the whole application."""

import hmac
import ipaddress

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from drafttree.server.failure import Failure, refusal
from drafttree.server.page import FILES
from drafttree.server.settings import Settings


def with_key(app: ASGIApp, key: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        valid = any(hmac.compare_digest(given.strip().encode("latin-1"), key.encode()) for given in offered)
        if valid or scope["path"] == "/health" or scope["path"] in FILES:
            return await app(scope, receive, send)
        message = "The API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        await refusal(Failure(401, message, code="invalid_api_key"), scope)(scope, receive, send)

    return guarded


def _is_ours(origin: str, host: str, settings: Settings) -> bool:
    """Whether a page came from this server. Anyone can point a DNS name at it, so a name needs the key too."""
    if origin not in (f"http://{host}", f"https://{host}"):
        return False
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return bool(settings.api_key) or name in ("localhost", settings.host.lower())
    return True


def with_origins(app: ASGIApp, settings: Settings) -> ASGIApp:
    """A browser lets any page post to any server, and says in `Origin` which page it is. Other clients send none."""
    allowed = settings.cors_origins
    if allowed:
        methods = ("GET", "POST", "DELETE")
        app = CORSMiddleware(app, allowed, methods, allow_headers=("*",), expose_headers=("Retry-After",))

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin, host = headers.get("origin", "").lower(), headers.get("host", "").lower()
        if scope["path"] in FILES:  # Its scripts come with an origin. They must load, for the page to show a refusal.
            return await app(scope, receive, send)
        if not origin or origin in allowed or "*" in allowed or _is_ours(origin, host, settings):
            return await app(scope, receive, send)
        message = f"Pages from {origin!r:.80} may not use this server; start it with --cors-origins to allow them."
        await refusal(Failure(403, message, code="origin_not_allowed"), scope)(scope, receive, send)

    return guarded
