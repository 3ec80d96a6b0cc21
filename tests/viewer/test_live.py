"""`LiveView`."""

import io
import itertools

import pytest
import torch
from rich.console import Console
from tiny import tiny_model
from tiny_text import enabled

from pencil_hf import LiveView, enable_pencil, word_tokenizer
from pencil_hf.core.rule import find_reduction
from pencil_hf.viewer import live


def screen(**settings):
    return Console(file=io.StringIO(), **{"width": 80, "height": 30, "force_terminal": True, **settings})


def stream(view, tokenizer, prompt, trace):
    """Tells the view of a trace as generation does. Yields after each token."""
    markers = view.spell.markers
    view.put(torch.tensor([tokenizer.encode(prompt)]))
    for token in tokenizer.encode(trace, add_special_tokens=False, verbose=False):
        reduction = token == markers.ret and find_reduction(view.context, markers)
        view.put(torch.tensor([token]))
        if reduction:
            view.erase(reduction.call, reduction.sep + 1)
        yield


def last_frame(tokenizer, prompt, trace):
    view = LiveView(tokenizer, console=screen(force_terminal=False))
    list(stream(view, tokenizer, prompt, trace))
    view.end()
    return view.console.file.getvalue()


@pytest.fixture
def words():
    return word_tokenizer(["question", "thought", "answer", "more"])


def test_it_follows_generate_and_can_be_used_again():
    tokenizer = word_tokenizer("abcdefghij")
    model = tiny_model("llama")
    del model.config.pencil
    enable_pencil(model, tokenizer)
    view = LiveView(tokenizer, console=screen())
    for seed in range(2):
        torch.manual_seed(seed)
        settings = {"do_sample": True, "temperature": 9.0, "max_new_tokens": 150, "suppress_tokens": [0]}
        out = model.generate(
            torch.tensor([[1, 6]]), pencil=True, streamer=view, return_dict_in_generate=True, **settings
        )
        assert out.reductions[0] > 0
        assert view.context == out.sequences[0].tolist()
        counts = [view.generated_tokens, view.peak_context, view.reductions]
        assert counts == out.generated_tokens + out.peak_context + out.reductions


def test_a_thought_appears_and_vanishes(words, monkeypatch):
    monkeypatch.setattr(live, "monotonic", itertools.count(step=100).__next__)
    monkeypatch.setattr(live, "DRAWING_SHARE", 1)
    view = LiveView(words, console=screen(color_system=None))
    frames = []
    for _ in stream(view, words, "question", "[CALL] thought [SEP] answer [RETURN] more"):
        frames.append(view.console.file.getvalue().rpartition("─ context")[2])
    view.end()
    assert "[CALL] thought [SEP] answer" in frames[-2]
    assert "answer" in frames[-1] and "[CALL]" not in frames[-1] and "1 reduction" in frames[-1]
    assert len({frame.count("\n") for frame in frames}) == 1
    assert "\x1b[?25h" in view.console.file.getvalue()  # the cursor is back


def test_frames_are_throttled(words, monkeypatch):
    monkeypatch.setattr(live, "monotonic", lambda: 1.0)
    view = LiveView(words, console=screen())
    list(stream(view, words, "question", "thought " * 100))
    view.end()
    assert view.console.file.getvalue().count("─ context") <= 2


@pytest.mark.parametrize("trace", ["[CALL] thought " * 500 + "answer", "thought " * 5000 + "answer"])
def test_deep_and_long_contexts_show_their_end_in_the_same_space(words, trace):
    frame = last_frame(words, "question", trace)
    assert "answer" in frame
    assert frame.count("\n") == last_frame(words, "question", "").count("\n")


def test_text_is_neither_markup_nor_a_terminal_command():
    frame = last_frame(enabled()[1], "[bold]né", "[/oops] \x1b[2J 鉛筆")
    assert "[bold]né" in frame and "[/oops] ␛[2J 鉛筆" in frame


def test_a_batch_is_refused(words):
    with pytest.raises(ValueError, match="one row at a time"):
        LiveView(words, console=screen()).put(torch.ones(2, 3, dtype=torch.long))
