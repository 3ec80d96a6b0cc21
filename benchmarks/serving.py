"""`python -m benchmarks.serving`: the figures of docs/serving.md, with the bundled SAT model on loopback."""

import asyncio
import json
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import aiohttp
import numpy as np
import psutil
import torch
import transformers
import typer

from pencil_hf.core.settings import read_settings
from pencil_hf.engine.engine import FinishEvent
from pencil_hf.engine.remote.engine import RemoteEngine
from pencil_hf.experiments.problems import problems_by_size
from pencil_hf.serving.conversion import write_gguf
from pencil_hf.solving import Solver

from .servers import Running, llama_server, pencil_serve
from .soak import Case, soak_server

app = typer.Typer(add_completion=False)


@dataclass
class Timing:
    seconds: float
    tokens: list[int]  # for each prompt
    latencies: list[float]

    @property
    def rate(self) -> float:
        return sum(self.tokens) / self.seconds


@dataclass(frozen=True)
class LlamaSettings:
    slots: int = 2
    weights: str = "bf16"
    flash_attention: str = "off"
    drafts: tuple[Any, ...] = ()


def _ngram_mod(match: int, least: int, most: int) -> tuple[Any, ...]:
    sizes = "--spec-ngram-mod-n-match", match, "--spec-ngram-mod-n-min", least, "--spec-ngram-mod-n-max", most
    return "--spec-type", "ngram-mod", *sizes


def _ngram_simple(match: int, length: int) -> tuple[Any, ...]:
    return "--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", match, "--spec-ngram-simple-size-m", length


LLAMA_CHANGES: list[dict[str, Any]] = [
    *({"drafts": _ngram_simple(*sizes)} for sizes in ((3, 4), (2, 3), (3, 8), (5, 8))),
    *({"drafts": _ngram_mod(*sizes)} for sizes in ((6, 1, 4), (24, 4, 16))),
    *({"slots": slots} for slots in (1, 4)),
    {"flash_attention": "on"},
    *({"weights": weights} for weights in ("f32", "f16")),
]


