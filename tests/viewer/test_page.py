"""The page, in headless Chromium."""

import shutil
from random import Random

import pytest
from tiny_text import enabled, fib_rows

from pencil_hf import escape, view, word_tokenizer
from pencil_hf.core.markers import marker_ids
from pencil_hf.core.rule import replay
from pencil_hf.viewer.page import Page, view_text

WORDS = word_tokenizer("abcdefgh")
NESTED = "[CALL] a [CALL] b [SEP] c [RETURN] [CALL] d [SEP] [CALL] e [RETURN] [SEP] f [RETURN] [SEP] g [RETURN]"
PHONE = {"width": 390, "height": 664}
NEXT_FRAME = "() => new Promise(requestAnimationFrame)"
# For each step: the words that are not being erased, and the context length.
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
# For each element that holds text: its name, its colour, the colour behind it, and any line through or under it.
COLOURS = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const paint = (colours) => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    return [...canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)];
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
  const nodes = [...document.body.querySelectorAll("*")].filter((node) => node.checkVisibility() && hasText(node));
  return nodes.map((node) => {
    const { color, fill, textDecorationLine } = getComputedStyle(node);
    const ink = paint([...behind(node), node.ownerSVGElement ? fill : color]);
    return [`${node.tagName} ${node.textContent}`, ink, paint(behind(node)), textDecorationLine];
  });
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        chromium = playwright.chromium.launch(executable_path=program, args=flags)
        context = chromium.new_context(has_touch=True)
        context.set_default_timeout(120_000)
        yield context.new_page()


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

    def show(page, phone=False):
        browser.set_viewport_size(PHONE if phone else {"width": 1280, "height": 860})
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


def is_inside(tab, inner, outer):
    inner, outer = (tab.locator(selector).bounding_box() for selector in (inner, outer))
    return outer["x"] <= inner["x"] and inner["x"] + inner["width"] <= outer["x"] + outer["width"]


def test_it_says_what_was_asked_answered_and_saved(show):
    tab = show(view(WORDS, "h a", NESTED * 10))
    assert (text(tab, "#question"), text(tab, "#outcome, #answer")) == ("h a", "Answer" + " g" * 10)
    saving = "Erasing kept the context within 21 tokens. Chain of thought would hold all 194: 9.2 times as many."
    assert text(tab, "#saving") == saving
    assert text(tab, "#markers .marker") == "[CALL] [SEP] [RETURN]"

    tab = show(view(WORDS, "h", "[CALL] a"))
    assert text(tab, "#outcome, #answer") == "What is left, with a call still open [CALL] a"
    assert text(tab, "#saving").startswith("Nothing is erased")


def test_a_grid_keeps_its_columns(show):
    grid = f"house  {'1':40}2\npet    {'cat':40}dog"
    tab = show(view(WORDS, "h", NESTED, question="Who has the cat?", answer=grid), phone=True)
    assert (tab.inner_text("#question"), tab.inner_text("#answer")) == ("Who has the cat?", grid)
    assert tab.locator("#answer").evaluate("node => node.scrollHeight") == 2 * 20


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


def test_a_clicked_row_is_highlighted_and_no_row_moves(show):
    tab = show(view(WORDS, "h [CALL] h", NESTED * 2))
    tab.fill("#step", "12")
    rows = tab.locator(".row")
    places = "rows => rows.map((row) => [row.textContent, row.getBoundingClientRect().y, row.children[1].offsetLeft])"
    assert text(tab, ".label") == "h a b d e a"  # e is a tail call, and h is in the prompt
    layout = rows.evaluate_all(places)
    for row in reversed(rows.all()):
        for part in (".label", ".result"):
            row.locator(part).click()
            tab.evaluate(NEXT_FRAME)
            assert rows.evaluate_all(places) == layout
            assert tab.get_attribute(".current", "id") == row.get_attribute("id")


def test_a_click_during_playback_counts(show):
    tab = show(view(WORDS, "h", "[CALL] a [SEP] b [RETURN] [CALL]" + " c" * 50_000))
    tab.click("#play")
    tab.hover(".row .result")
    tab.mouse.down()
    for _ in range(3):
        tab.evaluate(NEXT_FRAME)
    tab.mouse.up()
    assert (text(tab, "#position"), text(tab, "#play")) == ("token 5 of 50,007", "Play")


