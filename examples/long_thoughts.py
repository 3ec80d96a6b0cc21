"""SmolLM2 learns from ordinary solutions to think at length in a short context.

Usage: python long_thoughts.py FOLDER [--unconverted]. Trains an adapter into FOLDER, unless one is there, and tests it.
"""

import argparse
import itertools
import random
import time
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import pencil_hf as pencil

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BF16 = pencil.has_fast_bfloat16()
RULE = "At each step, add the code's first two digits, append the sum's last digit, and drop the first digit."
# How many steps a solution takes, and for a test how many problems it has.
LESSONS = range(2, 19)
TESTS = {"long": (range(78, 91), 40), "longer": (range(240, 261), 4), "past the context": (range(320, 361), 6)}


def problem(code, steps):
    """`None` unless the solution takes a number of steps in `steps`."""
    question, lines = f"Start from {code}. Which code first ends in 00?", [f"The code is now {code}."]
    while not code.endswith("00") and len(lines) <= steps.stop:
        total = int(code[0]) + int(code[1])
        addition, code = f"{code[0]} + {code[1]} = {total}", f"{code[1:]}{total % 10}"
        lines.append(f"Its first two digits make {addition}. The code is now {code}.")
    if len(lines) - 1 not in steps:
        return None
    prompt = [{"role": "system", "content": RULE}, {"role": "user", "content": question}]
    answer = f"The answer is {code}."
    return {"prompt": prompt, "completion": "\n".join(lines) + f"\n\n{answer}", "answer": answer}


def problems(steps, count, without=()):
    """The same each time, and each with an answer of its own. Solutions that share a code would share their answer."""
    answers, rows = {row["answer"] for row in without}, []
    for code in random.Random(0).sample(range(10**5), 10**5):
        if len(rows) < count and (row := problem(f"{code:05}", steps)) and row["answer"] not in answers:
            answers.add(row["answer"])
            rows.append(row)
    return rows


def lessons(count):
    """No code that a test's solution passes through is in any of them."""
    return problems(LESSONS, count, without=[row for test in TESTS.values() for row in problems(*test)])


def base_model():
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype="bfloat16")
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    pencil.enable_pencil(model, tokenizer)
    return model, tokenizer


def load(folder):
    model, tokenizer = base_model()
    return PeftModel.from_pretrained(model, folder).merge_and_unload(), tokenizer


def train(folder, tokens, convert):
    set_seed(0)
    model, tokenizer = base_model()
    rows = lessons(tokens // 250 + 1)
    if convert:
        rows = pencil.convert_cot(rows, tokenizer, max_context=200, summary_tokens=14)
    data = pencil.tokenize_traces(rows, tokenizer)
    data = data.take(sum(total <= tokens for total in itertools.accumulate(map(len, data["input_ids"]))))

    markers = pencil.marker_rows(model)
    lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", trainable_token_indices=markers)
    model = get_peft_model(model if BF16 else model.float(), lora)
    args = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        adam_beta2=0.95,
        warmup_steps=0.05,
        bf16=BF16,
        use_cpu=not torch.accelerator.is_available(),
        logging_steps=20,
        save_strategy="no",
    )
    Trainer(model, args, pencil.PencilCollator(tokenizer, model), data).train()
    model.to(torch.bfloat16).save_pretrained(folder, save_embedding_layers=False)


def evaluate(model, tokenizer, rows):
    """All problems are one batch. A reply is right if it ends, and with the answer."""
    prompts = [row["prompt"] for row in rows]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    solutions = [len(tokenizer.encode(row["completion"], verbose=False)) for row in rows]
    model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True)  # compiles the kernels
    start = time.process_time()
    output = model.generate(**inputs, max_new_tokens=max(solutions) * 4 // 3 + 30, return_dict_in_generate=True)
    seconds = time.process_time() - start

    replies = tokenizer.batch_decode(output.contexts, skip_special_tokens=True)
    outcomes = zip(output.finished, replies, rows, output.generated_tokens, strict=True)
    right = [tokens for finished, reply, row, tokens in outcomes if finished and reply.endswith(row["answer"])]
    config, peak = model.config, max(output.peak_context)
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    return {
        "right": f"{len(right)} of {len(rows)}",
        "tokens in a solution": f"{min(solutions):,} to {max(solutions):,}",
        "tokens written, mean": f"{sum(output.generated_tokens) // len(rows):,}",
        "most tokens before a right answer": f"{max(right, default=0):,}",
        "peak context": f"{peak:,}",
        "peak cache a problem": f"{peak * token_bytes / 1e6:.1f} MB",
        "CPU time a problem": f"{seconds / len(rows):.1f} s",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--unconverted", action="store_true", help="train on the solutions as they are")
    parser.add_argument("--tokens", type=int, default=160_000, help="to train on")
    parser.add_argument("--tests", nargs="*", choices=TESTS, default=TESTS)
    parser.add_argument("--count", type=int, help="only so many problems of each test")
    options = parser.parse_args()
    if not (options.folder / "adapter_config.json").exists():
        train(options.folder, options.tokens, convert=not options.unconverted)
    model, tokenizer = load(options.folder)
    for name in options.tests:
        print(f"{name}:", evaluate(model, tokenizer, problems(*TESTS[name])[: options.count]), flush=True)
