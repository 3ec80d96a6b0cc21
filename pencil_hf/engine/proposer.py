"""Speculative decoding without a draft model: guesses at the next token are put to a vote, with learned weights.

Most voters say what last followed some pattern of recent tokens, in this sequence or in any, erased thoughts included.
Two follow the place in the live context that the model is copying from. Which to trust is learned as tokens arrive, by
logistic regression: inside a restated formula the copy knows best, and after a variable's name its latest value.
"""

from itertools import count
from typing import Any

import numba
import numpy as np

from ..core.sequence import Sequence

OWN_ORDERS, SHARED_ORDERS = (1, 2, 3, 4, 6, 12), (2, 4, 6, 10, 16, 32)
PATTERNS = len(OWN_ORDERS) + len(SHARED_ORDERS) + 8
COPY, SKIP, VOTERS = PATTERNS, PATTERNS + 1, PATTERNS + 2
SLOTS, WEIGHT_SETS, LEVELS = 1 << 18, 1 << 10, 8  # A level says how often in a row a voter has been right.
AHEAD, BEHIND, LONGEST_SKIP = 24, 4096, 12  # How far the copy looks for its place.
MAX_DRAFT = 48
TINY_MODEL = 1_000_000  # With fewer parameters, a plain pass is nearly all overhead.
PROMPT_TOKENS = 8192  # Only the end of a longer prompt is learned.
ADRIFT = -1  # The copy's streak after a token that it did not foretell.
LENGTH, PLACE, STREAK, SALT, HEADER = range(5)  # A sequence's state is these numbers, and then its live context.
RATE, KEEP = 0.45, 0.997  # RMSProp's
SURE = 0.97  # A token that had this chance has little to teach.
MISS = VOTERS  # This column of the weights has the log-odds that no voter is right.

kernel = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


class VotingProposer:
    """Drafts for as long as the chance that the whole draft is right repays the tokens' place in the pass.

    Its tables have a fixed size, and nothing in it reads a clock, so the same requests make the same passes.
    """

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        is_overhead = runner.device.type != "cpu" or runner.model.num_parameters() < TINY_MODEL
        self.usual_costs = (128.0 if is_overhead else 32.0), 1.0, 0.0
        self.drafted = self.taken = 1.0  # recent averages for one sequence in one pass
        self.table = np.zeros(SLOTS, np.int64)  # `check << 36 | level << 32 | token`, by a pattern's hash
        self.weights = np.zeros((LEVELS + 2 * WEIGHT_SETS, 2 * (VOTERS + 1)), np.float32)
        self.weights[:LEVELS, :VOTERS], self.weights[0, MISS] = 0.1 + 0.1 * np.arange(LEVELS)[:, None], 1.5
        self.states: dict[Sequence, np.ndarray] = {}
        self.salts, self.draft = count(1), np.zeros(MAX_DRAFT, np.int64)

    def propose(self, sequence: Sequence) -> list[int]:
        """A guess at the next tokens. It holds no `[RETURN]` or end token, and fits the sequence's room."""
        if sequence not in self.states:
            self.states[sequence] = np.array([0, 0, ADRIFT, next(self.salts)])
            self._advance(sequence, sequence.context[:-PROMPT_TOKENS], sequence.context[-PROMPT_TOKENS:], 0, 0.0)
        # In tokens: what a pass and each sequence cost beyond their tokens, and the least that a pass's tokens cost.
        of_pass, of_sequence, least = getattr(self.runner, "costs", self.usual_costs)
        sequences = max(min(len(self.states), self.runner.max_batch_tokens / self.drafted), 1)
        # A token is worth drafting if its chance, times what a token now costs to generate, exceeds its own cost.
        least_chance = self.taken / (of_pass / sequences + of_sequence + max(least / sequences, self.drafted))
        limit, stop, ends = min(sequence.room, MAX_DRAFT), sequence.markers.ret, sequence.params.eos_token_ids
        length = _propose(self.table, self.weights, self.states[sequence], self.draft, limit, least_chance, stop)
        draft = self.draft[:length].tolist()
        return draft if ends.isdisjoint(draft) else draft[: min(map(draft.index, ends.intersection(draft)))]

    def observe(self, sequence: Sequence, draft: list[int], taken: list[int]) -> None:
        """Takes note of the tokens that the pass with that draft gave `sequence`."""
        self.drafted += (len(draft) + 1 - self.drafted) / 64
        self.taken += (len(taken) - self.taken) / 64
        self._advance(sequence, [], taken, int(self.states[sequence][LENGTH]), RATE)
        if taken[-1:] == [sequence.markers.ret]:
            self._advance(sequence, sequence.context[sequence.cached :], [], sequence.cached, 0.0)

    def release(self, sequence: Sequence) -> None:
        self.states.pop(sequence, None)

    def _advance(self, sequence: Sequence, skipped: list[int], learned: list[int], start: int, rate: float) -> None:
        """Replaces the context from `start` on."""
        state, first = self.states[sequence], start + len(skipped)
        stop = first + len(learned)
        if HEADER + stop + MAX_DRAFT > len(state):
            state = self.states[sequence] = np.resize(state, 2 * (HEADER + stop + MAX_DRAFT))
        state[HEADER + start : HEADER + stop] = skipped + learned
        _learn(self.table, self.weights, state, first, stop, rate)


