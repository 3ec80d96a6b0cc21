"""`view`: one self-contained page that plays a run."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import groupby
from os import PathLike
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any

from ..core.markers import CALL
from ..core.rule import replay
from ..traces.encoding import TraceEncoder
from .spelling import Speller
from .timeline import first_departure, timeline

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    Tokens = str | Sequence[int] | torch.Tensor

MAX_TOKENS = 2_000_000
# How much of the solver's trace is shown from the departure on.
REFERENCE_TOKENS = 40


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
            '<iframe title="PENCIL run" sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0" '
            f'srcdoc="{html.escape(self.html)}"></iframe>'
        )


def view(
    tokenizer: "PreTrainedTokenizerBase",
    prompt: "Tokens",
    trace: "Tokens",
    reference: "Tokens | None" = None,
    *,
    title: str = "A PENCIL run",
    note: str = "",
) -> Page:
    """A page that plays one run: its call tree, its context at any step, and its length against chain of thought.

    Each sequence is one row of token ids, or text, which is tokenized as `tokenize_traces` would.

    Args:
        tokenizer: Knows the markers, as after `enable_pencil`.
        prompt: What the model was given, without padding.
        trace: Every generated token, erased or not: a row of `traces` from `generate(..., output_trace=True)`.
        reference: The solver's trace. The page then shows where `trace` first departs from it.
        title: The page's heading.
        note: A line under the heading.

    Example:

    ```python
    >>> out = model.generate(**inputs, pencil=True, return_dict_in_generate=True, output_trace=True)
    >>> view(tokenizer, inputs["input_ids"], out.traces[0], reference=row["completion"]).save("run.html")
    ```
    """
    prompt_ids, trace_ids = _ids(tokenizer, "prompt", prompt), _ids(tokenizer, "trace", trace)
    pad = tokenizer.pad_token_id
    # Where the pad token is also the start token, one of them is no padding.
    padding = [pad, pad] if pad == tokenizer.bos_token_id else [pad]
    if prompt_ids[: len(padding)] == padding:
        raise ValueError("The prompt starts with padding. Give input_ids[row][attention_mask[row] == 1].")
    if len(trace_ids) > MAX_TOKENS:
        raise ValueError(f"The trace has {len(trace_ids):,} tokens; a page holds up to {MAX_TOKENS:,}.")

    spell = Speller(tokenizer)
    run = _describe(spell, replay([], prompt_ids, spell.markers).context, trace_ids)
    if reference is not None:
        reference_ids = _ids(tokenizer, "reference", reference)
        agreed = first_departure(trace_ids, reference_ids)
        instead = [] if agreed is None else spell(reference_ids[: agreed + REFERENCE_TOKENS])[agreed:]
        run["reference"] = {"agreed": agreed, "instead": instead}

    assets = files(__package__)
    template, style, script = ((assets / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js"))
    # Only "<" can end a script element or open a comment in it.
    data = json.dumps(run, separators=(",", ":")).replace("<", "\\u003c")
    texts = {"title": html.escape(title), "note": html.escape(note)}
    return Page(Template(template).substitute(texts, style=style, script=script, run=data))


def _ids(tokenizer: "PreTrainedTokenizerBase", name: str, tokens: Any) -> list[int]:
    if isinstance(tokens, str):
        row = {"prompt": tokens, "completion": ""} if name == "prompt" else {"prompt": CALL, "completion": tokens}
        try:
            prompt, trace = next(TraceEncoder(tokenizer)(row))
        except ValueError as error:
            raise ValueError(f"Cannot show this {name}: {error}") from None
        return prompt if name == "prompt" else trace
    if tokens is None:
        raise ValueError(f"The {name} is None. generate keeps traces only with output_trace=True.")
    ids = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
    if ids and isinstance(ids[0], list):
        if len(ids) > 1:
            raise ValueError(f"A page plays one run, but the {name} has {len(ids)} rows. Choose one.")
        return ids[0]
    return ids


def _describe(spell: Speller, prompt: list[int], trace: list[int]) -> dict[str, Any]:
    """What page.js reads. The script only looks things up in it, and knows nothing of the rule."""
    ids = prompt + trace
    tokens = list(zip(spell(ids), ids, strict=True))
    numbers = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    kinds = dict(zip(spell.markers, ("call", "sep", "return"), strict=True))
    events = timeline(ids, spell.markers)
    depths: dict[int, int] = {}
    for call in events.calls:
        depths[call.start] = depths[call.parent.start] + 1 if call.parent else 0
    return {
        "words": [[text, kinds.get(token)] for text, token in numbers],
        "tokens": [numbers[token] for token in tokens],
        "promptLength": len(prompt),
        "erasedAt": [[index, sum(1 for _ in stretch)] for index, stretch in groupby(events.erased_at)],
        "calls": [[call.start, call.sep, call.ret, depths[call.start]] for call in events.calls],
    }
