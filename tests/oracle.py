"""The rule and its loss, the slow and plain way. Nothing here comes from the package."""

import torch


def reduced(tokens, markers):
    call, sep, ret = markers
    context = []
    for token in tokens:
        seps = [index for index, each in enumerate(context) if each == sep] if token == ret else []
        calls = [index for index, each in enumerate(context[: seps[-1]]) if each == call] if seps else []
        context = context[: calls[-1]] + context[seps[-1] + 1 :] if calls else [*context, token]
    return context


def can_return(context, markers):
    return len(reduced([*context, markers[2]], markers)) <= len(context)


def next_logits(model, context):
    return model(torch.tensor([context], device=model.device), use_cache=False).logits[0, -1]


def all_logits(model, tokens, markers):
    """One forward pass for each position's reduced context."""
    return torch.stack([next_logits(model, reduced(tokens[:stop], markers)) for stop in range(1, len(tokens) + 1)])


def per_sequence_logits(model, tokens, markers):
    """The same for a model whose logits do not depend on later tokens: one pass for each stretch between reductions."""
    stretches, start = [], 0
    for stop in range(1, len(tokens) + 1):
        if stop == len(tokens) or tokens[stop] == markers[2]:
            ids = torch.tensor([reduced(tokens[:stop], markers)], device=model.device)
            stretches.append(model(ids, use_cache=False).logits[0, start - stop :])
            start = stop
    return torch.cat(stretches)


def per_sequence_loss(model, examples, markers):
    logits = torch.cat([per_sequence_logits(model, list(row["input_ids"][:-1]), markers) for row in examples])
    targets = torch.tensor([label for row in examples for label in row["labels"][1:]], device=model.device)
    return torch.nn.functional.cross_entropy(logits, targets)


def gradient(model, loss):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters, materialize_grads=True)])
