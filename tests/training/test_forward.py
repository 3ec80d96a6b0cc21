"""An enabled model is a causal LM over unreduced sequences."""

import copy
import subprocess
import sys
from random import Random

import peft
import pytest
import torch
from generation.naive import CALL, RETURN, SEP, assert_logits_are_fresh, batch, pencil_model, random_trace, stock_model
from oracle import all_logits, gradient, reduced
from tiny import END, FAMILIES, MARKERS, tiny_model
from transformers import DataCollatorWithFlattening, DynamicCache

from benchmarks.architectures import check
from pencil_hf import disable_pencil
from pencil_hf.core.attach import attach

ROWS = [
    [4, 5, *random_trace(Random(0), 60)],
    [CALL, 7, 8, SEP, CALL, 9, RETURN, SEP, 5, RETURN],  # empty C, a tail call, and a [RETURN] at the very end
    [4, CALL, 6, SEP],
    [RETURN, 4, SEP, CALL, RETURN, 5, SEP, RETURN, CALL, SEP, RETURN, 6],  # unmatched ones, and empty answers
    [9],
]


def assert_equals_oracle(model, stock, rows, side="left", tolerance=1e-9):
    inputs = batch(rows, side)
    logits = model(**inputs).logits
    assert logits.shape[:2] == inputs["input_ids"].shape
    found, expected = (
        logits[inputs["attention_mask"].bool()],
        torch.cat([all_logits(stock, row, MARKERS) for row in rows]),
    )
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    weights = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0)) / len(expected)
    gradients = gradient(model, (found * weights).sum()), gradient(stock, (expected * weights).sum())
    torch.testing.assert_close(*gradients, atol=max(tolerance, 1e-5), rtol=max(tolerance, 1e-5))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("route", ["sdpa", "eager", "saved"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_pass_equals_one_pass_for_each_reduced_context(family, route, side):
    attention = "eager" if route == "eager" else "sdpa"
    model = pencil_model(family, attention=attention)
    if route == "saved":
        attach(model)
    # Eager attention takes its softmax in float32.
    assert_equals_oracle(model, tiny_model(family, attention=attention), ROWS, side, 1e-4 if route == "eager" else 1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_input_with_nothing_to_reduce_or_with_a_cache_goes_the_stock_way(family):
    model, stock, plain = pencil_model(family), tiny_model(family), batch([[4, RETURN, CALL, 5, SEP], [6, 7]])
    output = model(**plain)
    assert torch.equal(output.logits, stock(**plain).logits) and list(output) == list(stock(**plain))
    ids = torch.tensor(ROWS[:1])
    assert torch.equal(*(each(ids, past_key_values=DynamicCache()).logits for each in (model, stock)))


def test_every_output_has_the_inputs_shape_and_the_loss_is_the_usual_one():
    model, stock, row = pencil_model("llama"), tiny_model("llama"), ROWS[0]
    ids = torch.tensor([row])
    loss, logits, states = model(ids, labels=ids, output_hidden_states=True, return_dict=False)
    expected = all_logits(stock, row, MARKERS)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(expected[:-1], ids[0, 1:]).float())
    last = stock(torch.tensor([reduced(row, MARKERS)]), output_hidden_states=True).hidden_states
    torch.testing.assert_close([each[0, -1] for each in states], [each[0, -1] for each in last])
    torch.testing.assert_close(model(ids, logits_to_keep=3).logits[0], expected[-3:])


def test_sequences_laid_end_to_end_and_positions_that_start_late():
    model, stock = pencil_model(), tiny_model("gpt2")
    flat = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(
        [{"input_ids": row} for row in ROWS]
    )
    torch.testing.assert_close(model(**flat).logits[0], torch.cat([all_logits(stock, row, MARKERS) for row in ROWS]))
    ids, context = torch.tensor([ROWS[1]]), torch.tensor([reduced(ROWS[1], MARKERS)])
    found, expected = (
        each(x, position_ids=torch.arange(x.shape[1])[None] + 20).logits[0, -1]
        for each, x in ((model, ids), (stock, context))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_gives_the_same_gradient(reentrant):
    model, ids = pencil_model("gemma3").train(), torch.tensor(ROWS[:1])
    expected = gradient(model, model(ids, labels=ids).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(ids, labels=ids).loss.backward()
    torch.testing.assert_close(torch.cat([each.grad.flatten() for each in model.parameters()]), expected)


def test_prompt_tuning_follows_the_rule_and_prefix_tuning_is_refused():
    settings, ids = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}, torch.tensor(ROWS[:1])
    tuned = peft.get_peft_model(pencil_model("llama"), peft.PromptTuningConfig(**settings)).double()
    context = torch.tensor([reduced(ROWS[0], MARKERS)])
    embeddings = tuned.get_input_embeddings()(ids) * (1 + 1e-6)
    torch.testing.assert_close(tuned(inputs_embeds=embeddings).logits, tuned(ids).logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(tuned(ids).logits[0, -1], tuned(context).logits[0, -1])
    with pytest.raises(NotImplementedError, match="prefix tuning"):
        peft.get_peft_model(pencil_model("llama"), peft.PrefixTuningConfig(**settings)).train()(ids)


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ([CALL, SEP, RETURN, 4], {}, "no token to predict from"),
        ([4] * 300 + [CALL, SEP, RETURN], {}, "reaches 302 tokens"),
        (ROWS[1], {"output_attentions": True}, "output_attentions"),
        (ROWS[1], {"attention_mask": torch.zeros(1, 1, 10, 10)}, "not 2D"),
        (ROWS[1], {"pixel_values": torch.zeros(1)}, "pixel_values"),
    ],
)
def test_what_cannot_be_exact_is_refused(row, settings, cause):
    with pytest.raises((ValueError, NotImplementedError), match=cause):
        pencil_model("llama")(torch.tensor([row]), **settings)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_cache_asked_of_a_pass_with_reductions_cannot_be_continued():
    model = pencil_model("llama")
    output = model(torch.tensor([ROWS[1]]), use_cache=True)
    with pytest.raises(ValueError, match="leaves no cache"):
        model(torch.tensor([[4]]), past_key_values=output.past_key_values)


def test_a_pickled_model_follows_the_rule_in_a_new_process(tmp_path):
    model, ids = pencil_model(dtype=torch.float32), torch.tensor(ROWS[:1])
    torch.save(
        (model, ids, model(ids).logits, model.generate(ids, max_new_tokens=9, return_dict_in_generate=True).contexts),
        tmp_path / "all.pt",
    )
    script = """
import sys, torch
model, ids, logits, contexts = torch.load(sys.argv[1], weights_only=False)
for _ in range(3):
    model.transformer.register_forward_pre_hook(lambda *args: None)  # Their ids must not be those of ours.
torch.testing.assert_close(model(ids).logits, logits)
assert model.generate(ids, max_new_tokens=9, return_dict_in_generate=True).contexts == contexts
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "all.pt"], check=True)


HYBRID = ["qwen3_5_text", "qwen3_next", "lfm2", "bamba", "jamba", "mamba", "rwkv"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model_type", [*HYBRID, "llama4_text", "gpt_oss", "bloom", "mpt", "opt", "roberta", "deepseek_v3"]
)
def test_other_architectures_generate_and_train_as_the_oracle_does(model_type):
    verdict, details = check(model_type)
    assert verdict == "equal", details


LONG_ROPE = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 12}


@pytest.mark.parametrize(
    ("rope", "positions"), [({"rope_type": "longrope", **LONG_ROPE}, 48), ({"rope_type": "dynamic"}, 12)]
)
def test_rope_that_changes_with_the_length(rope, positions):
    settings = {"rope_parameters": {"rope_theta": 1e4, "factor": 4.0, **rope}, "max_position_embeddings": positions}
    model, stock = stock_model("llama", **settings), stock_model("llama", **settings)
    disable_pencil(stock)
    # Dynamic RoPE remembers its longest pass, so the oracle gets a new one for each.
    rotary = copy.deepcopy(stock.model.rotary_emb)
    stock.register_forward_pre_hook(lambda *_: setattr(stock.model, "rotary_emb", copy.deepcopy(rotary)))
    trace = [CALL, 5, 6, CALL, *[7, 8] * 6, SEP, 9, RETURN, *[5] * 9, CALL, SEP, 4, RETURN, SEP, 6, RETURN, 7, END]
    assert_logits_are_fresh(model, {(4,): trace, (5,) * 13: trace, (6,) * 12: trace}, 1e-4, stock)
    assert_equals_oracle(model, stock, [[4, *trace], ROWS[1]], tolerance=1e-4)


@pytest.mark.parametrize("model_type", ["lfm2", "mamba"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_long_contexts_go_on_from_snapshots_or_afresh(model_type, is_saved):
    model = stock_model(model_type, **{"layer_types": ["conv", "full_attention"]} if model_type == "lfm2" else {})
    if is_saved:
        attach(model)
    rng = Random(0)
    assert_logits_are_fresh(model, {tuple(rng.choices(range(4, 16), k=90)): random_trace(rng, 40)}, 1e-4, every=3)
