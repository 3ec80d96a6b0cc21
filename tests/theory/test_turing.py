"""Compiled machines against the direct simulator and published results."""

import csv
import random
from itertools import islice
from pathlib import Path

import pytest

from pencil_hf import tokenize_traces
from pencil_hf.core.rule import Markers, replay
from pencil_hf.theory import fasp
from pencil_hf.theory.turing import (
    Machine,
    Step,
    TuringTransformer,
    parse_machine,
    prompt_tokens,
    read_machine,
    runner,
    trace_tokens,
    training_example,
    turing_program,
)

EXAMPLES = Path(__file__).parents[2] / "examples" / "machines"
BB4 = "1RB1LB_1LA0LC_1RZ1LD_1RD0RA"


def random_machine(rng):
    states, symbols = "ABCD"[: rng.randint(1, 4)], "_12"[: rng.randint(2, 3)]
    targets = [*states * 5, "Z"]
    rules = {
        (state, read): Step(rng.choice(targets), rng.choice(symbols), rng.choice([-1, -1, 0, 1, 1]))
        for state in states
        for read in symbols
    }
    tape = rng.choices(symbols, k=rng.randint(0, 6))
    tape.insert(rng.randint(0, len(tape)), "*")
    return Machine(rules, "A", "_", "".join(tape))


@pytest.mark.parametrize("seed", range(40))
def test_random_machines_token_for_token(seed):
    machine = random_machine(random.Random(seed))
    transformer = TuringTransformer(machine)
    inputs = transformer.tokenizer(" ".join(prompt_tokens(machine)), return_tensors="pt")
    output = transformer.model.generate(
        **inputs, pencil=True, max_new_tokens=200, return_dict_in_generate=True, output_trace=True
    )
    written = transformer.tokenizer.convert_ids_to_tokens(output.traces[0])
    assert written == list(islice(trace_tokens(machine), len(written) if output.stop_reasons == ["loop"] else 200))
    assert output.stop_reasons != ["loop"] or len(list(islice(trace_tokens(machine), 2000))) == 2000


def test_a_summary_rebuilds_the_configuration():
    for seed in range(100):
        machine = random_machine(random.Random(seed))
        now = machine.load()
        for _ in islice(machine.simulate(now), 30):
            rebuilt = machine.after(now.summary())
            assert (rebuilt.state, rebuilt.head) == (now.state, now.head - now.low)
            assert rebuilt.cells == {cell - now.low: symbol for cell, symbol in now.cells.items()}
            assert len(now.summary()) == now.summary_length


def test_the_interpreted_program_writes_the_trace():
    machine = parse_machine(BB4)
    trace = list(trace_tokens(machine))
    first = trace[: trace.index("[RETURN]") + 1]
    assert fasp.predict(turing_program(machine), ["[CALL]", *first[:-1]]) == first


def check_costs(run, machine):
    visited = machine.load()
    assert sum(1 for _ in machine.simulate(visited)) == run.steps
    assert run.generated_tokens <= 3 * run.steps + 8
    assert run.peak_context <= 6 * len(visited.cells) + 8


def test_published_machines(corpus):
    with (corpus / "tm" / "halting_machines.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if int(row["steps"]) <= 10_000]
    assert rows
    for row in rows:
        machine = parse_machine(row["machine"])
        run = TuringTransformer(machine).run()
        assert (run.stop_reason, run.steps, run.nonblank) == ("halt", int(row["steps"]), int(row["nonblank"]))
        check_costs(run, machine)


@pytest.mark.parametrize(
    ("name", "tape", "expected"),
    [
        ("4statebeaver", None, (108, "halt", "1_111111111111")),
        ("palindrome", None, (38, "halt-accept", ":)")),
        ("palindrome", "10", (7, "halt-reject", ":(")),
        ("binaryadd", "100 1110", (73, "halt", "10010")),
    ],
)
def test_morphett_machines(corpus, name, tape, expected):
    machine = read_machine(corpus / "tm" / f"morphett_{name}.txt", tape=tape)
    run = TuringTransformer(machine).run()
    assert (run.steps, run.state, run.tape) == expected
    check_costs(run, machine)


def test_one_model_sorts_every_tape():
    transformer = TuringTransformer(read_machine(EXAMPLES / "sort.tm"))
    assert transformer.run().tape == "aaaabbbb"
    for tape in "", "b", "ba", "bbbaa", "abab":
        assert transformer.run(tape).tape == "".join(sorted(tape))


@pytest.mark.parametrize("stretch", [5, runner.TOKENS_AT_A_TIME])
def test_the_budget_stops_at_exactly_that_step(monkeypatch, stretch):
    monkeypatch.setattr(runner, "TOKENS_AT_A_TIME", stretch)
    machine = parse_machine(BB4)
    transformer = TuringTransformer(machine)
    for budget in 1, 2, 9, 106, 107:
        run, direct = transformer.run(max_steps=budget), machine.load()
        list(islice(machine.simulate(direct), budget))
        assert (run.steps, run.state, run.tape) == (budget, direct.state, direct.tape)
        assert run.stop_reason == ("halt" if budget == 107 else "budget")
    trace = transformer.tokenizer.convert_tokens_to_ids(list(trace_tokens(machine)))
    markers = Markers.from_config(transformer.model.config)
    _, reductions, peak = replay([markers.call], trace, markers)
    assert (run.generated_tokens, run.reductions, run.peak_context) == (len(trace), reductions, peak)


def test_a_tape_that_outgrows_the_context_is_not_a_halt():
    transformer = TuringTransformer(parse_machine("1RA1RA"))
    transformer.model.config.max_position_embeddings = 30
    run = transformer.run()
    assert (run.stop_reason, run.halted, run.tape) == ("context", False, "1" * 30)
    with pytest.raises(ValueError, match="exact on up to 30"):
        transformer.run("1" * 30)


def test_traces_are_training_data():
    machine = read_machine(EXAMPLES / "sort.tm")
    tokenizer = TuringTransformer(machine).tokenizer
    (row,) = tokenize_traces([training_example(machine, "bba")], tokenizer)
    prompt, trace = prompt_tokens(machine, "bba"), list(trace_tokens(machine, "bba"))
    assert "[RETURN]" in trace
    assert tokenizer.convert_ids_to_tokens(row["input_ids"]) == prompt + trace
    assert row["labels"] == [-100] * len(prompt) + row["input_ids"][len(prompt) :]
    with pytest.raises(ValueError, match="not halted after 50 tokens"):
        training_example(read_machine(EXAMPLES / "counter.tm"), max_tokens=50)
