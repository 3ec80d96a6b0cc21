"""`view`: one self-contained page that plays a run."""

import html
import json
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import groupby
from os import PathLike
from pathlib import Path
from string import Template
from typing import Any

lazy from transformers import PreTrainedTokenizerBase

from ..core.markers import marker_ids, marker_spellings
from ..core.rule import Markers
from ..tasks.vocabulary import END, START, word_tokenizer, words_in
from .inputs import prompt_ids, trace_ids
from .spelling import Speller, Token, as_written, visible
from .timeline import Timeline, first_departure, timeline

MAX_TOKENS = 2_000_000
# How much of the reference is shown from the departure on.
REFERENCE_TOKENS = 20
# How much of the prompt stands for the question, and of what survives for the answer.
SUMMARY_TOKENS = 2000
# They share one scope, and each uses only those before it until the page has loaded.
SCRIPTS = ("run", "summary", "chart", "context", "tree", "player")


@dataclass(frozen=True)
class Page:
    """What `view` returns. A notebook shows it inline; `html` is the whole document."""

    html: str = field(repr=False)

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """Writes the page and returns its path. Raises `FileExistsError` rather than replace a file unasked."""
        path = Path(path)
        with path.open("w" if overwrite else "x", encoding="utf-8") as file:
            file.write(self.html)
        return path

    def _repr_html_(self) -> str:
        # The sandbox gives the page an origin of its own, so that it cannot reach the notebook.
        return (
            '<iframe title="PENCIL run" sandbox="allow-scripts" style="width: 100%; height: 860px; border: 0" '
            f'srcdoc="{html.escape(self.html)}"></iframe>'
        )


def view(
    tokenizer: PreTrainedTokenizerBase,
    prompt: Any,
    trace: Any,
    reference: Any = None,
    *,
    title: str = "A PENCIL run",
    question: str = "",
    answer: str = "",
    note: str = "",
) -> Page:
    """A page that plays one run: its call tree, its context at any step, and its length against chain of thought.

    Each sequence is one row of token ids, or text or chat messages, which are tokenized as `tokenize_traces` would.

    Args:
        tokenizer: Knows the markers, as after `enable_pencil`.
        prompt: What the model was given. Also the tokenizer's whole output.
        trace: Every generated token, erased or not. Also the output of `generate(..., output_trace=True)`.
        reference: The trace that was expected. The page then shows where `trace` first departs from it.
        title: The page's heading.
        question: The problem as people read it. By default the prompt.
        answer: The answer as people read it. By default what survives of the trace.
        note: A line under the answer.

    Example:

    ```python
    >>> out = model.generate(**inputs, pencil=True, return_dict_in_generate=True, output_trace=True)
    >>> view(tokenizer, inputs, out, reference=row["completion"]).save("run.html")
    ```
    """
    spell = Speller(tokenizer)
    given, written = prompt_ids(tokenizer, prompt), _within_limit(trace_ids(tokenizer, "trace", trace, prompt))
    comparison = None
    if reference is not None:
        comparison = _compare(spell, written, trace_ids(tokenizer, "reference", reference, prompt))
    texts = {"title": title, "question": question, "answer": answer, "note": note}
    return _page(tokenizer, spell.tokens(given), spell.tokens(written), texts, comparison)


def view_text(prompt: str, trace: str, *, title: str) -> Page:
    """A page for a trace that has no tokenizer: one token a word, and white space as written."""
    (prompt + trace).encode()  # refuses half a character by name, where the tokenizer would raise TypeError
    tokenizer = word_tokenizer(words_in(f"{prompt} {trace}"))
    given, written = prompt_ids(tokenizer, prompt), _within_limit(trace_ids(tokenizer, "trace", trace, prompt))
    tokens = as_written(tokenizer, given + written, START + prompt + trace + END)
    note = "The trace as written in the file, one token a word. No model was run."
    texts = {"title": title, "question": "", "answer": "", "note": note}
    return _page(tokenizer, tokens[: len(given)], tokens[len(given) :], texts)


def _within_limit(trace: list[int]) -> list[int]:
    if len(trace) > MAX_TOKENS:
        raise ValueError(f"The trace has {len(trace):,} tokens; a page holds up to {MAX_TOKENS:,}.")
    return trace


def _compare(spell: Speller, trace: list[int], reference: list[int]) -> dict[str, Any]:
    """How many tokens agree, and how the reference goes on from `start`: the first token of the differing text."""
    if (agreed := first_departure(trace, reference)) is None:
        return {"agreed": None}
    # Further than is shown, so that no character is cut short.
    ours, theirs = (spell(ids[: agreed + 2 * REFERENCE_TOKENS]) for ids in (trace, reference))
    start = agreed
    while start and "" in ours[start : start + 1] + theirs[start : start + 1]:
        start -= 1
    return {"agreed": agreed, "start": start, "instead": theirs[start : agreed + REFERENCE_TOKENS]}


def _page(
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[Token],
    trace: list[Token],
    texts: dict[str, str],
    comparison: dict[str, Any] | None = None,
) -> Page:
    markers = marker_ids(tokenizer)
    prompt = _survivors(prompt, timeline([token.id for token in prompt], markers))
    tokens = prompt + trace
    events = timeline([token.id for token in tokens], markers)
    run = _describe(tokens, events, markers) | {"promptLength": len(prompt), "reference": comparison}

    texts = texts | dict(zip(("call", "sep", "ret"), marker_spellings(tokenizer), strict=True))
    unfinished = not texts["answer"] and any(call.ret is None for call in events.calls)
    texts["outcome"] = "What is left, with a call still open" if unfinished else "Answer"
    texts["question"] = texts["question"] or _summary(tokenizer, prompt)
    texts["answer"] = texts["answer"] or _summary(tokenizer, _survivors(tokens, events, len(prompt)))
    fields = {name: html.escape(visible(text)) for name, text in texts.items()}
    # Only "<" can end a script element or open a comment in it.
    data = json.dumps(run, separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(_asset(f"{name}.js") for name in SCRIPTS)
    return Page(Template(_asset("page.html")).substitute(fields, style=_asset("page.css"), script=script, run=data))


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _survivors(tokens: list[Token], events: Timeline, start: int = 0) -> list[Token]:
    return [tokens[index] for index in range(start, len(tokens)) if events.erased_at[index] == len(tokens)]


def _summary(tokenizer: PreTrainedTokenizerBase, tokens: list[Token]) -> str:
    """The end of a text, without its start and end tokens."""
    bounds = (tokenizer.bos_token_id, tokenizer.eos_token_id)
    text = "".join(token.text for token in tokens[-SUMMARY_TOKENS:] if token.id not in bounds).strip()
    return f"… {text}" if len(tokens) > SUMMARY_TOKENS else text


def _describe(tokens: list[Token], events: Timeline, markers: Markers) -> dict[str, Any]:
    """What run.js reads. The scripts only look things up in it, and know nothing of the rule."""
    numbers = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    kinds = dict(zip(markers, ("call", "sep", "return"), strict=True))
    depths: dict[int, int] = {}
    for call in events.calls:
        depths[call.start] = depths[call.parent.start] + 1 if call.parent else 0
    return {
        "words": [[token.text, kinds.get(token.id)] for token in numbers],
        "tokens": [numbers[token] for token in tokens],
        "erasedAt": [[index, sum(1 for _ in stretch)] for index, stretch in groupby(events.erased_at)],
        "calls": [[call.start, call.sep, call.ret, depths[call.start]] for call in events.calls],
    }
