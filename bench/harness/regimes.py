"""The two ways of timing. In both, contenders take turns on each batch in a random order, one running at a time."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from bench.harness.errors import BenchError, Exhausted, NotApplicable
from bench.harness.measure import PATIENCE, say
from bench.harness.referee import Referee
from bench.harness.worker import Worker
from bench.peers.contenders import OURS, TORCH_PEERS, Contender

_FEWEST_REPEATS = 2
_TIMING_SHARE = 1 / 3  # Of the warm limit.


@dataclass
class Record:
    """One contender in one regime. A peer that was cut short has only the first batches."""

    passes: list[list[float]] = field(default_factory=list)  # Seconds, by repeat and batch. A stream is one pass.
    compiles: int = 0
    note: str = ""  # Why it has fewer batches than ours, or none.
    applicable: bool = True

    def stop(self, error: BenchError) -> None:
        self.note, self.applicable = str(error), not isinstance(error, NotApplicable)


def stream(
    workers: Sequence[Worker], referee: Referee, batches: int, multiple: float, limit: float
) -> dict[Contender, Record]:
    """Each batch once, from a cold start.

    A peer waits while it has used more than `multiple` times our time so far, and catches up as that grows. So one
    that does not finish has used that multiple of our total, or `limit` seconds, or is exhausted.
    """
    records = {worker.contender: Record([[]]) for worker in workers}
    seconds = {contender: record.passes[0] for contender, record in records.items()}
    rng = np.random.default_rng(0)

    def may_run(who: Contender, number: int) -> bool:
        if records[who].note or len(seconds[who]) > number:
            return False
        ours = [sum(seconds[rival]) for rival in seconds if rival.name == OURS and who.devices in (None, rival.devices)]
        return who.name == OURS or sum(seconds[who]) <= min(limit, multiple * max(*ours, 1e-9))

    for number in range(batches):
        if number % 10 == 0:
            say(f"stream: batch {number + 1} of {batches}")
        while due := [worker for worker in workers if may_run(worker.contender, number)]:
            for worker in _shuffled(due, rng):
                who = worker.contender
                if turn := take_turn(worker, len(seconds[who]), referee, records[who]):
                    seconds[who].append(turn[0])
    for who, record in records.items():
        if len(seconds[who]) < batches and not record.note:
            record.note = f"past {limit:g} s" if sum(seconds[who]) > limit else f"past {multiple:g} times our total"
    return records


def warm(
    workers: Sequence[Worker], referee: Referee, batches: int, repeats: int, limit: float, parallel: int
) -> dict[Contender, Record]:
    """Passes over batches that have all been compiled. A pass that compiles after all is dropped.

    Warming up is not timed, so `parallel` contenders do it at once. A peer keeps the batches that it has begun within
    `limit` seconds, and a slow one gets fewer repeats.
    """
    records = {worker.contender: Record() for worker in workers}
    rng = np.random.default_rng(0)

    def warm_up(worker: Worker) -> int:
        record, spent = records[worker.contender], 0.0
        for number in range(batches):
            if spent > limit and worker.contender.name != OURS:
                record.note = f"warmed up for over {limit:g} s"
                return number
            if not (turn := take_turn(worker, number, referee, record)):
                return number
            spent += turn[0]
        return batches

    def wants_more(who: Contender) -> bool:
        passes = records[who].passes
        slow = who.name != OURS and len(passes) >= _FEWEST_REPEATS and sum(map(sum, passes)) > _TIMING_SHARE * limit
        return reach[who] > 0 and len(passes) < repeats and not slow

    say("warm: compiling")
    # PyTorch goes alone: its threads wait for each other by spinning, and crawl on shared cores.
    reach = {worker.contender: warm_up(worker) for worker in workers if worker.contender.name in TORCH_PEERS}
    rest = [worker for worker in workers if worker.contender not in reach]
    with ThreadPoolExecutor(parallel) as pool:
        reach |= zip([worker.contender for worker in rest], pool.map(warm_up, rest))
    say("warm: timing")
    dropped = dict.fromkeys(records, 0)
    while due := [worker for worker in workers if wants_more(worker.contender)]:
        turns: dict[Contender, list[tuple[float, int]]] = {worker.contender: [] for worker in due}
        for number in range(batches):
            for worker in _shuffled([worker for worker in due if number < reach[worker.contender]], rng):
                who = worker.contender
                if turn := take_turn(worker, number, referee, records[who]):
                    turns[who].append(turn)
                else:
                    reach[who] = 0
        for who, taken in turns.items():
            if any(compiles for _, compiles in taken):
                dropped[who] += 1
                if dropped[who] == PATIENCE:
                    raise BenchError(f"{who} still compiles after {PATIENCE} passes over the same batches")
            elif reach[who]:
                records[who].passes.append([seconds for seconds, _ in taken])
    return records


def take_turn(worker: Worker, number: int, referee: Referee, record: Record) -> tuple[float, int] | None:
    """The seconds and compiles of a turn whose answer is right, or `None` for a peer that cannot go on."""
    try:
        turn = worker.run(number)
    except (Exhausted, NotApplicable) as error:
        if worker.contender.name == OURS:
            raise BenchError(f"{worker.contender}, batch {number}: {error}") from None
        record.stop(error)
        return None
    referee.check(worker.contender, number, turn.answer)
    record.compiles += turn.compiles
    return turn.seconds, turn.compiles


def _shuffled(workers: list[Worker], rng: np.random.Generator) -> list[Worker]:
    return [workers[index] for index in rng.permutation(len(workers))]
