"""`pencil serve`: OpenAI's API for a PENCIL model."""

import signal
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from ..extras import needs_extra
from ..serving.limits import Limits
from .options import Device, hide_loading_bars, printable
lazy from ..engine.engine import Engine
lazy from ..engine.remote.engine import RemoteEngine
lazy from ..serving.model import load
lazy from ..solving import choose_device

Engines = Annotated[
    list[str] | None,
    typer.Option("--engine", metavar="URL", help="A vLLM or llama-server that runs the model. Repeat for replicas."),
]
EngineKey = Annotated[str | None, typer.Option(envvar="PENCIL_ENGINE_API_KEY", help="The API key of those engines.")]


def serve(
    model: Annotated[str, typer.Argument(help="A model's folder, a Hub name, or a bundled one: sat, qbf or puzzle.")],
    host: Annotated[str, typer.Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, any free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="PENCIL_API_KEY", help="Clients must send it.")] = None,
    name: Annotated[str | None, typer.Option(help="The model's name in the API. By default MODEL.")] = None,
    engines: Engines = None,
    engine_api_key: EngineKey = None,
    device: Device = None,
    max_num_seqs: Annotated[int | None, typer.Option(min=1, help="Runs at once, on each engine.")] = None,
    max_cache_bytes: Annotated[
        int | None,
        typer.Option(min=1, help="For keys and values. By default half of a GPU's free memory, or a quarter of RAM."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The largest budget, and the default.")] = Limits.max_tokens,
    max_queue: Annotated[int, typer.Option(min=1, help="Runs that may be running or waiting.")] = Limits.max_queue,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The longest request.")] = Limits.max_body_bytes,
    drain_seconds: Annotated[int, typer.Option(min=0, help="To finish after SIGTERM.")] = Limits.drain_seconds,
) -> None:
    """Serve a model through OpenAI's completions and chat API, on the embedded engine or on vLLM or llama-server."""
    if engines and (device or max_cache_bytes):
        raise ValueError("--device and --max-cache-bytes are for the embedded engine, so not for --engine")

    with needs_extra("serve"):
        from ..serving.access import check_address

    check_address(host, api_key)  # before the slow imports

    with needs_extra("serve"):
        from ..serving.server import Server, bind

    hide_loading_bars()
    limits = Limits(max_tokens, max_queue, max_body_bytes, drain_seconds=drain_seconds)
    with ExitStack() as stack:
        sock = stack.enter_context(bind(host, port, api_key))
        loaded, tokenizer = load(model, weights=not engines)
        engine: Any
        if engines:
            engine = stack.enter_context(remote_engine(loaded, tokenizer, engines, engine_api_key, max_num_seqs))
        else:
            loaded.to(choose_device(device))
            engine = Engine(loaded, max_num_seqs=max_num_seqs, max_cache_bytes=max_cache_bytes)
        server = Server(engine, tokenizer, name or model, sock, limits, api_key)
        # uvicorn raises the signal again once it has drained, and a drained server has not failed.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, server.handle_exit))
        print(printable(f"Serving {name or model} at {server.url}/v1"), flush=True)
        server.serve_until_stopped()


def remote_engine(model: Any, tokenizer: Any, urls: list[str], key: str | None, max_num_seqs: int | None = None) -> Any:
    return RemoteEngine(model, tokenizer, urls, api_key=key, max_num_seqs=max_num_seqs)
