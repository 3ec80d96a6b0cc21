"""`pencil eval`: a model's accuracy by its own generation, and where it slips."""

import json
import sys
import webbrowser
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from accelerate import PartialState
lazy from rich.console import Console
lazy from rich.progress import Progress

from ..tasks.task import DEFAULT_COUNT
from .options import AsJson, Device, Seed, hide_loading_bars, parse_sizes, printable
from .serve import EngineKey, Engines, remote_engine
lazy from ..evaluation.cases import Exam, exam_of_problems
lazy from ..evaluation.own import exams_of_task
lazy from ..evaluation.report import PLOT, write_report
lazy from ..evaluation.scoring import outcomes, summarize, summarize_by_size
lazy from ..experiments.problems import problems_by_size
lazy from ..solving import Solver, load_with_tokenizer
lazy from ..tasks.own import OwnTask

SHOWN_CONTEXT = 600  # characters


def evaluate(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A model from `pencil train`, or a bundled one: sat, qbf or puzzle.")],
    task: Annotated[Path | None, typer.Option(help="The file of your own task, for a model trained on one.")] = None,
    problems: Annotated[Path | None, typer.Option(help="A file of problems. By default fresh ones are drawn.")] = None,
    sizes: Annotated[str | None, typer.Option(help="A size or a range, such as 5 or 3-10.")] = None,
    count: Annotated[int | None, typer.Option(min=1, help="Problems a size. By default 100, or a whole file.")] = None,
    varied: Annotated[bool, typer.Option("--varied", help="Draw from the wider distribution.")] = False,
    seed: Seed = 0,
    budget: Annotated[int | None, typer.Option("--max-tokens", min=1, help="The most tokens for one problem.")] = None,
    report: Annotated[
        Path | None, typer.Option(help="A folder for the plot and the slips' pages. With --task, RUN/report.")
    ] = None,
    open_slip: Annotated[bool, typer.Option("--open", help="Open the commonest slip in a browser.")] = False,
    device: Device = None,
    engines: Engines = None,
    engine_api_key: EngineKey = None,
    as_json: AsJson = False,
) -> None:
    """Measure accuracy, trace rate, tokens and context at each size, by default on fresh test problems."""
    if problems and varied:
        raise ValueError("--varied applies to fresh problems, so it cannot be used with --problems")
    if task and (problems or varied):
        raise ValueError("--problems and --varied are for the built-in tasks, so they cannot be used with --task")
    if report is None and (task or open_slip):
        report = Path(model, "report") if Path(model).is_dir() else Path("runs", f"{Path(model).name}-report")
    chosen = parse_sizes(sizes) if sizes else None

    hide_loading_bars()
    exams: Iterable[tuple[int, Exam]]
    if task:
        own = OwnTask.load(task)
        name, (loaded, tokenizer) = own.name, load_with_tokenizer(model, device)
        exams = exams_of_task(loaded, tokenizer, own, chosen, count or DEFAULT_COUNT, seed, budget)
    else:
        solver = Solver.load(model, device)
        name, loaded, tokenizer = solver.setting.task, solver.model, solver.tokenizer
        groups = problems_by_size(solver.setting, problems, chosen, count, varied, seed)
        exams = ((size, exam_of_problems(solver, group, budget)) for size, group in groups.items())
    if report:
        report.mkdir(parents=True, exist_ok=True)  # an error comes before the work
    remote = context.with_resource(remote_engine(loaded, tokenizer, engines, engine_api_key)) if engines else None

    state, taken, judged = PartialState(cpu=loaded.device.type == "cpu"), {}, []
    for size, exam in exams:
        taken[size] = exam._replace(engine=remote or exam.engine)
        result = {"task": name, "size": size, "problems": len(exam.cases)}
        result["too_few"] = not problems and len(exam.cases) < (count or DEFAULT_COUNT)
        if exam.cases:
            judged += (of_size := _with_progress(taken[size], f"Size {size}", state))
            result |= summarize(of_size)
        state.print(json.dumps(result) if as_json else printable(_describe(result)), flush=True)
    if not (judged and state.is_main_process):
        return
    whole = summarize_by_size(judged)
    if whole["slips"] and not as_json:
        print(printable("\n".join(["\nThe commonest first slips:", *map(_describe_slip, whole["slips"])])))
    if report:
        pages = write_report(report, taken, whole)
        print(printable(f"Wrote {', '.join([PLOT, *(page.name for page in pages)])} in {report}"), file=sys.stderr)
        if open_slip and pages:
            webbrowser.open(pages[0].resolve().as_uri())


def _with_progress(exam: Exam, title: str, state: Any) -> list[Any]:
    with Progress(console=Console(stderr=True), transient=True, disable=not state.is_main_process) as progress:
        bar = progress.add_task(title, total=len(exam.cases) / state.num_processes)
        return outcomes(exam, partial(progress.advance, bar))


def _describe(result: dict[str, Any]) -> str:
    if not result["problems"]:
        return f"size {result['size']}: too few distinct problems to hold any out"
    text = (
        "size {size}: {accuracy:.1%} right of {problems} (95% interval {interval[0]:.1%} to {interval[1]:.1%}), "
        "{unfinished} unfinished ({loops} in a loop), trace rate {trace_rate:.1%}, "
        "{mean_tokens:,.0f} tokens on average, peak context {peak_context:,}"
    ).format(**result)
    if result["too_few"]:
        text += "\n  this size has too few distinct problems to hold more out"
    if words := result["unknown_words"]:
        text += f"\n  problems count as wrong where they have words that the model lacks: {' '.join(words[:20])}"
    return text


def _describe_slip(slip: dict[str, Any]) -> str:
    context = slip["context"] if len(slip["context"]) <= SHOWN_CONTEXT else f"... {slip['context'][-SHOWN_CONTEXT:]}"
    return (
        "{runs:>5} runs, {wrong_runs} of them wrong: {expected!r} was due and {got!r} came, "
        "as at token {token:,} of problem {problem} of size {size}, after\n"
    ).format(**slip) + f"      {context!r}"
