"""Pushes a saved PENCIL model with a card, and runs it as others will. Usage: python share.py FOLDER REPO PROMPT

Log in first with `hf auth login`. A new repository is private. After own_task.py, try:

    python share.py trainer_output/checkpoint-1000 me/walk "c a j b d i f e h g c 5 a"
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import pencil_hf as pencil


def solve(model, tokenizer, prompt):
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=10_000, return_dict_in_generate=True)
    answer = tokenizer.decode(output.sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    if output.stop_reasons[0] != "end":
        answer = f"no answer, stopped by {output.stop_reasons[0]}"
    return answer, {"tokens generated": output.generated_tokens[0], "peak context": output.peak_context[0]}


folder, repo, prompt = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
pencil.enable_pencil(model, tokenizer)
answer, lengths = solve(model, tokenizer, prompt)
print("here:", answer, lengths)

pencil.describe_model(model, prompt=prompt, results={"the prompt above": lengths})
model.push_to_hub(repo, private=True)

# From here on, only transformers is needed.
model, tokenizer = (
    AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True),
    AutoTokenizer.from_pretrained(repo),
)
print("from the Hub:", *solve(model, tokenizer, prompt))
