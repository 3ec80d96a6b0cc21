"""What earlier releases saved opens, and means the same. Each release's own code, from git, saves it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from datasets import load_from_disk
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from pencil_hf import PencilCollator, enable_pencil

RELEASES = {"0.1.0": "0cac1a2", "0.2.0": "4353bec"}
AUTHOR = """
import json, transformers as hf, pencil_hf as pencil
from pencil_hf.tasks.formulas.formula import Formula
from pencil_hf.tasks.setting import Setting

folder = pencil.bundled_model("sat")
model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
pencil.enable_pencil(model, tokenizer)
model.save_pretrained("model")
setting, formula = Setting("sat"), Formula.of([[1, 2], [-1, 2], [1, -2], [-1, -2]])
prompt, trace = " ".join(setting.prompt(formula)[1:]), " ".join(setting.completion(formula)[:-1])
rows = [{"prompt": prompt, "completion": text} for text in (trace, trace + " x3")]
data = pencil.tokenize_traces(rows, tokenizer, window=40)
data.save_to_disk("data")
inputs = tokenizer(prompt, return_tensors="pt")
output = model.generate(**inputs, pencil=True, return_dict_in_generate=True, output_trace=True)
loss = model(**pencil.PencilCollator(tokenizer, model)(list(data))).loss.item()
print(json.dumps({"prompt": prompt, "trace": output.traces[0], "loss": loss, "package": pencil.__file__}))
"""


@pytest.fixture(scope="module", params=RELEASES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASES[request.param], "pencil_hf"]
    if (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("this checkout has no history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-c", AUTHOR],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    expected = json.loads(done.stdout.splitlines()[-1])
    assert Path(expected["package"]).is_relative_to(folder)
    return folder, expected


@pytest.mark.xdist_group("releases")
def test_a_folder_and_a_data_set_mean_the_same(saved):
    folder, expected = saved
    tokenizer, rows = AutoTokenizer.from_pretrained(folder / "model"), load_from_disk(folder / "data")
    inputs = tokenizer(expected["prompt"], return_tensors="pt")

    def trace(model, **settings):
        return model.generate(**inputs, **settings, return_dict_in_generate=True, output_trace=True).traces[0]

    model = AutoModelForCausalLM.from_pretrained(folder / "model", trust_remote_code=True)
    assert trace(model, pencil=True) == expected["trace"]  # its own code
    enable_pencil(model, tokenizer)
    assert trace(model) == expected["trace"]
    for batch in (
        PencilCollator(tokenizer, model)(list(rows)),
        DataCollatorForSeq2Seq(tokenizer)(list(rows.remove_columns("seq_lengths"))),
    ):
        with torch.no_grad():
            assert model(**batch).loss.item() == pytest.approx(expected["loss"], rel=1e-4)

    model.save_pretrained(folder / "model")  # the upgrade, in place
    assert trace(AutoModelForCausalLM.from_pretrained(folder / "model", trust_remote_code=True)) == expected["trace"]
