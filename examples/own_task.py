"""Teaches a new GPT-2 to walk 2**n steps round a ring of letters. Usage: python own_task.py [STEPS]"""

import random
import sys

from transformers import Trainer, TrainingArguments, set_seed

import pencil_hf as pencil


@pencil.traced(call=lambda ring, n, x: f" {n} {x}")
def walk(ring, n, x):
    return ring[ring.index(x) + 1] if n == 0 else walk(ring, n - 1, walk(ring, n - 1, x))


def example(ring):
    with pencil.Trace() as trace:
        walk(ring, n := random.choice([5, 6]), x := random.choice(ITEMS))
    return {"prompt": f"{' '.join(ring)} {n} {x}", "completion": str(trace)}


set_seed(0)
ITEMS, steps = "abcdefghij", int(sys.argv[1]) if sys.argv[1:] else 1000
rings = dict.fromkeys(tuple(random.sample(ITEMS, 10)) for _ in range(200 + 2 * steps))  # each ring once
test, train = (rows := [example([*ring, ring[0]]) for ring in rings])[:200], rows[200:]

tokenizer = pencil.word_tokenizer([*ITEMS, *range(7)])
model = pencil.small_gpt2(tokenizer, layers=2, context=64)
pencil.enable_pencil(model, tokenizer)
print(pencil.dry_run(test, tokenizer))
data = pencil.tokenize_traces(train, tokenizer, window=40)  # short rows put many rings in each batch
args = TrainingArguments(max_steps=steps, per_device_train_batch_size=24, warmup_steps=0.05, save_steps=steps)
Trainer(model, args, pencil.PencilCollator(tokenizer, model), data, optimizers=(pencil.muon(model), None)).train()

result = pencil.evaluate(model, tokenizer, test, budget=1000)
print("{accuracy:.1%} of {problems} unseen problems right, peak context {peak_context}".format(**result))
