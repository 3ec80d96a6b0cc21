"""Drafts do not change the distribution of what is sampled."""

from collections import Counter

import pytest
import torch
from generation.naive import CALL, RETURN, SEP, next_logits, pencil_model, run
from oracle import can_return, reduced
from tiny import END, MARKERS

PROMPT = [4, 4, 4, 4, CALL, 4, 4, SEP, 4, 4]
LENGTH, SAMPLES, TEMPERATURE, TOP_K = 4, 4000, 1.5, 3


def exact_distribution(model, trace=(), chance=1.0):
    if len(trace) == LENGTH or END in trace:
        return {trace: chance}
    context = reduced([*PROMPT, *trace], MARKERS)
    logits = next_logits(model, context) / TEMPERATURE
    if not can_return(context, MARKERS):
        logits[RETURN] = -torch.inf
    top = logits.topk(TOP_K)
    branches = zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True)
    return {k: v for token, p in branches for k, v in exact_distribution(model, (*trace, token), chance * p).items()}


def surprise(counts, distribution):
    """Pearson's chi-squared in standard deviations above its mean, with rare outcomes pooled."""
    cells = [(counts[trace], chance * SAMPLES) for trace, chance in distribution.items()]
    rare = [cell for cell in cells if cell[1] < 5]
    cells = [cell for cell in cells if cell[1] >= 5] + ([tuple(map(sum, zip(*rare, strict=True)))] if rare else [])
    chi_squared = sum((seen - expected) ** 2 / expected for seen, expected in cells)
    return (chi_squared - (len(cells) - 1)) / (2 * (len(cells) - 1)) ** 0.5


@pytest.mark.parametrize("processors", [[], [lambda input_ids, scores: scores]], ids=["bulk", "stepwise"])
def test_sampled_traces_follow_the_exact_distribution(processors, passes):
    model = pencil_model(vocab_size=5, seed=1)
    distribution = exact_distribution(model)
    torch.manual_seed(0)
    settings = {"temperature": TEMPERATURE, "top_k": TOP_K, "logits_processor": processors}
    output = run(model, [PROMPT], do_sample=True, num_return_sequences=SAMPLES, max_new_tokens=LENGTH, **settings)
    counts = Counter(map(tuple, output.traces))

    assert set(counts) <= set(distribution)
    assert surprise(counts, distribution) < 4
    sharper = {trace: chance**1.2 for trace, chance in distribution.items()}
    assert surprise(counts, {trace: weight / sum(sharper.values()) for trace, weight in sharper.items()}) > 4

    drafted = sum(sum(lengths) for _, _, lengths in passes)
    accepted = sum(output.generated_tokens) - sum(len(lengths) for _, _, lengths in passes)
    assert min(accepted, drafted - accepted, sum(output.reductions)) > SAMPLES / 10


def test_a_seed_repeats_a_run():
    model, runs = pencil_model(), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append(run(model, [[4], [5, 6]], do_sample=True, max_new_tokens=50, suppress_tokens=[END]).traces)
    assert runs[0] == runs[1] != runs[2]


def test_drafts_do_not_change_a_sample(passes):
    model, runs = pencil_model(vocab_size=6, initializer_range=0.6), []
    for drafts in (True, False):
        torch.manual_seed(0)
        settings = {"do_sample": True, "max_new_tokens": 100, "suppress_tokens": [END], "pencil_drafts": drafts}
        runs.append(run(model, [[4], [5, 4]], **settings).traces)
    assert runs[0] == runs[1] and sum(sum(drafted) for _, _, drafted in passes) > 50


def test_a_sampled_return_always_matches():
    torch.manual_seed(0)
    model = pencil_model(vocab_size=5, initializer_range=0.02)
    output = run(model, [[4]] * 20, do_sample=True, max_new_tokens=100, suppress_tokens=[END])
    assert [trace.count(RETURN) for trace in output.traces] == output.reductions
    assert sum(output.reductions) > 20
