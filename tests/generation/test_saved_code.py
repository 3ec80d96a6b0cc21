"""The core alone, as a saved model runs it, gives what the engine gives."""

from random import Random

import pytest
import torch
from generation.naive import CALL, RETURN, SEP, Script, assert_logits_are_fresh, pencil_model, random_trace, run
from generation.test_arguments import Mirror
from generation.test_exactness import CASES, PROMPTS
from oracle import reduced
from tiny import END, FAMILIES, MARKERS

from pencil_hf import PencilLogitsProcessor, reduce
from pencil_hf.core import rule
from pencil_hf.core.attach import attach


def saved_model(family="gpt2", **settings):
    attach(model := pencil_model(family, **settings))
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_every_shape_of_reduction_leaves_the_logits_of_a_fresh_pass(family, passes):
    assert_logits_are_fresh(saved_model(family), CASES | {(7, 8): random_trace(Random(0), 40)}, 1e-9)
    assert not passes


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "temperature": 3.0, "top_k": 4, "num_return_sequences": 2, "output_scores": True},
        {"repetition_penalty": 1.3, "min_new_tokens": 9, "output_logits": True},
        {"do_sample": True, "stopping_criteria": [lambda ids, scores: ids.shape[1] % 7 == 0]},
        {"do_sample": True, "logits_processor": [PencilLogitsProcessor(MARKERS, allow_unmatched_return=True)]},
        {"max_time": 0.0},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_output_is_the_engines(settings):
    outputs = []
    for make in (saved_model, pencil_model):
        model = make(vocab_size=6, resid_pdrop=0.5).train()
        torch.manual_seed(0)
        outputs.append(dict(run(model, PROMPTS, max_new_tokens=40, **settings)))
        assert model.training
    assert outputs[0].pop("stop_reasons") == outputs[1].pop("stop_reasons")
    torch.testing.assert_close(*outputs)


def test_a_streamer_can_mirror_the_context():
    mirror, trace = Mirror(), random_trace(Random(0), 40)
    run(saved_model(), [[4]], streamer=mirror, logits_processor=[Script({(4,): trace})])
    assert (mirror.context, mirror.ends) == (reduced([4, *trace], MARKERS), 1)


def test_reduce_equals_the_oracle_on_any_tokens():
    rng = Random(0)
    for _ in range(3000):
        tokens = rng.choices([CALL, SEP, RETURN, END], [rng.random() for _ in range(4)], k=rng.randint(0, 30))
        assert reduce(tokens, MARKERS) == reduced(tokens, MARKERS)


@pytest.mark.parametrize(
    "pattern",
    [[RETURN], [CALL, RETURN], [SEP, RETURN], [4, CALL, SEP, RETURN, RETURN], [SEP, RETURN, CALL, SEP, RETURN]],
)
def test_unmatched_returns_cost_no_search_of_the_whole_context(pattern):
    class Counting(list):
        read = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.read += len(found) if isinstance(index, slice) else 1
            return found

    context, tokens = Counting(), pattern * 2000
    list(rule.follow(context, tokens, MARKERS))
    assert 0 < context.read < 5 * len(tokens)
