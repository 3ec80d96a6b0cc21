"""Speculative decoding without a draft model: what followed the same tokens before, in erased thoughts too."""

from typing import Any

from .sequence import Sequence

ORDERS = (12, 6, 3)  # the lengths of the n-grams, in the order in which they are asked
MAX_NGRAMS = 1 << 16
MAX_DRAFT = 48


class NgramProposer:
    """Drafts for as long as the chance that the whole draft is right repays the tokens' place in the pass."""

    def __init__(self) -> None:
        self.successors: dict[tuple[int, ...], int] = {}
        self.hit_rates = dict.fromkeys(ORDERS, 0.5)
        self.drafted = self.taken = 1.0  # recent averages for one sequence in one pass
        self.known: set[Sequence] = set()

    def least_chance(self, runner: Any, sequences: int) -> float:
        """A token is worth drafting if its chance, times what a token now costs to generate, exceeds its own cost."""
        sequences = max(min(sequences, runner.max_batch_tokens / self.drafted), 1)
        return self.taken / (runner.pass_cost / sequences + runner.sequence_cost + self.drafted)

    def propose(self, sequence: Sequence, least_chance: float) -> list[int]:
        """A guess at the next tokens. It holds no `[RETURN]` or end token, and fits the sequence's room."""
        if sequence not in self.known:
            self.known.add(sequence)
            self._learn(sequence.context[-MAX_NGRAMS // 8 :], 1, rate=0)
        tail, chance, stops = (
            sequence.context[-ORDERS[0] :],
            1.0,
            {sequence.markers.ret, *sequence.params.eos_token_ids},
        )
        start = len(tail)
        for _ in range(min(sequence.room, MAX_DRAFT)):
            order, token = self._guess(tail)
            chance *= self.hit_rates.get(order, 0)
            if chance < least_chance or token in stops:
                break
            tail.append(token)
        return tail[start:]

    def observe(self, sequence: Sequence, before: list[int], draft: list[int], taken: list[int]) -> None:
        """Takes note of the tokens that a pass gave `sequence`, whose context then ended with `before`."""
        self.drafted += (len(draft) + 1 - self.drafted) / 64
        self.taken += (len(taken) - self.taken) / 64
        self.learn(sequence, before, taken)

    def learn(self, sequence: Sequence, before: list[int], taken: list[int]) -> None:
        self._learn(before + taken, len(before), rate=1 / 32)

    def release(self, sequence: Sequence) -> None:
        self.known.discard(sequence)

    def _guess(self, tail: list[int]) -> tuple[int, int]:
        found = ((order, self.successors.get(tuple(tail[-order:]), -1)) for order in ORDERS)
        return next((each for each in found if each[1] >= 0), (0, -1))

    def _learn(self, tokens: list[int], start: int, rate: float) -> None:
        if len(self.successors) > MAX_NGRAMS:
            self.successors.clear()
        for end in range(start, len(tokens)):
            tail = tokens[max(end - ORDERS[0], 0) : end]
            order, guess = self._guess(tail)
            if order:
                self.hit_rates[order] += rate * ((guess == tokens[end]) - self.hit_rates[order])
            self.successors.update((tuple(tail[-order:]), tokens[end]) for order in ORDERS)
