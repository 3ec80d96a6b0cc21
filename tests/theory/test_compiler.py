"""Compiled models against the interpreter."""

import random
from fractions import Fraction

import pytest
import torch

from pencil_hf.theory import fasp
from pencil_hf.theory.fasp import Kind
from pencil_hf.theory.fasp.circuit import Circuit
from pencil_hf.theory.fasp.precision import Bounds

WORDS = ["a", "b", "c", "d"]


def random_values(rng, count):
    """Small numbers and few tokens, so that scores often tie and matches often fail."""
    values = [fasp.length, fasp.is_token("a", "c")]
    values += [
        fasp.embed({word: rng.choice(choices) for word in WORDS}) for choices in ([-1, 0, 2], [0, 1, 2], [0.1, 1])
    ]

    def pick(kind=Kind.RATIONAL):
        candidates = [value for value in values if value.kinds[0] <= kind]
        return rng.choice(candidates[-4:] if rng.random() < 0.5 else candidates)

    def whole():
        return pick(Kind.INTEGER)

    def truth():
        return pick(Kind.BOOLEAN)

    operations = [
        lambda: pick() + rng.choice([1, -2, Fraction(1, 3)]) * pick(),
        lambda: pick() * pick(),
        lambda: fasp.gate(pick(), pick() - 1),
        lambda: fasp.minimum(pick(), pick()),
        lambda: fasp.where(truth(), pick(), pick()),
        lambda: rng.choice([whole() == whole(), whole() < whole(), truth() ^ truth(), ~truth() | truth()]),
        lambda: rng.choice([fasp.seq_avg, fasp.seq_sum, fasp.seq_sum, fasp.seq_max, fasp.seq_min])(pick()),
        lambda: fasp.attend(pick(), pick(), pick()),
        lambda: fasp.attend(fasp.concat(whole(), 1), fasp.concat(whole(), pick()), pick()),
        lambda: fasp.rightmost(whole(), whole(), pick()),
        lambda: fasp.rightmost_best_match(whole(), whole(), pick()),
        lambda: fasp.rightmost_exact_match(whole(), whole(), pick(), default=pick()),
    ]
    for index in range(count):
        value = rng.choice(operations)()
        values.append(value.named(f"v{index}") if rng.random() < 0.5 else value)
    return values[-count:]


def chosen(model, tokenizer, tokens):
    logits = model(torch.tensor([tokenizer.convert_tokens_to_ids(tokens)])).logits
    return tokenizer.convert_ids_to_tokens(logits[0].argmax(-1))


@pytest.mark.parametrize("seed", range(150))
def test_random_programs_agree_with_the_interpreter(seed):
    rng = random.Random(seed)
    values = random_values(rng, rng.randint(3, 9))
    watched = fasp.concat(*values).named("watched")
    scores = {word: rng.choice(values) + 0 * watched[0] for word in WORDS}
    program = fasp.Program(scores)
    model, tokenizer = fasp.compile_program(program)

    for alphabet in WORDS, WORDS[:2]:
        tokens = rng.choices(alphabet, k=min(24, model.config.max_position_embeddings))
        stream = model.residual_stream(torch.tensor([tokenizer.convert_tokens_to_ids(tokens)]))
        found = torch.stack([stream[f"watched[{index}]"][0] for index in range(len(values))], dim=1)
        expected = torch.tensor(fasp.evaluate(watched, tokens), dtype=torch.float64)
        torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7)
        assert chosen(model, tokenizer, tokens) == fasp.predict(program, tokens)


