"""The tables and plots of docs/results.md: `python -m benchmarks.results COMMAND`.

Each command keeps its measurements in benchmarks/results/ and takes only those that are missing, so it can be
interrupted; delete a file to measure it again. Test problems come from `--problems`, a folder of the paper's
`TASK_problems.jsonl` files, or else are drawn fresh.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from pencil_hf import bundled_model
from pencil_hf.core.forward import Span
from pencil_hf.core.markers import marker_ids
from pencil_hf.core.rule import replay
from pencil_hf.evaluation import evaluate
from pencil_hf.evaluation.cases import exam_of_problems
from pencil_hf.evaluation.scoring import outcomes, summarize
from pencil_hf.experiments.history import COSTS, read_history
from pencil_hf.experiments.problems import problems_by_size
from pencil_hf.experiments.recipes import RECIPES, Recipe
from pencil_hf.experiments.rows import FreshRows
from pencil_hf.experiments.train import train
from pencil_hf.solving import Solver
from pencil_hf.tasks import TASKS
from pencil_hf.tasks.setting import MODES, Setting
from pencil_hf.tasks.vocabulary import WORD_MARKERS
from pencil_hf.training.packed_row import pack

from . import result_plots as plots
from .unseen import SIX_BY_SIX, unseen_problems

RESULTS = Path(__file__).parent / "results"
MODELS = Path(__file__).parents[1] / "models"
RUNS = Path("runs")
# What each model of a comparison is trained on, counting every token that passes through it.
TOKENS, TOKENS_A_STEP = 4_000_000, 2000
WIDTHS, CONTEXTS = (32, 64, 128), (256, 512, 1024, 2048)
# A weak model may think in circles, so a control stops here, beyond the longest trace of the solver.
BUDGETS = {"sat": 20_000, "qbf": 150_000}


def kept(name: str, measure: Callable[[], object]):
    path = RESULTS / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(measure(), ensure_ascii=False) + "\n")
    return json.loads(path.read_text())


def test_file(task: str, folder: Path | None) -> Path | None:
    return folder and folder / f"{task}_problems.jsonl"


def scores(model: str | Path, folder: Path | None, sizes: range | None = None, **options) -> list[dict]:
    solver = Solver.load(model)
    groups = problems_by_size(solver.setting, test_file(solver.setting.task, folder), sizes, None)
    return [{"size": size, **evaluate(solver, group, **options)} for size, group in groups.items()]


def print_table(rows: dict[str, list[dict]]) -> None:
    for name, row in rows.items():
        print(f"| {name} |", *(f"{100 * cell['accuracy']:.0f} ({100 * cell['trace_rate']:.1f}) |" for cell in row))


def train_on_budget(name: str, recipe: Recipe, folder: Path | None) -> Path:
    """Trains with as many rows a step, and as many steps, as give every model the same number of tokens."""
    recipe = replace(recipe, edition=1)  # whose SAT answer is only the verdict, like that of the paper's controls
    setting = recipe.setting
    tokenizer = setting.new_tokenizer()
    sample = FreshRows(replace(recipe, steps=1000, rows=1), setting, tokenizer)
    inputs = (sample[index]["input_ids"][:-1] for index in range(len(sample)))
    packed = (pack(Span(ids, np.arange(len(ids))), marker_ids(tokenizer)) for ids in inputs)
    row_length = sum(len(row.erased_at) for row in packed) / len(sample)
    rows = max(1, round(TOKENS_A_STEP / row_length))
    recipe = replace(recipe, rows=rows, steps=round(TOKENS / rows / row_length))
    train(recipe, RUNS / name, resume=True, exclude=[test_file(recipe.task, folder)] if folder else [])
    return RUNS / name


def accuracy(folder: Path | None, tasks: list[str]) -> None:
    """The bundled models."""
    print_table({task: kept(f"{task}-bundled", partial(scores, task, folder)) for task in tasks})


def whole_range(folder: Path | None, tasks: list[str]) -> None:
    """The bundled models on fresh problems from generators that training did not use."""

    def measure(task: str, count: int, **draw) -> dict:
        solver = Solver.load(task)
        names, problems = zip(*unseen_problems(task, count, **draw), strict=True)
        judged = outcomes(exam_of_problems(solver, problems))
        return {
            **summarize(judged),
            "true_or_solvable": sum(not solver.setting.problems.is_right(problem, False) for problem in problems),
            "wrong_by_family": Counter(name for name, outcome in zip(names, judged, strict=True) if not outcome.right),
        }

    for task in tasks:
        print(task, kept(f"{task}-range", partial(measure, task, 1000)))
    if "puzzle" in tasks:
        # The misses on the first draw shaped a drill, so a second one checks the figure.
        print("second draw", kept("puzzle-second-range", partial(measure, "puzzle", 1000, seed=1)))
        print("6x6", kept("puzzle-6x6", partial(measure, "puzzle", 200, families=SIX_BY_SIX)))


def paper_traces(folder: Path | None, tasks: list[str]) -> None:
    """The models in models/, which write the paper's own traces."""
    models = {task: MODELS / f"{task}-paper-trace" for task in tasks if task in BUDGETS}
    results = {
        task: kept(model.name, partial(scores, model, folder, budget=BUDGETS[task])) for task, model in models.items()
    }
    print_table(results)
    for task, cells in results.items():
        print(task, "pooled", fmean([cell["accuracy"] for cell in cells], [cell["problems"] for cell in cells]))
    plots.learning_curves({task: read_history(model) for task, model in models.items()})


