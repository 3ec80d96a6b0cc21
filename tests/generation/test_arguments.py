"""Each argument of `generate` works or is refused by name."""

import re
import warnings
from pathlib import Path
from threading import Thread

import pytest
import torch
import transformers as hf
from generation.naive import CALL, RETURN, SEP, Script, batch, contexts, naive_trace, pencil_model, run
from tiny import END, MARKERS, tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pencil_hf import PencilCache, PencilLogitsProcessor, word_tokenizer
from pencil_hf.core.settings import REFUSED

THOUGHT = [CALL, 6, 7, SEP, 8, RETURN, 9, END]


@pytest.fixture(scope="module")
def model():
    return pencil_model(context=64)


@pytest.fixture(scope="module")
def tokenizer():
    words = ["<end>", "[CALL]", "[SEP]", "[RETURN]", *"abcdefghijkl"]
    letters = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<end>"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>", pad_token="<end>")
    tokenizer.add_tokens(words[1:4], special_tokens=True)
    return tokenizer


def forced(model, scripts, **settings):
    return run(model, list(map(list, scripts)), logits_processor=[Script(scripts)], **settings)


@pytest.mark.parametrize("side", ["left", "right"])
def test_sequences_are_the_prompt_as_given_then_its_closing_markers_and_the_survivors(model, side):
    scripts = {(4,): THOUGHT, (5, CALL, 6, SEP, 7): [8, RETURN, END], (6,): [END]}
    inputs = batch(list(map(list, scripts)), side)
    sequences = model.generate(**inputs, pencil=True, logits_processor=[Script(scripts)], pad_token_id=15)
    assert torch.equal(sequences[:, :5], inputs["input_ids"])
    assert sequences[:, 5:].tolist() == [[8, 9, END], [RETURN, 8, END], [END, 15, 15]]
    assert not sequences.is_inference()


def test_each_row_says_why_it_stopped(model):
    scripts = {
        (4,): THOUGHT,
        (5,): [6, 15],
        (6,): [CALL, SEP, RETURN] * 40,
        (7,): [8] * 100,
        (CALL,): [SEP, RETURN],
        (8,): [9, 14],
    }
    criteria = [lambda input_ids, scores: input_ids[:, -1] == 14]
    output = forced(model, scripts, eos_token_id=[END, 15], max_new_tokens=90, stopping_criteria=criteria)
    assert output.stop_reasons == ["end", "end", "budget", "context", "empty", "criteria"]
    assert output.generated_tokens == [8, 2, 90, 64, 2, 2]


def test_a_return_may_follow_a_full_context(model):
    output = forced(model, {(4,): [CALL, *[5] * 60, SEP, 6, RETURN, END]})
    assert (output.stop_reasons, output.peak_context) == (["end"], [65])


def test_the_default_budget_suits_long_thoughts_and_max_length_counts_erased_tokens():
    model, scripts = pencil_model(), {(4, 5): [CALL, 6, SEP, RETURN] * 500 + [END]}
    model.generation_config.max_length = 50
    assert forced(model, scripts).stop_reasons == ["end"]
    assert forced(model, scripts, max_length=30).generated_tokens == [28]
    assert forced(model, scripts, generation_config=hf.GenerationConfig(max_new_tokens=7)).generated_tokens == [7]
    model.generation_config.max_new_tokens = 9
    assert forced(model, scripts).generated_tokens == [9]
    assert forced(model, scripts, max_length=30).generated_tokens == [28]
    assert forced(model, scripts, generation_config=hf.GenerationConfig(max_length=256)).generated_tokens == [254]


