"""Tiny tokenizers of each kind, models to go with them, and a few traces."""

import re
from importlib.util import find_spec
from pathlib import Path

import tokenizers as tk
import transformers as hf
from tiny import tiny_model

from pencil_hf import Trace, enable_pencil, traced

CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SAMPLE = ["fib 0 1 2 3 call answer return [CALL] [SEP] [RETURN] the sum is\n\n"]


def bpe_tokenizer():
    """Byte-level, like GPT-2's: no start token, no pad token."""
    backend = tk.ByteLevelBPETokenizer()
    backend.train_from_iterator(SAMPLE, min_frequency=1, special_tokens=["<|endoftext|>"], show_progress=False)
    backend = tk.Tokenizer.from_str(backend.to_str())
    end = "<|endoftext|>"
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, unk_token=end)


def sentencepiece_tokenizer():
    """Like Llama's: opens each text with a start token and a space."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127)), "\n", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return hf.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a")], add_bos_token=True)


def plain_model(tokenizer, family="llama", **overrides):
    """A model for the tokenizer that has never heard of PENCIL."""
    model = tiny_model(family, **{"vocab_size": len(tokenizer), **overrides})
    del model.config.pencil
    return model


def enabled(family="llama", tokenizer=None, markers=None, **overrides):
    tokenizer = tokenizer or bpe_tokenizer()
    model = plain_model(tokenizer, family, **overrides)
    enable_pencil(model, tokenizer, markers=markers)
    return model, tokenizer


@traced
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


def fib_rows(sizes):
    rows = []
    for n in sizes:
        with Trace() as trace:
            fib(n)
        rows.append({"prompt": f"fib {n} is", "completion": str(trace)})
    return rows


def trl_templates():
    """The chat templates that TRL ships, by name."""
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    return {path.stem: path for path in sorted(folder.glob("*.jinja"))}


def chat_tokenizer(template, end="<|endoftext|>"):
    """Knows the markers and one of TRL's templates, whose control tokens are special tokens, as in the real ones."""
    tokenizer = bpe_tokenizer()
    tokenizer.chat_template = trl_templates()[template].read_text(encoding="utf-8")
    control = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>", tokenizer.chat_template)
    tokenizer.add_tokens([*sorted({*control, end, "<s>"}), "[CALL]", "[SEP]", "[RETURN]"], special_tokens=True)
    tokenizer.bos_token, tokenizer.eos_token = "<s>", end
    return tokenizer
