"""`pencil solve`: a model solves problem files, and an exact check vouches for its answers."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
lazy from rich.console import Console

from ..core.rule import DEFAULT_BUDGET
from .options import AsJson, Budget, Device, hide_loading_bars, printable
lazy from ..bundled import bundled_model
lazy from ..solving import Run, Solver, choose_device
lazy from ..tasks import task_of_file, task_of_text
lazy from ..tasks.files import read_text
lazy from ..viewer import LiveView

FILES_AT_A_TIME = 64
STANDARD_INPUT = "-"
# The solver's own context never recurs and never outgrows a bundled model's, so neither is a matter of budget.
UNFINISHED = {
    "budget": "the model ran out of tokens; raise --max-tokens",
    "context": "the model ran out of context",
    "loop": "the model failed: it went wrong and fell into a loop",
}
COMPETITION_EXITS = {True: 10, False: 20, None: 0}
COMPETITION_VERDICTS = {True: "SATISFIABLE", False: "UNSATISFIABLE", None: "UNKNOWN"}
QDIMACS_VERDICTS = {True: 1, False: 0, None: -1}


class Job(NamedTuple):
    """A file's problem and the solver for it, or else why it was refused."""

    file: str
    solver: "Solver | None" = None  # noqa: UP037 (a NamedTuple evaluates its annotations, which would import torch)
    problem: Any = None
    error: str | None = None


def solve(
    files: Annotated[
        list[str],
        typer.Argument(help="DIMACS (.cnf), QDIMACS (.qdimacs) or puzzles (.json); also .gz, .xz, .bz2; - is stdin."),
    ],
    model: Annotated[str | None, typer.Option(help="A model from `pencil train`. By default a bundled one.")] = None,
    budget: Budget = DEFAULT_BUDGET,
    device: Device = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Also give the prompt's token ids.")] = False,
    competition: Annotated[
        bool, typer.Option("--competition", help="Answer one formula in s and v lines, and exit with 10, 20 or 0.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Solve problem files. Exits with 1 unless each gets an answer that the exact check agrees with."""
    if competition and (as_json or len(files) > 1):
        raise ValueError("--competition answers one formula in its own format, so it takes one file and no --json")

    hide_loading_bars()
    load = cache(partial(Solver.load, device=choose_device(device)))
    read = partial(_read, load=load, given=load(model) if model else None)
    if competition:
        raise typer.Exit(_compete(read(files[0]), budget))

    all_solved = True
    for result, text in _results(files, read, budget):
        if not verbose:
            result.pop("prompt_ids", None)
        elif "prompt_ids" in result:
            text += f"\n  prompt ids: {result['prompt_ids']}"
        all_solved &= result["answer"] is not None
        failed = "error" in result and not as_json
        print(json.dumps(result) if as_json else printable(text), file=sys.stderr if failed else sys.stdout, flush=True)
    if not all_solved:
        raise typer.Exit(1)


def _read(file: str, load: Callable[[Path], Solver], given: Solver | None) -> Job:
    try:
        if file == STANDARD_INPUT:
            text = read_text(sys.stdin.buffer)
            task = task_of_text(text, given.setting.task if given else None)
            problem = task.parse(text)
        else:
            task = task_of_file(Path(file))
            problem = task.read(Path(file))
        solver = given or load(bundled_model(task.name))
        solver.check(task, problem)
    except (ValueError, OSError) as error:
        return Job(file, error=getattr(error, "strerror", None) or str(error))
    return Job(file, solver, problem)


def _results(files: list[str], read: Callable[[str], Job], budget: int) -> Iterator[tuple[dict[str, Any], str]]:
    """In a terminal the files are solved one by one, in view. Otherwise they are solved together, which is faster."""
    watched = sys.stderr.isatty()
    count = 1 if watched else FILES_AT_A_TIME
    for start in range(0, len(files), count):
        for solver, group in groupby(map(read, files[start : start + count]), key=lambda job: job.solver):
            jobs = list(group)
            if solver is None:
                for file, _, _, error in jobs:
                    yield {"file": file, "model_answer": None, "answer": None, "error": error}, f"{file}: {error}"
                continue
            problems = [job.problem for job in jobs]
            if watched:
                runs = iter(solver.run(problems, budget=budget, streamer=_live_view(solver)))
            else:
                print(f"Solving {len(jobs)} {solver.setting.task} file(s)", file=sys.stderr)
                runs = solver.stream(problems, budget=budget)
            for job, run in zip(jobs, runs, strict=True):
                yield _report(solver, job, run)


def _live_view(solver: Solver) -> Any:
    return LiveView(solver.tokenizer, console=Console(stderr=True), transient=True)


def _report(solver: Solver, job: Job, run: Run) -> tuple[dict[str, Any], str]:
    right = run.is_right(solver.setting, job.problem)
    assignment = run.assignment if right else None
    if right:
        answer = solver.setting.problems.describe(run.answer)
        verdict = f"\n{answer}" if "\n" in answer else f" {answer}"
    else:
        verdict = f" no answer: {_failure(run)}"
    if assignment:
        verdict += f"\n  assignment: {' '.join(map(str, assignment))}"
    result = {
        "file": job.file,
        "model_answer": run.answer,
        "answer": run.answer if right else None,
        **({"assignment": assignment} if solver.setting.wording.assignment else {}),
        "stop_reason": run.stop_reason,
        "generated_tokens": run.generated_tokens,
        "peak_context": run.peak_context,
        "prompt_ids": run.prompt_ids,
    }
    return result, f"{job.file}:{verdict}\n  {_effort(run)}{'; the exact check agrees' if right else ''}"


def _compete(job: Job, budget: int) -> int:
    """Answers as the SAT and QBF competitions ask, and returns the exit code."""
    solver, formula = job.solver, job.problem
    if solver is None:
        raise ValueError(f"{job.file}: {job.error}")
    if solver.setting.task == "puzzle":
        raise ValueError(f"{job.file}: --competition is for formulas, and this is a puzzle")
    [run] = solver.run([formula], budget=budget)
    answer = run.answer if run.is_right(solver.setting, formula) else None
    print(f"c {_effort(run)}", *[f"c no answer: {_failure(run)}"] * (answer is None), sep="\n")
    if solver.setting.task == "qbf":
        largest = max((variable for _, variable in formula.closed_prefix()), default=0)
        print("s cnf", QDIMACS_VERDICTS[answer], largest, len(formula.clauses))
    else:
        print("s", COMPETITION_VERDICTS[answer])
    if answer and run.assignment is not None:
        print("v", *run.assignment, 0)
    return COMPETITION_EXITS[answer]


def _failure(run: Run) -> str:
    if run.answer is None:
        return UNFINISHED.get(run.stop_reason, "the model stopped without giving one")
    return f"the exact check shows that the model's {'answer' if run.assignment is None else 'assignment'} is wrong"


def _effort(run: Run) -> str:
    return f"thought {run.generated_tokens:,} tokens in a context of at most {run.peak_context:,}"
