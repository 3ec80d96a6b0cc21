"""The built-in tasks' problems as people read them."""

from pathlib import Path
from typing import Any

from ..tasks.files import read_text
from ..tasks.formulas.formula import FOR_ALL, Formula
from ..tasks.puzzle import english


def question(problem: Any, file: Path) -> str:
    """States a problem that was read from `file`, and says where the model's names differ from the file's."""
    if not isinstance(problem, Formula):
        return _puzzle(problem.to_record())
    with file.open("rb") as stream:
        lines = map(str.strip, read_text(stream, file.suffix).splitlines())
    return _formula(problem, [comment for line in lines if line.startswith("c") and (comment := line[1:].strip())])


def _formula(formula: Formula, comments: list[str]) -> str:
    prefix = formula.closed_prefix()
    size = f"{_count(len(prefix), 'variable')} and {_count(len(formula.clauses), 'clause')}"
    asked = (
        f"Is this quantified formula of {size} true?" if formula.prefix else f"Is this formula of {size} satisfiable?"
    )
    clauses = " ∧ ".join(f"({' ∨ '.join(map(_literal, clause))})" for clause in formula.clauses)
    quantifiers = "".join(f"{'∀' if kind == FOR_ALL else '∃'}x{variable} " for kind, variable in prefix)
    lines = [asked, *comments, quantifiers + clauses if formula.prefix else clauses]
    order = [variable for _, variable in prefix]
    if order != list(range(1, len(order) + 1)):
        lines.append(
            f"The model may see the variables renumbered from 1, in the order {' '.join(map(_literal, order))}."
        )
    return "\n".join(lines)


def _puzzle(record: dict[str, Any]) -> str:
    categories = record["categories"]
    clues = [f"#{number} {a} is {english.PHRASES[kind]} {b}." for number, (kind, a, b) in enumerate(record["clues"], 1)]
    lines = [
        f"What goes in which house, in a row of {len(next(iter(categories.values())))}?",
        " ".join(clues),
        "The values, and in brackets what the model calls them:",
    ]
    for (name, values), words in zip(categories.items(), english.CATEGORIES.values(), strict=False):
        lines.append(f"{name}: {', '.join(f'{value} ({word})' for value, word in zip(values, words, strict=False))}")
    return "\n".join(lines)


def _literal(literal: int) -> str:
    return f"x{literal}" if literal > 0 else f"¬x{-literal}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
