"""Memory follows the live context, and drafts follow their luck."""

from random import Random

import psutil
import pytest
import torch
from generation.naive import CALL, RETURN, SEP, Script, pencil_model, run
from tiny import END

from pencil_hf.core import drafts, guessing
from pencil_hf.core.copying import ADRIFT, find_copy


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


def test_a_million_tokens_run_in_flat_memory(monkeypatch):
    # The answer is empty, so the model reads the prompt's [RETURN] again and starts over.
    model, resident = cycling_model([CALL, *range(4, 32), SEP, RETURN]), []

    def measured(self, rows, costs, propose=drafts.Drafter.propose):
        if rows[0].generated >= 100_000 * (len(resident) + 1):
            resident.append(psutil.Process().memory_info().rss)
        return propose(self, rows, costs)

    monkeypatch.setattr(drafts.Drafter, "propose", measured)
    output = model.generate(torch.tensor([[RETURN]]), pencil=True, return_dict_in_generate=True)
    assert (output.generated_tokens, output.stop_reasons, output.peak_context) == ([1_000_000], ["budget"], [32])
    # One list entry for each token would be 6 MB.
    assert len(resident) == 9 and max(resident) - resident[0] < 2 << 20


def test_the_history_is_bounded(monkeypatch):
    monkeypatch.setattr(guessing, "HISTORY", 64)
    sizes = []

    def measured(self, rows, costs, propose=drafts.Drafter.propose):
        kept = [*vars(self.habits).values(), *vars(self.guessers[0]).values()]
        sizes.extend(len(table) for table in kept if isinstance(table, dict | list))
        return propose(self, rows, costs)

    monkeypatch.setattr(drafts.Drafter, "propose", measured)
    rng = Random(0)
    trace = [token for _ in range(30) for token in (CALL, *rng.choices(range(4, 16), k=20), SEP, RETURN)]
    run(pencil_model(), [[4]], logits_processor=[Script({(4,): [*trace, END]})])
    assert 32 < max(sizes) <= 64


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


@pytest.mark.parametrize(
    ("written", "rest"),
    [
        ("(a|b)(c|", "d)(e|f)(c|g)"),
        ("(a|b)(e|", "f)(c|g)"),  # a clause left out
        ("(a|b)(c?|", "d)(e|f)(c|g)"),  # a token put in
    ],
)
def test_a_copy_keeps_its_place(written, rest):
    text, place, streak = "(a|b)(c|d)(e|f)(c|g):", 0, ADRIFT
    for character in written:
        text += character
        place, streak = find_copy(text, place, streak)
    assert text[place:].startswith(rest)


@pytest.mark.parametrize("max_time", [None, 3600])
def test_rows_with_drafts_take_turns_unless_there_is_a_deadline(max_time, passes):
    run(cycling_model(range(4, 16)), [[*range(4, 16)] * 4] * 64, max_time=max_time, max_new_tokens=200)
    assert (max(len(unread) for _, unread, _ in passes) == 64) == bool(max_time)


def test_rows_guess_again_once_the_text_starts_to_repeat(passes):
    rng = Random(0)
    scripts = {(4 + row,): rng.choices(range(4, 500), k=80) + [*range(4, 20)] * 20 + [END] for row in range(12)}
    run(pencil_model(vocab_size=500, context=512), list(map(list, scripts)), logits_processor=[Script(scripts)])
    assert not any(passes[75][2][drafts.SCOUTS :]) and len(passes) < 150
