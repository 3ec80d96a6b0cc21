"""Guesses at a row's next tokens, from what followed like tokens before, in erased thoughts too.

Eight guesses are put to a vote. Which to trust is learned during the run, by logistic regression: inside a restated
formula the copy knows the place, and after a variable's name its latest value counts. Nothing here reads a clock or
outlives the call, so the same call always makes the same passes.
"""

from collections.abc import Iterator
from itertools import islice
from math import exp

from .copying import ADRIFT, as_text, find_copy
from .row import Row

HISTORY = 8192  # Entries in each table.
TAIL = 12
LONGEST_SKIP = 12
# A token's odds are the product of its voters' weights. The copy's first weight grows with its streak.
FIRST_COPY_WEIGHTS = (0.5, 1.2, 2.0, 2.2, 2.2, 2.2)
FIRST_OTHER_WEIGHTS = (2.2, 3.7, 1.6, 1.5, 1.0, 2.5, 1.5)
EVEN_WEIGHTS = (1.0,) * (1 + len(FIRST_OTHER_WEIGHTS))
ODDS_OF_A_MISS = 2.7
RATE_FOR_TOKEN, RATE_FOR_STREAK = 0.25, 0.08
SURE = 0.9  # A token that had this chance has little to teach.

Table = dict[str, str]  # from some tokens to the one that followed them last
# One vote, kept until the token is known: the tables' keys, the guesses, each token's odds and their total, the weights
# for the streak, and the copy's place, streak and landing. A plain tuple is quicker to make than a named one.
Ballot = tuple[tuple[str, ...], tuple[str, ...], dict[str, float], float, list[float], int, int, int]


class Habits:
    """What all rows of a call learn together."""

    def __init__(self) -> None:
        self.phrases: Table = {}
        self.variants: Table = {}
        self.skips: Table = {}  # After this token, a copy went on behind the next of that one.
        self.weights_by_token: dict[str, list[float]] = {}
        # For each doubling of the streak: where the long suffix has a guess, and where it has none.
        self.weights_by_streak = [[[copy, *FIRST_OTHER_WEIGHTS] for _ in range(2)] for copy in FIRST_COPY_WEIGHTS]


class Guesser:
    """Guesses for one row. `guesses` runs ahead, and `learn` is then told what the model wrote."""

    def __init__(self, row: Row, habits: Habits) -> None:
        self.habits = habits
        self.text = as_text(row.context)
        self.place, self.streak = 0, ADRIFT
        self.suffixes: Table = {}  # Its kinds of key differ in length.
        self.variants: Table = {}
        self.ballots: list[Ballot] = []
        for end in range(max(len(self.text) - HISTORY, 1), len(self.text)):
            tail, table = self.text[max(end - TAIL, 0) : end], self.suffixes
            table[tail] = table[tail[-4:]] = table[tail[-5::2]] = table[tail[-1]] = self.text[end]

    def guesses(self) -> Iterator[tuple[str, float]]:
        """Yields each next token and its chance, taking those before it for right. With no guess the token is ""."""
        habits, text, place, streak = self.habits, self.text, self.place, self.streak
        after, own_variant = self.suffixes.get, self.variants.get
        phrase, variant, skip = habits.phrases.get, habits.variants.get, habits.skips.get
        by_token, by_streak = habits.weights_by_token.get, habits.weights_by_streak
        tail = text[-TAIL:].rjust(TAIL)
        while True:
            last = tail[-1]
            usual, mark = after(last, ""), skip(last)
            landing = text.find(mark, place, place + LONGEST_SKIP) + 1 if mark else 0
            keys = tail, tail[-4:], tail[-5::2], tail[-6:], usual + tail[-2], usual + tail[-4]
            guesses = (
                text[place : place + 1],  # the copy goes on,
                text[landing : landing + 1] if landing else "",  # or skips as it did before
                after(tail, ""),  # what followed a long suffix,
                after(keys[1], ""),  # a short one,
                after(keys[2], ""),  # or every other token of one
                phrase(keys[3], ""),  # what followed in any row
                variant(keys[4], ""),  # what came in place of the usual successor, in like surroundings
                own_variant(keys[5], ""),
            )
            weights = by_streak[(streak + 1).bit_length() if streak < 16 else -1][not guesses[2]]
            odds = dict.fromkeys(guesses, 1.0)
            for guess, weight, other in zip(guesses, weights, by_token(last, EVEN_WEIGHTS)):  # noqa: B905
                odds[guess] *= weight * other
            odds[""] = 0.0
            token, total = max(odds, key=odds.__getitem__), sum(odds.values(), ODDS_OF_A_MISS)
            self.ballots.append((keys, guesses, odds, total, weights, place, streak, landing))
            yield token, odds[token] / total

            tail, text = tail[1:] + token, text + token
            if token == guesses[0]:
                place, streak = place + 1, 1 if streak == ADRIFT else streak + 1
            elif token == guesses[1]:
                place, streak = landing + 1, 0
            elif streak != ADRIFT:
                streak = ADRIFT
            else:
                place, streak = find_copy(text, place, streak)

    def learn(self, row: Row, taken: list[int]) -> int:
        """Takes note of the tokens that a pass gave `row`. Returns how many of them had the best odds."""
        kept = min(len(self.text), row.cached)
        self.text = self.text[:kept] + as_text(row.context[kept:])
        if not self.ballots:
            return 0
        text = as_text(taken)
        self._count(text)
        _, guesses, odds, _, _, place, streak, landing = self.ballots[len(text) - 1]
        self.place, self.streak = (landing + 1, 0) if text[-1] == guesses[1] else find_copy(self.text, place, streak)
        self.ballots.clear()
        self._forget()
        return len(text) - (odds.get(text[-1]) != max(odds.values()))  # All but the last confirmed a draft.

    def _count(self, text: str) -> None:
        """Enters each token in the tables, and where it was a surprise, shifts trust to those who guessed it."""
        habits, suffixes, variants = self.habits, self.suffixes, self.variants
        for token, (keys, guesses, odds, total, weights, place, _, _) in zip(text, self.ballots):  # noqa: B905
            tail, short, gapped, phrase, near, far = keys
            suffixes[tail] = suffixes[short] = suffixes[gapped] = suffixes[tail[-1]] = token
            habits.phrases[phrase] = habits.variants[near] = variants[far] = token
            if odds.get(token, 0) >= SURE * total:
                continue
            others = habits.weights_by_token.setdefault(tail[-1], list(EVEN_WEIGHTS))
            for voter, guess in enumerate(guesses):
                if guess:
                    error = (guess == token) - odds[guess] / total
                    weights[voter] *= exp(RATE_FOR_STREAK * error)
                    others[voter] *= exp(RATE_FOR_TOKEN * error)
            if token not in guesses[:2] and (found := self.text.find(token, place, place + LONGEST_SKIP)) > 0:
                habits.skips[tail[-1]] = self.text[found - 1]

    def _forget(self) -> None:
        """Drops the older half of a full table."""
        habits = self.habits
        for table in (
            self.suffixes,
            self.variants,
            habits.phrases,
            habits.variants,
            habits.skips,
            habits.weights_by_token,
        ):
            if len(table) > HISTORY:
                for key in list(islice(table, len(table) - HISTORY // 2)):
                    del table[key]
