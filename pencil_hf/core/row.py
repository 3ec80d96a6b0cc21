"""One prompt's run: its live context, its counts and why it stopped."""

from dataclasses import dataclass

from .rule import Markers, Reduction, find_reduction


@dataclass(frozen=True)
class Limits:
    """When a row stops: at one of `ends`, after `budget` tokens, or when the model cannot read its `context`."""

    ends: frozenset[int]
    budget: int
    context: int


class Row:
    """Applies the rule to one sequence as its tokens arrive."""

    def __init__(self, index: int, prompt: list[int], markers: Markers, limits: Limits, keep_trace: bool) -> None:
        self.index = index
        self.markers = markers
        self.limits = limits
        self.context = list(prompt)
        self.given = len(prompt)  # context[:given] is what is left of the prompt
        self.cached = 0  # the keys and values of context[:cached] are in the cache
        self.closes = find_reduction(prompt, markers)  # what a [RETURN] would erase now
        self.generated = 0
        self.reductions = 0
        self.trace: list[int] | None = [] if keep_trace else None
        self.stop_reason: str | None = None
        self._peak = 0

    @property
    def peak_context(self) -> int:
        return max(self._peak, len(self.context))

    @property
    def survivors(self) -> list[int]:
        """The generated tokens that are still in the context."""
        return self.context[self.given :]

    @property
    def room(self) -> int:
        """The longest draft that the model can read and after which the budget allows one more token."""
        return min(self.limits.context - len(self.context), self.limits.budget - self.generated - 1)

    def extend(self, draft: list[int]) -> None:
        """Takes confirmed draft tokens at once. A draft fits `room` and holds no `[RETURN]` or end token."""
        self.context += draft
        self.generated += len(draft)
        if self.trace is not None:
            self.trace += draft
        if self.markers.sep in draft:
            self.closes = find_reduction(self.context, self.markers)

    def append(self, token: int) -> Reduction | None:
        """Takes any token that follows a forward pass over the whole context. Returns what it erased."""
        self.cached = len(self.context)
        reduction = self.closes if token == self.markers.ret else None
        self.extend([token])
        if reduction:
            self._reduce(reduction)

        if token in self.limits.ends:
            self.stop_reason = "end"
        elif not self.context:
            self.stop_reason = "empty"
        elif len(self.context) > self.limits.context:
            self.stop_reason = "context"
        elif self.generated >= self.limits.budget:
            self.stop_reason = "budget"
        return reduction

    def _reduce(self, reduction: Reduction) -> None:
        self._peak = self.peak_context
        self.reductions += 1
        self.context.pop()
        reduction.apply(self.context)
        self.given -= max(min(self.given, reduction.sep + 1) - reduction.call, 0)
        self.closes = find_reduction(self.context, self.markers)
        # C keeps its keys and values and A is read again. With no A, C's last token is read again for its logits.
        self.cached = max(min(reduction.call, len(self.context) - 1), 0)
