"""`pencil view`: writes a page that plays a run."""

import json
import sys
from itertools import islice
from pathlib import Path
from random import Random
from typing import Annotated, Any

import typer
lazy import torch

from ..core.rule import DEFAULT_BUDGET
from ..experiments.records import naming, read_records, trace_of
from ..tasks.own import OwnTask, Row, in_mode, trained_for
from ..tasks.task_file import is_task_file
from ..traces.messages import conversation
from .options import AsJson, Budget, Device, hide_loading_bars
lazy from .. import viewer
lazy from ..bundled import bundled_model
lazy from ..core.output import UNFINISHED
lazy from ..hf.enable import enable_pencil
lazy from ..solving import Run, Solver, choose_device, load_with_tokenizer
lazy from ..tasks import task_of_file
lazy from ..tasks.setting import Setting
lazy from ..traces.encoding import TraceEncoder
lazy from ..viewer import Page
lazy from ..viewer.page import MAX_TOKENS, view_text
lazy from ..viewer.questions import question
lazy from ..viewer.transcript import prompt_and_trace


def view(
    file: Annotated[
        Path, typer.Argument(help="A problem (.cnf, .qdimacs, .json), traces (.jsonl or a folder), or a task (.py).")
    ],
    model: Annotated[
        str | None, typer.Option(help="The model to run. By default a bundled one; traces then play as written.")
    ] = None,
    row: Annotated[int | None, typer.Option(min=0, help="Which of the traces, counting from 0.")] = None,
    size: Annotated[int | None, typer.Option(min=1, help="Of a task's problem. By default its largest.")] = None,
    output: Annotated[Path | None, typer.Option(help="The page. By default the file's name with .html, here.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the page if it exists.")] = False,
    budget: Budget = DEFAULT_BUDGET,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Write one HTML page that plays a run, and shows where the model first departs from the reference trace."""
    file.stat()  # a missing file is reported before anything loads
    holds_traces = file.is_dir() or file.suffix.lower() == ".jsonl" or is_task_file(file)
    if size is not None and not is_task_file(file):
        raise ValueError(f"--size chooses among the problems of a task's .py file, which {file} is not")
    if row is not None and not holds_traces:
        raise ValueError(f"--row chooses among the traces of a .jsonl file, but {file} is one problem")
    output = output or Path(f"{file.resolve().stem}{'' if row is None else f'-{row}'}.html")
    if output.is_dir() or not output.parent.is_dir() or output.resolve() == file.resolve():
        raise ValueError(f"cannot write a page to {output}: give --output a new file in a folder that exists")
    if output.exists() and not overwrite:
        raise ValueError(f"{output} already exists; choose another --output, or give --overwrite")

    if budget > MAX_TOKENS:
        raise ValueError(f"--max-tokens is {budget:,}, but a page holds up to {MAX_TOKENS:,}")
    hide_loading_bars()
    if holds_traces:
        record = _example(file, size, row or 0) if is_task_file(file) else _record(file, row or 0)
        title = f"{file.name}, row {row or 0}"
        if model:
            page = _continue_record(record, model, device, budget, title)
        else:
            with naming(title):
                page = view_text(*prompt_and_trace(record), title=title)
    else:
        page = _solve(file, model, device, budget)
    page.save(output, overwrite=overwrite)
    print(json.dumps({"file": str(file), "output": str(output)}) if as_json else f"Wrote {output}")


def _solve(file: Path, model: str | None, device: str | None, budget: int) -> Page:
    chosen = choose_device(device)
    try:
        task = task_of_file(file)
        problem = task.read(file)
        solver = Solver.load(model or bundled_model(task.name), chosen)
        solver.check(task, problem)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    streamer = viewer.LiveView(solver.tokenizer, transient=True) if sys.stderr.isatty() else None
    (run,) = solver.run([problem], budget=budget, streamer=streamer, trace=True)

    answer, note = _outcome(solver.setting, problem, run)
    reference = None
    if words := solver.setting.reference(problem, run.generated_tokens):
        reference = solver.tokenizer.convert_tokens_to_ids(words)
        note += " The reference trace is that of the algorithm which the model was trained to follow."
    texts = {"title": file.name, "question": question(problem, file), "answer": answer, "note": note}
    return viewer.view(solver.tokenizer, run.prompt_ids, run.trace or [], reference, **texts)


def _outcome(setting: Setting, problem: Any, run: Run) -> tuple[str, str]:
    """The answer to show, and the note under it."""
    if run.answer is None:
        return "No answer", f"The model {UNFINISHED.get(run.stop_reason, 'stopped without giving one')}."
    answer = setting.problems.describe(run.answer)
    if run.assignment:
        answer += "\n" + " ".join(f"x{abs(literal)}={'T' if literal > 0 else 'F'}" for literal in run.assignment)
    if run.is_right(setting, problem):
        return answer, "This is the model's answer, and an exact check agrees."
    return f"Wrong:\n{answer}", "An exact check shows that the model's answer is wrong."


def _example(file: Path, size: int | None, row: int) -> Row:
    """The test problem to which `pencil eval` gives this number."""
    task = OwnTask.load(file)
    size = size or task.sizes[-1]
    if example := next(islice(task.test_rows(size), row, None), None):
        return example
    if row:
        raise ValueError(f"{file} has no test problem {row} of size {size}")
    return task.row(Random(0), size)


def _record(file: Path, row: int) -> Row:
    count = 0
    for count, record in enumerate(read_records(file, lambda row: row if conversation(row) else trace_of(row)), 1):
        if count > row:
            return record
    raise ValueError(f"{file} has no row {row}: it holds {count:,} trace(s), and rows count from 0")


def _continue_record(record: Row, source: str, device: str | None, budget: int, title: str) -> Page:
    model, tokenizer = load_with_tokenizer(source, device)
    with naming(title):
        row = record if conversation(record) else in_mode(record, trained_for(model.config)[0])
        *_, (prompt, reference) = TraceEncoder(tokenizer)(row)
    enable_pencil(model, tokenizer)  # after the encoder, which refuses a model that has never had markers
    input_ids = torch.tensor([prompt], device=model.device)
    run = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        pencil=True,
        do_sample=False,
        max_new_tokens=budget,
        streamer=viewer.LiveView(tokenizer, transient=True) if sys.stderr.isatty() else None,
        output_trace=True,
        return_dict_in_generate=True,
    )
    answer, note = "", "The reference trace is the one in the file."
    if cause := UNFINISHED.get(run.stop_reasons[0]):
        answer, note = "No answer", f"The model {cause}. {note}"
    return viewer.view(tokenizer, prompt, run, reference, title=title, answer=answer, note=note)