@kernel
def _mix(hashed: int, value: int) -> int:
    hashed = (hashed + value + 1) * 0x2545F4914F6CDD1D
    return hashed ^ hashed >> 29


@kernel
def _look_up(table: Any, key: int) -> tuple[int, int]:
    """The token that last followed a pattern, or -1, and its level."""
    entry = table[key & SLOTS - 1]
    return (entry & 0xFFFFFFFF, entry >> 32 & 15) if entry >> 36 == key >> 36 else (-1, 0)


@kernel
def _enter(table: Any, key: int, token: int) -> None:
    guess, level = _look_up(table, key)
    level = min(max(level, 1) + 1, LEVELS - 1) if guess == token else int(guess < 0)
    table[key & SLOTS - 1] = key >> 36 << 36 | level << 32 | token


@kernel
def _find(text: Any, token: int, start: int, stop: int) -> int:
    """The place after the first `token` in a stretch; 0 if there is none."""
    for index in range(start, stop):
        if text[index] == token:
            return index + 1
    return 0


@kernel
def _vote(
    table: Any, weights: Any, text: Any, end: int, place: int, streak: int, salt: int, ballot: Any, odds: Any
) -> Any:
    """Fills `ballot` with each voter's key, guess and level, and `odds` with the chance of that guess.

    Returns the winner, where a skip would land, and the two sets of weights that the surroundings chose.
    """
    keys, guesses, levels = ballot[0], ballot[1], ballot[2]
    hashed = own = shared = 0
    for order in range(1, SHARED_ORDERS[-1] + 1):
        hashed = _mix(hashed, text[end - order] if order <= end else -1)
        if own < len(OWN_ORDERS) and order == OWN_ORDERS[own]:
            keys[own] = _mix(hashed, salt)
            own += 1
        if order == SHARED_ORDERS[shared]:
            keys[len(OWN_ORDERS) + shared] = hashed
            shared += 1
    last, second, third = text[end - 1], text[max(end - 2, 0)], text[max(end - 3, 0)]
    usual, copied = _look_up(table, keys[0])[0], text[place] if place < end else -1
    landing = _find(text, _look_up(table, _mix(-1, last))[0], place, min(place + LONGEST_SKIP, end - 1))
    keys[PATTERNS - 8] = _mix(_mix(-8, salt), end)  # what stood at this place in the context
    keys[PATTERNS - 7] = _mix(keys[2], end)
    keys[PATTERNS - 6] = _mix(_mix(_mix(_mix(-2, salt), last), third), text[max(end - 5, 0)])  # every other token
    keys[PATTERNS - 5] = _mix(_mix(-3, usual), second)  # what came in place of the usual successor
    keys[PATTERNS - 4] = _mix(_mix(_mix(_mix(-4, salt), usual), second), text[max(end - 4, 0)])
    keys[PATTERNS - 3] = _mix(_mix(-5, copied), last)  # what came in place of the copy
    keys[PATTERNS - 2] = _mix(_mix(_mix(-6, salt), place), last)
    keys[PATTERNS - 1] = _mix(_mix(_mix(-7, salt), copied), text[min(place + 1, end - 1)])
    for voter in range(PATTERNS):
        guesses[voter], levels[voter] = _look_up(table, keys[voter])
    level = 0
    while level < LEVELS - 1 and 1 << level <= streak + 1:
        level += 1
    guesses[COPY], guesses[SKIP], levels[COPY], levels[SKIP] = copied, text[landing] if landing else -1, level, level

    by_token = LEVELS + (_mix(0, last) & WEIGHT_SETS - 1)
    present = level
    for voter in range(len(OWN_ORDERS)):
        present = 2 * present + (guesses[voter] >= 0)
    by_presence = LEVELS + WEIGHT_SETS + (present & WEIGHT_SETS - 1)
    # The first voter for a token collects the others' weights.
    leaders, winner = ballot[3], -1
    top = miss = weights[0, MISS] + weights[by_token, MISS] + weights[by_presence, MISS]
    for voter in range(VOTERS):
        leader = 0
        while guesses[leader] != guesses[voter]:
            leader += 1
        leaders[voter], odds[voter] = leader, 0
        odds[leader] += weights[levels[voter], voter] + weights[by_token, voter] + weights[by_presence, voter]
    for voter in range(VOTERS):
        if leaders[voter] == voter and guesses[voter] >= 0 and (winner < 0 or odds[voter] > odds[winner]):
            winner, top = voter, max(top, odds[voter])
    total = odds[MISS] = np.exp(miss - top)
    for voter in range(VOTERS):
        if leaders[voter] == voter and guesses[voter] >= 0:
            odds[voter] = np.exp(odds[voter] - top)
            total += odds[voter]
    odds[MISS] /= total
    for voter in range(VOTERS - 1, -1, -1):
        odds[voter] = odds[leaders[voter]] / total
    return winner, landing, by_token, by_presence


