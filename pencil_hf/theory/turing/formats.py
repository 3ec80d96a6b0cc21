"""Readers for the one-line busy-beaver notation, joined or spaced, and for Morphett's format."""

import re
from pathlib import Path
from string import ascii_uppercase, digits
from urllib.parse import unquote

from .machine import HEAD_MARK, MOVES, Machine, Step, check_size

MAX_FILE_CHARACTERS = 1 << 20
UNDEFINED = "---"
ANY = "*"
MORPHETT_BLANK = "_"
MORPHETT_MOVES = {"l": -1, ANY: 0, "r": 1}
NO_RULE = "halt-no-rule"
TAPE_COMMENT = re.compile(r";.*\$INITIAL_TAPE:(.*)", re.IGNORECASE)
LINK = re.compile(r"(?:https?://)?(?:www\.)?bbchallenge\.org/([^/?&#]*).*", re.IGNORECASE)
# One or more steps of the busy-beaver notation, right or wrong. No word of a Morphett rule but a state can look so.
STEPS = re.compile(r"(?:\d[A-Z]{2}|---)[\w-]*", re.IGNORECASE)
FORMATS = (
    "The formats are the busy-beaver notation (1RB1LB_1LA1RZ, or 1RB 1LB 1LA 1RH, or a bbchallenge.org link that "
    "holds it) and Morphett's (a rule a line, as in: 0 _ 1 r halt)."
)