@app.command()
def speed(
    clients: Annotated[int, typer.Option(min=1)] = 32,
    size: int = 10,
    count: Annotated[int, typer.Option(min=1, help="Problems in a round. No round repeats another's.")] = 128,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Generated tokens a second through the server, beside batched `generate` on the same problems."""
    transformers.logging.disable_progress_bar()
    solver = Solver.load("sat", "cpu")
    prompts = sat_prompts(solver, size, count * 2 * rounds + clients)
    warm_up, sets = (
        prompts[-clients:],
        [prompts[start : start + count] for start in range(0, count * 2 * rounds, count)],
    )
    pairs: dict[bool, list[tuple[Timing, Timing]]] = {False: [], True: []}
    with pencil_serve("sat", "--device", "cpu") as server:
        time_generate(solver, warm_up), asyncio.run(time_server(server.url, warm_up, clients, False))
        for index, each in enumerate(sets):
            stream = bool(index % 2)
            pairs[stream].append(
                (time_generate(solver, each), asyncio.run(time_server(server.url, each, clients, stream)))
            )
    references, served = zip(*pairs[False], strict=True)
    report("generate", references, references, threads=torch.get_num_threads())
    report("pencil serve", served, references)
    report("pencil serve, streaming", *reversed(list(zip(*pairs[True], strict=True))))


@app.command()
def llama(
    program: Annotated[Path, typer.Option("--llama-server", exists=True, help="The program.")],
    cores: Annotated[int, typer.Option(min=1, help="Each gets a server of its own, with one thread.")] = 2,
    clients: Annotated[int, typer.Option(min=1)] = 32,
    size: int = 10,
    count: Annotated[int, typer.Option(min=1)] = 64,
) -> None:
    """llama-server under the rule, tuned. Its ceiling counts only its own CPU time, as if driving it cost nothing."""
    transformers.logging.disable_progress_bar()
    solver, best, ceilings = Solver.load("sat", "cpu"), LlamaSettings(), {}
    prompts = sat_prompts(solver, size, count + 4 * cores)
    with TemporaryDirectory() as folder:
        run = partial(time_llama, solver, program, Path(folder), cores, clients)
        for change in [{}, *LLAMA_CHANGES]:  # one at a time, on whole runs of other problems
            settings = replace(best, **change)
            ceilings[settings] = run(settings, prompts[count:])[1]
            print(f"{ceilings[settings]:,.0f} tokens a second with {settings}", file=sys.stderr)
            best = max(ceilings, key=ceilings.__getitem__)
        timing, ceiling = run(best, prompts[:count])
    report("llama-server", [timing], [time_generate(solver, prompts[:count])], ceiling=round(ceiling), **vars(best))


@app.command()
def soak(
    program: Annotated[Path | None, typer.Option("--llama-server", exists=True, help="The program.")] = None,
    requests: Annotated[int, typer.Option(min=5)] = 5000,
    clients: Annotated[int, typer.Option(min=1)] = 32,
) -> None:
    """Good, bad and abandoned requests. With llama-server they go to two replicas, of which one is killed midway."""
    transformers.logging.disable_progress_bar()
    solver = Solver.load("sat", "cpu")
    prompts = sat_prompts(solver, 4, 100)
    output = generate(solver, prompts)
    cases = [
        Case(prompt, " " + solver.tokenizer.decode(context[len(prompt) : -1]), tokens)
        for prompt, context, tokens in zip(prompts, output.contexts, output.generated_tokens, strict=True)
    ]
    with ExitStack() as stack:
        replicas = []
        if program:
            path = Path(stack.enter_context(TemporaryDirectory()), "sat.gguf")
            write_gguf(solver.model, path, "f32", solver.tokenizer)
            options = solver.model.config.max_position_embeddings, 4, "-t", 1, "--cache-ram", 0
            replicas = [stack.enter_context(llama_server(program, path, *options)) for _ in range(2)]
        server = stack.enter_context(pencil_serve("sat", *(f"--engine={replica.url}" for replica in replicas)))
        result = asyncio.run(soak_server(server.url, cases, requests, clients, replicas[0].kill if program else None))
    print(json.dumps(result))
    raise typer.Exit(0 if result["passed"] else 1)


def sat_prompts(solver: Solver, size: int, count: int) -> list[list[int]]:
    problems = problems_by_size(solver.setting, None, range(size, size + 1), count)[size]
    return [solver.tokenizer.convert_tokens_to_ids(solver.setting.prompt(problem)) for problem in problems]


def generate(solver: Solver, prompts: list[list[int]]) -> Any:
    inputs = solver.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    return solver.model.generate(**inputs, return_dict_in_generate=True)


def time_generate(solver: Solver, prompts: list[list[int]]) -> Timing:
    start = time.perf_counter()
    tokens = generate(solver, prompts).generated_tokens
    return Timing(time.perf_counter() - start, tokens, [])


async def time_server(url: str, prompts: list[list[int]], clients: int, stream: bool) -> Timing:
    """Each client sends its next prompt as soon as it has its last reply."""
    waiting, timing = iter(enumerate(prompts)), Timing(0, [0] * len(prompts), [])
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}

    async def client() -> None:
        for index, prompt in waiting:
            sent = time.perf_counter()
            async with session.post(f"{url}/v1/completions", json={"prompt": prompt, **options}) as response:
                text = await response.text()
            timing.latencies.append(time.perf_counter() - sent)
            timing.tokens[index] = json.loads(text.split("data: ")[-2] if stream else text)["usage"][
                "completion_tokens"
            ]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return replace(timing, seconds=time.perf_counter() - start)


def time_engine(engine: RemoteEngine, prompts: list[list[int]], clients: int) -> Timing:
    """The same clients, but straight on the remote engine, so that llama-server pays for no server in front of it."""
    params = read_settings(engine.model, {}, 1)[0]
    sent, latencies, start = {}, [], time.perf_counter()
    while len(latencies) < len(prompts):
        for prompt in prompts[len(sent) : len(latencies) + clients]:
            sent[engine.add_request(prompt, params)] = time.perf_counter()
        for event in engine.step():
            if type(event) is FinishEvent:
                if event.sequence.error:
                    raise event.sequence.error
                latencies.append(time.perf_counter() - sent[event.sequence])
    return Timing(time.perf_counter() - start, [sequence.generated_tokens for sequence in sent], latencies)


def time_llama(
    solver: Solver, program: Path, folder: Path, cores: int, clients: int, settings: LlamaSettings, prompts: Any
) -> tuple[Timing, float]:
    """Also returns the tokens a second if the servers had had their cores to themselves, and never been idle."""
    if not (path := folder / f"{settings.weights}.gguf").exists():
        write_gguf(solver.model, path, settings.weights, solver.tokenizer)
    options = "-t", 1, "-fa", settings.flash_attention, "--cache-ram", 0, "-lv", 1, *settings.drafts
    sizes = solver.model.config.max_position_embeddings, settings.slots
    with ExitStack() as stack:
        servers = [stack.enter_context(llama_server(program, path, *sizes, *options)) for _ in range(cores)]
        engine = stack.enter_context(RemoteEngine(solver.model, solver.tokenizer, [each.url for each in servers]))
        before = _cpu_seconds(servers)
        timing = time_engine(engine, prompts, clients)
        return timing, cores * sum(timing.tokens) / (_cpu_seconds(servers) - before)


def _cpu_seconds(servers: list[Running]) -> float:
    return sum(sum(psutil.Process(server.process.pid).cpu_times()[:2]) for server in servers)


def report(name: str, timings: Any, references: Any, **more: Any) -> None:
    """Medians over the rounds. `references` are `generate`'s timings of the same problems."""
    pairs = list(zip(timings, references, strict=True))
    result = {
        "contender": name,
        "tokens_per_second": round(median(timing.rate for timing in timings)),
        "share_of_generate": [round(ours.rate / theirs.rate, 3) for ours, theirs in pairs],
        "problems": sum(len(timing.tokens) for timing in timings),
        "same_length": sum(int(np.equal(ours.tokens, theirs.tokens).sum()) for ours, theirs in pairs),
        "mean_tokens": round(np.mean([timing.tokens for timing in timings])),
    }
    if latencies := [latency for timing in timings for latency in timing.latencies]:
        result["latency_seconds"] = {f"p{rank}": round(np.percentile(latencies, rank), 2) for rank in (50, 90, 99)}
    print(json.dumps(result | more), flush=True)


if __name__ == "__main__":
    app()
