"""The slow, plain way to generate under the rule, and models that use the markers often."""

import oracle
import torch
import transformers as hf
from oracle import can_return, reduced
from tiny import END, MARKERS, VOCABULARY, tiny_model

from pencil_hf.hf.loading import attach_rule

CALL, SEP, RETURN = MARKERS


def pencil_model(family="gpt2", **settings):
    model = tiny_model(family, **settings)
    attach_rule(model)
    return model


def stock_model(model_type, dtype=torch.float32, **settings):
    """Any architecture at a small size, under the rule."""
    sizes = {"hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": 16, "bos_token_id": END, "eos_token_id": END, "pad_token_id": None}
    config = hf.AutoConfig.for_model(model_type)
    optional = {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 7}
    optional = {name: value for name, value in optional.items() if name in config.to_dict()}
    config = hf.AutoConfig.for_model(model_type, **sizes | tokens | optional | {"initializer_range": 0.1} | settings)
    config.pencil = MARKERS.to_config()
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config).to(dtype).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Biases and norms start as zeros and ones, which would hide their misuse.
            parameter.data += 0.1 * torch.randn_like(parameter)
    attach_rule(model)
    return model


next_logits = torch.no_grad()(oracle.next_logits)


def naive_trace(model, prompt, budget, ends=(END,)):
    """Greedy tokens, each from a fresh forward pass over the reduced context."""
    trace, context = [], reduced(prompt, MARKERS)
    while len(trace) < budget and 0 < len(context) <= model.config.max_position_embeddings:
        logits = next_logits(model, context)
        if not can_return(context, MARKERS):
            logits[RETURN] = -torch.inf
        trace.append(int(logits.argmax()))
        context = reduced(prompt + trace, MARKERS)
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
    return model.generate(**batch(prompts), return_dict_in_generate=True, output_trace=True, **settings)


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
    return [reduced(prompt + trace[:step], MARKERS) for step in range(len(trace))]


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
