"""`pencil data`: writes problems with their traces."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer
lazy from rich.console import Console
lazy from rich.progress import Progress

from ..tasks.editions import EDITION
from .options import AsJson, Edition, Seed, parse_sizes
lazy from ..experiments.data import DataSet, Examples, OwnExamples, write_examples
lazy from ..tasks.own import OwnTask
lazy from ..tasks.setting import Setting
lazy from ..tasks.task_file import is_task_file


def data(
    task: Annotated[str, typer.Argument(help="sat, qbf, puzzle, or a .py file that defines example(rng, size).")],
    output: Annotated[
        Path, typer.Argument(help="A new .jsonl file, or else a new folder for datasets.load_from_disk.")
    ],
    count: Annotated[int, typer.Option(min=1, help="How many problems.")] = 1000,
    sizes: Annotated[
        str | None, typer.Option(help="A size or a range, such as 5 or 3-10. By default the paper's, or a file's.")
    ] = None,
    style: Annotated[str, typer.Option(help="The trace: stepwise or paper.")] = "stepwise",
    mode: Annotated[str, typer.Option(help="pencil, cot (nothing erased) or answer (no trace).")] = "pencil",
    varied: Annotated[float, typer.Option(min=0, max=1, help="The share from the wider distribution.")] = 0.0,
    test: Annotated[bool, typer.Option("--test", help="Draw test problems, which training never sees.")] = False,
    seed: Seed = 0,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes. By default one for each core.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted run.")] = False,
    edition: Edition = None,
    as_json: AsJson = False,
) -> None:
    """Write seeded problems with their prompts and traces."""

    examples: DataSet
    if is_task_file(task):
        if style != "stepwise" or varied or edition:
            raise ValueError("--style, --varied and --edition are for the built-in tasks")
        own = OwnTask.load(task)
        examples = OwnExamples(own, parse_sizes(sizes) if sizes else own.sizes, mode, test, seed)
    else:
        chosen = parse_sizes(sizes) if sizes else Setting(task).problems.paper_sizes
        examples = Examples(Setting(task, style, mode, chosen[-1], edition or EDITION), chosen, varied, test, seed)
    with Progress(console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task("Writing", total=count)
        write_examples(
            examples,
            count,
            output,
            workers=workers or os.cpu_count() or 1,
            resume=resume,
            on_progress=lambda done: progress.update(bar, completed=done),
        )
    print(
        json.dumps({"output": str(output), "problems": count}) if as_json else f"Wrote {count:,} problems to {output}"
    )
