"""Without the extras, the package imports, and each feature that needs one names it."""

import subprocess
import sys

# In a process of its own, as this one has imported the libraries.
WITHOUT_EXTRAS = """
import sys
sys.modules |= dict.fromkeys("aiohttp fastapi gguf openai peft prometheus_client trl uvicorn".split())

import pydoc

import pytest
from typer.testing import CliRunner

from pencil_hf import *
from pencil_hf.cli import app

assert "enable_pencil" in pydoc.render_doc("pencil_hf")
for extra, use in [
    ("rl", "from pencil_hf import PencilGRPOTrainer"),
    ("summaries", "EndpointSummarizer('', 'model')"),
    ("serve", "from pencil_hf.engine.remote.engine import RemoteEngine"),
    ("serve", "import pencil_hf.serving.conversion"),
]:
    with pytest.raises(ModuleNotFoundError) as raised:
        exec(use)
    assert f"pip install 'pencil-hf[{extra}]'" in str(raised.value), use

result = CliRunner().invoke(app, ["serve", "sat", "--port", "0"], catch_exceptions=False)
assert result.exit_code == 1 and "pip install 'pencil-hf[serve]'" in result.stderr
"""


def test_a_feature_names_the_extra_that_it_lacks():
    result = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
