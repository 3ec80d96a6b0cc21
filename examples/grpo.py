"""A new GPT-2 learns by reward to erase its thoughts. Usage: python grpo.py [--seeds 0 1 2] [--image grpo.png]

The task is to add eight digits, modulo 10, by counting. The model first imitates traces that close only one thought
in five with [RETURN]. GRPO then rewards right answers, and the more the shorter their peak context.
"""

import argparse
import itertools
import random
from statistics import fmean

from datasets import Dataset
from matplotlib.figure import Figure
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed
from trl import GRPOConfig

import pencil_hf as pencil

PLACES, CONTEXT, TEMPERATURE = "abcdefgh", 192, 0.7
QUIET = {"save_strategy": "no", "disable_tqdm": True, "report_to": "none", "bf16": False}


def problem(digits):
    prompt = " ".join(f"{place} {digit}" for place, digit in zip(PLACES, digits, strict=True))
    return {"prompt": prompt, "answer": f"= {sum(digits) % 10}"}


def demonstration(digits):
    """Adding the 2 at place c to a total of 5 reads `[CALL] c 2 5 c 1 6 c 0 7 [SEP] c 7`."""
    trace, total = "", 0
    erases = random.betavariate(0.1, 0.4)  # a fifth on average; enough traces are tidy to teach such contexts too
    for place, digit in zip(PLACES, digits, strict=True):
        counting = " ".join(f"{place} {digit - step} {(total + step) % 10}" for step in range(digit + 1))
        total = (total + digit) % 10
        trace += f" [CALL] {counting} [SEP] {place} {total}" + " [RETURN]" * (random.random() < erases)
    return {"prompt": problem(digits)["prompt"], "completion": f"{trace} = {total}"}


def is_right(completions, answer, stop_reason, **_):
    outcomes = zip(completions, answer, stop_reason, strict=True)
    return [float(reason == "end" and text.endswith(right)) for text, right, reason in outcomes]


def imitate(problems, tokenizer, seed):
    model = pencil.small_gpt2(tokenizer, layers=2, width=64, context=CONTEXT)
    pencil.enable_pencil(model, tokenizer)
    data = pencil.tokenize_traces(list(map(demonstration, problems)), tokenizer)
    args = TrainingArguments(num_train_epochs=1, per_device_train_batch_size=8, warmup_steps=0.05, seed=seed, **QUIET)
    collator, optimizer = pencil.PencilCollator(tokenizer, model), pencil.muon(model, lr=5e-3)
    trainer = Trainer(model, args, collator, data, optimizers=(optimizer, None))
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return model


def score(model, tokenizer, rows):
    """By `generate`, as the model will be used. Unlike a rollout, it never writes a [RETURN] that closes nothing."""
    inputs = tokenizer([row["prompt"] for row in rows], return_tensors="pt").to(model.device)
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0}
    output = model.generate(**inputs, **sampling, max_new_tokens=CONTEXT, return_dict_in_generate=True)
    replies = tokenizer.batch_decode(output.contexts, skip_special_tokens=True)
    return {
        "thoughts erased": fmean(output.reductions),
        "mean peak context": fmean(output.peak_context),
        "accuracy": fmean(is_right(replies, [row["answer"] for row in rows], output.stop_reasons)),
    }


def reinforce(model, problems, unseen, tokenizer, seed, steps):
    """Returns the scores on `unseen` before the first step, along the way and after the last, by step."""
    args = GRPOConfig(
        max_steps=steps,
        learning_rate=2e-4,
        temperature=TEMPERATURE,
        per_device_train_batch_size=32,
        max_completion_length=CONTEXT,
        scale_rewards="none",  # or a few tokens saved would weigh as much as a right answer
        gradient_checkpointing=False,
        seed=seed,
        **QUIET,
    )
    scores = {}

    class Scoring(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step % 10 == 0 or state.global_step == steps:
                scores[state.global_step] = score(model, tokenizer, list(map(problem, unseen)))

        on_train_begin = on_step_end

    reward = pencil.ShortContextReward(is_right, max_context=CONTEXT)
    data = Dataset.from_list(list(map(problem, problems)))
    trainer = pencil.PencilGRPOTrainer(model, reward, args, data, processing_class=tokenizer, callbacks=[Scoring()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return scores


def draw(runs, path):
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    labels = next(iter(runs.values()))[0]
    for panel, label in zip(figure.subplots(1, len(labels)), labels, strict=True):
        for seed, scores in runs.items():
            panel.plot(list(scores), [each[label] for each in scores.values()], ".-", label=f"seed {seed}")
        panel.set(xlabel="GRPO step", title=label, ylim=(0, 1.02 * panel.get_ylim()[1]))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--demonstrations", type=int, default=8000)
parser.add_argument("--steps", type=int, default=50, help="of GRPO")
parser.add_argument("--unseen", type=int, default=500)
parser.add_argument("--image", default="grpo.png")
options, runs = parser.parse_args(), {}

tokenizer = pencil.word_tokenizer([*PLACES, *range(10), "="])
for seed in options.seeds:
    set_seed(seed)
    problems = list(itertools.product(range(1, 5), repeat=len(PLACES)))  # each once
    random.shuffle(problems)
    unseen, problems = problems[: options.unseen], problems[options.unseen :]
    model = imitate(problems[: options.demonstrations], tokenizer, seed)
    scores = runs[seed] = reinforce(model, problems, unseen, tokenizer, seed, options.steps)
    changes = (f"{label} {before:.4g} -> {scores[options.steps][label]:.4g}" for label, before in scores[0].items())
    print(f"seed {seed}: {', '.join(changes)}", flush=True)
draw(runs, options.image)
