"""A request's error: in each API's form for its client, and without its text for the log."""

import logging
import re
import traceback
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from drafttree.server.encoding import encode

log = logging.getLogger("drafttree.server")

OPENAI_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
ANTHROPIC_KINDS = OPENAI_KINDS | {403: "permission_error", 404: "not_found_error", 408: "timeout_error"}
QUOTATION = re.compile(r"""(?<!\w)b?['"]|[\[{(:]""")  # Where a message may begin to quote a request.


def printable(text: str) -> str:
    """For the log, where a client's newline must not start a line."""
    return text if text.isprintable() else ascii(text)[1:-1]


class Failure(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, param, code)
        self.status, self.message, self.param, self.code = status, message, param, code

    @property
    def for_openai(self) -> dict[str, Any]:
        kind = OPENAI_KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def for_anthropic(self) -> dict[str, Any]:
        kind = ANTHROPIC_KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        # Anthropic's clients know an overflow by these words.
        opening = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": opening + self.message}}

    @property
    def reason(self) -> str:
        """The message for the log. It ends before the remedy, and before a value that may be a prompt's text."""
        problem = self.message.partition("; ")[0]
        if self.status in (400, 500):
            problem = problem.replace(repr(self.param), self.param) if self.param else problem
            if quotation := QUOTATION.search(problem):
                problem = f"{problem[: quotation.start()].rstrip()} ..."
        return printable(problem)


def speaks_anthropic(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def error_response(failure: Failure, scope: Scope) -> Response:
    body = failure.for_anthropic if speaks_anthropic(scope) else failure.for_openai
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(failure.status)
    return Response(encode(body), failure.status, headers, "application/json")


def refusal(failure: Failure, scope: Scope) -> Response:
    """An error response with its line in the log, for a request that no `Handler` sees."""
    if failure.status < 500:
        log.info("%s %d: %s", printable(scope["path"][:80]), failure.status, failure.reason)
    return error_response(failure, scope)


def unexpected(error: BaseException) -> Failure:
    """Logs where it happened, but not what it says, which may quote a prompt."""
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return Failure(500, f"The server met a {type(error).__name__}; send the request again.")
