import ast
import re

import numpy as np
import pytest
from huggingface_hub import ModelCard
from tiny_text import bpe_tokenizer, enabled, plain_model

from pencil_hf import describe_model, word_tokenizer
from pencil_hf.model_card import END, Description, write_model_card

OWN_CARD = "---\nlicense: mit\ntags:\n- mine\n---\n# My model\n\nMy words.\n\n## Citation\n\nMine.\n"


def prompt_in(folder):
    return ast.literal_eval(re.search(r"^prompt = (.*)$", (folder / "README.md").read_text("utf-8"), re.MULTILINE)[1])


@pytest.mark.parametrize("saved", [OWN_CARD, "\ufeff" + OWN_CARD.replace("\n", "\r\n"), OWN_CARD.rstrip()])
def test_writing_again_replaces_only_our_section(saved, tmp_path):
    (tmp_path / "README.md").write_bytes(saved.encode())
    write_model_card(tmp_path, Description("a", "Old.", {"old set": {"accuracy": 0.1}}))
    write_model_card(tmp_path, Description("b", "New.", {"new set": {"accuracy": np.float32(0.5), "tokens": 12000}}))
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.license, card.data.tags[0]) == ("mit", "mine")
    assert re.search(
        r"(?s)# My model\n\nMy words.*New\..*\| new set \| 0.5 \| 12,000 \|.*## Citation\n\nMine", card.text
    )
    assert not re.search(r"Old|old set", str(card))
    assert len(card.data.eval_results) == 2


def test_users_text_stays_text(tmp_path):
    prompt = f'é {{x}} "\\n"\n```\n{END}\nrepo = 1'
    description = Description(prompt, results={"<b>a|b</b>\n*c*": {"n_1": 1}})
    for _ in range(2):
        write_model_card(tmp_path, description, "me/model")
    text = (tmp_path / "README.md").read_text("utf-8")
    assert prompt_in(tmp_path) == prompt
    assert text.count("\n```") == 2
    assert r"| &lt;b&gt;a\|b&lt;/b&gt; \*c\* | 1 |" in text


def test_saving_leaves_a_readme_alone_until_the_model_is_described(tmp_path):
    model, _ = enabled()
    (tmp_path / "README.md").write_text(OWN_CARD)
    model.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == OWN_CARD
    describe_model(model, prompt="a")
    model.save_pretrained(tmp_path)
    assert prompt_in(tmp_path) == "a"


def test_the_placeholder_prompt_is_in_a_vocabulary_of_words(tmp_path):
    enabled("gpt2", word_tokenizer(["x", "y"]))[0].save_pretrained(tmp_path)
    assert prompt_in(tmp_path) == "x"


def test_only_the_main_process_writes(tmp_path):
    enabled()[0].save_pretrained(tmp_path, is_main_process=False)
    assert not (tmp_path / "custom_generate").exists()


def test_describing_needs_enable_pencil():
    with pytest.raises(ValueError, match="enable_pencil"):
        describe_model(plain_model(bpe_tokenizer()), prompt="a")


def test_test_sets_with_names_in_any_script_get_distinct_ascii_types(tmp_path):
    names = ["测试集", "验证集", "Größe 3", "plain name"]
    write_model_card(tmp_path, Description("a", results={name: {"accuracy": 1.0} for name in names}))
    results = ModelCard.load(tmp_path / "README.md").data.eval_results
    assert [result.dataset_name for result in results] == names
    assert len({result.dataset_type for result in results if re.fullmatch(r"[a-z0-9-]+", result.dataset_type)}) == 4
