"""The paper's way to train: one row for each reduced sequence, on the stock model."""

import torch

from pencil_hf.core.rule import replay


def reduced_rows(example, markers):
    """Each stretch up to a [RETURN], after the context that it starts from."""
    ids, labels = example["input_ids"], example["labels"]
    prompt = start = next(index for index, label in enumerate(labels) if label != -100)
    for stop in range(prompt, len(ids)):
        if ids[stop] == markers.ret or stop == len(ids) - 1:
            context = replay(ids[:prompt], ids[prompt:start], markers).context
            yield context + ids[start : stop + 1], [-100] * len(context) + labels[start : stop + 1]
            start = stop + 1


def per_sequence_loss(model, examples, markers):
    total = count = 0
    for example in examples:
        for ids, labels in reduced_rows(example, markers):
            logits = model(torch.tensor([ids[:-1]], device=model.device), use_cache=False).logits[0]
            targets = torch.tensor(labels[1:], device=model.device)
            total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
            count += (targets != -100).sum()
    return total / count


def gradient(model, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])
