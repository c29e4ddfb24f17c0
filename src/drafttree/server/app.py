"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from drafttree.server.admission import Admission
from drafttree.server.apis.chat import ChatBody
from drafttree.server.apis.completions import CompletionBody
from drafttree.server.apis.infill import InfillBody
from drafttree.server.apis.messages import CountBody, MessagesBody
from drafttree.server.apis.models import describe_model, list_models
from drafttree.server.apis.responses.body import parse_responses_body
from drafttree.server.apis.responses.store import ResponseStore
from drafttree.server.apis.tokens import DetokenizeBody, TokenizeBody
from drafttree.server.bodies import Generation, Query, parse_body
from drafttree.server.failure import Failure, refusal, speaks_anthropic
from drafttree.server.guards import with_key, with_origins
from drafttree.server.handler import GONE, ClientGone, Handler, Parser, while_connected
from drafttree.server.page import FILES, page_file
from drafttree.server.page.markdown import MarkdownBody
from drafttree.server.writer import Json

# The routes that take a POST. Each gets the key, the limits and the log from `Handler` and the guards.
BODIES: dict[str, type[Generation] | type[Query]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/infill": InfillBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountBody,
    "/page/markdown": MarkdownBody,
}


def create_app(admission: Admission) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    settings = admission.settings
    started = int(time.time())
    parsers: dict[str, Parser] = {path: partial(parse_body, kind) for path, kind in BODIES.items()}
    store = ResponseStore()
    parsers["/v1/responses"] = partial(parse_responses_body, store, settings.max_body_bytes)

    @app.exception_handler(Failure)
    async def refuse(request: Request, failure: Failure) -> Response:
        return refusal(failure, request.scope)

    @app.exception_handler(ClientGone)
    async def gone(request: Request, error: ClientGone) -> Response:
        return Response(status_code=GONE)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        routes = f"POST to {', '.join(parsers)}, or GET /, /v1/models, /health or /metrics"
        message = f"There is no {request.method:.20} {request.scope['path']:.80}; {routes}."
        return refusal(Failure(error.status_code, message), request.scope)

    def endpoint(parser: Parser) -> Callable[[], Awaitable[Response]]:
        async def handle() -> Response:
            return Handler(admission, parser)

        return handle

    for path, parser in parsers.items():
        app.post(path)(endpoint(parser))

    for path in FILES:
        app.add_route(path, page_file)

    @app.get("/v1/responses/{id}")
    async def stored_response(id: str) -> Response:
        return Response(store.get(id).response, media_type="application/json")

    @app.delete("/v1/responses/{id}")
    async def delete_response(id: str) -> Json:
        store.delete(id)
        return {"id": id, "object": "response", "deleted": True}

    async def describe(name: str, request: Request) -> Json:
        with admission.until_stopped():
            service = await while_connected(request.receive, admission.loaded)
        return describe_model(name, started, service.max_context, speaks_anthropic(request.scope))

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        return list_models(await describe(settings.names[0], request), speaks_anthropic(request.scope))

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Json:
        admission.check_model(name)
        return await describe(name, request)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if admission.service is None:
            raise Failure(503, "The model is loading; try again shortly.", code="loading")
        if not await admission.occupancy():
            raise Failure(503, "No engine is running; try again shortly, or restart the server.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(admission.metrics.render(await admission.occupancy()), media_type=CONTENT_TYPE_LATEST)

    return with_origins(with_key(app, settings.api_key) if settings.api_key else app, settings)
