"""`pencil eval`: a model's accuracy by its own generation."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ..tasks.task import DEFAULT_BUDGET
from .options import AsJson, Budget, Device, Seed, Sizes, hide_loading_bars, parse_sizes
from .serve import EngineKey, Engines, remote_engine


def evaluate(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A model from `pencil train`, or a bundled one: sat, qbf or puzzle.")],
    problems: Annotated[Path | None, typer.Option(help="A file of problems. By default fresh ones are drawn.")] = None,
    sizes: Sizes = None,
    count: Annotated[int | None, typer.Option(min=1, help="Problems a size. By default 100, or a whole file.")] = None,
    varied: Annotated[bool, typer.Option("--varied", help="Draw from the wider distribution.")] = False,
    seed: Seed = 0,
    budget: Budget = DEFAULT_BUDGET,
    device: Device = None,
    engines: Engines = None,
    engine_api_key: EngineKey = None,
    as_json: AsJson = False,
) -> None:
    """Measure accuracy, trace rate, tokens and context at each size, by default on fresh test problems."""
    if problems and varied:
        raise ValueError("--varied applies to fresh problems, so it cannot be used with --problems")

    from accelerate import PartialState
    from rich.console import Console
    from rich.progress import Progress

    from .. import evaluation
    from ..experiments.problems import DEFAULT_COUNT, problems_by_size
    from ..solving import Solver

    hide_loading_bars()
    solver = Solver.load(model, device)
    if engines:
        solver.engine = context.with_resource(remote_engine(solver.model, solver.tokenizer, engines, engine_api_key))
    state = PartialState(cpu=solver.model.device.type == "cpu")
    groups = problems_by_size(solver.setting, problems, parse_sizes(sizes) if sizes else None, count, varied, seed)
    for size, group in groups.items():
        result = {"task": solver.setting.task, "size": size, "problems": len(group)}
        result["too_few"] = not problems and len(group) < (count or DEFAULT_COUNT)
        with Progress(console=Console(stderr=True), transient=True, disable=not state.is_main_process) as progress:
            bar = progress.add_task(f"Size {size}", total=len(group) / state.num_processes)
            if group:
                result |= evaluation.evaluate(solver, group, budget=budget, on_progress=partial(progress.advance, bar))
        state.print(json.dumps(result) if as_json else _describe(result), flush=True)


def _describe(result: dict[str, Any]) -> str:
    if not result["problems"]:
        return f"size {result['size']}: too few distinct problems to hold any out"
    text = (
        "size {size}: {accuracy:.1%} right of {problems} (95% interval {interval[0]:.1%} to {interval[1]:.1%}), "
        "{unfinished} unfinished, trace rate {trace_rate:.1%}, {mean_tokens:,.0f} tokens on average, "
        "peak context {peak_context:,}"
    ).format(**result)
    if result["too_few"]:
        text += "\n  this size has too few distinct problems to hold more out"
    if step := result["first_wrong_step"]:
        text += "\n  problem {problem}, token {token:,}: after {after!r} came {got!r}, not {expected!r}".format(**step)
    return text
