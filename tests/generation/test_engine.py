"""The long-lived engine: requests that come and go, their events, and the cache's budget."""

from random import Random

import peft
import pytest
import torch
import transformers as hf
from generation.naive import (
    CALL,
    RETURN,
    SEP,
    Script,
    assert_logits_are_fresh,
    pencil_model,
    random_trace,
    run,
    stock_model,
)
from oracle import reduced
from tiny import END, MARKERS

from pencil_hf import Engine
from pencil_hf.engine.engine import EraseEvent, FinishEvent, TokenEvent
from pencil_hf.runners.kv_cache import BLOCK_SIZE

SAMPLED = {"do_sample": True, "temperature": 3.0, "output_trace": True}


def finish(engine):
    return [
        event for events in iter(lambda: engine.has_unfinished_requests() and engine.step(), False) for event in events
    ]


def alone(model, prompt, **settings):
    engine = Engine(model)
    sequence = engine.add_request(prompt, **settings)
    finish(engine)
    return sequence.trace


def random_requests(count, longest=100):
    rng = Random(0)
    return [
        (
            rng.choices(range(4, 16), k=rng.randint(1, longest)),
            SAMPLED | {"seed": seed, "top_k": rng.choice([0, 5]), "max_new_tokens": 90, "suppress_tokens": [END]},
        )
        for seed in range(count)
    ]


def test_requests_that_come_and_go_get_what_they_would_alone(runner):
    model, requests = stock_model("llama"), random_requests(8)
    engine, sequences = Engine(model, max_num_seqs=3), []
    for prompt, settings in requests:
        sequences.append(engine.add_request(prompt, **settings))
        doomed = engine.add_request([5, 6], suppress_tokens=[END], do_sample=True)
        for _ in range(7):
            engine.step()
        engine.abort_request(doomed)
    finish(engine)
    assert [each.trace for each in sequences] == [alone(model, prompt, **settings) for prompt, settings in requests]
    assert doomed.stop_reason == "abort" and sum(each.reductions for each in sequences) > 3
    assert len(engine.runner.cache.free_blocks) == engine.runner.cache.num_blocks


def test_the_events_spell_the_live_context():
    engine, trace = Engine(pencil_model()), random_trace(Random(0), 80)
    sequence, context = engine.add_request([4], logits_processor=[Script({(4,): trace})]), [4]
    *events, last = finish(engine)
    for event in events:
        if isinstance(event, EraseEvent):
            assert context.pop() == RETURN
            del context[event.start : event.stop]
        else:
            context += event.tokens
    assert [token for event in events if isinstance(event, TokenEvent) for token in event.tokens] == trace
    assert context == sequence.context == reduced([4, *trace], MARKERS)
    assert last == FinishEvent(sequence, "end")
    engine.abort_request(sequence)
    assert engine.step() == []


@pytest.mark.parametrize("fault", [{"logits_processor": [lambda ids, scores: 1 / 0]}, {"temperature": 1e-45}])
def test_a_request_that_fails_harms_no_other(fault):
    model, [(prompt, settings)] = stock_model("llama"), random_requests(1)
    engine = Engine(model)
    bad, good = engine.add_request([4], do_sample=True, **fault), engine.add_request(prompt, **settings)
    finish(engine)
    assert bad.stop_reason == "error" and good.trace == alone(model, prompt, **settings)
    with pytest.raises(type(bad.error)):
        run(model, [[4]], do_sample=True, **fault)


def test_an_end_token_outside_the_vocabulary_is_never_written():
    assert run(pencil_model(), [[4]], eos_token_id=99, min_new_tokens=2, max_new_tokens=3).stop_reasons == ["budget"]


@pytest.mark.parametrize("settings", [{"head_dim": 64}, {"num_key_value_heads": 4}])
def test_the_budget_holds_from_the_first_pass(settings, runner):
    engine = Engine(stock_model("llama", **settings), max_cache_bytes=1 << 20)
    for prompt, _ in random_requests(40):
        engine.add_request(prompt, max_new_tokens=2)
    finish(engine)
    assert 0 < sum(pool.nbytes for pools in engine.runner.cache.pools.values() for pool in pools) <= 1 << 20


