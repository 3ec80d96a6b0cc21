"""The routes, and each request's life: admitted, read, run, answered, and freed however it ends."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .access import check_request
from .exchange import Exchange
from .limits import Limits
from .metrics import Metrics
from .model import ServedModel
from .protocol import ApiError, ChatCompletion, Completion
from .worker import Worker

# A longer body is tokenized in a thread, so that the others' streams go on.
SHORT_BODY = 16 << 10
CLIENT_LEFT = 499


def create_app(served: ServedModel, worker: Worker, limits: Limits, api_key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    metrics, queue = Metrics(worker), Queue(limits.max_queue)
    card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "pencil"}
    for path, kind in ("/v1/completions", Completion), ("/v1/chat/completions", ChatCompletion):
        endpoint: Any = Endpoint(kind, served, worker, limits, api_key, metrics, queue)
        app.router.add_route(path, endpoint, ["POST"])

    @app.get("/health")
    async def health() -> dict[str, str]:
        if hasattr(worker.engine, "replicas") and not any(replica.is_up for replica in worker.engine.replicas):
            raise ApiError(503, "No replica of the engine is up.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def report(request: Request) -> Response:
        check_request(request.headers, api_key)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        check_request(request.headers, api_key)
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> dict[str, Any]:
        check_request(request.headers, api_key)
        if name != served.name:
            raise ApiError(404, f"The model {name!r} is not served here; {served.name!r} is.", "model")
        return card

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: Any) -> Response:
        error = error if isinstance(error, ApiError) else ApiError(error.status_code, error.detail)
        return JSONResponse(error.to_json(), error.status, {"Retry-After": "1"} if error.status == 429 else None)

    return app


class Queue:
    """Counts the choices that the server has taken on."""

    def __init__(self, size: int) -> None:
        self.size, self.taken = size, 0

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        if self.taken + count > self.size:
            raise ApiError(429, f"The server has its limit of {self.size:,} runs. Try again shortly.")
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count


@dataclass
class Endpoint:
    """Plain ASGI, so that one function spans a request from its first byte to its stream's last."""

    kind: type[Completion | ChatCompletion]
    served: ServedModel
    worker: Worker
    limits: Limits
    api_key: str | None
    metrics: Metrics
    queue: Queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 500
        try:
            await self._answer(Request(scope, receive), send)
            status = 200
        except ClientDisconnect:
            status = CLIENT_LEFT
        except ApiError as error:
            status = error.status
            raise
        finally:
            self.metrics.requests.labels(status).inc()

    async def _answer(self, request: Request, send: Send) -> None:
        start = time.monotonic()
        check_request(request.headers, self.api_key)
        with ExitStack() as stack:
            stack.enter_context(self.queue.places(1))
            body = await self._read(request)
            exchange = self._prepare(body) if len(body) < SHORT_BODY else await asyncio.to_thread(self._prepare, body)
            if (choices := len(exchange.plan.prompts)) > self.queue.size:
                raise ApiError(400, f"The request has {choices} choices, and the server runs {self.queue.size}.", "n")
            stack.enter_context(self.queue.places(choices - 1))
            stack.callback(exchange.close)
            exchange.start()
            stack.callback(lambda: self.metrics.observe(exchange, time.monotonic() - start))
            # Once the body is read, the only message left to receive is that the client has gone.
            leaving = asyncio.ensure_future(request.receive())
            replying = asyncio.ensure_future(_reply(exchange, request, send))
            stack.callback(replying.cancel)
            stack.callback(leaving.cancel)
            await asyncio.wait([replying, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not replying.done():
                raise ClientDisconnect
            replying.result()

    def _prepare(self, body: bytes) -> Exchange:
        return Exchange(self.kind.parse(body), self.served, self.worker)

    async def _read(self, request: Request) -> bytes:
        body, limit = bytearray(), self.limits.max_body_bytes
        too_large = f"The body is longer than the limit of {limit:,} bytes."
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, too_large)
        try:
            async with asyncio.timeout(self.limits.body_seconds):
                async for piece in request.stream():
                    body += piece
                    if len(body) > limit:
                        raise ApiError(413, too_large)
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {self.limits.body_seconds:g} seconds.") from None
        return bytes(body)


async def _reply(exchange: Exchange, request: Request, send: Send) -> None:
    if exchange.request.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        await StreamingResponse(exchange.stream(), 200, headers, "text/event-stream").stream_response(send)
    else:
        await JSONResponse(await exchange.whole())(request.scope, request.receive, send)