def control(task: str, mode: str, folder: Path | None) -> dict:
    def measure() -> dict:
        recipe = Recipe(task, steps=1, mode=mode, max_size=TASKS[task].paper_sizes[-1], ramp=0.3, varied=0)
        run = train_on_budget(f"{task}-{mode}", recipe, folder)
        cost = {key: read_history(run)[-1][key] for key in COSTS}
        return {"cost": cost, "scores": scores(run, folder, budget=BUDGETS[task])}

    return kept(f"{task}-{mode}", measure)


def controls(folder: Path | None, tasks: list[str]) -> None:
    """PENCIL, chain of thought and answer only, from scratch at equal compute."""
    results = {task: {mode: control(task, mode, folder) for mode in MODES} for task in tasks if task != "puzzle"}
    print_table({f"{task} {mode}": run["scores"] for task, runs in results.items() for mode, run in runs.items()})
    plots.accuracy_by_mode(results)


def convergence(folder: Path | None, tasks: list[str]) -> None:
    """Loss against training tokens, for the bundled models."""
    plots.convergence({task: read_history(bundled_model(task)) for task in tasks})


def lengths(folder: Path | None, tasks: list[str]) -> None:
    """The solver's longest sequence, with and without the rule."""

    def measure(task: str, style: str) -> list[dict]:
        setting, rows = Setting(task, style), []
        for size, group in problems_by_size(setting, test_file(task, folder), None, None).items():
            texts = [(setting.prompt(problem), setting.completion(problem)) for problem in group]
            without = max(len(prompt) + len(trace) for prompt, trace in texts)
            within = max(replay(prompt, trace, WORD_MARKERS).peak_context for prompt, trace in texts)
            rows.append({"size": size, "without": without, "with": within})
        return rows

    results = {
        task: {style: kept(f"{task}-{style}-lengths", partial(measure, task, style)) for style in TASKS[task].styles}
        for task in tasks
    }
    for task, styles in results.items():
        for style, rows in styles.items():
            print(task, style, rows[-1])
    plots.lengths(results)


def sweep(folder: Path | None, tasks: list[str]) -> None:
    """Model size against context, on puzzles. A context is only a limit, so one run of a model serves them all."""

    def measure(width: int) -> dict:
        recipe = replace(RECIPES["puzzle"], width=width, heads=max(2, width // 32), min_size=3, max_size=4, varied=0)
        solver = Solver.load(train_on_budget(f"puzzle-{width}", recipe, folder))
        groups = problems_by_size(solver.setting, test_file("puzzle", folder), range(3, 5), None)
        puzzles = [puzzle for group in groups.values() for puzzle in group]
        runs = solver.run(puzzles, budget=10_000)
        needs = [run.peak_context if p.is_right(run.answer) else 1e9 for p, run in zip(puzzles, runs, strict=True)]
        accuracies = {context: fmean(need <= context for need in needs) for context in CONTEXTS}
        return {"parameters": solver.model.num_parameters(), "accuracy": accuracies}

    results = [kept(f"puzzle-width-{width}", partial(measure, width)) for width in WIDTHS]
    print(*results, sep="\n")
    plots.size_against_context(results)


if __name__ == "__main__":
    commands = {
        command.__name__.replace("_", "-"): command
        for command in (accuracy, whole_range, paper_traces, controls, convergence, lengths, sweep)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--problems", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    commands[arguments.command](arguments.problems, arguments.tasks)