def read_machine(path: str | Path, *, tape: str | None = None, start: str | None = None) -> Machine:
    """`parse_machine` on a file, whose name opens any error."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
        if len(text) > MAX_FILE_CHARACTERS:
            raise ValueError(f"The file is too large: the limit is {MAX_FILE_CHARACTERS:,} characters.")
        return parse_machine(text, tape=tape, start=start)
    except UnicodeDecodeError:
        raise ValueError(f"{path}: This is not UTF-8 text. Save the file as UTF-8.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse_machine(text: str, *, tape: str | None = None, start: str | None = None) -> Machine:
    """Reads a machine in any of the formats. A malformed one raises `ValueError` with its line and the cause.

    Args:
        text: `1RB1LB_1LA1RZ`, `1RB 1LB 1LA 1RH` or a bbchallenge.org link, which is read and never fetched; or lines
            of `state read write direction state`. `;` opens a comment.
        tape: The input, in place of the one in a `; $INITIAL_TAPE:` comment.
        start: The first state, if it is not `A` (one-line notation) or `0` (Morphett's format).
    """
    lines = {number: line.partition(";")[0].split() for number, line in enumerate(text.splitlines(), 1)}
    lines = {number: words for number, words in lines.items() if words}
    if not lines:
        raise ValueError("There is no machine here: every line is empty or a comment.")
    if tape is None:
        tape = found[1].strip() if (found := TAPE_COMMENT.search(text)) else ""
    (number, words), *others = lines.items()
    if not others and len(words) == 1 and (link := LINK.fullmatch(words[0])):
        lines = {number: (words := unquote(link[1]).split())}
        if not words or not STEPS.match(words[0]):
            raise ValueError(
                f"Line {number}: the link does not spell its machine out, and nothing is fetched. {FORMATS}"
            )
    if all(STEPS.match(word) for word in words[:2]):
        if others and all(map(_is_whole_machine, lines.values())):
            raise ValueError(f"Line {others[0][0]}: this is a second machine, and a file holds one.")
        rules = _one_line_rules(_joined(list(lines.values()), number), number)
        machine = Machine(rules, (start or "A").upper(), "0", tape)
    elif not _is_near_morphett(words):
        raise ValueError(f"Line {number}: this is no format that can be read. {FORMATS}")
    else:
        machine = Machine(_morphett_rules(lines, tape, start or "0"), start or "0", MORPHETT_BLANK, tape)
    machine.load()  # refuses a tape that the machine cannot read
    return machine


def _is_near_morphett(words: list[str]) -> bool:
    """Whether a line is meant as a Morphett rule, though it may have a mistake."""
    return len(words) in (4, 5, 6) and len(words[1]) == 1 and words[1] not in "=:"


def _is_whole_machine(words: list[str]) -> bool:
    """Whether a line has several states and leads to no others, as in a list of machines."""
    try:
        return ("B", "0") in _one_line_rules(_joined([words], 0), 0)
    except ValueError:
        return False


def _joined(lines: list[list[str]], line: int) -> str:
    """The notation with its steps joined, and `_` between its states.

    A line is a state, and so is a word of several steps. One line of single steps is cut by the symbols that it writes.
    """
    words = [word.upper() for words in lines for word in words]
    if len(lines) > 1:
        return "_".join("".join(words).upper().strip("_") for words in lines)
    if "_" in (text := "".join(words)):
        return text
    if any(len(word) != 3 for word in words):
        return "_".join(words)
    symbols = max(2, *(int(word[0]) + 1 for word in words if word[0] in digits), 0)
    if len(words) > 1 and len(words) % symbols:
        raise ValueError(f"Line {line}: {len(words)} steps are not {symbols} for each state. Put _ between the states.")
    return "_".join("".join(words[start : start + symbols]) for start in range(0, len(words), symbols))


def _one_line_rules(text: str, line: int) -> dict[tuple[str, str], Step]:
    rows = text.split("_")
    width = len(rows[0])
    if width == 0 or width % 3 or width > 3 * len(digits) or len(rows) >= len(ascii_uppercase):
        raise ValueError(
            f"Line {line}: expected up to 25 states, joined by '_', each with 1 to 10 steps of three characters, "
            "as in 1RB1LB_1LA1RZ."
        )
    states, symbols = ascii_uppercase[: len(rows)], digits[: width // 3]
    rules = {}
    for state, row in zip(states, rows, strict=True):
        if len(row) != width:
            raise ValueError(f"Line {line}: state {state} has {len(row)} characters, but state A has {width}.")
        for read, entry in zip(symbols, re.findall("...", row), strict=True):
            # The busy-beaver lists count an undefined step as one that halts and leaves a non-blank cell.
            written, move, target = tuple(f"{min(symbols[-1], '1')}RZ" if entry == UNDEFINED else entry)
            place = f"Line {line}: in {entry!r}, the step for state {state} and symbol {read},"
            if written not in symbols:
                raise ValueError(f"{place} {written!r} is not one of the symbols {', '.join(symbols)}.")
            if move not in "LR":
                raise ValueError(f"{place} the move must be L or R.")
            if target not in states + "HZ":
                raise ValueError(f"{place} {target!r} is not one of the states {', '.join(states)}, or Z to halt.")
            rules[state, read] = Step(target, written, MOVES[move])
    return rules


def _morphett_rules(lines: dict[int, list[str]], tape: str, start: str) -> dict[tuple[str, str], Step]:
    written: dict[tuple[str, str], Step] = {}
    first_lines: dict[tuple[str, str], int] = {}
    for number, words in lines.items():
        key, step = _morphett_line(words, number)
        if written.setdefault(key, step) != step:
            raise ValueError(
                f"Line {number}: state {key[0]!r} and symbol {key[1]!r} have another rule on line {first_lines[key]}."
            )
        first_lines.setdefault(key, number)
    if not any(state in (start, ANY) for state, _ in written):
        raise ValueError(f"There is no rule for the start state {start!r}. Name the state that the machine starts in.")

    states = {start, *(state for state, _ in written), *(step.state for step in written.values())} - {ANY}
    symbols = {MORPHETT_BLANK, *(read for _, read in written), *(step.symbol for step in written.values()), *tape}
    symbols -= {ANY, HEAD_MARK, " "}
    check_size(len(states), len(symbols))
    running = [state for state in sorted(states) if not state.lower().startswith("halt")]
    return {(state, read): _resolve(written, state, read) for state in running for read in sorted(symbols)}


def _morphett_line(words: list[str], number: int) -> tuple[tuple[str, str], Step]:
    words = words[:5] if words[5:] == ["!"] else words  # a breakpoint
    if len(words) != 5:
        raise ValueError(
            f"Line {number}: expected 5 fields (state, symbol read, symbol written, direction, new state), "
            f"but found {len(words)}. {FORMATS}"
        )
    state, read, symbol, direction, target = words
    for word in read, symbol:
        if len(word) != 1:
            raise ValueError(f"Line {number}: the symbol {word!r} must be one character.")
    if direction.lower() not in MORPHETT_MOVES:
        raise ValueError(f"Line {number}: the direction must be l, r or *, and not {direction!r}.")
    return (state, read), Step(target, symbol, MORPHETT_MOVES[direction.lower()])


def _resolve(written: dict[tuple[str, str], Step], state: str, read: str) -> Step:
    """The most specific rule that applies, where `*` matches anything and changes nothing."""
    for key in (state, read), (state, ANY), (ANY, read), (ANY, ANY):
        if step := written.get(key):
            target, symbol, move = step
            return Step(state if target == ANY else target, read if symbol == ANY else symbol, move)
    return Step(NO_RULE, read, 0)