def test_the_generation_config_can_turn_the_rule_off_and_on():
    model, prompt = pencil_model(), torch.tensor([[4, CALL, 5, SEP, 6, RETURN]])
    stock = tiny_model("gpt2").generate(prompt, max_new_tokens=12)
    ours = model.generate(prompt, max_new_tokens=12)
    assert not torch.equal(ours, stock)
    for length in ({}, {"max_length": 9}):
        settings = {"suppress_tokens": [END], **length}
        assert torch.equal(
            model.generate(prompt, pencil=False, **settings), tiny_model("gpt2").generate(prompt, **settings)
        )
    assert torch.equal(model.generate(prompt, pencil=False, use_cache=False, max_new_tokens=12), stock)
    assert torch.equal(model.generate(prompt, hf.GenerationConfig(pencil=False, max_new_tokens=12)), stock)
    assert model.generate(prompt, hf.GenerationConfig(pencil=False, suppress_tokens=[END])).shape == (1, 26)
    model.generation_config.pencil = False
    assert torch.equal(model.generate(prompt, max_new_tokens=12), stock)
    assert torch.equal(model.generate(prompt, hf.GenerationConfig(pencil=True, max_new_tokens=12)), ours)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_new_tokens": 2}, "1 used up max_new_tokens"),
        ({"max_time": 0.0}, "max_time"),
        ({"stopping_criteria": [lambda ids, scores: ids[:, -1] == 7]}, "inside a call"),
    ],
)
def test_a_bare_tensor_of_unfinished_rows_warns_every_time(model, settings, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            model.generate(torch.tensor([[4]]), logits_processor=[Script({(4,): THOUGHT})], **settings)
    assert [cause in str(each.message) for each in caught] == [True] * 3
    assert forced(model, {(4,): THOUGHT}, **settings).finished == [False]


def test_an_end_token_inside_a_call_is_no_answer(model):
    assert forced(model, {(4,): [CALL, 5, END]}).finished == [False]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("last", [9, END])
def test_an_answer_is_finished_and_does_not_warn(model, last):
    settings = {"stopping_criteria": [lambda ids, scores: ids[:, -1] == last]}
    model.generate(torch.tensor([[4]]), logits_processor=[Script({(4,): THOUGHT})], **settings)
    assert forced(model, {(4,): THOUGHT}, **settings).finished == [True]


def test_minimum_length_counts_erased_tokens(model):
    class EndsAtOnce(Script):
        def __call__(self, input_ids, scores):
            forced = super().__call__(input_ids, scores)
            forced[0, END] = scores[0, END] + 1000
            return forced

    output = run(model, [[4]], logits_processor=[EndsAtOnce({(4,): THOUGHT})], min_new_tokens=6)
    assert output.traces == [[*THOUGHT[:6], END]]


def test_processors_and_criteria_see_only_the_contexts_that_occur(model, passes):
    trace = [*[CALL, 5, 6, 7, SEP, 8, RETURN] * 3, CALL, 5, 6, 9, END]
    script, seen = Script({(4,): trace}), []
    run(model, [[4]], logits_processor=[script], stopping_criteria=[lambda ids, scores: seen.append(ids[0].tolist())])
    assert script.seen == contexts([4], trace)
    assert seen == contexts([4], trace)[1:]
    assert len(passes) < len(trace)


def test_scores_and_logits_have_an_entry_for_each_generated_token(model):
    output = forced(model, {(4,): THOUGHT, (5,): [6, END]}, output_scores=True, output_logits=True)
    assert [step.shape for step in output.scores] == [step.shape for step in output.logits] == [(2, 16)] * len(THOUGHT)
    assert [int(step[0].argmax()) for step in output.scores] == THOUGHT
    assert torch.stack(output.logits).isfinite().all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 2},
        {"bad_words_ids": [[5, 5], [7]]},
        {"sequence_bias": [[[6], 2.0]]},
        {"min_length": 15},
        {"use_cache": False},
        {"prefix_allowed_tokens_fn": lambda row, ids: [4 + row, 8, 9 + len(ids) % 2]},
    ],
    ids=lambda settings: "".join(settings),
)
def test_without_markers_the_result_is_the_stock_one(model, settings):
    settings = batch([[4, 5, 6], [7, 8, 9]]) | settings | {"suppress_tokens": list(MARKERS), "max_new_tokens": 20}
    ours = model.generate(**settings, pencil=True, return_dict_in_generate=True)
    assert torch.equal(ours.sequences, model.generate(**settings, pencil=False))


def test_an_unmatched_return_is_forbidden_unless_allowed(model):
    settings = {"sequence_bias": [[[RETURN], 1000.0]], "max_new_tokens": 1}
    assert run(model, [[4, SEP, CALL]], **settings).traces != [[RETURN]]
    lenient = PencilLogitsProcessor(model.config, allow_unmatched_return=True)
    output = run(model, [[4, SEP, CALL]], logits_processor=[lenient], **settings)
    assert (output.sequences.tolist(), output.reductions) == ([[4, SEP, CALL, RETURN]], [0])


def test_the_logits_processor_stands_alone():
    scores = torch.zeros(3, 5)
    processed = PencilLogitsProcessor(MARKERS)(torch.tensor([[CALL, SEP], [SEP, CALL], [4, 4]]), scores)
    assert processed.isinf().nonzero().tolist() == [[1, RETURN], [2, RETURN]]
    assert not scores.any()


