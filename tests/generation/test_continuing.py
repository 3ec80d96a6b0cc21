"""A run that is cut anywhere goes on as the unbroken one did."""

from random import Random

import pytest
import torch
from generation.naive import CALL, RETURN, SEP, Script, pencil_model, random_trace, run
from oracle import reduced
from tiny import END, MARKERS
from transformers import AutoModelForCausalLM, AutoTokenizer

from pencil_hf import bundled_model, enable_pencil, reduce


@pytest.fixture(scope="module")
def solved():
    """The bundled model, a formula that takes a search, and the unbroken run."""
    tokenizer = AutoTokenizer.from_pretrained(bundled_model("sat"))
    model = AutoModelForCausalLM.from_pretrained(bundled_model("sat"))
    enable_pencil(model, tokenizer)
    prompt = tokenizer("#1 x1 x2 ; #2 ¬x1 x2 ; #3 x1 ¬x2 ; #4 ¬x1 ¬x2 ; #5 end <|endofprompt|>")["input_ids"]
    whole = run(model, [prompt])
    assert whole.reductions[0] > 5 and whole.finished == [True]
    return model, prompt, whole


@pytest.mark.parametrize("way", ["contexts", "sequences", "prompt and trace"])
def test_a_cut_at_every_token_continues_to_the_same_tokens(solved, way):
    model, prompt, whole = solved
    [trace] = whole.traces
    for cut in range(1, len(trace)):
        first = run(model, [prompt], max_new_tokens=cut)
        starts = {"contexts": first.contexts, "sequences": first.sequences.tolist()}
        second = run(model, starts.get(way, [prompt + first.traces[0]]))
        assert first.traces[0] + second.traces[0] == trace
        assert second.contexts == whole.contexts == [reduce(second.sequences[0], model.config)]


@pytest.mark.filterwarnings("ignore:.*not an answer")
@pytest.mark.parametrize("stride", [1, 3, 20])
def test_sequences_can_be_fed_back_again_and_again(solved, stride):
    model, prompt, whole = solved
    sequences = torch.tensor([prompt])
    for _ in range(0, whole.generated_tokens[0], stride):
        sequences = model.generate(sequences, max_new_tokens=stride)
    assert [reduce(sequences[0], model.config)] == whole.contexts


def test_a_batch_continues_from_its_sequences_and_their_mask(solved):
    model, prompt, whole = solved
    output = run(model, [prompt, prompt + whole.traces[0][:9]], max_new_tokens=25)
    rest = model.generate(output.sequences, attention_mask=output.attention_mask, return_dict_in_generate=True)
    assert rest.contexts == whole.contexts * 2


@pytest.mark.parametrize("seed", range(10))
def test_sequences_reduce_to_the_context_wherever_the_prompt_ends(seed):
    model, tokens = pencil_model(), [4, *random_trace(Random(seed), 30)]
    for cut in range(1, len(tokens)):
        script = Script({tuple(reduced(tokens[:cut], MARKERS)): tokens[cut:]})
        output = run(model, [tokens[:cut]], logits_processor=[script])
        assert reduced(output.sequences[0].tolist(), MARKERS) == output.contexts[0] == reduced(tokens, MARKERS)


def test_a_tools_result_inside_an_open_call_is_erased_with_it():
    model, request, result = pencil_model(), [CALL, 5, 6, END], [7, 7, 7]
    first = run(model, [[4]], logits_processor=[Script({(4,): request})])
    script = Script({(4, *request, *result): [SEP, 8, RETURN, END]})
    assert run(model, [first.contexts[0] + result], logits_processor=[script]).contexts == [[4, 8, END]]
