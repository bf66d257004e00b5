"""What a contender's first call costs beyond a warm one, in units of plain `jit`'s first call on one item."""

import statistics
from collections.abc import Sequence

from bench.harness.errors import BenchError
from bench.harness.measure import PATIENCE, say
from bench.harness.referee import Referee
from bench.harness.regimes import Record, take_turn
from bench.harness.worker import Worker
from bench.peers.contenders import Contender


def extra_seconds(
    workers: Sequence[Worker], referee: Referee, stream: dict[Contender, Record] | None
) -> dict[Contender, float]:
    """Each one's first call on batch 0, less its next on that batch that compiles nothing. They go one at a time.

    The first calls are those of the `stream`, if there was one. If not, the workers must not have run yet.
    """
    say("start-up")
    found = {}
    for worker in workers:
        who = worker.contender
        if stream:
            first = stream[who].passes[0][:1]
        else:
            first = [turn[0]] if (turn := take_turn(worker, 0, referee, Record())) else []
        if first and (warm := _warm_seconds(worker, referee)) is not None:
            found[who] = max(0.0, first[0] - warm)  # With nothing to compile, noise can make it negative.
    return found


def plain_seconds(plain: Worker, repeats: int) -> float:
    """The median time for the first item, each in a new process."""
    seconds = []
    for _ in range(repeats):
        seconds.append(plain.run(0, [0]).seconds)
        plain.close()
    return statistics.median(seconds)


def _warm_seconds(worker: Worker, referee: Referee) -> float | None:
    for _ in range(PATIENCE):
        if not (turn := take_turn(worker, 0, referee, Record())):
            return None
        seconds, compiles = turn
        if not compiles:
            return seconds
    raise BenchError(f"{worker.contender} still compiles after {PATIENCE} calls on the same batch")
