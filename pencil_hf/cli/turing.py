"""`pencil turing`: compiles a Turing machine to a transformer, and runs it."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from .options import Device, printable
lazy from ..solving import choose_device
lazy from ..theory.turing import Run, TuringTransformer, parse_machine, read_machine

# Anything else is taken for a file name, so that a missing file is reported as one.
ONE_LINE = re.compile(r"[\d-][\w\s-]*|(https?://|(www\.)?bbchallenge\.org/)\S+")
SECONDS_BETWEEN_REPORTS = 5
OUTCOMES = {
    "halt": "Halted in state {state}.",
    "budget": "Not halted: stopped in state {state} at the budget of {steps:,} steps. Raise it with --max-steps.",
    "context": "Not halted: stopped in state {state}, as the tape outgrew the context in which the model is exact.",
}


def turing(
    machine: Annotated[
        str,
        typer.Argument(help="1RB1LB_1LA1RZ, '1RB 1LB 1LA 1RH', a bbchallenge link, or a file: those, or Morphett's."),
    ],
    tape: Annotated[str | None, typer.Option(help="The input. A space is a blank; the head starts after a *.")] = None,
    start: Annotated[str | None, typer.Option(help="The first state, if it is not A (one line) or 0.")] = None,
    max_steps: Annotated[int, typer.Option(min=1, help="Stop a machine that has not halted by then.")] = 100_000,
    save: Annotated[Path | None, typer.Option(help="A new folder for the model and its tokenizer.")] = None,
    device: Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Compile a Turing machine to a transformer, and run it under the rule. Exits with 1 if it does not halt."""
    if save is not None and save.exists() and (not save.is_dir() or any(save.iterdir())):
        raise ValueError(f"{save} already exists. Name a new folder.")

    place = choose_device(device)
    if ONE_LINE.fullmatch(machine.strip()) and not os.path.isfile(machine):  # noqa: PTH113 (Path raises on a long name)
        transformer = TuringTransformer(parse_machine(machine, tape=tape, start=start))
    else:
        transformer = TuringTransformer(read_machine(machine, tape=tape, start=start))
    model = transformer.model
    print(
        f"Compiled to {len(model.config.sublayers)} sublayers of width {model.config.hidden_size}: "
        f"{model.num_parameters():,} parameters, exact on {model.config.max_position_embeddings:,} tokens of context.",
        file=sys.stderr,
    )
    if save is not None:
        model.save_pretrained(save)
        transformer.tokenizer.save_pretrained(save)

    try:
        model.to(place)
    except TypeError as error:  # the model is exact in float64, which Apple's GPUs lack
        raise ValueError(f"cannot use the device {place}: {error}") from None

    reported = 0.0
    for run in transformer.progress(max_steps=max_steps):
        if run.stop_reason is None and run.seconds >= reported + SECONDS_BETWEEN_REPORTS:
            print(f"{run.steps:,} steps after {run.seconds:.0f} s", file=sys.stderr)
            reported = run.seconds
    print(json.dumps({"machine": machine, "halted": run.halted, **run._asdict()}) if as_json else _describe(run))
    if not run.halted:
        raise typer.Exit(1)


def _describe(run: Run) -> str:
    return printable(
        f"{OUTCOMES[str(run.stop_reason)].format(**run._asdict())}\n"
        f"tape          {run.tape or '(blank)'}\n"
        f"non-blank     {run.nonblank:,}\n"
        f"steps         {run.steps:,}\n"
        f"tokens        {run.generated_tokens:,}\n"
        f"peak context  {run.peak_context:,}"
    )
