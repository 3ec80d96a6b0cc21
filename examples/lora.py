"""Teaches SmolLM2 to reverse a list by halves, with LoRA. Usage: python lora.py FOLDER [STEPS] [TEST_PROBLEMS]"""

import random
import re
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import pencil_hf as pencil

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BF16 = pencil.has_fast_bfloat16()
WORDS = re.findall(r"\w+", "cat dog fish bird horse cow sheep pig tree rock river cloud star moon fire snow rain wind")
WORDS += re.findall(r"\w+", "book door chair table cup key box ball car boat train road bread milk egg rice salt tea")


def spell(words):
    return " " + " ".join(words)


@pencil.traced(call=spell, answer=spell)
def reverse(words):
    half = len(words) // 2
    return words[::-1] if len(words) <= 2 else reverse(words[half:]) + reverse(words[:half])


def example(words):
    with pencil.Trace() as trace:
        answer = reverse(words)
    prompt = [{"role": "system", "content": "Reverse the list."}, {"role": "user", "content": "List:" + spell(words)}]
    return {"prompt": prompt, "completion": str(trace), "answer": list(answer)}


def problems(count):
    """The same each time, and no list twice. The first ones are kept for testing."""
    set_seed(0)
    return [example(words) for words in dict.fromkeys(tuple(random.sample(WORDS, 8)) for _ in range(count))]


def evaluate(model, tokenizer, rows):
    """A reply is right if it ends, and its last eight words from the list are the answer."""
    prompts = [row["prompt"] for row in rows]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    output = model.eval().generate(**inputs.to(model.device), max_new_tokens=100, return_dict_in_generate=True)
    replies = tokenizer.batch_decode(output.sequences[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    answers = [[word for word in re.findall(r"\w+", reply.lower()) if word in WORDS][-8:] for reply in replies]
    outcomes = zip(output.stop_reasons, answers, rows, strict=True)
    return {
        "accuracy": sum(reason == "end" and answer == row["answer"] for reason, answer, row in outcomes) / len(rows),
        "reductions a problem": sum(output.reductions) / len(rows),
        "tokens a problem": sum(output.generated_tokens) / len(rows),
        "peak context": max(output.peak_context),
    }


def main(folder, steps=240, tests=50):
    Path(folder).mkdir(parents=True)  # fails rather than overwrite an earlier run
    rows = problems(tests + 4 * steps)
    test, train = rows[:tests], rows[tests:]

    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype="bfloat16" if BF16 else "float32")
    pencil.enable_pencil(model, tokenizer)
    print(pencil.dry_run(test, tokenizer))
    before = evaluate(model, tokenizer, test)
    print("before:", before)

    lora = LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", trainable_token_indices=pencil.marker_rows(model)
    )
    model = get_peft_model(model, lora)
    args = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        warmup_steps=0.05,
        bf16=BF16,
        use_cpu=not torch.accelerator.is_available(),
        logging_steps=20,
        save_strategy="no",
    )
    collator = pencil.PencilCollator(tokenizer, model=model)
    Trainer(model, args, collator, pencil.tokenize_traces(train, tokenizer)).train()

    model = model.merge_and_unload()
    after = evaluate(model, tokenizer, test)
    print("after:", after)
    results = {f"{tests} unseen lists, before fine-tuning": before, f"{tests} unseen lists": after}
    pencil.describe_model(model, prompt=test[0]["prompt"], summary="Reverses a list of eight words.", results=results)
    model.save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
