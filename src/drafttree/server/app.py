"""The routes, and the key that guards them."""

import hmac
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from drafttree.server.bodies import ChatBody, CompletionBody
from drafttree.server.exchange import Exchange, Front, refusal
from drafttree.server.failure import Failure
from drafttree.server.replica import Service
from drafttree.server.settings import Settings

ROUTES = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models, GET /health or GET /metrics"


def _with_key(app: ASGIApp, key: str) -> ASGIApp:
    """Wraps the whole application, so that no route can be forgotten."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        valid = scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
        if valid or scope["path"] == "/health":
            return await app(scope, receive, send)
        message = "The API key is missing or wrong; send it as 'Authorization: Bearer KEY'."
        await refusal(Failure(401, message, code="invalid_api_key"))(scope, receive, send)

    return guarded


def create_app(service: Service, settings: Settings) -> ASGIApp:
    app, front, started = FastAPI(openapi_url=None), Front(service, settings), int(time.time())

    def describe(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "drafttree"}

    @app.exception_handler(Failure)
    async def refuse(request: Request, failure: Failure) -> Response:
        return refusal(failure)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return refusal(
            Failure(error.status_code, f"There is no {request.method} {request.url.path:.80}; use {ROUTES}.")
        )

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(front, ChatBody)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return Exchange(front, CompletionBody)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [describe(settings.names[0])]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        front.check_model(name)
        return describe(name)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not await service.occupancy():
            raise Failure(503, "No replica is running; try again shortly.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(front.metrics.render(await service.occupancy()), media_type=CONTENT_TYPE_LATEST)

    return _with_key(app, settings.api_key) if settings.api_key else app
