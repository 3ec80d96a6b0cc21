"""The tools that people already use, with nothing of ours passed in, give the rule's value."""

import copy

import huggingface_hub.constants
import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from oracle import gradient, per_sequence_logits, per_sequence_loss, reduced

from pencil_hf import PencilCollator, bundled_model, enable_pencil, tokenize_traces
from pencil_hf.tasks.formulas.formula import Formula
from pencil_hf.tasks.setting import Setting

MARKERS = (3, 4, 5)
QUIET = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
FORMULAS = [
    [[1, 2], [-1], [-2]],
    [[1, 2], [-1, 2], [1, -2], [-1, -2]],
    [[1, 2, 3], [-1, 2], [-2, 3], [-3, 1]],
    [[a, b, c] for a in (1, -1) for b in (2, -2) for c in (3, -3)],
]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def tokenizer():
    return hf.AutoTokenizer.from_pretrained(bundled_model("sat"))


@pytest.fixture
def stock():
    return hf.AutoModelForCausalLM.from_pretrained(bundled_model("sat"))


@pytest.fixture
def model(stock, tokenizer):
    enable_pencil(model := copy.deepcopy(stock), tokenizer)
    return model


@pytest.fixture
def rows(stock):
    setting, formulas = Setting.from_config(stock.config), map(Formula.of, FORMULAS)
    words = [(setting.prompt(each)[1:], setting.completion(each)[:-1]) for each in formulas]
    return [{"prompt": " ".join(prompt), "completion": " " + " ".join(trace)} for prompt, trace in words]


def examples(rows, tokenizer):
    pairs = [(tokenizer.encode(row["prompt"]), tokenizer.encode(row["completion"])[1:] + [0]) for row in rows]
    return [{"input_ids": prompt + trace, "labels": [-100] * len(prompt) + trace} for prompt, trace in pairs]


def survivors(row, tokenizer):
    return tokenizer.decode(reduced(tokenizer.encode(row["completion"])[1:], MARKERS))


def log_probability(stock, example):
    count = sum(label != -100 for label in example["labels"])
    return -count * per_sequence_loss(stock, [example], MARKERS).item()


def test_trainer_with_a_stock_collator_takes_the_rules_step_and_metrics(model, stock, tokenizer, rows, tmp_path):
    data = examples(rows, tokenizer)
    data[0]["labels"][-2] = data[0]["input_ids"][-2] = 7  # so that there is something to learn
    settings = {
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
    }
    trainer = hf.Trainer(
        model,
        hf.TrainingArguments(tmp_path, **settings, **QUIET),
        hf.DataCollatorForSeq2Seq(tokenizer),
        data,
        compute_metrics=lambda p: {
            "wrong": int(((p.predictions.argmax(-1)[:, :-1] != p.label_ids[:, 1:]) & (p.label_ids[:, 1:] >= 0)).sum())
        },
    )
    loss = per_sequence_loss(stock, data, MARKERS)
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert trainer.evaluate(data[1:])["eval_wrong"] == 0
    trainer.train()
    before, after = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (stock, model))
    torch.testing.assert_close(before - after, gradient(stock, loss), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"padding_free": True, "max_length": None}, {"packing": True}], ids=str)
def test_sft_trainer_on_text(model, stock, tokenizer, rows, settings, tmp_path):
    data = Dataset.from_list(rows)
    trainer = trl.SFTTrainer(
        model, trl.SFTConfig(tmp_path, max_steps=1, **settings, **QUIET), train_dataset=data, processing_class=tokenizer
    )
    expected = per_sequence_loss(stock, examples(rows, tokenizer), MARKERS).item()
    assert expected < 1e-3 and trainer.train().training_loss == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("precompute", [False, True])
def test_dpo_trainer_scores_by_the_rule_and_so_does_its_reference(model, stock, tokenizer, rows, precompute, tmp_path):
    good, bad = rows[1], rows[1] | {"completion": rows[0]["completion"]}
    data = Dataset.from_list([{"prompt": good["prompt"], "chosen": good["completion"], "rejected": bad["completion"]}])
    args = trl.DPOConfig(tmp_path, precompute_ref_log_probs=precompute, **QUIET)
    subclass = type("Weighted", (trl.DPOTrainer,), {})  # as users write them
    scores = subclass(model, args=args, train_dataset=data, eval_dataset=data, processing_class=tokenizer).evaluate()
    expected = [log_probability(stock, example) for example in examples([good, bad], tokenizer)]
    assert [scores["eval_logps/chosen"], scores["eval_logps/rejected"]] == pytest.approx(expected, abs=1e-3)
    assert [scores["eval_rewards/chosen"], scores["eval_rewards/rejected"]] == pytest.approx([0, 0], abs=1e-4)


