"""`pencil solve`: a model solves problem files, and an exact check vouches for its answers."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..tasks.task import DEFAULT_BUDGET
from .options import AsJson, Budget, hide_loading_bars, printable

if TYPE_CHECKING:
    from ..solving import Run, Solver

FILES_AT_A_TIME = 64
UNFINISHED = {
    "budget": "the model ran out of tokens; raise --max-tokens",
    "context": "the model ran out of context",
}


def solve(
    files: Annotated[list[str], typer.Argument(help="DIMACS (.cnf), QDIMACS (.qdimacs) or puzzle (.json) files.")],
    model: Annotated[str | None, typer.Option(help="A model from `pencil train`. By default a bundled one.")] = None,
    budget: Budget = DEFAULT_BUDGET,
    verbose: Annotated[bool, typer.Option("--verbose", help="Also give the prompt's token ids.")] = False,
    as_json: AsJson = False,
) -> None:
    """Solve problem files. Exits with 1 unless each gets an answer that the exact check agrees with."""
    from ..bundled import bundled_model
    from ..solving import Solver
    from ..tasks import task_of_file

    hide_loading_bars()
    load = cache(Solver.load)
    if model:
        load(model)  # a bad model is one error, not one for each file

    def read(file: str) -> tuple["Solver | None", str, Any]:
        try:
            task = task_of_file(Path(file))
            problem = task.read(Path(file))
            solver = load(model or bundled_model(task.name))
            solver.check(task, problem)
        except (ValueError, OSError) as error:
            return None, file, getattr(error, "strerror", None) or str(error)
        return solver, file, problem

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


def _results(files: list[str], read: Callable[[str], Any], budget: int) -> Iterator[tuple[dict[str, Any], str]]:
    """In a terminal the files are solved one by one, in view. Otherwise they are solved together, which is faster."""
    watched = sys.stderr.isatty()
    count = 1 if watched else FILES_AT_A_TIME
    for start in range(0, len(files), count):
        for solver, group in groupby(map(read, files[start : start + count]), key=lambda entry: entry[0]):
            _, names, contents = zip(*group, strict=True)
            if solver is None:
                for file, cause in zip(names, contents, strict=True):
                    yield {"file": file, "model_answer": None, "answer": None, "error": cause}, f"{file}: {cause}"
                continue
            if not watched:
                print(f"Solving {len(names)} {solver.setting.task} file(s)", file=sys.stderr)
            runs = solver.run(contents, budget=budget, streamer=_live_view(solver) if watched else None)
            for file, problem, run in zip(names, contents, runs, strict=True):
                yield _report(solver, file, problem, run)


def _live_view(solver: "Solver") -> Any:
    from rich.console import Console

    from ..viewer import LiveView

    return LiveView(solver.tokenizer, console=Console(stderr=True), transient=True)


def _report(solver: "Solver", file: str, problem: Any, run: "Run") -> tuple[dict[str, Any], str]:
    task = solver.setting.problems
    right = run.answer is not None and task.is_right(problem, run.answer)
    if right:
        answer = task.describe(run.answer)
        verdict = f"\n{answer}" if "\n" in answer else f" {answer}"
    elif run.answer is None:
        verdict = f" no answer: {UNFINISHED.get(run.stop_reason, 'the model stopped without giving one')}"
    else:
        verdict = " no answer: the exact check shows that the model's answer is wrong"
    result = {
        "file": file,
        "model_answer": run.answer,
        "answer": run.answer if right else None,
        "stop_reason": run.stop_reason,
        "generated_tokens": run.generated_tokens,
        "peak_context": run.peak_context,
        "prompt_ids": run.prompt_ids,
    }
    effort = f"thought {run.generated_tokens:,} tokens in a context of at most {run.peak_context:,}"
    return result, f"{file}:{verdict}\n  {effort}{'; the exact check agrees' if right else ''}"
