"""Runs each example at a small size."""

import re
from pathlib import Path

import pytest
from sharing.stand_in import run, serving
from transformers import AutoConfig

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_own_task_then_share(tmp_path):
    assert len((EXAMPLES / "own_task.py").read_text().splitlines()) <= 40
    printed = run(EXAMPLES / "own_task.py", "3", folder=tmp_path)
    assert int(re.search(r"generated tokens +(\d+)", printed)[1]) >= 5 * 64
    assert re.search(r"\d% of 200 unseen problems right", printed)

    with serving() as hub:
        arguments = "trainer_output/checkpoint-3", "me/walk", "c a j b d i f e h g c 5 a"
        printed = run(EXAMPLES / "share.py", *arguments, folder=tmp_path, hub=hub)
    here, there = (line.split(":", 1)[1] for line in printed.splitlines())
    assert here == there
    assert b"| the prompt above |" in hub.files("me/walk")["README.md"]


def test_lora(tmp_path):
    try:
        AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("SmolLM2 cannot be downloaded")
    printed = run(EXAMPLES / "lora.py", "model", "1", "1", folder=tmp_path)
    assert re.search(r"(?s)before: \{'accuracy'.*after: \{'accuracy'", printed)
    assert "| 1 unseen lists |" in (tmp_path / "model/README.md").read_text()
    assert (tmp_path / "model/custom_generate/generate.py").exists()
