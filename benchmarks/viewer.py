"""The figures and the picture of docs/viewer.md. Needs playwright, and chromium on PATH."""

import io
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any

import torch
import typer
from playwright.sync_api import sync_playwright
from rich.console import Console

from pencil_hf import LiveView, view
from pencil_hf.cli.view import view as view_command
from pencil_hf.core.rule import find_reduction
from pencil_hf.tasks.setting import Setting

ROOT = Path(__file__).parents[1]
JUMPS = 200
NEXT_PAINT = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
# One jump of the slider in each frame, as when it is dragged faster than the screen refreshes.
SCRUB = """async (count) => {
  const slider = document.getElementById("step");
  const times = [];
  for (let jump = 0; jump <= count; jump++) {
    slider.value = Math.round((slider.max * jump) / count);
    slider.dispatchEvent(new Event("input"));
    times.push(await new Promise(requestAnimationFrame));
  }
  return times.slice(1).map((time, index) => time - times[index]);
}"""
SEEK_DEEPEST = """() => {
  const brief = returned.filter((call) => call.ret - call.start > 40 && call.ret - call.start < 100);
  seek(brief.reduce((best, call) => (call.depth > best.depth ? call : best)).ret - promptLength + 1);
}"""

app = typer.Typer(help=__doc__, add_completion=False)


@contextmanager
def chromium() -> Iterator[Any]:
    if not (program := shutil.which("chromium")):
        raise SystemExit("There is no chromium on PATH.")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


def long_run(tokens: int, mode: str) -> tuple[Any, list[int], list[int]]:
    """The solver's trace of the first seeded QBF problem that takes so many tokens. No model is involved."""
    setting, random = Setting("qbf", "paper", mode), Random(0)
    tokenizer = setting.new_tokenizer()
    for _ in range(5000):
        problem = setting.problems.paper_problem(random, 10)
        if len(words := setting.completion(problem)) >= tokens:
            return tokenizer, *map(tokenizer.convert_tokens_to_ids, (setting.prompt(problem), words))
    raise SystemExit(f"No problem takes {tokens:,} tokens.")


@app.command()
def page(tokens: int = 150_000, repeats: int = 5) -> None:
    """Times writing, opening and scrubbing a long run, with the rule and with nothing erased."""
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        for mode in ("pencil", "cot"):
            tokenizer, prompt, trace = long_run(tokens, mode)
            started = time.perf_counter()
            path = view(tokenizer, prompt, trace, trace).save(Path(folder, f"{mode}.html"))
            written = time.perf_counter() - started
            print(f"{mode}: {len(trace):,} tokens, {path.stat().st_size / 1e6:.2f} MB, written in {written:.2f} s")
            _report(browser, path, repeats)


def _report(browser: Any, path: Path, repeats: int) -> None:
    devtools = browser.new_browser_cdp_session()

    def cpu_seconds() -> float:
        """Of all Chromium's processes. Unlike the clock, it tells little of what else the machine is doing."""
        return sum(process["cpuTime"] for process in devtools.send("SystemInfo.getProcessInfo")["processInfo"])

    openings, costs = [], []
    for repeat in range(repeats):
        tab = browser.new_page(viewport={"width": 1280, "height": 800})
        before, started = cpu_seconds(), time.perf_counter()
        tab.goto(path.as_uri())
        tab.wait_for_selector("#context .newest")
        tab.evaluate(NEXT_PAINT)
        openings.append(time.perf_counter() - started)
        costs.append((opened := cpu_seconds()) - before)
        if repeat == repeats - 1:
            frames = tab.evaluate(SCRUB, JUMPS)
            frame_cost = (cpu_seconds() - opened) / JUMPS
        tab.close()
    print(
        f"  opens in {statistics.median(openings):.2f} s, at most {max(openings):.2f} s; "
        f"{statistics.median(costs):.2f} s of CPU time\n"
        f"  scrubs at {1000 / statistics.mean(frames):.0f} frames a second, "
        f"95% within {statistics.quantiles(frames, n=20)[-1]:.0f} ms; {frame_cost * 1000:.1f} ms of CPU time a frame"
    )


@app.command()
def live(tokens: int = 150_000) -> None:
    """Times `LiveView` by itself: the cost of a token, drawing included."""
    tokenizer, prompt, trace = long_run(tokens, "pencil")
    streamer = LiveView(tokenizer, console=Console(file=io.StringIO(), force_terminal=True, width=100, height=30))
    markers, context, events = streamer.spell.markers, list(prompt), []
    for token in trace:
        if reduction := token == markers.ret and find_reduction(context, markers):
            reduction.apply(context)
        else:
            context.append(token)
        events.append((torch.tensor([token]), reduction))
    started = time.process_time()
    streamer.put(torch.tensor([prompt]))
    for token, reduction in events:
        streamer.put(token)
        if reduction:
            streamer.erase(reduction.call, reduction.sep + 1)
    streamer.end()
    print(f"{(time.process_time() - started) / len(trace) * 1e6:.1f} microseconds a token")


@app.command()
def picture(
    output: Path = ROOT / "docs" / "images" / "viewer.png", model: str = "sat", scheme: str = "light", seed: int = 1
) -> None:
    """Runs a SAT model on a seeded formula, and photographs the page at a reduction deep in the search."""
    formula = Setting("sat").problems.paper_problem(Random(seed), 10)
    lines = [f"p cnf 10 {len(formula.clauses)}", *(" ".join(map(str, [*clause, 0])) for clause in formula.clauses)]
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        problem, path = Path(folder, "formula.cnf"), Path(folder, "formula.html")
        problem.write_text("\n".join(lines))
        view_command(problem, model, output=path)
        tab = browser.new_page(viewport={"width": 1180, "height": 800}, device_scale_factor=1.5, color_scheme=scheme)
        tab.goto(path.as_uri())
        tab.wait_for_selector("#context .newest")
        tab.evaluate(SEEK_DEEPEST)
        tab.evaluate(NEXT_PAINT)
        tab.screenshot(path=output)


if __name__ == "__main__":
    app()
