"""Generation equals an uncached loop over the reduced context."""

import copy
from functools import cache
from random import Random

import pytest
import torch
import transformers as hf
from generation.naive import (
    CALL,
    RETURN,
    SEP,
    assert_logits_are_fresh,
    naive_trace,
    pencil_model,
    random_trace,
    run,
)
from tiny import END, FAMILIES, MARKERS

from pencil_hf.core import flat, padded, twin
from pencil_hf.core.mixin import attach_generate
from pencil_hf.core.rule import replay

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
def test_greedy_tokens_equal_the_naive_loop(family, drafts, layout):
    model, traces = greedy_case(family)
    settings = {"max_new_tokens": 30, "pencil_drafts": drafts}
    together = run(model, PROMPTS, **settings)
    assert together.traces == traces
    assert [run(model, [prompt], **settings).traces[0] for prompt in PROMPTS] == traces
    replays = [replay(prompt, trace, MARKERS) for prompt, trace in zip(PROMPTS, traces, strict=True)]
    assert together.reductions == [each.reductions for each in replays]
    assert together.peak_context == [each.peak_context for each in replays]
    assert together.generated_tokens == list(map(len, traces))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_shape_of_reduction_leaves_the_logits_of_a_fresh_pass(family, attention, layout, passes):
    scripts = CASES | {(7, 8): random_trace(Random(0), 80)}
    # Eager attention takes its softmax in float32.
    assert_logits_are_fresh(pencil_model(family, attention=attention), scripts, 1e-9 if attention == "sdpa" else 1e-4)
    assert sum(sum(drafted) for _, _, drafted in passes) > 40


def test_rows_that_wait_in_the_queue_come_back_in_order(layout, passes):
    rng = Random(1)
    scripts = {(4 + row // 10, 4 + row % 10): random_trace(rng, rng.randint(0, 20)) for row in range(70)}
    assert_logits_are_fresh(pencil_model(), scripts, 1e-9, every=3)
    assert max(len(unread) for _, unread, _ in passes) < len(scripts)


def test_long_prompts_are_read_in_pieces(layout, monkeypatch):
    monkeypatch.setattr(flat, "PASS_TOKENS", 50)
    monkeypatch.setattr(padded, "LONGEST_READ", 50)
    rng = Random(2)
    scripts = {tuple(rng.choices(range(4, 16), k=length)): random_trace(rng, 10) for length in (150, 3, 129)}
    assert_logits_are_fresh(pencil_model("gemma3"), scripts, 1e-9)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_equally_long_prompts_are_read_together_into_a_large_cache(family, monkeypatch):
    monkeypatch.setattr("pencil_hf.core.cache.LARGE_BUFFER", 0)
    rng = Random(4)
    scripts = {tuple(rng.choices(range(4, 16), k=length)): random_trace(rng, 20) for length in (9, 9, 9, 64, 70, 70)}
    assert_logits_are_fresh(pencil_model(family), scripts, 1e-9)


def test_only_the_answer_is_read_again_and_finished_rows_cost_nothing(layout, passes):
    scripts = {(4, 5): CASES[4, 5], (6,): [END]}
    assert_logits_are_fresh(pencil_model(), scripts, 1e-9, pencil_drafts=False)
    assert [unread for _, unread, _ in passes] == [[2, 1], *[[1]] * 6, [2], [1]]


def test_a_window_that_the_architecture_ignores_is_ignored(layout):
    assert_logits_are_fresh(pencil_model("llama", sliding_window=2), CASES, 1e-9)


def stock_model(model_type, dtype, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": 16, "bos_token_id": END, "eos_token_id": END, "pad_token_id": None}
    config = hf.AutoConfig.for_model(model_type)
    optional = {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 7}
    optional = {name: value for name, value in optional.items() if hasattr(config, name)}
    config = hf.AutoConfig.for_model(model_type, **sizes | tokens | optional | {"initializer_range": 0.1} | settings)
    config.pencil = MARKERS.to_config()
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config).to(dtype).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Biases and norms start as zeros and ones, which would hide their misuse.
            parameter.data += 0.1 * torch.randn_like(parameter)
    attach_generate(model)
    return model


def long_scripts():
    rng = Random(3)
    return {tuple(rng.choices(range(4, 16), k=length)): random_trace(rng, 120) for length in (60, 3, 130)}


@pytest.mark.parametrize("model_type", flat.FAMILIES)
def test_packed_weights_and_the_tape_give_the_stock_logits(model_type, passes, monkeypatch):
    monkeypatch.setattr(twin, "SMALL_PRODUCT", 1 << 16)  # so that these small layers go both ways
    assert_logits_are_fresh(stock_model(model_type, torch.float32), long_scripts(), 1e-4, every=7)
    assert passes[0][0].forward.play


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_function": "relu"},
        {"activation_function": "gelu"},
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_weights": False},
    ],
)
def test_gpt2s_settings_give_the_stock_logits(settings, monkeypatch):
    monkeypatch.setattr(twin, "SMALL_PRODUCT", 1 << 16)
    model = stock_model("gpt2", torch.float32, **settings)
    assert_logits_are_fresh(model, long_scripts(), 1e-4, every=7)


@pytest.mark.parametrize("short_context", [0, 140, 1024])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["gpt2", "mistral"])
def test_half_precision_is_as_close_as_its_rounding_allows(model_type, dtype, short_context, passes, monkeypatch):
    monkeypatch.setattr("pencil_hf.core.attention.SHORT_CONTEXT", short_context)
    reference = stock_model(model_type, dtype).float()
    assert_logits_are_fresh(stock_model(model_type, dtype), long_scripts(), 0.08, reference, every=7)
    keys, _ = passes[0][0].cache.layers[0].buffers
    assert keys.dtype == (torch.float32 if short_context == 1024 else dtype)


def test_bfloat16_keeps_apart_large_attention_scores_that_lie_close(monkeypatch):
    """One channel of each head adds 2,500 to every score, which a softmax ignores but bfloat16 does not."""
    monkeypatch.setattr("pencil_hf.core.attention.SHORT_CONTEXT", 0)
    model = stock_model("gpt2", torch.bfloat16)
    projection = model.transformer.h[0].attn.c_attn
    projection.weight.data[:, :128:16], projection.bias.data[:128:16] = 0, 100
    assert_logits_are_fresh(model, long_scripts(), 0.08, copy.deepcopy(model).float(), every=7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("drafts", [True, False])
def test_a_late_prompt_longer_than_a_pass_is_read_on_packed_weights(dtype, drafts, monkeypatch):
    monkeypatch.setattr(flat, "PASS_TOKENS", 50)
    monkeypatch.setattr(flat.FlatPasses, "max_rows", 2)
    monkeypatch.setattr("pencil_hf.core.attention.SHORT_CONTEXT", 100)
    model, tolerance = stock_model("mistral", dtype), 0.08 if dtype == torch.bfloat16 else 1e-4
    assert_logits_are_fresh(model, long_scripts(), tolerance, copy.deepcopy(model).float(), 7, pencil_drafts=drafts)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gptj", {"rotary_dim": 8}),  # its own attention code
        ("gemma2", {"attn_implementation": "eager"}),  # capped scores
        ("opt", {"ffn_dim": 72, "word_embed_proj_dim": 64}),
    ],
)
def test_other_models_take_the_standard_contract(model_type, settings, passes):
    assert_logits_are_fresh(stock_model(model_type, torch.float32, **settings), CASES, 1e-4)
    assert isinstance(passes[0][0], padded.PaddedPasses)
