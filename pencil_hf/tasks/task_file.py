"""Runs a user's task file, and blames its faults on the right line."""

import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType


def is_task_file(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".py"


def import_file(path: Path) -> ModuleType:
    """Imports a file afresh, with the modules beside it: another task's folder may have some of the same names."""
    code, folder, before = path.read_bytes(), str(path.parent), set(sys.modules)
    module = sys.modules["pencil_task"] = ModuleType("pencil_task")
    module.__file__ = str(path)
    sys.path.insert(0, folder)

    def is_theirs(name: str) -> bool:
        return Path(getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or "").parent == path.parent

    # A lazy import of theirs would run later, unseeded and with the folder no longer first.
    former_filter = sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(lambda importer, *_: not is_theirs(importer))
    try:
        with blaming(path, "importing it"), seeded_random(0):
            exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.set_lazy_imports_filter(former_filter)
        sys.path.remove(folder)
        for name in filter(is_theirs, set(sys.modules) - before - {"pencil_task"}):
            del sys.modules[name]
    if folder not in sys.path:
        sys.path.append(folder)  # for imports inside its functions; last, so that it hides nothing from us
    return module


@contextmanager
def seeded_random(seed: int) -> Iterator[None]:
    """Makes a task that draws from the `random` module repeatable too."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def blaming(path: Path | None, action: str) -> Iterator[None]:
    """Gives an error its line, as the command prints no traceback, and keeps the file's prints out of the results."""
    if path is None:
        yield
        return
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path.name}, line {lines[-1]}" if lines else path.name
        raise ValueError(f"{place}: {action} raised {type(error).__name__}: {error}") from error
