"""Pushes through the real client to a stand-in Hub, then loads in a process that has no pencil_hf.

With PENCIL_READER_PYTHONPATH set to a folder that holds another version of transformers, that process uses it.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from sharing.stand_in import run, serving

import pencil_hf

HERE = Path(__file__).parent
DESCRIBED = ["me/pushed", "me/saved", "me/trainer"]
UNDESCRIBED = ["me/undescribed"]

pytestmark = pytest.mark.xdist_group("hub")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder, ours = tmp_path_factory.mktemp("sharing"), os.environ.get("PYTHONPATH")
    with serving() as hub:
        run(HERE / "author.py", folder=folder, hub=hub, python_path=[ours, str(HERE.parent), str(HERE.parents[1])])
        run(HERE / "reader.py", folder=folder, hub=hub, python_path=[os.environ.get("PENCIL_READER_PYTHONPATH", ours)])
    expected, seen = (json.loads((folder / name).read_text()) for name in ("expected.json", "seen.json"))
    return SimpleNamespace(hub=hub, expected=expected, **seen)


@pytest.mark.parametrize(
    "name", [*DESCRIBED, *UNDESCRIBED, "me/checkpoint", "subfolder", "folder", "copy", "you/copy-of-copy"]
)
def test_every_way_of_sharing_gives_the_same_tokens(shared, name):
    assert shared.expected["reductions"] == 3
    assert shared.tokens[name] == shared.expected


def test_the_checkpoint_was_pushed_in_mid_training(shared):
    assert [message for message, _ in shared.hub.history["me/checkpoint"][1:]] == ["Training in progress, step 80"]


def test_without_trust_pencil_is_refused_and_nothing_is_written_past_a_return(shared):
    trace = shared.expected["trace"]
    assert "pencil" in shared.untrusted
    assert shared.untrusted_tokens == trace[: trace.index(shared.return_token) + 1]


def test_a_pipeline_on_the_shared_model_gives_what_survives(shared):
    assert shared.pipeline == [{"generated_text": "fib 2 is 1"}]


@pytest.mark.parametrize("repo", DESCRIBED)
def test_the_architecture_is_stock_and_the_code_is_the_packages_own(shared, repo):
    files = shared.hub.files(repo)
    config = json.loads(files["config.json"])
    assert config["architectures"] == ["LlamaForCausalLM"]
    code = {Path(name).name: data for name, data in files.items() if name.endswith(".py")}
    assert "rule.py" in code
    for name, data in code.items():
        assert data == (Path(pencil_hf.__file__).parent / "core" / name).read_bytes()
        assert shared.hub.files("you/copy-of-copy")[f"custom_generate/{name}"] == data


@pytest.mark.parametrize("name", [*DESCRIBED, *UNDESCRIBED, "local"])
def test_the_cards_snippet_runs_and_prints_the_answer(shared, name):
    assert shared.snippets[name].splitlines()[0] == ("hi" if name in UNDESCRIBED else " 1")


@pytest.mark.parametrize("repo", DESCRIBED)
def test_the_card_has_the_results(shared, repo):
    card = ModelCard(shared.hub.files(repo)["README.md"].decode())
    assert f"repo = {repo!r}" in card.text
    assert card.text.count("| one problem | 0.5 |") == 1
    assert [(result.metric_type, result.metric_value) for result in card.data.eval_results] == [("accuracy", 0.5)]
    assert "pencil" in card.data.tags


def test_trainers_own_card_is_kept(shared):
    assert b"Training hyperparameters" in shared.hub.files("me/trainer")["README.md"]
