"""`Trace`: the text of a run, written by the user's own algorithm."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

lazy from transformers import PreTrainedTokenizerBase

from ..core.markers import DEFAULT_SPELLINGS, escape, marker_spellings
from .state import StateWatch

# The traces whose `with` blocks are running, innermost last.
recording: ContextVar[tuple[Trace, ...]] = ContextVar("recording", default=())
# An empty answer would restore the context that led to the call, and a greedy model would make that call for ever.
DONE = " done"


class Completion(str):
    """A trace's text, with what `dry_run` should say about how it was written."""

    hidden_state: str


class Trace:
    """Builds a well-formed trace; `str(trace)` is the `"completion"` that `tokenize_traces` takes.

    Inside `with Trace() as trace:`, functions decorated with `traced` write to it by themselves.

    Args:
        tokenizer: Needed only to write the markers as this tokenizer spells them, and to escape those spellings.

    Example:

    ```python
    >>> trace = Trace()
    >>> with trace.call() as call:
    ...     trace.write(" 6 x 7 = 42")
    ...     call.answer(" 42")
    >>> str(trace)
    '[CALL] 6 x 7 = 42[SEP] 42[RETURN]'
    ```
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        self._tokenizer = tokenizer
        self._call, self._sep, self._return = DEFAULT_SPELLINGS if tokenizer is None else marker_spellings(tokenizer)
        self._parts: list[str] = []
        self._text: list[str] = []  # escaped as a whole, because a marker may arrive in pieces
        self._calls: list[Call] = []
        self.watch = StateWatch()

    @property
    def depth(self) -> int:
        """How many calls enclose the next thing written."""
        return len(self._calls)

    def write(self, text: str) -> None:
        """Appends `text` exactly as given, spaces included. Marker text in it stays text."""
        self._check(text)
        self._text.append(text)

    @contextmanager
    def call(self, text: str = "") -> Iterator[Call]:
        """Opens a call that starts with `text`.

        If the block ends without an answer, the answer is " done", or the name of the exception that ended it.
        """
        self._check(text)
        self._mark(self._call, text)
        call = Call(self)
        self._calls.append(call)
        answer = DONE
        try:
            yield call
        except BaseException as error:
            answer = f" {type(error).__name__}"
            raise
        finally:
            if not call.answered:
                call.answer(answer)
            self._calls.pop()

    def __enter__(self) -> Trace:
        recording.set((*recording.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        recording.set(recording.get()[:-1])

    def __str__(self) -> str:
        if any(not call.answered for call in self._calls):
            raise ValueError("The trace is unfinished: take str(trace) after its last call has ended.")
        text = "".join(self._parts) + escape("".join(self._text), self._tokenizer)
        if not self.watch.finding:
            return text
        completion = Completion(text)
        completion.hidden_state = self.watch.finding
        return completion

    def _check(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(
                f"A trace is made of text, not {type(text).__name__}: format the value, as in f' {{value}}'."
            )
        if self._calls and self._calls[-1].answered:
            raise ValueError("This call has been answered. Leave its `with` block before writing more.")

    def _mark(self, marker: str, text: str = "") -> None:
        self._parts.append(escape("".join(self._text), self._tokenizer) + marker)
        self._text = [text]

    def _reduce(self, call: Call, text: str, *, reopen: bool) -> None:
        self._check(text)
        if call.answered or self._calls[-1] is not call:
            raise ValueError("Only the innermost open call can answer.")
        self._mark(self._sep + self._call if reopen else self._sep, text)
        self._mark(self._return)


class Call:
    """An open call of a `Trace`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.answered = False

    def answer(self, text: str) -> None:
        """Ends the call: everything it wrote is erased, and `text` stands in its place."""
        self._trace._reduce(self, text, reopen=False)
        self.answered = True

    def tail(self, text: str) -> None:
        """A tail call: everything the call wrote is erased, and it starts again from `text`."""
        self._trace._reduce(self, text, reopen=True)