def test_the_call_tree_by_keyboard(show):
    tab = show(view(WORDS, "h", NESTED))
    tab.fill("#step", "0")
    tab.focus("#context")
    for keys, focused, labels, step in [
        ("Tab", "a", "a", 0),
        ("ArrowRight", "a", "a b d e", 0),
        ("ArrowRight ArrowDown", "d", "a b d e", 0),
        ("Enter", "d", "a b d e", 9),
        ("End ArrowDown Shift+Enter", "e", "a b d e", 16),
        ("ArrowUp ArrowLeft", "a", "a b d e", 16),
        ("ArrowLeft", "a", "a", 16),
    ]:
        for key in keys.split():
            tab.keyboard.press(key)
        assert (text(tab, ".focused .label"), text(tab, ".label")) == (focused, labels)
        assert tab.input_value("#step") == str(step)
        assert tab.get_attribute("#tree", "aria-activedescendant") == tab.get_attribute(".focused", "id")


def test_space_plays_after_a_click_and_presses_a_button_that_was_tabbed_to(show):
    tab = show(view(WORDS, "h", "a " * 50_000))
    tab.fill("#step", "0")
    for control in ("#forward", "#log", "#back"):
        tab.click(control)
        for label in ("Pause", "Play"):
            tab.keyboard.press("Space")
            assert text(tab, "#play") == label
    tab.fill("#step", "7")
    tab.click("#back")
    tab.keyboard.press("Tab")
    tab.keyboard.press("Space")
    assert (text(tab, "#play"), tab.input_value("#step")) == ("Play", "7")


def test_the_controls(show):
    tab = show(view(WORDS, "h", NESTED))
    tab.fill("#step", "0")
    for key, step in [("Shift+ArrowRight", 7), ("Shift+ArrowRight", 13), ("ArrowLeft", 12), ("Shift+ArrowLeft", 7)]:
        tab.keyboard.press(key)
        assert text(tab, "#position") == f"token {step} of 20"
    tab.click("#chart")
    assert text(tab, "#position") == "token 10 of 20"
    tab.drag_and_drop("#step", "#position")
    assert int(tab.input_value("#step")) > 15
    linear = tab.get_attribute("path.cot", "d")
    tab.check("#log")
    assert tab.get_attribute("path.cot", "d") != linear
    tab.click("#play")
    tab.wait_for_selector("text=token 20 of 20")
    assert (text(tab, "#play"), text(tab, "#context")) == ("Play", "<|startoftext|> h g <|endoftext|>")


def test_the_first_departure(show):
    tab = show(view(WORDS, "h", NESTED, NESTED.replace("e", "a").replace("g", "a")))
    assert text(tab, "#verdict") == "Departs from the reference trace at token 12"
    assert text(tab, "#ours b, #theirs b, .departs .label, #context .wrong") == "e a e e"
    tab.fill("#step", "0")
    tab.click("#jump")
    assert text(tab, "#position") == "token 12 of 20"

    assert "matches the reference trace" in text(show(view(WORDS, "h", NESTED, NESTED)), "#verdict")
    for count in (0, 5):
        tab = show(view(WORDS, "h", WORDS.encode(NESTED, add_special_tokens=False)[:count], NESTED))
        assert text(tab, "#verdict") == f"Agrees with the reference trace, but stops after token {count}"
    assert text(tab, ".result") == "no return no return"


@pytest.mark.parametrize(
    ("ours", "theirs", "marks"),
    [
        ("鉛筆", "鉄筆", "鉛 鉄 鉛"),
        ("\t", "\n", "⇥ ↵ ⇥"),
        (" sum", "\n", "␣sum ↵ ␣sum"),
        (" ", " sum", "␣ ␣sum ␣"),
        ("\u200b", "\xa0", "<U+200B> <U+00A0> <U+200B>"),
    ],
)
def test_a_departure_in_a_character_or_in_white_space_is_marked(show, ours, theirs, marks):
    tab = show(view(enabled()[1], "fib", f"[CALL]1{ours}", f"[CALL]1{theirs}"))
    assert text(tab, "#ours b, #theirs b, #context .wrong") == marks


def test_a_trace_without_a_tokenizer_keeps_its_white_space(show):
    prompt, trace = "def f():\n\tpass ", "  a\t b \n    [CALL]\n\t\tc  d[SEP]   e"
    tab = show(view_text(prompt, trace, title=""))
    assert tab.text_content("#blocks") == f"<|startoftext|>{prompt}{trace}<|endoftext|>"


