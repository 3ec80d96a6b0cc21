"""What the subcommands share."""

import re
import sys
from typing import Annotated

import typer
lazy from transformers.utils import logging

from ..tasks.editions import EDITION

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]
Budget = Annotated[int, typer.Option("--max-tokens", min=1, help="The most tokens to think for one problem.")]
Device = Annotated[
    str | None, typer.Option(help="Such as cpu, cuda:1 or mps. By default a CUDA GPU if there is one, else the CPU.")
]
Edition = Annotated[
    int | None, typer.Option(min=1, max=EDITION, help="The task's edition; 1 is that of 0.2.0. By default the latest.")
]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """For text from a user's file, or its name: spells out what a terminal would obey or could not be sent."""
    encoding = sys.stdout.encoding or "utf-8"
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text).encode(encoding, "backslashreplace").decode(encoding)


def parse_sizes(text: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,3})(?:\s*(?:-|\.\.)\s*(\d{1,3}))?\s*", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise ValueError(f"--sizes takes a size or a rising range, such as 5 or 3-10, not {text!r}")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def hide_loading_bars() -> None:
    logging.disable_progress_bar()
