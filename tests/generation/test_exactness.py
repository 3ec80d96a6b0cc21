"""Generation equals an uncached loop over the reduced context."""

import copy
from functools import cache
from random import Random

import pytest
import torch
from generation.naive import (
    CALL,
    RETURN,
    SEP,
    assert_logits_are_fresh,
    naive_trace,
    pencil_model,
    random_trace,
    run,
    stock_model,
)
from tiny import END, FAMILIES, MARKERS

from pencil_hf.core.rule import replay
from pencil_hf.runners.cpu.runner import CpuRunner
from pencil_hf.runners.padded import PaddedRunner

PROMPTS = [[4], [4, 5, CALL, 5, SEP, 4], [CALL, SEP], [5, 4] * 20 + [CALL, 4, SEP], [5, CALL, SEP, RETURN, 4]]
CASES = {
    (4, 5): [CALL, 6, 7, SEP, 8, 9, RETURN, 4, END],
    (4, 6): [CALL, SEP, 8, RETURN, 5, END],  # empty T
    (4, 7): [CALL, 6, SEP, RETURN, CALL, SEP, RETURN, 5, END],  # empty A, then empty T and A
    (CALL, 6, 7): [8, SEP, 9, 10, RETURN, 5, END],  # empty C, and the [CALL] in the prompt
    (4, 5, 6, 7, 8, 9, CALL, 6, SEP, 7): [RETURN, 5, END],  # the [SEP] too
    (5,): [CALL, 6, SEP, CALL, 7, RETURN, 8, SEP, CALL, 9, RETURN, SEP, 4, RETURN, END],  # tail calls
    (6,): [CALL, 5, SEP, CALL, 6, SEP, *[7] * 40, RETURN, RETURN, END],  # a long answer, returned twice
}


@cache
def greedy_case(family):
    """A model that writes the markers often, having few other tokens, and what the naive loop makes of PROMPTS."""
    for seed in range(20):
        model = pencil_model(family, seed=seed, vocab_size=6, eos_token_id=None, tie_word_embeddings=False)
        traces = [naive_trace(model, prompt, 30, ends=()) for prompt in PROMPTS]
        if sum(trace.count(RETURN) for trace in traces) >= 4:
            return model, traces
    raise AssertionError("No seed gives a model that reduces.")


