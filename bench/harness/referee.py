"""Checks every answer, off the clock, without waiting for the loop to compile every shape."""

import threading
from typing import Any

import numpy as np

from bench.harness.answers import Answer, compare
from bench.harness.worker import Worker
from bench.peers.contenders import LOOP, Contender

_SAMPLED_BATCHES = 3


class Referee:
    """Holds an answer per batch: the loop's once it has given one, and until then the first to arrive."""

    def __init__(self, tolerance: Any) -> None:
        self._tolerance = tolerance
        self._held: dict[int, tuple[Contender, Answer]] = {}
        self._lock = threading.Lock()
        self.errors: dict[Contender, float] = {}  # The worst difference of each.

    def check(self, who: Contender, number: int, answer: Answer) -> None:
        with self._lock:
            author, held = self._held.setdefault(number, (who, answer))
            if who == LOOP and author != LOOP:
                self._held[number] = (who, answer)
                self._compare(author, number, held, LOOP, answer)
            else:
                self._compare(who, number, answer, author, held)

    def sample(self, loop: Worker, ours: Worker, sizes: list[np.ndarray], *, reduced: bool) -> None:
        """In a few of the batches that the loop has not reached, check the first item and the largest against it.

        A `reduced` answer cannot be taken apart, so `ours` runs those items again as a batch.
        """
        unseen = sorted(number for number, (author, _) in self._held.items() if author != LOOP)
        for number in unseen[:: -max(1, len(unseen) // _SAMPLED_BATCHES)][:_SAMPLED_BATCHES]:
            only = sorted({0, int(sizes[number].prod(axis=1).argmax())})
            author, held = (ours.contender, ours.run(number, only).answer) if reduced else self._held[number]
            self._compare(author, number, held if reduced else held.take(only), LOOP, loop.run(number, only).answer)

    def _compare(self, who: Contender, number: int, answer: Answer, author: Contender, expected: Answer) -> None:
        whose = "the loop" if author == LOOP else str(author)
        error = compare(f"{who}, batch {number}", answer, expected, self._tolerance, whose)
        self.errors[who] = max(self.errors.get(who, 0.0), error)
