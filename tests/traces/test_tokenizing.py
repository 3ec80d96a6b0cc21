import pytest
import torch
from datasets import Dataset, DatasetDict, IterableDataset, load_dataset
from tiny_text import bpe_tokenizer, enabled, fib_rows, sentencepiece_tokenizer
from torch.utils.data import DataLoader

from pencil_hf import PencilCollator, Trace, dry_run, escape, tokenize_traces, word_tokenizer
from pencil_hf.core.markers import marker_ids
from pencil_hf.core.rule import replay

OTHER_SPELLINGS = ("<think>", "<so>", "</think>")
KINDS = pytest.mark.parametrize("make", [bpe_tokenizer, sentencepiece_tokenizer])


@pytest.fixture
def tokenizer():
    return enabled()[1]


def parts(row):
    start = row["labels"].count(-100)
    assert row["labels"][start:] == row["input_ids"][start:]
    return row["input_ids"][:start], row["input_ids"][start:]


def one(tokenizer, **row):
    (row,) = tokenize_traces([row], tokenizer)
    return parts(row)


def answering(text, tokenizer=None):
    trace = Trace(tokenizer)
    with trace.call(text) as call:
        call.answer(text)
    return str(trace)


@KINDS
def test_the_prompt_has_the_ids_of_generation_and_the_trace_is_the_text_given(make):
    tokenizer = enabled(tokenizer=make())[1]
    completion = "a[CALL]\n\n a [SEP]a\n[RETURN]"
    prompt, trace = one(tokenizer, prompt="the su", completion=completion)
    assert prompt == tokenizer("the su")["input_ids"]
    assert tokenizer.decode(prompt + trace).endswith("the su" + completion + tokenizer.eos_token)
    assert one(tokenizer, prompt="the su", completion=completion + tokenizer.eos_token) == (prompt, trace)


@KINDS
def test_marker_text_stays_text(make):
    tokenizer = enabled(tokenizer=make())[1]
    text, markers = " a [CALL] [SEP][RETURN].", marker_ids(tokenizer)
    prompt, trace = one(tokenizer, prompt=escape(text), completion=answering(text))
    assert prompt == tokenizer(escape(text))["input_ids"]
    assert [token for token in prompt + trace if token in markers] == list(markers)
    assert tokenizer.decode(replay(prompt, trace, markers).context, skip_special_tokens=True).endswith(text)


def test_text_that_looks_escaped_comes_back_as_it_was(tokenizer):
    text = f"a\u2060b {escape('[SEP]')} é"
    _, trace = one(tokenizer, prompt="q", completion=answering(text))
    assert tokenizer.decode(trace, skip_special_tokens=True) == text * 2


def test_a_vocabulary_of_words_never_turns_marker_text_into_a_marker():
    with pytest.raises(ValueError, match="Row 0: .*not in its vocabulary"):
        one(word_tokenizer("q"), prompt="q", completion=answering(" [SEP] "))
    tokenizer = word_tokenizer(["q", "[UNK]"])
    _, trace = one(tokenizer, prompt="q", completion=answering(" [SEP] "))
    assert trace.count(marker_ids(tokenizer).sep) == 1


def test_other_spellings_are_read_from_either_kind_of_trace():
    tokenizer = enabled(markers=OTHER_SPELLINGS)[1]
    expected = one(tokenizer, prompt="q", completion="<think> a<so> a</think>")
    assert [token for token in expected[1] if token in marker_ids(tokenizer)] == list(marker_ids(tokenizer))
    assert one(tokenizer, prompt="q", completion=answering(" a")) == expected
    assert one(tokenizer, prompt="q", completion=answering(" a", tokenizer)) == expected

    _, trace = one(tokenizer, prompt="q", completion=answering("<so>[SEP]", tokenizer))
    assert tokenizer.decode(trace, skip_special_tokens=True) == "<so>[SEP]" * 2
    with pytest.raises(ValueError, match="both spellings"):
        one(tokenizer, prompt="q", completion=answering("<so>"))


def test_every_kind_of_data_set_gives_the_same_rows(tokenizer, tmp_path):
    rows = [{**row, "note": 1} for row in fib_rows(range(7))] * 3
    dataset = Dataset.from_list(rows)
    dataset.to_json(tmp_path / "rows.jsonl")
    expected = list(tokenize_traces(rows, tokenizer, window=50))
    assert len(expected) > len(rows)
    streams = load_dataset("json", data_files=str(tmp_path / "rows.jsonl"), streaming=True, cache_dir=tmp_path)
    for result in (
        tokenize_traces(dataset, tokenizer, window=50, num_proc=2),
        tokenize_traces(dataset.with_format("numpy"), tokenizer, window=50),
        tokenize_traces(DatasetDict(test=dataset), tokenizer, window=50)["test"],
        tokenize_traces(IterableDataset.from_generator(rows.__iter__), tokenizer, window=50),
        tokenize_traces(streams, tokenizer, window=50)["train"],
    ):
        assert list(result) == expected


