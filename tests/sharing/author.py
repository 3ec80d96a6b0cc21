"""Trains a model and shares it in every way. Writes what it generates to expected.json."""

import json
from pathlib import Path

import torch
from tiny_text import CHAT_TEMPLATE, enabled, fib_rows
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from pencil_hf import PencilCollator, describe_model, enable_pencil, tokenize_traces

set_seed(0)
model, tokenizer = enabled(dtype=torch.float32, initializer_range=0.2)
tokenizer.chat_template = CHAT_TEMPLATE
rows = [
    *fib_rows([2]),
    {"prompt": [{"role": "user", "content": "Your problem here"}], "completion": "[CALL][SEP]hi[RETURN]"},
]
data = [row for example in rows for row in tokenize_traces([example], tokenizer)]

args = TrainingArguments(
    "run",
    max_steps=80,
    learning_rate=1e-2,
    save_steps=80,
    push_to_hub=True,
    hub_model_id="me/checkpoint",
    use_cpu=True,
    disable_tqdm=True,
)
trainer = Trainer(model, args, PencilCollator(tokenizer, model=model), data, processing_class=tokenizer)
trainer.train()
model.push_to_hub("me/undescribed")

describe_model(model, prompt="fib 2 is", results={"one problem": {"accuracy": 0.5}})
model.push_to_hub("me/pushed")
model.save_pretrained("local")
model.save_pretrained("folder")
model.save_pretrained("folder", push_to_hub=True, repo_id="me/saved")
args = TrainingArguments("final", hub_model_id="me/trainer", use_cpu=True)
Trainer(model, args, PencilCollator(tokenizer, model=model)).push_to_hub()
model.push_to_hub("me/trainer")  # adds our section to Trainer's card

loaded = AutoModelForCausalLM.from_pretrained("me/pushed", trust_remote_code=True)
enable_pencil(loaded, tokenizer)
loaded.push_to_hub("me/pushed")

inputs = tokenizer("fib 2 is", return_tensors="pt")
output = model.eval().generate(
    **inputs, pencil=True, max_new_tokens=80, return_dict_in_generate=True, output_trace=True
)
stock = model.generate(**inputs, pencil=False, max_new_tokens=30)
expected = {"trace": output.traces[0], "reductions": output.reductions[0], "stock": stock[0].tolist()}
ids = torch.tensor([inputs["input_ids"][0].tolist() + output.traces[0]])
expected["loss"] = round(model(ids, labels=ids).loss.item(), 3)
Path("expected.json").write_text(json.dumps(expected))
