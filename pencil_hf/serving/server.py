"""Puts an engine behind a socket."""

import socket
from typing import Any

import uvicorn

from .access import check_address
from .app import create_app
from .limits import Limits
from .model import ServedModel
from .protocol import Completion
from .worker import Worker


def bind(host: str, port: int, api_key: str | None) -> socket.socket:
    """Takes the port before a model is loaded, so that a taken one is found at once. Nothing listens yet."""
    check_address(host, api_key)
    # asyncio turns Nagle's algorithm off only for a socket that names its protocol.
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.bind((host, port))
    except OSError as error:
        sock.close()
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return sock


class Server(uvicorn.Server):
    """Serves an `Engine` or a `RemoteEngine` on a bound socket, from `serve_until_stopped` on."""

    def __init__(
        self, engine: Any, tokenizer: Any, name: str, sock: socket.socket, limits: Limits, api_key: str | None = None
    ) -> None:
        host, port = sock.getsockname()[:2]
        check_address(host, api_key)
        served = ServedModel(name, engine.model, tokenizer, engine.max_context, limits)
        _warm_up(engine, served)
        self.worker, self.socket = Worker(engine), sock
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        super().__init__(
            uvicorn.Config(
                create_app(served, self.worker, limits, api_key),
                log_level="warning",
                lifespan="off",
                ws="none",
                proxy_headers=False,
                timeout_keep_alive=75,  # longer than clients keep theirs, so that none sends into a closing connection
                timeout_graceful_shutdown=limits.drain_seconds,
            )
        )
        sock.listen(self.config.backlog)

    def serve_until_stopped(self) -> None:
        try:
            self.run([self.socket])
        finally:
            self.worker.close()


def _warm_up(engine: Any, served: ServedModel) -> None:
    """Compiles the kernels, and raises now if the engine refuses the model's own settings."""
    plan = served.plan(Completion(prompt=[engine.markers.call], max_tokens=min(served.max_tokens, 2)))
    sequence = engine.add_request(plan.prompts[0], plan.params)
    while engine.has_unfinished_requests():
        engine.step()
    if sequence.error:
        raise sequence.error
