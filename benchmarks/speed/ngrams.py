"""A plain n-gram proposer, against which the ablation measures the engine's."""

from pencil_hf.core.sequence import Sequence

ORDERS = (12, 4)  # the lengths of the n-grams, in the order in which they are asked
MAX_NGRAMS = 1 << 16


class NgramProposer:
    """Drafts what last followed the same tokens, in erased thoughts too. Drafts grow while they hit."""

    def __init__(self) -> None:
        self.successors: dict[tuple[int, ...], int] = {}
        self.tails: dict[Sequence, list[int]] = {}
        self.length = 2.0

    def propose(self, sequence: Sequence) -> list[int]:
        if sequence not in self.tails:
            self._learn(sequence.context[-MAX_NGRAMS // 8 :], 1)
        tail = self.tails[sequence] = sequence.context[-ORDERS[0] :]
        draft: list[int] = []
        while len(draft) < min(sequence.room, self.length):
            keys = (tuple((tail + draft)[-order:]) for order in ORDERS)
            token = next((self.successors[key] for key in keys if key in self.successors), sequence.markers.ret)
            if token == sequence.markers.ret or token in sequence.params.eos_token_ids:
                break
            draft.append(token)
        return draft

    def observe(self, sequence: Sequence, draft: list[int], taken: list[int]) -> None:
        self.length += (1.5 * len(taken) - 1 - self.length) / 16 if draft else 0
        self._learn(self.tails[sequence] + taken, len(self.tails[sequence]))

    def release(self, sequence: Sequence) -> None:
        self.tails.pop(sequence, None)

    def _learn(self, tokens: list[int], start: int) -> None:
        if len(self.successors) > MAX_NGRAMS:
            self.successors.clear()
        for end in range(start, len(tokens)):
            self.successors.update((tuple(tokens[max(end - order, 0) : end]), tokens[end]) for order in ORDERS)
