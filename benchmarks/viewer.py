"""The figures and the images of docs/viewer.md. Needs playwright, and chromium on PATH."""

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
from PIL import Image
from playwright.sync_api import sync_playwright
from rich.console import Console

from pencil_hf import LiveView, view
from pencil_hf.cli.view import view as view_command
from pencil_hf.core.rule import find_reduction
from pencil_hf.tasks.setting import Setting

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs" / "images"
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
# Unsatisfiable, so that no long assignment is handed up through the calls.
SMALL_FORMULA = "p cnf 2 4\n1 2 0\n1 -2 0\n-1 2 0\n-1 -2 0\n"
TOKEN_MS, REDUCTION_MS = 60, 900
ONLY_CHART_AND_CONTEXT = """
  body { padding: 8px; --mono: 15px/24px ui-monospace, "DejaVu Sans Mono", monospace; }
  header, #summary, #comparison, #tree-pane, #step, .controls, #player .end { display: none; }
  main { grid-template: minmax(0, 1fr) auto / minmax(0, 1fr); gap: 8px; }
  #player { order: 1; }
"""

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


@contextmanager
def _page_of(problem: Path, **window: Any) -> Iterator[Any]:
    """A tab with the page that `pencil view` writes for a bundled model's run."""
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        view_command(problem, output=(path := Path(folder, "run.html")))
        tab = browser.new_page(device_scale_factor=1.5, **window)
        tab.goto(path.as_uri())
        tab.wait_for_selector("#context .newest")
        yield tab


@app.command()
def picture(output: Path = IMAGES / "viewer.png", scheme: str = "light") -> None:
    """Photographs the page for the pigeons, at a reduction deep in the search."""
    problem = ROOT / "examples" / "problems" / "pigeons.cnf"
    with _page_of(problem, viewport={"width": 1240, "height": 900}, color_scheme=scheme) as tab:
        tab.evaluate(SEEK_DEEPEST)
        tab.evaluate(NEXT_PAINT)
        Image.open(io.BytesIO(tab.screenshot())).convert("RGB").quantize(128).save(output, optimize=True)


@app.command()
def animation(output: Path = IMAGES / "erasing.gif") -> None:
    """Films the bundled SAT model's whole run on a small formula, a frame a token, pausing at each reduction."""
    frames, durations = [], []
    with tempfile.TemporaryDirectory() as folder:
        (problem := Path(folder, "small.cnf")).write_text(SMALL_FORMULA)
        with _page_of(problem, viewport={"width": 840, "height": 400}) as tab:
            if not tab.inner_text("#verdict").startswith("✓"):
                raise SystemExit("The model departs from the reference trace on this formula.")
            tab.add_style_tag(content=ONLY_CHART_AND_CONTEXT)
            for step in range(tab.evaluate("steps") + 1):
                tab.evaluate("(step) => seek(step)", step)
                tab.evaluate(NEXT_PAINT)
                frames.append(Image.open(io.BytesIO(tab.screenshot())).convert("RGB"))
                durations.append(REDUCTION_MS if tab.locator("#context .erased").count() else TOKEN_MS)
    # It opens on the first reduction, for readers whose browser shows only one frame.
    first = durations.index(REDUCTION_MS)
    durations[0], durations[-1] = REDUCTION_MS, 2 * REDUCTION_MS
    # One palette for all frames, so that each stores only what changed.
    palette = frames[first].quantize(64, Image.Quantize.MAXCOVERAGE, kmeans=1)
    frames = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames[first:] + frames[:first]]
    frames[0].save(output, append_images=frames[1:], duration=durations[first:] + durations[:first], loop=0)
    print(f"{len(frames)} frames, {sum(durations) / 1000:.1f} s, {output.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    app()
