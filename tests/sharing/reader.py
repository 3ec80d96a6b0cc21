"""Uses the shared models where pencil_hf cannot be imported. Writes what happens to seen.json."""

import contextlib
import io
import json
import re
import sys
from pathlib import Path

sys.modules["pencil_hf"] = None

import torch  # noqa: E402
from huggingface_hub import ModelCard  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline  # noqa: E402


def load(name, **settings):
    return AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True, **settings)


def loss(model, trace):
    ids = torch.tensor([inputs["input_ids"][0].tolist() + trace])
    return round(model(ids, labels=ids).loss.item(), 3)


def generate(model):
    output = model.generate(**inputs, max_new_tokens=80, return_dict_in_generate=True, output_trace=True)
    stock = model.generate(**inputs, pencil=False, max_new_tokens=30)
    return {
        "trace": output.traces[0],
        "reductions": output.reductions[0],
        "stock": stock[0].tolist(),
        "loss": loss(model, output.traces[0]),
    }


def run_snippet(card):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(re.search(r"^```python\n(.*?)^```", ModelCard.load(card).text, re.DOTALL | re.MULTILINE)[1], {})
    return printed.getvalue()


inputs = AutoTokenizer.from_pretrained("me/pushed")("fib 2 is", return_tensors="pt")
repos = ["me/undescribed", "me/pushed", "me/saved", "me/trainer"]
seen = {"snippets": {repo: run_snippet(repo) for repo in repos}}
seen["pipeline"] = pipeline("text-generation", "me/pushed", trust_remote_code=True)("fib 2 is", do_sample=False)

load("me/pushed").save_pretrained("copy")
load("copy").push_to_hub("you/copy-of-copy")
seen["tokens"] = {
    name: generate(load(name)) for name in [*repos, "me/checkpoint", "folder", "copy", "you/copy-of-copy"]
}
seen["tokens"]["subfolder"] = generate(load("run", subfolder="checkpoint-80"))

with contextlib.chdir("local"):
    seen["snippets"]["local"] = run_snippet("README.md")

untrusted = AutoModelForCausalLM.from_pretrained("me/pushed")
seen["untrusted_tokens"] = untrusted.generate(**inputs, max_new_tokens=80)[0, inputs["input_ids"].shape[1] :].tolist()
seen["return_token"] = untrusted.config.pencil["return_token_id"]
try:
    untrusted.generate(**inputs, pencil=True)
except ValueError as error:
    seen["untrusted"] = str(error)
Path("seen.json").write_text(json.dumps(seen))
