"""A new GPT-2 learns by reward to erase its thoughts. Usage: python grpo.py [--seeds 0 1 2] [--image grpo.png]

The task is to add eight digits, modulo 10, by counting. The model first imitates traces that close only one thought
in five with [RETURN]. GRPO then rewards right answers, and the more the shorter their peak context.
"""

import argparse
import itertools
import random

from datasets import Dataset
from matplotlib.figure import Figure
from transformers import PrinterCallback, Trainer, TrainingArguments, set_seed
from trl import GRPOConfig

import pencil_hf as pencil

PLACES, CONTEXT = "abcdefgh", 192
QUIET = {"save_strategy": "no", "disable_tqdm": True, "report_to": "none", "bf16": False}
# The names under which the trainer logs them, on unseen problems.
CURVES = {
    "thoughts erased": "eval_completions/mean_reductions",
    "mean peak context": "eval_completions/mean_peak_context",
    "accuracy": "eval_rewards/unscaled",
}


def problem(digits):
    prompt = " ".join(f"{place} {digit}" for place, digit in zip(PLACES, digits, strict=True))
    return {"prompt": prompt, "answer": f"= {sum(digits) % 10}"}


def demonstration(digits):
    """Adding the 2 at place c to a total of 5 reads `[CALL] c 2 5 c 1 6 c 0 7 [SEP] c 7`."""
    trace, total = "", 0
    erases = random.random() ** 4  # a fifth on average, but a few traces show what a tidy context looks like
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


def reinforce(model, problems, unseen, tokenizer, seed, steps):
    """Returns the scores on `unseen` before the first step, along the way and after the last."""
    args = GRPOConfig(
        max_steps=steps,
        learning_rate=2e-4,
        temperature=0.7,
        per_device_train_batch_size=32,
        max_completion_length=CONTEXT,
        scale_rewards="none",  # or a few tokens saved would weigh as much as a right answer
        gradient_checkpointing=False,
        eval_strategy="steps",
        eval_steps=max(steps // 5, 1),
        eval_on_start=True,
        num_generations_eval=1,
        per_device_eval_batch_size=len(unseen),
        seed=seed,
        **QUIET,
    )
    data = [Dataset.from_list(list(map(problem, each))) for each in (problems, unseen)]
    reward = pencil.ShortContextReward(is_right, max_context=CONTEXT)
    trainer = pencil.PencilGRPOTrainer(model, reward, args, *data, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "eval_reward" in entry]


def draw(runs, path):
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for panel, (label, key) in zip(figure.subplots(1, len(CURVES)), CURVES.items(), strict=True):
        for seed, scores in runs.items():
            panel.plot([each["step"] for each in scores], [each[key] for each in scores], ".-", label=f"seed {seed}")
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
    changes = (f"{label} {scores[0][key]:.4g} -> {scores[-1][key]:.4g}" for label, key in CURVES.items())
    print(f"seed {seed}: {', '.join(changes)}", flush=True)
draw(runs, options.image)
