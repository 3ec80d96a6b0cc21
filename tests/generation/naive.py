"""The slow, plain way to generate under the rule, and models that use the markers often."""

import torch
from tiny import END, MARKERS, VOCABULARY, tiny_model

from pencil_hf.core.mixin import attach_generate
from pencil_hf.core.rule import find_reduction, replay

CALL, SEP, RETURN = MARKERS


def pencil_model(family="gpt2", **settings):
    model = tiny_model(family, **settings)
    attach_generate(model)
    return model


@torch.no_grad()
def next_logits(model, context):
    return model(torch.tensor([context]), use_cache=False).logits[0, -1]


def naive_trace(model, prompt, budget, ends=(END,)):
    """Greedy tokens, each from a fresh forward pass over the reduced context."""
    trace, context = [], prompt
    while len(trace) < budget and 0 < len(context) <= model.config.max_position_embeddings:
        logits = next_logits(model, context)
        if not find_reduction(context, MARKERS):
            logits[RETURN] = -torch.inf
        trace.append(int(logits.argmax()))
        context = replay(prompt, trace, MARKERS).context
        if trace[-1] in ends:
            break
    return trace


def batch(prompts, side="left"):
    width = max(map(len, prompts))

    def pad(row, value):
        filler = [value] * (width - len(row))
        return filler + row if side == "left" else row + filler

    return {
        "input_ids": torch.tensor([pad(prompt, END) for prompt in prompts]),
        "attention_mask": torch.tensor([pad([1] * len(prompt), 0) for prompt in prompts]),
    }


def run(model, prompts, **settings):
    return model.generate(**batch(prompts), pencil=True, return_dict_in_generate=True, output_trace=True, **settings)


class Script:
    """A logits processor that forces `scripts[prompt]`, and notes each context that it is shown."""

    def __init__(self, scripts):
        self.scripts, self.tokens, self.seen = scripts, None, []

    def __call__(self, input_ids, scores):
        context = input_ids[0].tolist()
        self.seen.append(context)
        self.tokens = self.tokens or iter(self.scripts[tuple(context)])
        forced = torch.full_like(scores, -torch.inf)
        forced[0, next(self.tokens)] = 0
        return forced


def random_trace(rng, length, words=range(4, VOCABULARY)):
    """Calls, tail calls and repeated phrases. Any of C, T and A may be empty, but not the whole context."""
    phrases = [[], *([rng.choice(words) for _ in range(rng.randint(1, 7))] for _ in range(3))]
    trace, depth = [], 0
    while len(trace) < length:
        trace += rng.choice(phrases)
        if depth < 3 and (depth == 0 or rng.random() < 0.5):
            trace.append(CALL)
            depth += 1
        elif rng.random() < 0.3:
            trace += [SEP, CALL, *rng.choice(phrases), RETURN]
        else:
            trace += [SEP, *rng.choice(phrases), RETURN]
            depth -= 1
    return [*trace, END]


def contexts(prompt, trace):
    """The context from which each token of `trace` is predicted."""
    return [replay(prompt, trace[:step], MARKERS).context for step in range(len(trace))]


def assert_logits_are_fresh(model, scripts, tolerance, reference=None, every=1, **settings):
    """Forces each prompt's script, and compares each step's logits with an uncached pass over the reduced context."""
    prompts = list(map(list, scripts))
    output = run(model, prompts, logits_processor=[Script(scripts)], output_logits=True, **settings)
    assert output.traces == list(scripts.values())
    logits = torch.stack(output.logits, dim=1)
    for row, (prompt, trace) in enumerate(zip(prompts, output.traces, strict=True)):
        fresh = torch.stack([next_logits(reference or model, context) for context in contexts(prompt, trace)[::every]])
        torch.testing.assert_close(logits[row, : len(trace) : every], fresh.to(logits), atol=tolerance, rtol=0)
    return output
