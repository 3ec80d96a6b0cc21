"""The `pencil` command. The subcommands import lazily, so that `--help` is quick."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any
lazy from importlib.metadata import version

import typer

from .convert import convert
from .data import data
from .evaluate import evaluate
from .options import printable
from .serve import serve
from .solve import solve
from .train import train
from .turing import turing
from .view import view

app = typer.Typer(
    help="PENCIL: small models that think for long in a short context.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"pencil-hf {version('pencil-hf')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    pass


def _with_plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except BrokenPipeError:
            raise  # the reader has left, as `head` does, and typer ends quietly
        except (ValueError, OSError, NotImplementedError, ModuleNotFoundError) as error:
            print(printable(f"error: {error}"), file=sys.stderr)
            raise typer.Exit(1) from None

    return run


COMMANDS: dict[str, Callable[..., None]] = {
    "solve": solve,
    "data": data,
    "convert": convert,
    "train": train,
    "eval": evaluate,
    "view": view,
    "serve": serve,
    "turing": turing,
}
for name, command in COMMANDS.items():
    app.command(name)(_with_plain_errors(command))
