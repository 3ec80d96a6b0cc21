"""Reads DIMACS and QDIMACS."""

import re
from functools import partial

from .formula import EXISTS, FOR_ALL, Formula

HEADER = re.compile(r"p\s+cnf\s+[0-9]{1,12}\s+([0-9]{1,12})\s*(c.*)?")
INTEGER = re.compile(r"[-+]?[0-9]{1,12}")
COMMENT = re.compile(r"(?<![a-z])c.*")


def _parse(text: str, *, quantified: bool) -> Formula:
    promised: int | None = None
    prefix: dict[int, str] = {}
    clauses: list[list[int]] = []
    clause: list[int] = []
    last_line, empty_line, ended = 1, 0, False
    for number, raw in enumerate(re.split(r"\r\n?|\n", text.lower()), 1):
        line = raw.strip()
        fields = COMMENT.sub("", line).split()
        if promised is None and (header := HEADER.fullmatch(line)):
            promised, last_line = int(header[1]), number
            continue
        # SATLIB's files end with "%" and a stray 0.
        ended |= promised is not None and fields == ["%"]
        if not fields or (ended and fields in (["%"], ["0"])):
            continue
        last_line = number
        try:
            if ended:
                raise ValueError("more follows after the % that ends the formula")
            if promised is None:
                raise ValueError(f"expected the header 'p cnf VARIABLES CLAUSES', not {line[:40]!r}")
            if fields[0] == "p":
                raise ValueError("a second header; a file holds one formula")
            if fields[0] in (FOR_ALL, EXISTS):
                if not quantified:
                    raise ValueError("a quantifier: this is QDIMACS, so name the file .qdimacs")
                if clauses or clause:
                    raise ValueError("a quantifier after the first clause")
                _quantify(prefix, fields[0], _integers(fields[1:]))
                continue
            for literal in _integers(fields):
                if literal:
                    clause.append(literal)
                else:
                    empty_line = empty_line if clause else number
                    clauses.append(clause)
                    clause = []
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None

    if promised is None:
        raise ValueError("line 1: no header 'p cnf VARIABLES CLAUSES'; the file is empty or cut short")
    if clause:
        raise ValueError(f"line {last_line}: the last clause lacks its 0; the file looks cut short")
    if len(clauses) < promised:
        raise ValueError(
            f"line {last_line}: the header promises {promised} clauses but {len(clauses)} follow; "
            "the file looks cut short"
        )
    if len(clauses) > promised and empty_line:
        raise ValueError(
            f"line {empty_line}: is this 0 an empty clause or a stray? "
            f"The header promises {promised} clauses, and with it there are {len(clauses)}"
        )
    return Formula.of(clauses, ((kind, variable) for variable, kind in prefix.items()))


def _integers(fields: list[str]) -> list[int]:
    for field in fields:
        if not INTEGER.fullmatch(field):
            raise ValueError(f"expected an integer of at most 12 digits, not {field[:40]!r}")
    return [int(field) for field in fields]


def _quantify(prefix: dict[int, str], kind: str, numbers: list[int]) -> None:
    if numbers[-1:] != [0] or any(variable <= 0 for variable in numbers[:-1]):
        raise ValueError("a quantifier takes positive variables and ends with 0")
    for variable in numbers[:-1]:
        if variable in prefix:
            raise ValueError(f"variable {variable} is quantified twice")
        prefix[variable] = kind


parse_dimacs = partial(_parse, quantified=False)
parse_qdimacs = partial(_parse, quantified=True)
