"""`LiveView`: a run in the terminal, as it happens."""

from time import monotonic

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text
lazy import torch
lazy from transformers import PreTrainedTokenizerBase

from .spelling import Speller

FRAMES_PER_SECOND = 15
# Where drawing is slow, frames come less often, so that it takes no more than this share of the time.
DRAWING_SHARE = 0.04
MAX_INDENT = 12


class LiveView:
    """A streamer for `generate(..., pencil=True, streamer=...)` in which thoughts appear and vanish.

    It shows the live context, one line for each open call, and the tokens thought against the tokens in context.
    It follows one row at a time, and can be used again for the next.

    Args:
        tokenizer: Knows the markers, as after `enable_pencil`.
        console: Where to draw; by default standard error. One that is not a terminal gets only the last frame.
        height: Lines of context to show.
        transient: Remove the view when the run ends, in place of leaving its last frame.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        console: Console | None = None,
        height: int = 12,
        transient: bool = False,
    ) -> None:
        self.spell = Speller(tokenizer)
        self.console = console or Console(stderr=True)
        self.height = height
        self.transient = transient
        self.context: list[int] = []
        self.generated_tokens = self.reductions = self._given = self._peak = 0
        self._live: Live | None = None
        self._next_frame = 0.0

    @property
    def peak_context(self) -> int:
        return max(self._peak, len(self.context))

    def put(self, value: torch.Tensor) -> None:
        """Takes the prompt, then each generated token."""
        if self._live is None:
            self._start(value.tolist())
            return
        # Before the token, so that no frame falls between a [RETURN] and its erasure.
        if monotonic() >= self._next_frame:
            self._draw(self._live)
        tokens = value.tolist() if value.ndim == 1 else value.flatten().tolist()
        self.context += tokens
        self.generated_tokens += len(tokens)

    def erase(self, start: int, stop: int) -> None:
        """The `[RETURN]` just put goes, and `context[start:stop]` with it."""
        self._peak = self.peak_context
        self.reductions += 1
        self._given = min(self._given, start)
        del self.context[-1], self.context[start:stop]

    def end(self) -> None:
        """Gives the terminal back."""
        if self._live is not None:
            live, self._live = self._live, None
            live.update(self._frame())
            live.stop()
            if not self.transient and not self.console.is_terminal:
                self.console.line()

    def _start(self, prompts: list[list[int]]) -> None:
        if len(prompts) != 1:
            raise ValueError(f"LiveView follows one row at a time, but was given {len(prompts)}.")
        self.context = prompts[0]
        self._given = len(self.context)
        self.generated_tokens = self.reductions = self._peak = 0
        # Not redirected: a program's standard output must not end up on this console's stream.
        self._live = Live(console=self.console, auto_refresh=False, transient=self.transient, redirect_stdout=False)
        self._live.start()
        self._next_frame = 0.0 if self.console.is_terminal else float("inf")

    def _draw(self, live: Live) -> None:
        started = monotonic()
        live.update(self._frame(), refresh=True)
        self._next_frame = started + max(1 / FRAMES_PER_SECOND, (monotonic() - started) / DRAWING_SHARE)

    def _frame(self) -> RenderableType:
        width = max(self.console.width - 4, 2 * MAX_INDENT)
        height = max(min(self.height, self.console.height - 6), 3)
        lines = self._context_lines(width, height)
        text = Text("\n", no_wrap=True, overflow="ellipsis").join(lines + [Text()] * (height - len(lines)))
        return Group(Panel(text, title="context", title_align="left", border_style="dim"), self._meters(width))

    def _context_lines(self, width: int, height: int) -> list[Text]:
        """A line for the prompt and for each outer call, then the end of the innermost call."""
        context, call = self.context, self.spell.markers.call
        calls = [index for index in range(self._given, len(context)) if context[index] == call]
        starts = sorted({0, self._given, *calls} - {len(context)}) or [0]
        outer = range(len(starts) - 1)
        room = height * 2 // 3
        lines = []
        if len(outer) > room:
            lines.append(Text(f"… {len(outer) - room + 1:,} more above", style="dim"))
            outer = outer[-room + 1 :]
        for indent, depth in enumerate(outer):
            start = starts[depth]
            lines.append(Text(" " * min(indent, MAX_INDENT)) + self._text(start, min(starts[depth + 1], start + width)))

        indent, room = min(len(outer), MAX_INDENT), height - len(lines)
        # Whole panels of tokens are dropped at once, so that the lines in view stay put between frames.
        dropped = max((len(context) - starts[-1]) // (width * room) - 1, 0) * width * room
        innermost = self._text(starts[-1] + dropped, len(context)).wrap(self.console, width - indent)
        return lines + [Text(" " * indent) + line for line in innermost[-room:]]

    def _text(self, start: int, stop: int) -> Text:
        ids, markers = self.context[start:stop], self.spell.markers
        text = Text(style="dim" if start < self._given else "")
        style = ""
        for token, piece in zip(ids, self.spell(ids), strict=True):
            piece = piece.replace("\n", "↵").replace("\t", " ")
            text.append(piece if text else piece.lstrip(), "bold cyan" if token in markers else style)
            if token == markers.sep:
                style = "green"
        return text

    def _meters(self, width: int) -> Table:
        thought, held = self.generated_tokens, len(self.context)
        scale = max(width - 44, 4) / max(thought, self.peak_context, 1)
        table = Table.grid(padding=(0, 1))
        table.add_column(no_wrap=True)
        table.add_column(justify="right", min_width=9, style="bold", no_wrap=True)
        table.add_column(min_width=20, style="dim", no_wrap=True)
        table.add_column(no_wrap=True)
        for name, count, note, colour in (
            ("  thought", thought, f"{self.reductions:,} reductions", "yellow"),
            ("  in context", held, f"peak {self.peak_context:,}", "cyan"),
        ):
            table.add_row(name, f"{count:,}", note, Text("━" * round(count * scale) or "╸", colour))
        return table
