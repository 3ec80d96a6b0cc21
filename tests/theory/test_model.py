"""A compiled model behaves like any other: stock generation, batches, saving and loading."""

import json
import os
import subprocess
import sys

import pytest
import torch

from pencil_hf import PencilCache, enable_pencil
from pencil_hf.theory import fasp
from pencil_hf.theory.turing import TuringTransformer, parse_machine, prompt_tokens, trace_tokens

MACHINE = parse_machine("1RB1RZ_1LB0RC_1LC1LA")


@pytest.fixture
def brackets():
    depth = fasp.seq_sum(fasp.embed({"(": 1, ")": -1}))
    return fasp.compile_program(fasp.Program({fasp.END: depth == 0, "(": 0, ")": depth > 0}))


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"do_sample": True, "temperature": 5.0}])
def test_stock_generation_of_a_padded_batch(brackets, options):
    model, tokenizer = brackets
    inputs = tokenizer(["( ( ) ( (", "("], padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=9, **options)
    assert tokenizer.batch_decode(output, skip_special_tokens=True) == ["( ( ) ( ( ) ) )", "( )"]


def test_generation_without_any_attention():
    model, tokenizer = fasp.compile_program(fasp.Program({"a": fasp.length < 3, "b": fasp.length >= 3}))
    assert tokenizer.decode(model.generate(torch.tensor([[1]]), max_new_tokens=4)[0]) == "b a a b b"


def test_a_cache_cut_back_gives_the_same_stream(brackets):
    model, tokenizer = brackets
    ids = tokenizer("( ( ) ( ( ) )", return_tensors="pt").input_ids
    cache = PencilCache()
    model(torch.cat([ids[:, :3], ids], dim=1), past_key_values=cache)
    cache.keep([3])
    resumed = model(ids[:, 3:], past_key_values=cache, output_hidden_states=True).hidden_states[-1]
    torch.testing.assert_close(resumed, model(ids, output_hidden_states=True).hidden_states[-1][:, 3:])


def test_what_would_be_inexact_is_refused(brackets):
    model, tokenizer = brackets
    ids = torch.tensor([[1, 1]])
    with pytest.raises(Exception, match="Missing"):
        tokenizer("( x )")
    with pytest.raises(ValueError, match="must be additive"):
        model(ids, attention_mask=torch.ones(1, 1, 2, 2, dtype=bool).tril())
    with pytest.raises(NotImplementedError, match="Add the tokens to the program"):
        enable_pencil(model, tokenizer)
    with pytest.raises(ValueError, match="only in float64"):
        model.float()(ids)


@pytest.mark.parametrize("options", [{}, {"pencil_drafts": False}, {"do_sample": True}])
def test_a_batch_of_tapes_under_the_rule(options):
    machine = parse_machine("0 _ _ l 1\n0 * * r 0\n1 1 0 l 1\n1 * 1 * halt")
    transformer, tapes = TuringTransformer(machine), ["1011", "", "111111"]
    inputs = transformer.tokenizer(
        [" ".join(prompt_tokens(machine, tape)) for tape in tapes], padding=True, return_tensors="pt"
    )
    output = transformer.model.generate(
        **inputs, pencil=True, return_dict_in_generate=True, output_trace=True, **options
    )
    traces = list(map(transformer.tokenizer.convert_ids_to_tokens, output.traces))
    assert traces == [list(trace_tokens(machine, tape)) for tape in tapes]


def test_loading_keeps_every_weight(tmp_path):
    transformer = TuringTransformer(MACHINE)
    transformer.model.save_pretrained(tmp_path)
    loaded = fasp.FaspForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), transformer.model.state_dict(), rtol=0, atol=0)
    assert loaded.config.dimensions == transformer.model.config.dimensions


STRANGER = """
import json, sys
sys.modules["pencil_hf"] = None  # importing it now fails
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
inputs = tokenizer("[CALL]", return_tensors="pt")
output = model.generate(**inputs, pencil=True, return_dict_in_generate=True, output_trace=True)
print(json.dumps(tokenizer.convert_ids_to_tokens(output.traces[0])))
"""


def test_a_saved_model_runs_without_this_package(tmp_path):
    transformer = TuringTransformer(MACHINE)
    transformer.model.save_pretrained(tmp_path / "model")
    transformer.tokenizer.save_pretrained(tmp_path / "model")
    environment = {**os.environ, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", STRANGER, str(tmp_path / "model")]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == list(trace_tokens(MACHINE))


def test_the_card_has_a_prompt_that_runs_the_machine(tmp_path):
    TuringTransformer(parse_machine("1RZ---", tape="1")).model.save_pretrained(tmp_path)
    assert "prompt = '[CALL] A,1,S'" in (tmp_path / "README.md").read_text()