def test_text_cannot_reverse_the_markers(show):
    tab = show(view_text("\u202e", "[CALL] a\u202eb שלום [SEP] עולם [RETURN]", title="\u202e"))
    tab.fill("#step", "5")
    assert "\u202e" not in tab.inner_text("body") and "a<U+202E>b" in text(tab, "#context")
    lefts = [span.bounding_box()["x"] for span in tab.locator(".called span").all()]
    assert len(lefts) == 4 and lefts == sorted(lefts)


def test_text_stays_text(show):
    _, tokenizer = enabled()
    # As single tokens too, since a word-level vocabulary may hold anything.
    words = ["</script><i>x</i>", "<!--<script>", "&amp;$run", '"${x}\\u003c']
    tokenizer.add_tokens(words)
    odd = " ".join(words) + " 鉛筆"
    trace = f"[CALL]{odd}{escape('[RETURN]')}[SEP]{odd}[RETURN]"
    tab = show(view(tokenizer, odd, trace, odd, title=odd, note=odd, answer=odd))
    tab.click("#next")
    assert tab.title() == text(tab, "h1") == text(tab, "#note") == text(tab, "#context .prompt") == odd
    assert text(tab, "#question") == text(tab, "#answer") == odd
    assert text(tab, ".label") == odd + "[RETURN]"
    assert " ".join(words) in text(tab, "#theirs")
    assert tab.locator("i").count() == 0


def test_in_a_notebook_it_plays_in_a_sandbox(show):
    _, tokenizer = enabled(markers=("<call>", "<sep>", "<return>"))
    (row,) = fib_rows([4])
    page = view(tokenizer, row["prompt"], row["completion"], title='"fib" & <4>')
    tab = show(Page(page._repr_html_()))
    frame = tab.query_selector("iframe").content_frame()
    frame.wait_for_selector("#context .newest")
    assert (frame.inner_text("h1"), frame.inner_text("#call-count")) == ('"fib" & <4>', "9 calls")
    assert frame.inner_text("#markers").startswith("<call> opens")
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


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_all_text_has_contrast_and_none_is_struck_through(show, scheme):
    tab = show(view(WORDS, "h", NESTED, NESTED.replace("e", "a"), note="a"))
    tab.emulate_media(color_scheme=scheme)
    for step in (0, 7, 12, 13, 19):
        tab.fill("#step", str(step))
        tab.evaluate(NEXT_FRAME)
        tab.hover(".row")
        texts = tab.evaluate(COLOURS)
        assert [name for name, ink, paper, line in texts if contrast(ink, paper) < 4.5 or line != "none"] == []
    assert {luminance(paper) > 0.5 for name, _, paper, _ in texts if name.startswith("H1")} == {scheme == "light"}


def luminance(colour):
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in (c / 255 for c in colour)]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def contrast(*colours):
    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def test_on_a_phone_the_departure_and_deep_answers_can_be_read(show):
    long = "unsatisfiability"
    words = word_tokenizer([*"abh", long])
    trace = "[CALL] a " * 12 + f"{long} " * 8 + "a [SEP] b b b b [RETURN]"
    tab = show(view(words, "h", trace, trace.replace("a [SEP]", "b [SEP]")), phone=True)
    assert tab.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    for side in ("#ours", "#theirs"):
        assert is_inside(tab, f"{side} b", side)
    assert text(tab, ".current .result") == "→ b b b b"
    assert tab.locator(".current .result").evaluate("node => node.scrollWidth <= node.clientWidth")
    assert is_inside(tab, ".current .result", "#tree")


def test_on_a_phone_playing_shows_the_context_and_a_swipe_only_scrolls(show):
    tab = show(view(WORDS, "h " * 300, NESTED * 50), phone=True)
    tab.fill("#step", "0")
    tab.tap("#play")
    for selector in ("#play", "#context-pane"):
        box = tab.locator(selector).bounding_box()
        assert 0 <= box["y"] <= PHONE["height"] - box["height"]

    tab.tap("#chart")
    position, scrolled = text(tab, "#position"), tab.evaluate("scrollY")
    assert text(tab, "#play") == "Play" and abs(int(tab.input_value("#step")) - 475) < 10
    box, devtools = tab.locator("#chart").bounding_box(), tab.context.new_cdp_session(tab)
    for kind, distance in [("touchStart", 0), ("touchMove", 30), ("touchMove", 60), ("touchEnd", 60)]:
        point = {"x": box["x"] + 20 + distance / 4, "y": box["y"] + 10 + distance}
        devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    tab.wait_for_function(f"() => scrollY < {scrolled}")
    assert text(tab, "#position") == position
