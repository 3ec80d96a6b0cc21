"""Memory follows the live context, and drafts come where they pay."""

from random import Random

import psutil
import pytest
import torch
from generation.naive import CALL, RETURN, SEP, Script, pencil_model, run
from tiny import END, MARKERS

from pencil_hf import Engine
from pencil_hf.core.sequence import SamplingParams, Sequence


def cycling_model(cycle):
    """A GPT-2 whose weights make each token of `cycle` follow the one before it."""
    model = pencil_model(dtype=torch.float32, n_layer=1, n_head=2, vocab_size=32, tie_word_embeddings=False)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".ln_" not in name:
                parameter.zero_()
        model.transformer.wte.weight.copy_(torch.eye(32))
        for token, following in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
            model.lm_head.weight[following, token] = 1
    return model


def test_a_million_tokens_run_in_flat_memory():
    # The answer is empty, so the model reads the prompt's [RETURN] again and starts over.
    engine, resident = Engine(cycling_model([CALL, *range(4, 32), SEP, RETURN])), []
    sequence = engine.add_request([RETURN], min_new_tokens=10**6, max_new_tokens=10**6)
    while engine.has_unfinished_requests():
        engine.step()
        if sequence.generated_tokens >= 100_000 * (len(resident) + 1):
            resident.append(psutil.Process().memory_info().rss)
    assert (sequence.generated_tokens, sequence.stop_reason, sequence.peak_context) == (1_000_000, "budget", 32)
    # One list entry for each token would be 6 MB.
    assert len(resident) == 10 and max(resident) - resident[0] < 2 << 20


def test_a_greedy_run_whose_context_recurs_stops_at_once():
    model = cycling_model([CALL, 4, 5, SEP, RETURN])
    output = run(model, [[RETURN]])
    assert (output.stop_reasons, output.generated_tokens, output.finished) == (["loop"], [10], [False])
    assert run(model, [[RETURN]], repetition_penalty=1.01).stop_reasons == ["loop"]
    for may_leave in ({"do_sample": True, "temperature": 0.01}, {"logits_processor": [lambda ids, scores: scores]}):
        assert run(model, [[RETURN]], max_new_tokens=50, **may_leave).stop_reasons == ["budget"]


@pytest.mark.parametrize("period", [1, 7, 300])
def test_a_loop_is_found_in_its_second_turn_however_late_it_starts(period):
    sequence = Sequence([4, CALL], MARKERS, SamplingParams(stop_loops=True))
    states = [*range(1000, 3000), *[*range(10, 10 + period)] * 3]
    for state in states:
        for token in (SEP, CALL, state, RETURN):
            sequence.append(token)
        if sequence.stop_reason:
            break
    assert sequence.stop_reason == "loop" and 2000 + period < sequence.reductions <= 2000 + 2 * period


def test_erased_thoughts_are_drafted_from(passes):
    thought = [CALL, *Random(0).choices(range(4, 16), k=40), SEP, RETURN]
    run(pencil_model(), [[4]], logits_processor=[Script({(4,): thought * 20 + [END]})])
    assert len(passes) < 20 * len(thought) / 6


def test_a_copy_with_values_put_in_is_drafted(passes):
    """Each round reads the prompt's clauses up to a first true literal, after some values have changed."""
    rng, (true, false, close), literals = Random(0), (4, 5, 6), range(10, 22)
    clauses = {name: rng.sample(literals, 3) for name in range(30, 60)}
    prompt = [token for name, clause in clauses.items() for token in (name, *clause, close)]
    values, trace = dict.fromkeys(literals, false), []
    for _ in range(12):
        values[rng.choice(literals)] = true
        values[rng.choice(literals)] = false
        trace.append(CALL)
        for name, clause in clauses.items():
            read = next((count for count, literal in enumerate(clause, 1) if values[literal] == true), 3)
            trace += [name, *(token for literal in clause[:read] for token in (literal, values[literal]))]
        trace += [SEP, RETURN]
    model = pencil_model(vocab_size=64, context=512)
    run(model, [prompt], logits_processor=[Script({tuple(prompt): [*trace, END]})])
    assert len(passes) < len(trace) / 8


def test_drafts_die_away_when_they_never_hit(passes):
    trace = Random(0).choices(range(4, 2000), k=1000)
    model = pencil_model(vocab_size=2000, context=1024)
    run(model, [[4]], logits_processor=[Script({(4,): [*trace, END]})])
    assert sum(drafted[0] for _, _, drafted in passes[-500:]) < 25


def test_rows_draft_again_once_the_text_starts_to_repeat(passes):
    rng = Random(0)
    scripts = {(4 + row,): rng.choices(range(4, 500), k=80) + [*range(4, 20)] * 20 + [END] for row in range(12)}
    run(pencil_model(vocab_size=500, context=512), list(map(list, scripts)), logits_processor=[Script(scripts)])
    assert sum(passes[75][2]) < 4 and len(passes) < 150
