"""The package keeps the shape that docs/architecture.md gives it."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pencil_hf

PACKAGE = Path(pencil_hf.__file__).parent
LAYERS = [
    {"core", "extras"},
    {"runners"},
    {"engine"},
    {"training", "model_card"},
    {"traces"},
    {"hf"},
    {"solving", "tasks", "theory", "viewer", "bundled"},
    {"experiments", "evaluation", "serving"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        package = ".".join(["pencil_hf", *parts[:-1]])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                top, name, *_ = f"{module}.{node.names[0].name}".split(".")
                assert top != "pencil_hf" or LEVEL[name] <= LEVEL[parts[0]], f"{path} imports {module}"


def test_what_needs_no_model_does_not_wait_for_the_slow_imports(tmp_path):
    program = """
import sys
from pencil_hf import Trace, escape, traced
from pencil_hf.cli import app

for line in ("--help", "data sat sat.jsonl --count 2"):
    assert not app(line.split(), standalone_mode=False)
assert not {"datasets", "matplotlib", "numba", "torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_every_public_name_loads_and_is_in_the_reference():
    reference = (PACKAGE.parent / "docs" / "api.md").read_text()
    for name in [*pencil_hf.__all__, "PencilGRPOTrainer"]:
        assert getattr(pencil_hf, name).__doc__
        assert f"`{name}" in reference
