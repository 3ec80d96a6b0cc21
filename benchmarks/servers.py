"""Starts and stops real servers on loopback, for the serving benchmark and the tests."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from signal import SIGKILL
from tempfile import TemporaryFile
from typing import Any

VLLM_ENVIRONMENT = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    **{"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
}
# For vLLM's CUDA wheel on a CPU, where a folder of stand-in kernels is on the path.
STAND_IN_ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
STAND_IN_OPTIONS = ("--kernel-config", '{"enable_jit_warmup": false}')


@dataclass
class Running:
    url: str
    port: int
    process: subprocess.Popen

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, SIGKILL)
        self.process.wait()


@contextmanager
def running(*command: Any, port: int = 0, environment: dict[str, str] | None = None) -> Iterator[Running]:
    """Adds --host and --port to `command`, and waits until /health answers."""
    if not port:
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with TemporaryFile() as log:
        environment = os.environ | (environment or {})
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=environment, process_group=0)
        server, deadline = Running(f"http://127.0.0.1:{port}", port, process), time.monotonic() + 600
        try:
            while not _is_healthy(server.url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{arguments[0]} did not start:\n{log.read().decode(errors='replace')[-4000:]}")
                time.sleep(0.05)
            yield server
        finally:
            server.kill()


def pencil_serve(model: Any, *options: Any) -> Any:
    return running(sys.executable, "-m", "pencil_hf", "serve", model, *options)


def llama_server(program: Any, gguf: Path, context: int, slots: int, *options: Any, port: int = 0) -> Any:
    sizes = "-c", context * slots, "-np", slots
    return running(program, "--offline", "--no-webui", "-m", gguf, *sizes, *options, port=port)


def vllm_server(program: Any, folder: Path, stand_in_kernels: str | None = None) -> Any:
    options = ["--dtype", "float32", "--enforce-eager", "--block-size", 32, "--max-num-seqs", 8]
    options += ["--kv-cache-memory-bytes", 200_000_000, *(STAND_IN_OPTIONS if stand_in_kernels else ())]
    stand_in = {**STAND_IN_ENVIRONMENT, "PYTHONPATH": stand_in_kernels} if stand_in_kernels else {}
    return running(program, "serve", folder, *options, environment=VLLM_ENVIRONMENT | stand_in)


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