@pytest.mark.parametrize("drafts", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_equal_the_naive_loop(family, drafts):
    model, traces = greedy_case(family)
    # A processor of the caller's may keep state, so loops go on to the budget.
    settings = {"max_new_tokens": 30, "pencil_drafts": drafts, "logits_processor": [lambda ids, scores: scores]}
    together = run(model, PROMPTS, **settings)
    assert together.traces == traces
    assert [run(model, [prompt], **settings).traces[0] for prompt in PROMPTS] == traces
    replays = [replay(prompt, trace, MARKERS) for prompt, trace in zip(PROMPTS, traces, strict=True)]
    assert together.reductions == [each.reductions for each in replays]
    assert together.peak_context == [each.peak_context for each in replays]
    assert together.generated_tokens == list(map(len, traces))
    plain = run(model, PROMPTS, max_new_tokens=30, pencil_drafts=drafts)
    for trace, reason, expected in zip(plain.traces, plain.stop_reasons, traces, strict=True):
        assert trace == (expected[: len(trace)] if reason == "loop" else expected)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_shape_of_reduction_leaves_the_logits_of_a_fresh_pass(family, attention, passes):
    scripts = CASES | {(7, 8): random_trace(Random(0), 80)}
    # Eager attention takes its softmax in float32.
    assert_logits_are_fresh(pencil_model(family, attention=attention), scripts, 1e-9 if attention == "sdpa" else 1e-4)
    assert sum(sum(drafted) for _, _, drafted in passes) > 20


@pytest.mark.parametrize("family", FAMILIES)
def test_every_runner_leaves_the_logits_of_a_fresh_pass(family, runner, passes):
    assert_logits_are_fresh(pencil_model(family, dtype=torch.float32), CASES | long_scripts(), 1e-3, every=2)
    assert type(passes[0][0]) is (PaddedRunner if runner == "padded" else CpuRunner)
    assert runner == "padded" or bool(passes[0][0].workspace) == (runner == "compiled")


def test_rows_that_wait_in_the_queue_come_back_in_order(runner, passes):
    rng = Random(1)
    scripts = {(4 + row // 10, 4 + row % 10): random_trace(rng, rng.randint(0, 20)) for row in range(70)}
    assert_logits_are_fresh(pencil_model(dtype=torch.float32), scripts, 1e-3, every=3)
    assert max(len(unread) for _, unread, _ in passes) < len(scripts)


def test_long_prompts_are_read_in_pieces(runner, passes, monkeypatch):
    for cls in (PaddedRunner, CpuRunner):
        monkeypatch.setattr(cls, "max_prefill_tokens", 50)
    rng = Random(2)
    scripts = {tuple(rng.choices(range(4, 16), k=length)): random_trace(rng, 10) for length in (150, 3, 129)}
    assert_logits_are_fresh(pencil_model("gemma3", dtype=torch.float32), scripts, 1e-3)
    assert max(max(unread) for _, unread, _ in passes) == 50


def test_only_the_answer_is_read_again_and_finished_rows_cost_nothing(passes):
    scripts = {(4, 5): CASES[4, 5], (6,): [END]}
    assert_logits_are_fresh(pencil_model(), scripts, 1e-9, pencil_drafts=False)
    assert [unread for _, unread, _ in passes] == [[2, 1], *[[1]] * 6, [2], [1]]


def test_a_window_that_the_architecture_ignores_is_ignored(runner):
    assert_logits_are_fresh(pencil_model("llama", dtype=torch.float32, sliding_window=2), CASES, 1e-3)


def long_scripts():
    rng = Random(3)
    return {tuple(rng.choices(range(4, 16), k=length)): random_trace(rng, 120) for length in (60, 3, 130)}


COMPILED = [
    *((name, {}) for name in ("qwen3", "gemma", "phi", "phi3", "olmo2", "granite", "smollm3", "starcoder2", "cohere")),
    ("gpt_neox", {"hidden_act": "relu", "use_parallel_residual": False, "rotary_pct": 0.5}),
    ("opt", {"ffn_dim": 72, "word_embed_proj_dim": 64}),
    ("mistral", {"sliding_window": 70, "head_dim": 24}),
    ("gpt2", {"activation_function": "relu", "vocab_size": 27, "n_inner": 90}),
    ("gpt2", {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", {"activation_function": "gelu_pytorch_tanh", "scale_attn_weights": False}),
]


@pytest.mark.parametrize(("model_type", "settings"), COMPILED)
def test_compiled_programs_give_the_stock_logits(model_type, settings, passes):
    assert_logits_are_fresh(stock_model(model_type, **settings), long_scripts(), 1e-4, every=7)
    assert passes[0][0].workspace


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("model_type", ["gpt2", "mistral"])
def test_threads_drafts_and_neighbours_do_not_change_a_bit(model_type, threads, monkeypatch):
    model, scripts = stock_model(model_type), long_scripts()
    first = dict([next(iter(scripts.items()))])
    alone = assert_logits_are_fresh(model, first, 1e-4, every=50, pencil_drafts=False)
    monkeypatch.setattr("pencil_hf.runners.cpu.interpreter.WORK_PER_THREAD", 1)
    monkeypatch.setattr("pencil_hf.runners.cpu.interpreter.thread_limit", lambda: threads)
    together = assert_logits_are_fresh(model, scripts, 1e-4, every=50)
    assert torch.equal(torch.stack(together.logits)[: len(alone.logits), :1], torch.stack(alone.logits))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["gpt2", "mistral"])
def test_half_precision_is_as_close_as_its_rounding_allows(model_type, dtype, runner):
    reference = stock_model(model_type, dtype).float()
    assert_logits_are_fresh(stock_model(model_type, dtype), long_scripts(), 0.08, reference, every=7)


def test_bfloat16_keeps_apart_large_attention_scores_that_lie_close(runner):
    """One channel of each head adds 2,500 to every score, which a softmax ignores but bfloat16 does not."""
    model = stock_model("gpt2", torch.bfloat16)
    projection = model.transformer.h[0].attn.c_attn
    projection.weight.data[:, :128:16], projection.bias.data[:128:16] = 0, 100
    assert_logits_are_fresh(model, long_scripts(), 0.08, copy.deepcopy(model).float(), every=7)


@pytest.mark.parametrize(
    ("model_type", "settings", "is_packed"),
    [
        ("xglm", {"ffn_dim": 72}, False),  # its own attention code
        ("gemma2", {"attn_implementation": "eager"}, False),  # capped scores
        ("jetmoe", {"kv_channels": 16}, True),  # groups its heads in another order
        ("mixtral", {}, True),  # experts, which no program has
    ],
)
def test_other_models_run_their_own_forward(model_type, settings, is_packed, passes):
    assert_logits_are_fresh(stock_model(model_type, **settings), CASES, 1e-4)
    assert getattr(passes[0][0], "is_packed", False) == is_packed and not getattr(passes[0][0], "workspace", None)