def test_an_adapter_added_between_requests_gets_no_dropout():
    engine = Engine(model := pencil_model("llama").train())
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, lora_dropout=0.5)).train()
    first, second = (engine.add_request([4, 5], max_new_tokens=1, output_logits=True) for _ in range(2))
    finish(engine)
    torch.testing.assert_close(first.logits, second.logits)


@pytest.mark.parametrize("prompt", [[], [16], [-1], [4.0], [[4]], [CALL, SEP, RETURN], [4] * 257])
def test_a_bad_prompt_is_refused_when_it_is_added(prompt):
    engine = Engine(pencil_model())
    with pytest.raises(ValueError, match="prompt"):
        engine.add_request(prompt)
    assert not engine.has_unfinished_requests()


def test_a_small_cache_makes_requests_wait_and_changes_nothing(runner, passes):
    model, requests = stock_model("llama"), random_requests(6, longest=60)
    expected = [alone(model, prompt, **settings) for prompt, settings in requests]
    budget = 4 * passes[-1][0].cache.block_bytes
    engine = Engine(model, max_cache_bytes=budget)
    passes.clear()
    sequences = [engine.add_request(prompt, **settings) for prompt, settings in requests]
    finish(engine)
    assert [each.trace for each in sequences] == expected
    assert sum(pool.nbytes for pools in engine.runner.cache.pools.values() for pool in pools) <= budget
    assert max(max(unread) for _, unread, _ in passes) > BLOCK_SIZE  # One was put back, and read again.


def test_a_context_that_the_cache_cannot_hold_stops_or_is_refused():
    model = stock_model("llama")
    engine = Engine(model, max_cache_bytes=Engine(model).runner.cache.block_bytes)
    with pytest.raises(ValueError, match="max_cache_bytes"):
        engine.add_request([4] * (BLOCK_SIZE + 1))
    sequence = engine.add_request([4], suppress_tokens=[END, RETURN])
    finish(engine)
    assert (sequence.stop_reason, len(sequence.context)) == ("context", BLOCK_SIZE + 1)


@pytest.mark.parametrize("length", [1, 2, 65, 300])
def test_samples_of_one_prompt_read_it_once(length, runner, passes):
    model, prompt = stock_model("llama"), Random(0).choices(range(4, 16), k=length)
    engine, settings = Engine(model), SAMPLED | {"max_new_tokens": 4, "suppress_tokens": [END]}
    sequences = [engine.add_request(prompt, seed=seed, **settings) for seed in range(6)]
    finish(engine)
    assert sum(sum(unread) for _, unread, _ in passes) <= length + 6 * 4
    assert [each.trace for each in sequences] == [alone(model, prompt, seed=seed, **settings) for seed in range(6)]


def test_one_long_prompt_among_short_ones_plans_a_small_cache_for_an_8b_model():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    config = hf.LlamaConfig(**sizes, vocab_size=128_256, max_position_embeddings=8192, pencil=MARKERS.to_config())
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    engine = Engine(model, max_cache_bytes=80 << 30)
    for number, length in enumerate([4096, *[32] * 255]):
        engine.add_request([10 + number] * length)
    engine._take_requests()
    with torch.inference_mode():
        engine.runner.run(engine.scheduler.schedule())
    cache = engine.runner.cache
    assert len(engine.scheduler.running) == 256
    assert sum(pool.nbytes for pools in cache.pools.values() for pool in pools) < 4 << 30


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_prompts_that_start_alike_share_that_part(model_type, passes):
    model = stock_model(model_type, **{"layer_types": ["conv", "full_attention"]} if model_type == "lfm2" else {})
    rng = Random(0)
    start = rng.choices(range(4, 16), k=100)
    prompts = [start + rng.choices(range(4, 16), k=length) for length in (3, 0, 40, 1)] + [start[:70], start[:70]]
    assert_logits_are_fresh(model, {tuple(prompt): random_trace(rng, 10) for prompt in prompts}, 1e-4)
    assert sum(sum(unread) for _, unread, _ in passes) < 2.5 * len(start)
