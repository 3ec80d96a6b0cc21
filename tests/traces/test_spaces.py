"""A trace is the text given, also for tokenizers that open every stretch between added tokens with a space."""

import pytest
import tokenizers as tk
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_text import bpe_tokenizer, enabled, sentencepiece_tokenizer
from tokenizers import normalizers
from tokenizers.pre_tokenizers import ByteLevel, Metaspace, Sequence, WhitespaceSplit

from pencil_hf import escape, tokenize_traces
from pencil_hf.traces.encoding import TraceEncoder

PIECES = ["<unk>", "</s>", "▁", "▁a", "▁1", "12", *map(chr, range(33, 123))]


def unigram(normalizer=None, pre_tokenizer=None):
    backend = tk.Tokenizer(tk.models.Unigram([(piece, -1.0) for piece in PIECES], unk_id=0))
    backend.normalizer, backend.pre_tokenizer, backend.decoder = normalizer, pre_tokenizer, tk.decoders.Metaspace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


def roberta():
    tokenizer = bpe_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=True)
    return tokenizer


KINDS = {
    "gpt2": bpe_tokenizer,
    "llama": sentencepiece_tokenizer,
    "roberta": roberta,
    "t5": lambda: unigram(None, Sequence([WhitespaceSplit(), Metaspace()])),
    "xlm-r": lambda: unigram(normalizers.Strip(left=False), Metaspace()),
    "legacy llama": lambda: unigram(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])),
}
texts = st.lists(st.sampled_from([" ", "a", "1", "2", ".", escape("[SEP]")]), max_size=4).map("".join)


@pytest.mark.parametrize("kind", KINDS)
def test_no_space_comes_or_goes_at_a_marker(kind):
    tokenizer = enabled(tokenizer=KINDS[kind]())[1]
    encode = TraceEncoder(tokenizer)

    @settings(derandomize=True, deadline=None, max_examples=40)
    @given(st.tuples(texts, texts, texts, texts))
    def check(parts):
        completion = "{}[CALL]{}[SEP]{}[RETURN]{}".format(*parts)
        [(prompt, trace)] = encode({"prompt": "q", "completion": completion})
        assert prompt == tokenizer("q")["input_ids"]
        assert tokenizer.decode(prompt + trace[:-1]).endswith("q" + completion.replace("\u2060", ""))

    check()


def test_the_space_after_another_added_token_stays():
    tokenizer = enabled(tokenizer=KINDS["t5"]())[1]
    tokenizer.add_tokens(["<x>"])
    [(_, trace)] = TraceEncoder(tokenizer)({"prompt": "q", "completion": "a<x>a[CALL]a"})
    assert tokenizer.convert_ids_to_tokens(trace) == ["a", "<x>", "▁a", "[CALL]", "a", "</s>"]


def test_a_trace_that_would_hold_the_unknown_token_is_refused():
    tokenizer = enabled(tokenizer=KINDS["t5"]())[1]
    with pytest.raises(ValueError, match="Row 0: .*vocabulary: '{a}'"):
        tokenize_traces([{"prompt": "q", "completion": " a[CALL]{a}"}], tokenizer)


def test_t5():
    try:
        tokenizer = enabled(tokenizer=hf.AutoTokenizer.from_pretrained("google-t5/t5-small"))[1]
    except OSError:
        pytest.skip("t5-small cannot be downloaded")
    [(prompt, trace)] = TraceEncoder(tokenizer)({"prompt": "Number", "completion": " 1[CALL][SEP]2 [RETURN]and 3"})
    assert tokenizer.decode(prompt + trace, skip_special_tokens=True) == "Number 12 and 3"
