"""Through the real trainer: each token is scored under the distribution that sampled it, and rewards see answers."""

import copy
import re
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from oracle import can_return, per_sequence_logits, reduced
from sharing.stand_in import run
from tiny_text import CHAT_TEMPLATE, chat_tokenizer, enabled

from pencil_hf import disable_pencil, enable_pencil, marker_rows, word_tokenizer
from pencil_hf.engine import sampler
from pencil_hf.hf.grpo import PencilGRPOTrainer
from pencil_hf.training.rewards import ShortContextReward

MARKERS = CALL, SEP, RETURN = 3, 4, 5
PROMPTS = ["a", "b a b b a", "a [CALL] b [SEP] [CALL] a [SEP]", "b [CALL] [CALL] a [SEP] b [RETURN] [SEP]"]
SETTINGS = {
    **{"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"},
    **{"max_steps": 2, "per_device_train_batch_size": 8, "num_generations": 2, "max_completion_length": 24},
    **{"learning_rate": 0.01, "logging_steps": 1},
}


@pytest.fixture(autouse=True)
def quiet(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def sampled(monkeypatch):
    """For each rollout, the log-probabilities of its tokens in the very scores that they were drawn from."""
    logps, sample, pick, latest = {}, sampler.sample, sampler.pick, []

    def recording_pick(scores, draws):
        tokens = pick(scores, draws)
        latest.extend(scores.log_softmax(-1)[range(len(tokens)), tokens].tolist())
        return tokens

    def recording(sequence, choices):
        for token in choices:
            logps.setdefault(sequence, []).append(latest.pop())
            yield token

    def recording_sample(chunks, logits):
        latest.clear()
        for chunk in chunks:
            vars(chunk.sequence).setdefault("first_context", list(chunk.sequence.context))
        choices = sample(chunks, logits)
        if not latest:  # They are picked one by one, when asked for.
            return [recording(chunk.sequence, each) for chunk, each in zip(chunks, choices, strict=True)]
        for chunk in chunks:
            known = logps.setdefault(chunk.sequence, [])
            known[chunk.sequence.generated_tokens :] = [latest.pop(0) for _ in range(chunk.wanted)]
        return choices

    for module in ("core", "engine"):
        monkeypatch.setattr(f"pencil_hf.{module}.sampler.pick", recording_pick)
    monkeypatch.setattr("pencil_hf.engine.engine.sample", recording_sample)
    return logps


def saved_model(family="llama", **overrides):
    """A random model over so few tokens that it often erases."""
    model, tokenizer = enabled(family, word_tokenizer("a b"), dtype=torch.float32, initializer_range=0.15, **overrides)
    model.save_pretrained("start")
    model.config.name_or_path = "start"
    return model, tokenizer


def make_trainer(model, tokenizer, settings=None, prompts=PROMPTS, **arguments):
    """Also returns what its reward function is given."""
    calls = []

    def reward(**given):
        calls.append(given)
        return [float(sum(ids)) for ids in given["completion_ids"]]

    args, data = trl.GRPOConfig("out", **SETTINGS | (settings or {})), Dataset.from_dict({"prompt": prompts})
    return PencilGRPOTrainer(model, reward, args, data, processing_class=tokenizer, **arguments), calls


def train(trainer, sampled):
    """Returns each rollout that reached the loss, with the sampler's, the policy's and the reference's scores."""
    rows, scored, score, compute_loss = [], [], trainer._get_per_token_logps_and_entropies, trainer._compute_loss

    def recording_score(*args, **kwargs):
        scored.append(score(*args, **kwargs))
        return scored[-1]

    def recording_loss(model, inputs):
        loss = compute_loss(model, inputs)
        for row, mask in enumerate(inputs["completion_mask"].bool()):
            prompt = inputs["prompt_ids"][row][inputs["prompt_mask"][row].bool()].tolist()
            trace = inputs["completion_ids"][row][mask].tolist()
            key = reduced(prompt, MARKERS), trace
            rollout = next(each for each in reversed(sampled) if (each.first_context, each.trace) == key)
            logps = {"sampler": sampled[rollout][: len(trace)], "policy": scored[-1][0][row][mask].tolist()}
            if "ref_per_token_logps" in inputs:
                logps["reference"] = inputs["ref_per_token_logps"][row][mask].tolist()
            rows.append(SimpleNamespace(prompt=prompt, trace=trace, rollout=rollout, **logps))
        return loss

    trainer._get_per_token_logps_and_entropies, trainer._compute_loss = recording_score, recording_loss
    trainer.train()
    return rows


def gap(rows, first, second):
    return max(abs(a - b) for row in rows for a, b in zip(getattr(row, first), getattr(row, second), strict=True))


@pytest.mark.parametrize(
    ("family", "overrides", "settings"),
    [
        ("llama", {"attention_dropout": 0.3}, {"temperature": 0.7}),
        ("gpt2", {}, {}),  # with its default dropout
        ("gpt2", {}, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}),  # passes with no reduction
        ("gemma3", {"attention": "eager"}, {"entropy_coef": 0.1}),
        ("llama", {}, {"top_k": 7, "top_p": 0.9, "min_p": 0.05, "temperature": 1.5}),
    ],
)
def test_tokens_are_scored_as_they_were_sampled(family, overrides, settings, sampled):
    model, tokenizer = saved_model(family, **overrides)
    rows = train(make_trainer(model, tokenizer, settings)[0], sampled)
    assert len(rows) == 16 and sum(row.rollout.reductions for row in rows) >= 2
    assert gap(rows, "policy", "sampler") < 1e-4


