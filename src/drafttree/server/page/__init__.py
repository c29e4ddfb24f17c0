"""The chat page at `/`. Its files hold no secret and need no key: the page asks for the key that the API needs."""

from importlib import resources

from starlette.requests import Request
from starlette.responses import Response

STATIC = resources.files(__name__) / "static"
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
SCRIPTS = ("main.js", "api.js", "markdown.js", "storage.js", "tokens.js", "turn.js")
FILES = {"/": "index.html"} | {f"/page/{name}": name for name in ("style.css", "icon.svg", *SCRIPTS)}  # By route.

# Only our own files load or run, nothing is sent elsewhere, and only markdown.js can turn a string into markup.
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types markdown",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


async def page_file(request: Request) -> Response:
    name = FILES[request.scope["path"]]
    return Response((STATIC / name).read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[name.rpartition(".")[2]])