@pytest.mark.parametrize("seed", range(150, 250))
def test_the_bounds_behind_the_limit_hold(seed):
    rng = random.Random(seed)
    value = random_values(rng, rng.randint(3, 9))[-1].named("watched")
    program = fasp.Program(dict.fromkeys(WORDS, 0) | {"a": value})
    model, tokenizer = fasp.compile_program(program)
    tokens = rng.choices(WORDS, k=min(24, model.config.max_position_embeddings))
    circuit = Circuit(program)
    bound = Bounds(circuit.units, len(tokens)).form(circuit.scores[0])

    stream = model.residual_stream(torch.tensor([tokenizer.convert_tokens_to_ids(tokens)]))
    for found, (exact,) in zip(stream["watched"][0].tolist(), fasp.evaluate(value, tokens), strict=True):
        assert abs(exact) <= bound.size * (1 + 1e-12)
        assert (exact * bound.denominator).denominator <= bound.varying
        assert abs(Fraction(found) - exact) <= bound.error


def test_ties_that_rounding_splits_stay_ties():
    # 15/22 * 22 is not 15 in float64, yet every position from the 15th on has the same count.
    count = fasp.seq_sum(fasp.is_token("a")).named("count")
    middle = fasp.attend(1, count, fasp.length).named("middle")
    model, tokenizer = fasp.compile_program(fasp.Program({"a": count, "b": 15 + 0 * middle}))
    tokens = ["a"] * 15 + ["b"] * 15
    stream = model.residual_stream(torch.tensor([tokenizer.convert_tokens_to_ids(tokens)]))
    assert stream["count"][0, 21] < 15
    assert stream["middle"][0, -1] == (15 + 30) / 2
    assert chosen(model, tokenizer, tokens) == ["b"] * 14 + ["a"] * 16


def test_the_stated_context_is_exact_and_a_longer_one_is_refused():
    # Large keys that differ by little bring the limit within the interpreter's reach.
    total = fasp.seq_sum(fasp.embed({"a": 1, "b": -1})) + 1_000_000
    found = fasp.rightmost_exact_match(total - 1, total, fasp.is_token("a"))
    program = fasp.Program({"a": 0.5, "b": found})
    model, tokenizer = fasp.compile_program(program)
    limit = model.config.max_position_embeddings
    assert 30 < limit < 500
    tokens = random.Random(0).choices("ab", k=limit)
    assert chosen(model, tokenizer, tokens) == fasp.predict(program, tokens)
    with pytest.raises(ValueError, match=f"exact on up to {limit} tokens"):
        chosen(model, tokenizer, [*tokens, "a"])


@pytest.mark.parametrize("huge", [2**60, 10**400, Fraction(1, 10**400)])
def test_a_program_that_float64_cannot_run_is_refused(huge):
    with pytest.raises(ValueError, match="too large or too close"):
        fasp.compile_program(fasp.Program({"a": huge + fasp.length, "b": huge + 2 * fasp.is_token("a")}))


def shape(**scores):
    return fasp.compile_program(fasp.Program(scores))[0].config.sublayers


def test_independent_operations_share_a_layer_and_equal_ones_are_computed_once():
    def count(word):
        return fasp.seq_sum(fasp.is_token(word))

    assert shape(a=count("a") + count("b"), b=count("b").named("again"), c=fasp.seq_max(fasp.is_token("c"))) == [
        {"heads": 2, "key_size": 2, "value_size": 2},
        {"neurons": 2},
    ]


def test_linear_steps_and_unused_components_cost_nothing():
    unused = fasp.concat(3 * (fasp.length + 1) / 2, fasp.seq_sum(fasp.length))
    assert shape(a=unused[0], b=4) == []


def test_dimensions_keep_their_names():
    pair = fasp.concat(fasp.length, 7).named("pair", ["x", "y"])
    twice = fasp.relu(pair[0] - 1).named("same") + fasp.relu(pair[0] - 2).named("same")
    model, _ = fasp.compile_program(fasp.Program({"a": twice}))
    stream = {name: row[0].tolist() for name, row in model.residual_stream(torch.zeros(1, 3, dtype=int)).items()}
    assert (stream["pair[x]"], stream["pair[y]"]) == ([1, 2, 3], [7, 7, 7])
    assert sorted([stream["same"], stream["same#2"]]) == [[0, 0, 1], [0, 1, 2]]
