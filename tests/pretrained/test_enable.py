import copy
import pickle

import pytest
import torch
import transformers as hf
from tiny import FAMILIES
from tiny_text import CHAT_TEMPLATE, bpe_tokenizer, enabled, plain_model

from pencil_hf import enable_pencil, word_tokenizer
from pencil_hf.core.markers import marker_ids, marker_spellings


def greedy(model, tokenizer, **settings):
    inputs = tokenizer("the sum is", return_tensors="pt")
    return model.generate(inputs["input_ids"], do_sample=False, max_new_tokens=12, **settings).tolist()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_new_markers_leave_greedy_output_unchanged(family, tied):
    tokenizer = bpe_tokenizer()
    model = plain_model(tokenizer, family, tie_word_embeddings=tied)
    before = greedy(model, tokenizer)
    enable_pencil(model, tokenizer)
    assert greedy(model, tokenizer) == greedy(model, tokenizer, pencil=True) == before
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    assert (embedding is head) == tied
    assert len(embedding[list(marker_ids(tokenizer))].unique(dim=0)) == 3


def test_a_head_with_a_bias_and_spare_rows():
    tokenizer = bpe_tokenizer()
    words = len(tokenizer)
    model = hf.PhiForCausalLM(hf.PhiConfig(vocab_size=words + 8, **FAMILIES["llama"][1]))
    with torch.no_grad():
        model.lm_head.bias[:words] = -50
    enable_pencil(model, tokenizer)
    logits = model(torch.arange(20)[None]).logits[0]
    assert logits.shape[1] == words + 8
    assert (logits[:, list(marker_ids(tokenizer))].amax(1) < logits[:, :words].amax(1)).all()


def test_enabling_again_changes_nothing_even_with_a_fresh_tokenizer():
    model, tokenizer = enabled()
    with torch.no_grad():
        model.get_input_embeddings().weight[-3:] += 1
    weights = copy.deepcopy(model.state_dict())
    enable_pencil(model, tokenizer)
    enable_pencil(model, bpe_tokenizer())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_second_model_gets_rows_for_a_tokenizer_that_has_markers():
    first, tokenizer = enabled()
    second = plain_model(bpe_tokenizer())
    enable_pencil(second, tokenizer)
    torch.testing.assert_close(second.state_dict(), first.state_dict())


def test_another_models_tokenizer_is_refused():
    with pytest.raises(ValueError, match="tokenizer that was saved with the model"):
        enable_pencil(enabled()[0], word_tokenizer("ab"))


def test_respelling_trained_markers_is_refused_and_harms_nothing():
    model, tokenizer = enabled()
    before = len(tokenizer), marker_ids(tokenizer)
    with pytest.raises(ValueError, match="its spellings"):
        enable_pencil(model, tokenizer, markers=["<c>", "<a>", "<r>"])
    assert (len(tokenizer), marker_ids(tokenizer)) == before


def test_other_spellings_survive_saving(tmp_path):
    model, tokenizer = enabled(markers=["<c>", "<a>", "<r>"])
    tokenizer.save_pretrained(tmp_path)
    loaded = hf.AutoTokenizer.from_pretrained(tmp_path)
    enable_pencil(model, loaded)
    assert loaded("<c><a><r>")["input_ids"] == list(marker_ids(loaded)) == list(marker_ids(tokenizer))
    assert "[CALL]" not in loaded.get_vocab()


@pytest.mark.parametrize("markers", [["<a>", "<b>"], ["<a>", "<a>", "<b>"], "abc", ["<a>", "<b>", "<|endoftext|>"]])
def test_unusable_spellings_are_refused(markers):
    with pytest.raises(ValueError, match="three different|already uses"):
        enabled(markers=markers)


def test_a_tokenizer_that_owns_sep_keeps_it():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    tokenizer = enabled(tokenizer=hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}))[1]
    assert marker_spellings(tokenizer) == ("[CALL]", "[PENCIL_SEP]", "[RETURN]")
    assert tokenizer.sep_token_id not in marker_ids(tokenizer)


def test_other_special_tokens_stay_and_markers_keep_white_space():
    tokenizer = bpe_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    enabled(tokenizer=tokenizer)
    assert "<tool>" in tokenizer.all_special_tokens
    assert tokenizer.decode(tokenizer("\n[CALL]\n [SEP] ")["input_ids"]) == "\n[CALL]\n [SEP] "


def test_model_and_tokenizer_agree_on_context_and_end_token():
    model, tokenizer = enabled(context=77, eos_token_id=50256)
    assert tokenizer.model_max_length == 77
    assert model.generation_config.eos_token_id == [tokenizer.eos_token_id]


def test_a_model_without_a_head_is_refused():
    tokenizer = bpe_tokenizer()
    with pytest.raises(ValueError, match="causal language model"):
        enable_pencil(plain_model(tokenizer).base_model, tokenizer)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_its_own_weights_and_the_code(clone, tmp_path):
    model = clone(enabled()[0])
    with torch.no_grad():
        model.lm_head.weight += 1
    model.save_pretrained(tmp_path)
    assert (tmp_path / "custom_generate/generate.py").exists()
    torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("trust", [None, True])
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_word_tokenizer_comes_back_with_the_same_ids(family, trust, tmp_path):
    model, tokenizer = enabled(family, word_tokenizer(["xx", "y"]))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)  # as Trainer does
    loaded = hf.AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=trust)
    assert loaded("xx y [CALL]")["input_ids"] == tokenizer("xx y [CALL]")["input_ids"]


def test_distilgpt2_keeps_its_greedy_output():
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    with pytest.raises(ValueError, match="enable_pencil"):
        marker_ids(tokenizer)
    before = greedy(model, tokenizer)
    enable_pencil(model, tokenizer)
    assert marker_ids(tokenizer) == (50257, 50258, 50259)
    assert greedy(model, tokenizer) == greedy(model, tokenizer, pencil=True) == before


def test_a_users_own_class_with_trainers_names_can_save(tmp_path):
    class Publisher:
        hub_model_id = "me/model"

        def save_model(self):
            enabled()[0].save_pretrained(tmp_path / "model")

    Publisher().save_model()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("family", ["gpt_neox", "gemma3"])
def test_a_trusted_folder_gives_the_stock_class_with_its_settings(family, tmp_path):
    model, tokenizer = enabled(family)
    ends, ids = (
        model.generation_config.eos_token_id,
        tokenizer("a[CALL]b[SEP]c[RETURN]", return_tensors="pt")["input_ids"],
    )
    for choice in (False, True):
        model.generation_config.pencil = choice
        model.save_pretrained(tmp_path)
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
        assert type(loaded) is type(model) and loaded.generation_config.pencil is choice
        assert (
            torch.tensor(loaded.generation_config.eos_token_id).unique().tolist()
            == torch.tensor(ends).unique().tolist()
        )
        torch.testing.assert_close(loaded(ids).logits, model(ids).logits, atol=1e-5, rtol=0)


def test_generation_stops_at_the_templates_end_of_turn():
    tokenizer = bpe_tokenizer()
    tokenizer.add_tokens(["<|turn_end|>"], special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE.replace("{{ eos_token }}", "<|turn_end|>")
    ends = enabled(tokenizer=tokenizer)[0].generation_config.eos_token_id
    assert sorted(ends) == [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|turn_end|>")]