@kernel
def _descend(weights: Any, row: int, column: int, error: float, rate: float) -> None:
    """A step of RMSProp: large at first, small once a weight has seen many errors. A row's second half sums those."""
    squares = weights[row, VOTERS + 1 + column] = KEEP * weights[row, VOTERS + 1 + column] + error * error
    weights[row, column] += rate * error / np.sqrt(1 + squares)


@kernel
def _follow(text: Any, end: int, place: int, streak: int, landing: int) -> tuple[int, int]:
    """Moves the copy past the token at `end`, also where the model leaves tokens out or puts some in."""
    if place < end and text[place] == text[end]:
        return place + 1, max(streak, 0) + 1
    if landing and text[landing] == text[end]:
        return landing + 1, 0
    best = found = 0  # the longest match of up to eight tokens, and the latest of those
    for index in range(end - 1, max(end - BEHIND, -1), -1):
        length = 0
        while length < 8 and length <= index and text[index - length] == text[end - length]:
            length += 1
        if length == 8:
            return index + 1, 0
        if length > best:
            best, found = length, index + 1
    ahead = _find(text, text[end], place, min(place + AHEAD, end))
    if ahead:
        return ahead, 0
    return (found, 0) if found and streak == ADRIFT else (place, ADRIFT)  # One odd token may be an insertion.


@numba.njit(cache=True, error_model="numpy")
def _propose(table: Any, weights: Any, state: Any, draft: Any, limit: int, least_chance: float, stop: int) -> int:
    text, ballot, odds = state[HEADER:], np.empty((4, VOTERS), np.int64), np.empty(VOTERS + 1, np.float32)
    place, streak, chance = state[PLACE], state[STREAK], 1.0
    for length in range(limit):
        end = state[LENGTH] + length
        winner, landing, _, _ = _vote(table, weights, text, end, place, streak, state[SALT], ballot, odds)
        chance *= odds[winner]
        if winner < 0 or chance < least_chance or ballot[1, winner] == stop:
            return length
        draft[length] = text[end] = ballot[1, winner]
        place, streak = _follow(text, end, place, streak, landing)
    return max(limit, 0)


@numba.njit(cache=True, error_model="numpy")
def _learn(table: Any, weights: Any, state: Any, first: int, stop: int, rate: float) -> None:
    """Enters each token in the tables, and where it was a surprise, shifts trust to those who guessed it."""
    text, ballot, odds = state[HEADER:], np.empty((4, VOTERS), np.int64), np.empty(VOTERS + 1, np.float32)
    place, streak = state[PLACE], state[STREAK]
    for end in range(max(first, 1), stop):
        winner, landing, by_token, by_presence = _vote(
            table, weights, text, end, place, streak, state[SALT], ballot, odds
        )
        token = text[end]
        for voter in range(PATTERNS):
            _enter(table, ballot[0, voter], token)
        if not rate:
            continue
        if winner >= 0 and (ballot[1, winner] != token or odds[winner] < SURE):
            for voter in range(VOTERS):
                if ballot[1, voter] >= 0:
                    error = (ballot[1, voter] == token) - odds[voter]
                    for row in (ballot[2, voter], by_token, by_presence):
                        _descend(weights, row, voter, error, rate if row == by_token else rate / 3)
            for row in (0, by_token, by_presence):
                _descend(weights, row, MISS, (token not in ballot[1]) - odds[MISS], rate)
        found = _find(text, token, max(place, 1), min(place + LONGEST_SKIP, end))
        if found and token != ballot[1, COPY] and token != ballot[1, SKIP]:
            _enter(table, _mix(-1, text[end - 1]), text[found - 2])  # After that token, a copy goes on behind this.
        place, streak = _follow(text, end, place, streak, landing)
    state[LENGTH], state[PLACE], state[STREAK] = stop, place, streak
