"""Errors in OpenAI's shape."""

import logging
import traceback
from typing import Any

log = logging.getLogger("drafttree.server")

KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class Failure(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, param, code)
        self.status, self.message, self.param, self.code = status, message, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


def unexpected(error: BaseException) -> Failure:
    """Logs where it happened, but not what it says, which may quote a prompt."""
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return Failure(500, f"The server met a {type(error).__name__}; send the request again.")