def test_stop_strings_match_the_live_context(model, tokenizer):
    output = forced(model, {(4,): THOUGHT, (5,): THOUGHT}, stop_strings=["ae"], tokenizer=tokenizer)
    assert output.stop_reasons == ["criteria", "end"]
    assert output.traces == [THOUGHT[:6], THOUGHT]


def test_stop_strings_work_on_whole_words(model):
    words = word_tokenizer(["one", "two", "three", "é"])  # ids 6 to 9, and no token for any other word
    scripts = {(4,): [6, 8, 7, 8, 9, END], (5,): [9, 9, END], (7, 8): [6, END]}
    output = forced(model, scripts, stop_strings=["two thr", "é é"], tokenizer=words)
    assert output.traces == [[6, 8, 7, 8], [9, 9], [6, END]]


def test_max_time_stops_a_row(model):
    assert forced(model, {(4,): THOUGHT}, max_time=0.0).stop_reasons == ["criteria"]


def test_a_stock_streamer_gets_every_token_and_ends(model, tokenizer):
    streamer = hf.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    thread = Thread(target=forced, args=(model, {(4,): THOUGHT}), kwargs={"streamer": streamer})
    thread.start()
    assert "".join(streamer) == "[CALL]cd[SEP]e[RETURN]f<end>"
    thread.join()


class Mirror:
    def __init__(self):
        self.context, self.ends = [], 0

    def put(self, tokens):
        self.context += tokens.flatten().tolist()

    def erase(self, start, stop):
        assert self.context.pop() == RETURN
        del self.context[start:stop]

    def end(self):
        self.ends += 1


@pytest.mark.parametrize("output_scores", [False, True])
def test_a_streamer_with_erase_can_mirror_the_context(output_scores):
    torch.manual_seed(0)
    model, mirror = pencil_model(vocab_size=5), Mirror()
    settings = {"do_sample": True, "suppress_tokens": [END], "max_new_tokens": 200, "output_scores": output_scores}
    output = run(model, [[4]], streamer=mirror, temperature=10.0, **settings)
    assert output.reductions[0] > 0
    assert (mirror.context, mirror.ends) == (output.sequences[0].tolist(), 1)


def test_a_streamer_ends_when_the_call_is_refused(model):
    mirror = Mirror()
    with pytest.raises(NotImplementedError, match="streamer"):
        run(model, [[4], [5]], streamer=mirror)
    assert mirror.ends == 1


def test_the_pipeline_returns_what_survives(model, tokenizer):
    pipeline = hf.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    scripts = {(4, 5): THOUGHT, (6, CALL, 7): [SEP, 9, RETURN, END]}
    results = pipeline(["ab", "c[CALL]d"], pencil=True, logits_processor=[Script(scripts)], batch_size=2)
    assert results == [[{"generated_text": "abef"}], [{"generated_text": "c[CALL]df"}]]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_only_an_empty_pencil_cache_is_accepted(model):
    cache = PencilCache()
    assert run(model, [[4, 5]], past_key_values=cache, max_new_tokens=9).traces == [naive_trace(model, [4, 5], 9)]
    model(torch.tensor([[4]]), past_key_values=cache)
    with pytest.raises(NotImplementedError, match="past_key_values"):
        run(model, [[4, 5]], past_key_values=cache)


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "num_beams": 2,
        "assistant_model": object(),
        "prompt_lookup_num_tokens": 3,
        "forced_eos_token_id": 0,
        "guidance_scale": 2.0,
        "inputs_embeds": torch.zeros(1, 1, 32),
        "position_ids": torch.zeros(1, 1),
        "token_type_ids": torch.zeros(1, 1),
        "output_hidden_states": True,
        "cache_implementation": "static",
        "past_key_values": hf.DynamicCache(),
        "synced_gpus": True,
        "stop_strings": ["a"],
        "max_length": 1,
        "max_new_tokns": 5,
    }.items(),
)
def test_refusals_name_the_argument(model, name, value):
    with pytest.raises((NotImplementedError, ValueError), match=name):
        run(model, [[4]], **{name: value})


@pytest.mark.parametrize(
    ("prompts", "cause"), [([[4], [4] * 65], "Prompt 1: .* has 65"), ([[], [4]], "Prompt 0: .* has 0")]
)
def test_a_prompt_that_does_not_fit_is_refused(model, prompts, cause):
    with pytest.raises(ValueError, match=cause):
        run(model, prompts)


def test_the_docs_name_every_refused_argument():
    page = (Path(__file__).parents[2] / "docs" / "generation.md").read_text(encoding="utf-8")
    assert {name for names in REFUSED.values() for name in names} <= set(re.findall(r"`(\w+)", page))
