"""Runs each example at a small size."""

import re
from pathlib import Path

import pytest
from sharing.stand_in import run, serving
from transformers import AutoConfig

from examples import long_thoughts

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


@pytest.fixture
def smollm2():
    try:
        AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("SmolLM2 cannot be downloaded")


def test_lora(tmp_path, smollm2):
    printed = run(EXAMPLES / "lora.py", "model", "1", "1", folder=tmp_path)
    assert re.search(r"(?s)before: \{'accuracy'.*after: \{'accuracy'", printed)
    assert "| 1 unseen lists |" in (tmp_path / "model/README.md").read_text()
    assert (tmp_path / "model/custom_generate/generate.py").exists()


def test_long_thoughts_trains(tmp_path, smollm2):
    printed = run(EXAMPLES / "long_thoughts.py", "adapter", "--tokens", "600", "--tests", folder=tmp_path)
    assert "Converted 3 rows" in printed and "train_loss" in printed
    assert (tmp_path / "adapter/adapter_model.safetensors").stat().st_size < 8e6


def test_the_long_thoughts_adapter_solves_a_short_problem(smollm2):
    model, tokenizer = long_thoughts.load(EXAMPLES.parent / "models/long-thoughts")
    scores = long_thoughts.evaluate(model, tokenizer, long_thoughts.problems(range(10, 11), 1))
    assert scores["right"] == "1 of 1" and int(scores["peak context"]) <= 200 < int(scores["tokens written, mean"])


def test_no_long_thought_passes_through_a_code_that_was_trained_on():
    def codes(rows):
        return {code for row in rows for code in re.findall(r"\d{5}", row["completion"])}

    tests = [row for test in long_thoughts.TESTS.values() for row in long_thoughts.problems(*test)]
    assert len(codes(tests)) > 5000 and codes(tests).isdisjoint(codes(long_thoughts.lessons(641)))