def test_a_stream_reaches_the_workers_of_a_data_loader(tokenizer):
    rows = fib_rows(range(7))
    stream = tokenize_traces(Dataset.from_list(rows).to_iterable_dataset(), tokenizer, window=50)
    assert list(DataLoader(stream, batch_size=None, num_workers=1)) == list(tokenize_traces(rows, tokenizer, window=50))


def test_a_large_vocabulary_gets_shorter_windows(tokenizer):
    rows = [{"prompt": "q", "completion": "[CALL]a[SEP]a[RETURN]" * 1600}]
    assert len(tokenize_traces(rows, tokenizer, max_context=2000)) == 1
    tokenizer.add_tokens([f"<word {number}>" for number in range(4096)])
    assert len(tokenize_traces(rows, tokenizer, max_context=2000)) == 4


def test_windows_keep_the_loss():
    model, tokenizer = enabled()
    collator = PencilCollator(tokenizer, model=model)
    whole, cut = (list(tokenize_traces(fib_rows([5]), tokenizer, window=window)) for window in (1000, 16))
    assert len(whole) == 1 < len(cut)
    torch.testing.assert_close(model(**collator(cut)).loss, model(**collator(whole)).loss)


@pytest.mark.parametrize(
    ("prompt", "completion", "cause"),
    [
        ("q", "a[RETURN]", r"no \[CALL\]"),
        ("q", "[CALL]a[RETURN]", r"no \[CALL\]"),
        ("[CALL]", "[SEP][RETURN]", "no token to predict from"),
        ("q", " 1" * 300, "at most 256"),
        ("", "a", "prompt is empty"),
        ("q", None, "needs 'prompt' and 'completion'"),
        ("q", "a<|endoftext|>b", "would stop"),
    ],
)
def test_a_bad_trace_is_reported_with_its_row_and_cause(tokenizer, prompt, completion, cause):
    dataset = Dataset.from_list([*fib_rows([2] * 20), {"prompt": prompt, "completion": completion}])
    with pytest.raises(ValueError, match=f"Row 20 of 'test': .*{cause}"):
        tokenize_traces(DatasetDict(test=dataset), tokenizer)
    with pytest.raises(ValueError, match=f"Row 20: .*{cause}"):
        list(tokenize_traces(dataset.to_iterable_dataset(), tokenizer))


def test_missing_columns_and_missing_markers_are_named(tokenizer):
    with pytest.raises(ValueError, match="needs 'prompt' and 'completion'.*'text'"):
        tokenize_traces([{"text": "a"}], tokenizer)
    with pytest.raises(ValueError, match=r"no \[CALL\] token"):
        tokenize_traces(fib_rows([1]), bpe_tokenizer())


def test_dry_run_counts_tokens():
    rows = [{"prompt": "q q", "completion": " [CALL] t t t [SEP] a [RETURN]" * calls} for calls in (1, 3)]
    report = dry_run(rows, word_tokenizer("q t a"))
    assert (report.prompt_tokens, report.generated_tokens, report.reductions) == ([3, 3], [8, 22], [1, 3])
    assert (report.peak_context, report.cot_context, report.too_long) == ([10, 12], [11, 25], [])
    assert "needs 2.1 times" in str(report)
    with pytest.raises(ValueError, match="Row 1: .*RETURN"):
        dry_run([rows[0], {"prompt": "q", "completion": "[RETURN]"}], word_tokenizer("q t a"))


def test_dry_run_and_tokenizing_agree_on_what_is_too_long(tokenizer):
    rows = fib_rows([1, 4])
    limit = dry_run(rows, tokenizer).peak_context[1] - 1
    assert dry_run(rows, tokenizer, max_context=limit).too_long == []
    assert len(tokenize_traces(rows, tokenizer, max_context=limit)) == 2
    assert dry_run(rows, tokenizer, max_context=limit - 1).too_long == [1]
    with pytest.raises(ValueError, match="Row 1"):
        tokenize_traces(rows, tokenizer, max_context=limit - 1)


def test_a_stream_whose_rows_have_different_columns(tokenizer):
    rows = [*fib_rows([2] * 20), {**fib_rows([3])[0], "late": 1}]
    assert list(tokenize_traces(IterableDataset.from_generator(rows.__iter__), tokenizer, window=9)) == list(
        tokenize_traces(rows, tokenizer, window=9)
    )


@pytest.mark.parametrize("unknown", [[], ["[UNK]"]])
def test_marker_text_inside_a_word_stays_that_word(unknown):
    word, rows = escape("'[CALL]'"), [{"prompt": "q", "completion": answering(" '[CALL]'")}]
    tokenizer = word_tokenizer([*unknown, *rows])
    tokenizer.unk_token = unknown[0] if unknown else None
    _, trace = one(tokenizer, **rows[0])
    assert tokenizer.convert_ids_to_tokens(trace[:-1]) == ["[CALL]", word, "[SEP]", word, "[RETURN]"]