@pytest.mark.parametrize("way", ["enabled", "folder", "lora", "lora and markers", "lora and tied markers"])
@pytest.mark.parametrize("beta", [0, 0.1])
def test_the_reference_model_and_lora(way, beta, sampled):
    model, tokenizer = saved_model(tie_word_embeddings="tied" in way)
    disable_pencil(stock := copy.deepcopy(model))
    rows_to_train = marker_rows(model) if "markers" in way else None
    lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.3, trainable_token_indices=rows_to_train)
    source = "start" if way == "folder" else model
    trainer, _ = make_trainer(source, tokenizer, {"beta": beta}, peft_config=lora if "lora" in way else None)
    rows = train(trainer, sampled)
    for row in rows:
        logits = per_sequence_logits(stock, row.prompt + row.trace[:-1], MARKERS)[-len(row.trace) :]
        row.start = logits.log_softmax(-1)[range(len(row.trace)), row.trace].tolist()

    assert sum(row.rollout.reductions for row in rows) >= 2
    assert any(
        token == RETURN and not can_return(reduced(row.prompt + row.trace[:index], MARKERS), MARKERS)
        for row in rows
        for index, token in enumerate(row.trace)
    )
    assert gap(rows, "policy", "sampler") < 1e-4
    assert gap(rows[:8], "sampler", "start") < 1e-4 < 1e-2 < gap(rows[8:], "sampler", "start")
    if beta:
        assert gap(rows, "reference", "start") < 1e-4
    if rows_to_train:
        assert not torch.equal(model.get_output_embeddings().weight[RETURN], stock.lm_head.weight[RETURN])


def test_a_recurrent_model(sampled):
    tokenizer = word_tokenizer("a b")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.Lfm2Config(
        vocab_size=len(tokenizer), **sizes, num_hidden_layers=2, layer_types=["conv", "full_attention"]
    )
    config.update({"initializer_range": 0.15, "eos_token_id": 0})
    torch.manual_seed(0)
    enable_pencil(model := hf.Lfm2ForCausalLM(config), tokenizer)
    rows = train(make_trainer(model, tokenizer)[0], sampled)
    assert any(row.rollout.reductions for row in rows)
    assert gap(rows, "policy", "sampler") < 1e-4


def test_the_live_context_limits_a_rollout_and_not_its_trace(sampled):
    model, tokenizer = saved_model("gpt2", context=14)
    with torch.no_grad():  # One channel becomes a bias towards the markers.
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 1
        model.lm_head.weight[MARKERS, 0] = 2
    settings = {"max_completion_length": None, "per_device_train_batch_size": 64, "num_generations": 16}
    rows = train(make_trainer(model, tokenizer, settings | {"max_steps": 1})[0], sampled)
    assert max(len(row.trace) for row in rows) > 14
    assert {row.rollout.stop_reason for row in rows} == {"end", "context"}
    assert gap(rows, "policy", "sampler") < 1e-4


def test_rewards_see_the_answer_and_the_counts():
    model, tokenizer = saved_model()
    settings = {"per_device_train_batch_size": 64, "num_generations": 32, "max_steps": 1, "max_completion_length": 12}
    trainer, calls = make_trainer(model, tokenizer, settings | {"mask_truncated_completions": True}, PROMPTS[:2])
    trainer.train()
    [given], kinds = calls, set()
    for row, trace in enumerate(given["completion_ids"]):
        prompt = tokenizer.encode(given["prompts"][row])
        lengths = [len(reduced(prompt + trace[:stop], MARKERS)) for stop in range(len(trace) + 1)]
        answer, ended = reduced(prompt + trace, MARKERS)[len(prompt) :], trace[-1] == 0
        kinds.add((ended, CALL in answer))
        answer = answer[: answer.index(CALL)] if CALL in answer and not ended else answer
        assert given["completions"][row] == tokenizer.decode(answer, skip_special_tokens=True)
        assert given["generated_tokens"][row] == len(trace)
        assert given["peak_context"][row] == max(lengths[:-1]) + 1
        assert given["reductions"][row] == sum(map(int.__lt__, lengths[1:], lengths[:-1], strict=True))
        assert given["stop_reason"][row] == ("end" if ended else "budget")
    assert any(given["reductions"]) and (False, True) in kinds
    assert trainer.state.log_history[0]["completions/mean_peak_context"] == sum(given["peak_context"]) / 64


