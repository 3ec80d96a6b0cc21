"""How fast generation could be: one teacher-forced pass over the same tokens, and the device's peak."""

from typing import Any

import torch

from pencil_hf import PencilCollator

from .timing import Timing, dtype_name, peak_flops, timed
from .training import on_device, windows
from .workloads import Job, evenly


def time_one_pass(model: Any, tokenizer: Any, job: Job, tokens: int) -> Timing:
    """Logits for known tokens, from packed training rows. Evenly spread rows of about `tokens` stand for them all."""
    collate, rows, on_cpu = PencilCollator(tokenizer, model), windows(job), model.device.type == "cpu"
    inputs = collate(rows)["input_ids"].numel()
    sample = evenly(rows, max(tokens * len(rows) // inputs, 2)) if on_cpu else rows
    # Short rows share a pass, so that the matrix products are large.
    at_once = max((2048 if on_cpu else 65536) * len(rows) // inputs, 1)
    batches = [on_device(collate(sample[first : first + at_once]), model) for first in range(0, len(sample), at_once)]
    names = ("input_ids", "position_ids", "attention_mask")

    @torch.no_grad()
    def run() -> None:
        for batch in batches:
            wanted = (batch["labels"][0, 1:] >= 0).nonzero()[:, 0]
            model(**{name: batch[name] for name in names}, logits_to_keep=wanted, use_cache=False)

    if not on_cpu:
        run()  # compiles FlexAttention
    sampled = sum(batch["input_ids"].numel() for batch in batches)
    seconds = timed(run)[0] * inputs / sampled
    return Timing(job.tokens / seconds, {"dtype": dtype_name(model.dtype), "inputs": inputs, "sampled_inputs": sampled})


def peak_rate(model: Any, job: Job) -> float:
    """Tokens a second if only the needed products were done, at the device's peak. Rejected drafts are not needed."""
    config, head = model.config, model.get_output_embeddings().weight.numel()
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables.add(id(model.get_output_embeddings().weight))
    body = sum(weight.numel() for weight in model.parameters() if weight.ndim == 2 and id(weight) not in tables)

    reads = keys = 0
    for row, trace in zip(job.rows(), job.traces, strict=True):
        for token in trace:
            unread = len(row.context) - row.cached
            reads += unread
            keys += unread * (row.cached + len(row.context) + 1) // 2
            row.append(token)
    operations = 2 * (body * reads + head * job.tokens) + 4 * config.num_hidden_layers * config.hidden_size * keys
    return job.tokens * peak_flops(model.device.type, model.dtype) / operations