def test_a_reference_model_without_the_markers_is_refused(model, stock, tokenizer, rows, tmp_path):
    del stock.config.pencil
    data = Dataset.from_list([{"prompt": rows[0]["prompt"], "chosen": " True", "rejected": " False"}])
    with pytest.raises(ValueError, match="reference model"):
        trl.DPOTrainer(model, stock, trl.DPOConfig(tmp_path, **QUIET), train_dataset=data, processing_class=tokenizer)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_trainers_that_would_score_only_survivors_are_refused(name, model, tokenizer, rows, tmp_path):
    args, data = getattr(trl, f"{name}Config")(tmp_path, **QUIET), Dataset.from_list(rows).remove_columns("completion")
    with pytest.raises(NotImplementedError, match=f"{name}Trainer"):
        getattr(trl, f"{name}Trainer")(
            model, lambda completions, **_: [0] * len(completions), args, data, processing_class=tokenizer
        )


def test_seq2seq_trainer_predicts_what_survives(model, tokenizer, rows, tmp_path):
    data = [{"input_ids": (ids := tokenizer.encode(row["prompt"])), "labels": ids} for row in rows]
    args = hf.Seq2SeqTrainingArguments(tmp_path, predict_with_generate=True, per_device_eval_batch_size=2, **QUIET)
    trainer = hf.Seq2SeqTrainer(model, args, hf.DataCollatorForSeq2Seq(tokenizer), processing_class=tokenizer)
    texts = [tokenizer.decode(ids[ids >= 0], skip_special_tokens=True) for ids in trainer.predict(data).predictions]
    assert texts == [row["prompt"].replace("<|endofprompt|>", survivors(row, tokenizer)) for row in rows]


@pytest.mark.parametrize("way", ["enabled", "trusted"])
def test_a_default_pipeline_call_finishes_its_thought(way, model, tokenizer, rows):
    source = {"model": model, "tokenizer": tokenizer} if way == "enabled" else {"model": str(bundled_model("sat"))}
    solve = hf.pipeline("text-generation", **source, trust_remote_code=way == "trusted")
    assert len(rows[-1]["completion"].split()) > 256
    state = torch.get_rng_state()
    answers = [solve(row["prompt"], return_full_text=False)[0]["generated_text"].strip() for row in rows]
    assert answers == [survivors(row, tokenizer) for row in rows]
    assert torch.equal(torch.get_rng_state(), state)  # It did not sample.


@pytest.mark.parametrize("batch_size", [1, 4])
def test_lm_evaluation_harness(batch_size, model, stock, tokenizer, rows):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    harness = HFLM(model, tokenizer=tokenizer, batch_size=batch_size, add_bos_token=True)
    # "scan" comes in every thought and in no answer.
    settings = {"until": ["scan"], "max_gen_toks": 1500}
    answers = harness.generate_until([Instance("generate_until", {}, (row["prompt"], settings), 0) for row in rows])
    assert [answer.strip() for answer in answers] == [survivors(row, tokenizer) for row in rows]
    scores = harness.loglikelihood(
        [Instance("loglikelihood", {}, (row["prompt"], row["completion"]), 0) for row in rows]
    )
    whole = [{name: ids[:-1] for name, ids in example.items()} for example in examples(rows, tokenizer)]
    assert [score for score, _ in scores] == pytest.approx([log_probability(stock, each) for each in whole], abs=1e-3)
    assert all(is_greedy for _, is_greedy in scores)


@pytest.mark.parametrize("collator", [hf.DataCollatorForSeq2Seq, PencilCollator])
def test_neftunes_noise_is_that_of_a_padded_batch(collator, model, tokenizer, rows, tmp_path):
    data, embedding, seen = tokenize_traces(rows[:1] * 8, tokenizer), model.get_input_embeddings(), []

    def measure(module, ids, output):
        seen.append((output - embedding.weight[ids[0]]).abs().max().item())

    # On the first pass, so that it comes after NEFTune's own hook.
    model.register_forward_pre_hook(lambda *_: embedding.register_forward_hook(measure) and None)
    args = hf.TrainingArguments(tmp_path, max_steps=1, neftune_noise_alpha=5, **QUIET)
    hf.Trainer(model, args, collator(tokenizer, model), data).train()
    assert seen == [pytest.approx(5 / (len(data[0]["input_ids"]) * embedding.embedding_dim) ** 0.5, rel=0.01)]


def test_perplexity_by_hand(model, stock, tokenizer, rows):
    ids = examples(rows, tokenizer)[-1]["input_ids"]
    torch.testing.assert_close(
        model(torch.tensor([ids])).logits[0], per_sequence_logits(stock, ids, MARKERS), atol=1e-3, rtol=0
    )
