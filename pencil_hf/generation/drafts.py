"""Guesses at a row's next tokens, from what followed the same tokens before."""

from .row import Row

HISTORY = 16384


class Drafter:
    """Proposes what followed the longest matching suffix in a bounded history."""

    def __init__(self, stops: frozenset[int], pass_cost: float, row_cost: float) -> None:
        self.stops = stops
        self.histories: dict[int, str] = {}

    def start(self, row: Row) -> None:
        self.histories[row.index] = "".join(map(chr, row.context))

    def finish(self, row: Row) -> None:
        del self.histories[row.index]

    def observe(self, row: Row, tokens: list[int]) -> None:
        self.histories[row.index] = self.histories[row.index][-HISTORY:] + "".join(map(chr, tokens))

    def propose(self, rows: list[Row]) -> list[list[int]]:
        return [self._draft(self.histories[row.index], row.room) for row in rows]

    def _draft(self, history: str, room: int) -> list[int]:
        for order in (16, 8, 4, 2):
            if (found := history.rfind(history[-order:], 0, -1)) >= 0:
                draft = list(map(ord, history[found + order : found + order + min(room, 2 * order, 16)]))
                return draft[: next((i for i, token in enumerate(draft) if token in self.stops), None)]
        return []
