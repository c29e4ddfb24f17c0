"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from drafttree.server.bodies import ChatBody, CompletionBody
from drafttree.server.failure import Failure
from drafttree.server.guards import with_key, with_origins
from drafttree.server.handler import Admission, CompletionHandler, refusal

ROUTES = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models, GET /health or GET /metrics"


def create_app(admission: Admission) -> ASGIApp:
    app, service, settings, started = FastAPI(openapi_url=None), admission.service, admission.settings, int(time.time())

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
        return CompletionHandler(admission, ChatBody)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return CompletionHandler(admission, CompletionBody)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [describe(settings.names[0])]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        admission.check_model(name)
        return describe(name)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not await service.occupancy():
            raise Failure(503, "No engine is running; try again shortly, or restart the server.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(admission.metrics.render(await service.occupancy()), media_type=CONTENT_TYPE_LATEST)

    return with_origins(with_key(app, settings.api_key) if settings.api_key else app, settings)
