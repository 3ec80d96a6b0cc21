"""Uses the shared models where pencil_hf cannot be imported. Writes what happens to seen.json."""

import contextlib
import io
import json
import re
import sys
from pathlib import Path

sys.modules["pencil_hf"] = None

from huggingface_hub import ModelCard  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)


def generate(model):
    output = model.generate(**inputs, pencil=True, max_new_tokens=80, return_dict_in_generate=True, output_trace=True)
    stock = model.generate(**inputs, max_new_tokens=30)
    return {"trace": output.traces[0], "reductions": output.reductions[0], "stock": stock[0].tolist()}


def run_snippet(card):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(re.search(r"^```python\n(.*?)^```", ModelCard.load(card).text, re.DOTALL | re.MULTILINE)[1], {})
    return printed.getvalue()


inputs = AutoTokenizer.from_pretrained("me/pushed")("fib 2 is", return_tensors="pt")
repos = ["me/checkpoint", "me/undescribed", "me/pushed", "me/saved", "me/trainer"]
seen = {"snippets": {repo: run_snippet(repo) for repo in repos}}

load("me/pushed").save_pretrained("copy")
load("copy").push_to_hub("you/copy-of-copy")
seen["tokens"] = {name: generate(load(name)) for name in [*repos, "folder", "copy", "you/copy-of-copy"]}

with contextlib.chdir("local"):
    seen["snippets"]["local"] = run_snippet("README.md")

try:
    generate(AutoModelForCausalLM.from_pretrained("me/pushed"))
except ValueError as error:
    seen["untrusted"] = str(error)
Path("seen.json").write_text(json.dumps(seen))
