"""An evaluation's files: accuracy against size, and a page that plays each common slip."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..viewer.page import MAX_TOKENS, view
from .cases import Exam
from .scoring import SLIPS, runs

PLOT = "accuracy.png"
SHOWN_AFTER = 2000  # tokens past a slip, where a lost model may run on for millions


def write_report(folder: Path, exams: Mapping[int, Exam], result: dict[str, Any]) -> list[Path]:
    """Replaces an earlier report in `folder`, and returns the pages, the commonest slip first."""
    _plot(result["by_size"], folder / PLOT)
    paths = [folder / f"slip-{number}.html" for number in range(1, SLIPS + 1)]
    for path in paths:
        path.unlink(missing_ok=True)
    slips = [slip for slip in result["slips"] if slip["token"] + SHOWN_AFTER <= MAX_TOKENS]
    for path, slip in zip(paths, slips, strict=False):
        exam = exams[slip["size"]]
        case = exam.cases[slip["problem"]]
        case = case._replace(budget=min(case.budget, slip["token"] + SHOWN_AFTER))
        [(_, run)] = runs(exam._replace(cases=[case]), [0])
        title = f"Size {slip['size']}, problem {slip['problem']}"
        note = f"Runs that first left the reference trace in this way: {slip['runs']:,}."
        reference = case.reference and case.reference(run.generated_tokens)
        view(exam.tokenizer, case.prompt, run.trace, reference, title=title, note=note).save(path)
    return paths[: len(slips)]


def _plot(by_size: dict[int, dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, cells = figure.subplots(), by_size.values()
    errors = [[abs(cell["interval"][end] - cell["accuracy"]) for cell in cells] for end in (0, 1)]
    axes.errorbar(list(by_size), [cell["accuracy"] for cell in cells], errors, fmt="o-", capsize=3, label="Accuracy")
    axes.plot(list(by_size), [cell["trace_rate"] for cell in cells], "s--", label="Trace rate")
    axes.set(xlabel="Size", ylim=(-0.03, 1.03), title="On unseen problems, with 95% intervals")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)
