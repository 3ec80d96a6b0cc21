"""The page, in headless Chromium."""

import shutil
from random import Random

import pytest
import torch
from tiny_text import enabled, fib_rows

from pencil_hf import escape, view, word_tokenizer
from pencil_hf.core.markers import marker_ids
from pencil_hf.core.rule import replay
from pencil_hf.viewer import page as page_module

WORDS = word_tokenizer("abcdefgh")
NESTED = "[CALL] a [CALL] b [SEP] c [RETURN] [CALL] d [SEP] [CALL] e [RETURN] [SEP] f [RETURN] [SEP] g [RETURN]"
NEXT_FRAME = "() => new Promise(requestAnimationFrame)"
# For each step: the words that are not struck out, and the context length.
EVERY_STEP = """async () => {
  const slider = document.getElementById("step"), seen = [];
  for (let step = 0; step <= slider.max; step++) {
    slider.value = step;
    slider.dispatchEvent(new Event("input"));
    await new Promise(requestAnimationFrame);
    const kept = [...document.querySelectorAll("#context span:not(.erased)")].map((span) => span.textContent);
    seen.push([kept.join(" "), Number(document.getElementById("length").textContent)]);
  }
  return seen;
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        tab = playwright.chromium.launch(executable_path=program, args=flags).new_page()
        tab.set_default_timeout(120_000)
        yield tab


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page from a file. The test fails if the page logs an error or asks for another file."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: faults.append(message.text),
        "request": lambda request: request.is_navigation_request() or faults.append(request.url),
    }
    for event, listener in listeners.items():
        browser.on(event, listener)

    def show(page):
        browser.goto(page.save(tmp_path / "run.html", overwrite=True).as_uri())
        browser.evaluate(NEXT_FRAME)
        browser.evaluate(NEXT_FRAME)
        return browser

    yield show
    for event, listener in listeners.items():
        browser.remove_listener(event, listener)
    assert not faults


def text(tab, selector):
    tab.evaluate(NEXT_FRAME)
    return " ".join(" ".join(tab.locator(selector).all_inner_texts()).split())


def test_every_step_shows_the_context_of_the_rule(show):
    markers, random = marker_ids(WORDS), Random(1)
    prompt = WORDS.encode("a [CALL] b [RETURN]")
    trace = random.choices([*markers, markers.call, *WORDS.encode("a b c", add_special_tokens=False)], k=70)
    tab = show(view(WORDS, prompt, trace))
    shown = tab.evaluate(EVERY_STEP)
    contexts = [replay(prompt, trace[:step], markers).context for step in range(len(trace) + 1)]
    assert [words for words, _ in shown] == [WORDS.decode(context) for context in contexts]
    assert [length for _, length in shown] == [len(prompt)] + [len(context) + 1 for context in contexts[:-1]]
    run = replay(prompt, trace, markers)
    assert run.reductions > 3
    assert text(tab, "#generated, #reductions, #peak, #cot-peak") == f"70 {run.reductions} {run.peak_context} 75"
    assert tab.is_hidden("#comparison")


def test_a_prompt_is_shown_as_the_model_sees_it():
    rest = "[SEP] e [RETURN]"
    assert view(WORDS, "a [CALL] b [CALL] c [SEP] d [RETURN]", rest) == view(WORDS, "a [CALL] b d", rest)


def test_the_call_tree_follows_the_step_and_leads_to_it(show):
    tab = show(view(WORDS, "h", NESTED))
    tab.fill("#step", "0")
    assert text(tab, ".row") == "▸ a → g 19"
    tab.click(".row .toggle")
    assert text(tab, ".row") == "▾ a → g 19 b → c 5 d → [CALL] e 6 e → f 6"
    tab.click(".row:nth-child(2) .result")
    assert (text(tab, ".current .label"), text(tab, "#context .erased")) == ("b", "[CALL] b [SEP] [RETURN]")
    tab.click(".row:nth-child(4) .label")
    assert text(tab, "#context").endswith("c [CALL] d [SEP] [CALL] e")


def test_the_controls(show):
    tab = show(view(WORDS, "h", NESTED))
    tab.fill("#step", "0")
    for key, step in [("Shift+ArrowRight", 7), ("Shift+ArrowRight", 13), ("ArrowLeft", 12), ("Shift+ArrowLeft", 7)]:
        tab.keyboard.press(key)
        assert text(tab, "#position") == f"token {step} of 20"
    tab.click("#chart")
    assert text(tab, "#position") == "token 10 of 20"
    linear = tab.get_attribute("path.cot", "d")
    tab.check("#log")
    assert tab.get_attribute("path.cot", "d") != linear
    tab.click("#play")
    tab.wait_for_selector("text=token 20 of 20")
    assert (text(tab, "#play"), text(tab, "#context")) == ("Play", "<|startoftext|> h g <|endoftext|>")


def test_the_first_departure(show):
    tab = show(view(WORDS, "h", NESTED, NESTED.replace("e", "a").replace("g", "a")))
    assert text(tab, "#verdict") == "Departs from the solver at token 12"
    assert text(tab, "#ours b, #theirs b, .departs .label, #context .wrong") == "e a e e"
    tab.fill("#step", "0")
    tab.click("#jump")
    assert text(tab, "#position") == "token 12 of 20"

    assert "Every token is the solver's" in text(show(view(WORDS, "h", NESTED, NESTED)), "#verdict")
    for count in (0, 5):
        tab = show(view(WORDS, "h", WORDS.encode(NESTED, add_special_tokens=False)[:count], NESTED))
        assert text(tab, "#verdict") == f"Agrees with the solver, but stops after token {count}"
    assert text(tab, ".result") == "no return no return"


def test_text_stays_text(show):
    _, tokenizer = enabled()
    # As single tokens too, since a word-level vocabulary may hold anything.
    words = ["</script><i>x</i>", "<!--<script>", "&amp;$run", '"${x}\\u003c']
    tokenizer.add_tokens(words)
    odd = " ".join(words) + " 鉛筆"
    trace = f"[CALL]{odd}{escape('[RETURN]')}[SEP]{odd}[RETURN]"
    tab = show(view(tokenizer, odd, trace, odd, title=odd, note=odd))
    tab.click("#next")
    assert tab.title() == text(tab, "h1") == text(tab, "#note") == text(tab, "#context .prompt") == odd
    assert text(tab, ".label") == odd + "[RETURN]"
    assert odd in text(tab, "#theirs")
    assert tab.locator("i").count() == 0


def test_in_a_notebook_it_plays_in_a_sandbox(show):
    _, tokenizer = enabled(markers=("<call>", "<sep>", "<return>"))
    (row,) = fib_rows([4])
    page = view(tokenizer, row["prompt"], row["completion"], title='"fib" & <4>')
    tab = show(page_module.Page(page._repr_html_()))
    frame = tab.query_selector("iframe").content_frame()
    frame.wait_for_selector("#context .newest")
    assert (frame.inner_text("h1"), frame.inner_text("#call-count")) == ('"fib" & <4>', "9 calls")
    assert frame.evaluate("origin") == "null"


def test_long_deep_and_wide_runs_keep_the_document_small(show):
    call, sep, ret = marker_ids(WORDS)
    word = WORDS.convert_tokens_to_ids("a")
    trace = [call, word] * 5_000 + [call, word, sep, ret] * 35_000
    tab = show(view(WORDS, "h", trace))
    tab.fill("#step", "150000")
    assert text(tab, "#generated, #call-count") == "150,000 40,000 calls"
    assert text(tab, "#earlier") == "Show 7,006 earlier tokens"
    assert 0 < tab.locator(".row").count() < 50
    assert tab.locator(".current").bounding_box()["y"] < tab.viewport_size["height"]


def test_a_long_context_can_be_shown_whole(show):
    tab = show(view(WORDS, "h", "a " * 4000))
    assert "h" not in text(tab, "#context span").split()
    tab.click("#earlier")
    assert len(text(tab, "#context").split()) == 4003


def test_light_and_dark(show):
    tab = show(view(WORDS, "h", NESTED))
    colours = set()
    for scheme in ("dark", "light"):
        tab.emulate_media(color_scheme=scheme)
        colours.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


def test_tensors_lists_and_text_give_one_page():
    ids = WORDS.encode(NESTED + " <|endoftext|>", add_special_tokens=False)
    inputs = WORDS("h", return_tensors="pt")["input_ids"]
    assert view(WORDS, inputs, [ids]) == view(WORDS, inputs[0], torch.tensor(ids)) == view(WORDS, "h", NESTED)


@pytest.mark.parametrize(
    ("prompt", "trace", "cause"),
    [
        ([[1], [1]], [6], "has 2 rows"),
        ([0, 1, 6], [6], "starts with padding"),
        ([1], None, "output_trace=True"),
        ("h", "unknown", "Cannot show this trace"),
        ([1], range(page_module.MAX_TOKENS + 1), "holds up to 2,000,000"),
    ],
)
def test_refusals(prompt, trace, cause):
    with pytest.raises(ValueError, match=cause):
        view(WORDS, prompt, trace)


def test_saving_overwrites_nothing(tmp_path):
    (tmp_path / "run.html").write_text("mine")
    with pytest.raises(FileExistsError):
        view(WORDS, "h", "a").save(tmp_path / "run.html")
    assert (tmp_path / "run.html").read_text() == "mine"