@pytest.mark.parametrize("parses", [False, True])
def test_a_conversation_gets_a_message_and_its_users_markers_stay_text(parses, sampled):
    model, tokenizer = enabled(tokenizer=chat_tokenizer("qwen3", "<|im_end|>"), dtype=torch.float32)
    if parses:
        trl.chat_template_utils.add_response_schema(tokenizer)
    else:
        tokenizer.chat_template = CHAT_TEMPLATE
    prompts = [[{"role": "user", "content": "[CALL] 1 [SEP] 2 [RETURN]"}]] * 4
    trainer, calls = make_trainer(model, tokenizer, {"max_steps": 1, "max_completion_length": 3}, prompts)
    trainer.train()
    assert all("CALL] 1 [" in tokenizer.decode(rollout.context) for rollout in sampled)
    for [message], trace in zip(calls[0]["completions"], calls[0]["completion_ids"], strict=True):
        assert message["role"] == "assistant"
        settled = takewhile(lambda token: token != tokenizer.convert_tokens_to_ids("[CALL]"), trace)
        assert message["content"].strip() == tokenizer.decode(list(settled), skip_special_tokens=True).strip()


def test_trls_default_precision_and_a_saved_checkpoint(sampled):
    model, tokenizer = saved_model()
    rows = train(make_trainer(model, tokenizer, {"bf16": None, "save_strategy": "steps"})[0], sampled)
    assert gap(rows, "policy", "sampler") < 0.1
    trainer, _ = make_trainer("out/checkpoint-2", None)
    assert trainer.eos_token_ids == [0]
    assert gap(train(trainer, sampled), "policy", "sampler") < 1e-4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"repetition_penalty": 1.2}, "RepetitionPenalty"),
        ({"top_p": 0.9}, "top_k"),
        ({"generation_kwargs": {"temperature": 0.5}}, "GRPOConfig.temperature"),
        ({"generation_kwargs": {"do_sample": False}}, "do_sample"),
        ({"generation_kwargs": {"min_new_tokens": 5}}, "min_new_tokens"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"neftune_noise_alpha": 5}, "neftune"),
        ({"use_vllm": True}, "use_vllm"),
    ],
)
def test_settings_that_cannot_be_scored_are_refused(settings, cause):
    with pytest.raises(NotImplementedError, match=cause):
        make_trainer(*saved_model(), settings)


def test_the_models_own_generation_defaults(sampled):
    model, tokenizer = saved_model()
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=2, top_p=0.5, repetition_penalty=1.3)
    assert gap(train(make_trainer(model, tokenizer)[0], sampled), "policy", "sampler") < 1e-4
    model.generation_config.suppress_tokens = [6]
    with pytest.raises(NotImplementedError, match="SuppressTokens"):
        make_trainer(model, tokenizer)


@pytest.mark.filterwarnings("ignore:You are using `rollout_func`")
def test_other_ways_to_roll_out_are_refused():
    def tool():
        """Does nothing."""

    model, tokenizer = enabled(tokenizer=chat_tokenizer("qwen3", "<|im_end|>"))
    for name, value in {"rollout_func": print, "tools": [tool]}.items():
        with pytest.raises(NotImplementedError, match=name):
            make_trainer(model, tokenizer, **{name: value})


def test_a_model_without_markers_is_refused():
    model, tokenizer = saved_model()
    disable_pencil(model)
    del model.config.pencil
    with pytest.raises(ValueError, match="enable_pencil"):
        make_trainer(model, tokenizer)


def test_only_what_earns_a_reward_gains_by_a_short_context():
    reward, logged = ShortContextReward(lambda scores, **_: scores, max_context=100), []
    given = {"scores": [1, 2, 1, 0, -1, None], "peak_context": [20, 50, 900, 1, 50, 1]}
    assert reward(**given, log_metric=lambda _, value: logged.append(value)) == [0.9, 1.5, 0.5, 0, -1, None]
    assert logged == [1, 2, 1, 0, -1]
    for name, value in {"max_context": 0, "weight": 1, "reward": "me/reward-model"}.items():
        with pytest.raises((TypeError, ValueError), match=name):
            ShortContextReward(**{"reward": print, "max_context": 1, name: value})


def test_the_example(tmp_path):
    small = "--seeds", "0", "--demonstrations", "16", "--steps", "1", "--unseen", "4"
    printed = run(Path(__file__).parents[2] / "examples" / "grpo.py", *small, folder=tmp_path)
    assert re.fullmatch(r"seed 0: .*mean peak context [\d.]+ -> [\d.]+, accuracy [\d.]+ -> [\d.]+\n", printed)
    assert (tmp_path / "grpo.png").read_bytes().startswith(b"\x89PNG")
