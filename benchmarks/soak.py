"""A mix of good, bad and abandoned requests, in which every reply is checked."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

KINDS = {"whole": 45, "streamed": 25, "cut short": 10, "bad": 10, "abandoned": 10}
BAD_BODIES = [
    b"{",
    b"\xff",
    b"[]",
    b'{"prompt": [-1]}',
    b'{"prompt": "no such words"}',
    b'{"prompt": [1], "echo": true}',
]
# How much the server's resident memory may grow from the first fifth of the requests to the last.
MOST_GROWTH = 1.02


class Case(NamedTuple):
    """A prompt, with `generate`'s answer and count of tokens."""

    prompt: list[int]
    text: str
    tokens: int


async def soak_server(
    url: str, cases: list[Case], requests: int, clients: int, midway: Callable[[], None] | None
) -> dict[str, Any]:
    rng, numbers, sent, wrong, memory = Random(0), iter(range(1, requests + 1)), Counter[str](), Counter[str](), []

    async def gauge(name: str) -> float:
        async with session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    async def client() -> None:
        for number in numbers:
            (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
            sent[kind] += 1
            if midway and number == requests // 2:
                midway()
            try:
                wrong[kind] += not await _is_right(session, kind, rng.choice(cases), rng)
            except aiohttp.ClientError, LookupError, ValueError, TimeoutError:
                wrong[kind] += 1
            if number % max(requests // 5, 1) == 0:
                memory.append(round(await gauge("process_resident_memory_bytes") / 2**20, 1))

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client() for _ in range(clients)))
        await asyncio.sleep(0.5)
        left, replicas = await gauge("pencil_runs"), await gauge("pencil_replica_up")
    passed = not wrong.total() and not left and memory[-1] <= memory[0] * MOST_GROWTH
    figures = {"wrong_or_lost": +wrong, "runs_left": left, "replicas_up": replicas, "resident_mib": memory}
    return {"sent": sent, **figures, "passed": passed}


async def _is_right(session: aiohttp.ClientSession, kind: str, case: Case, rng: Random) -> bool:
    if kind == "bad":
        async with session.post("/v1/completions", data=rng.choice(BAD_BODIES)) as response:
            return response.status == 400 and "error" in await response.json()
    body: dict[str, Any] = {"prompt": case.prompt}
    if kind == "abandoned":
        sending = asyncio.ensure_future(_post(session, body | {"stream": rng.random() < 0.5}))
        await asyncio.wait([sending], timeout=rng.uniform(0, 0.05))
        return sending.cancel() or bool(sending.result())
    expected = case.text, "stop", case.tokens
    if kind == "cut short":  # inside the outermost call
        body["max_tokens"] = rng.randrange(1, case.tokens // 2)
        expected = "", "length", body["max_tokens"]
    if kind == "streamed":
        text = await _post(session, body | {"stream": True, "stream_options": {"include_usage": True}})
        chunks = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.startswith("data: {")]
    else:
        chunks = [json.loads(await _post(session, body))]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    text = "".join(choice["text"] for choice in choices)
    return (text, choices[-1]["finish_reason"], chunks[-1]["usage"]["completion_tokens"]) == expected


async def _post(session: aiohttp.ClientSession, body: dict[str, Any]) -> str:
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        return await response.text()
