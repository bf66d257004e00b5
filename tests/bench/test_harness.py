"""The benchmark runs, and refuses wrong answers. Nothing here asserts a time."""

import json

import jax
import numpy as np
import pytest

from bench.harness import cli, measure, regimes, results, start_up, targets
from bench.harness.answers import Answer
from bench.harness.errors import BenchError, Exhausted, NotApplicable
from bench.harness.referee import Referee
from bench.harness.worker import Turn
from bench.peers import contenders
from bench.peers.contenders import LOOP, Contender
from bench.workloads.catalogue import WORKLOADS
from tests.bench.command import bench

OURS = Contender("raggedshard", 2)


@pytest.mark.slow
def test_one_command_measures_both_regimes_on_two_device_counts(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "find_spec", lambda name: name != "torch")
    source, output, chart, cache = (tmp_path / name for name in ("sizes.csv", "out.json", "chart.png", "cache"))
    source.write_text("rows\n2\n")
    files = ["--sizes", source, "--json", output, "--chart", chart, "--cache", cache]
    bench("--quick", "--devices", 2, 3, "--peers", "loop", "round-robin", "torch-loop", *files)
    document = json.loads(output.read_text())
    compiles = {(row["regime"], row["devices"], row["contender"]): row["compiles"] for row in document["rows"]}
    for devices in (2, 3):
        assert compiles["stream", devices, "raggedshard"] > 0
        assert [compiles["stream", devices, name] for name in ("loop", "round-robin")] == [1, devices]
        assert compiles["warm", devices, "round-robin"] == 0
    assert len(compiles) == 12 and len(document["targets"]) == 10
    for row in document["rows"]:
        assert row["start_up"] == row["start_up_seconds"] / row["plain_jit_seconds"]
    assert [row["regime"] for row in document["headline_targets"]] == ["warm", "start-up"]
    assert not list(cache.iterdir())  # Every program was the stream's.
    assert document["versions"]["jax"] == jax.__version__
    assert chart.read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("round-robin", "faster jitted loop", "PyTorch is not installed"))


class Scripted:
    """Stands in for a worker. Its turns claim these seconds, or raise; the last goes on for ever."""

    def __init__(self, contender, *script, wrong_on=None, compiling=()):
        self.contender, self.script, self.wrong_on, self.compiling = contender, script, wrong_on, compiling
        self.numbers = []

    def run(self, number, only=None):
        step = self.script[min(len(self.numbers), len(self.script) - 1)]
        if isinstance(step, Exception):
            raise step
        self.numbers.append(number)
        values = [np.array([number + item + (number == self.wrong_on)], float) for item in only or range(3)]
        return Turn(step, int(len(self.numbers) in self.compiling), Answer.of(values))


def by_contender(regime, records):
    return {row["contender"]: row for row in results.rows("text", regime, records, {})}


def test_a_stream_stops_a_peer_only_past_its_limits():
    workers = [
        Scripted(OURS, 1),
        Scripted(LOOP, 7),
        Scripted(Contender("powers-of-two", 2), 20, 0.5),  # Far behind at first, but within bounds in the end.
        Scripted(Contender("round-robin", 2), 1, Exhausted("out of memory maps")),
        Scripted(Contender("torch-nested"), NotApplicable("no convolution")),
    ]
    rows = by_contender("stream", regimes.stream(workers, Referee(0), 10, multiple=3, limit=100))
    assert [(row["batches"], row["time_over_ours"], row["bound"], row["note"]) for row in rows.values()] == [
        (10, 1, False, ""),
        (5, 3.5, True, "past 3 times our total"),
        (10, 2.45, False, ""),
        (1, 0.1, True, "out of memory maps"),
        (0, None, False, "no convolution"),
    ]
    records = regimes.stream([Scripted(OURS, 1), Scripted(LOOP, 1)], Referee(0), 10, multiple=3, limit=2.5)
    assert (records[OURS].passes, records[LOOP].passes, records[LOOP].note) == ([[1] * 10], [[1] * 3], "past 2.5 s")


def test_a_slow_warm_peer_is_compared_on_the_same_batches():
    ours = Scripted(OURS, 99, 99, 99, 99, *[1, 9] * 4, compiling=[1, 3])
    rows = by_contender("warm", regimes.warm([ours, Scripted(LOOP, 50, 8)], Referee(0), 2, 4, limit=30, parallel=2))
    assert rows["raggedshard"]["seconds"] == [[1, 9]] * 4  # Not the pass that compiled.
    assert (rows["loop"]["seconds"], rows["loop"]["time_over_ours"]) == ([[8], [8]], 8)
    with pytest.raises(BenchError, match="still compiles"):
        regimes.warm([Scripted(OURS, 1, compiling=range(99))], Referee(0), 1, 1, limit=30, parallel=1)


def test_start_up_is_the_first_call_less_a_warm_one():
    absent = Scripted(Contender("joined", 2), NotApplicable("no graphs"))
    workers = [Scripted(OURS, 9, 5, 1, compiling=[1, 2]), Scripted(LOOP, 2, 3), absent]
    extra = start_up.extra_seconds(workers, Referee(0), None)
    assert extra == {OURS: 8, LOOP: 0} and workers[0].numbers == [0, 0, 0]
    rows = [{"contender": name, "devices": 2} for name in ("raggedshard", "loop", "joined")]
    assert [row["start_up"] for row in results.with_start_up(rows, extra, 2)] == [4, 0, None]

    workers = [Scripted(OURS, 9, 7, 7, 2), absent]
    stream = regimes.stream(workers, Referee(0), 3, multiple=3, limit=100)
    assert start_up.extra_seconds(workers, Referee(0), stream) == {OURS: 7}


@pytest.mark.parametrize(
    ("ratios", "found", "expected"),
    [
        ({"sorted": 1.1, "torch-sorted": 2, "packed": 0.9}, 5, ["met", "met", "met"]),
        ({"sorted": 2, "torch-sorted": 1.09, "packed": 0.89}, 5.1, ["missed", "missed", "missed"]),
        ({"sorted": 2}, None, ["open", "not run", "not run"]),
    ],
)
def test_headline_targets_cover_warm_time_and_start_up(ratios, found, expected):
    shared = {"workload": "sentences", "regime": "warm", "devices": 2, "applicable": True, "bound": False}
    rows = [shared | {"contender": name, "time_over_ours": ratio} for name, ratio in ratios.items()]
    rows.append(shared | {"contender": "raggedshard", "time_over_ours": 1, "start_up": found})
    assert [row["verdict"] for row in targets.judge_headlines(rows)] == expected


def test_a_wrong_answer_fails_a_stream_that_the_loop_does_not_finish():
    with pytest.raises(BenchError, match="batch 3"):
        regimes.stream([Scripted(OURS, 1), Scripted(Contender("batch-max", 2), 1, wrong_on=3)], Referee(0), 5, 3, 99)
    for reduced in (False, True):
        referee, ours = Referee(0), Scripted(OURS, 1, wrong_on=4)
        regimes.stream([ours, Scripted(LOOP, 100)], referee, 5, 3, 99)
        with pytest.raises(BenchError, match=r"raggedshard on 2, batch 4: answer\[0\] differs from the loop"):
            referee.sample(Scripted(LOOP, 1), ours, [np.array([[1], [2], [3]])] * 5, reduced=reduced)


@pytest.mark.parametrize(
    ("loop", "round_robin", "expected"),
    [
        ((1.3, False), (1.1, False), ("round-robin", "met")),
        ((1.3, False), (1.09, False), ("round-robin", "missed")),
        ((1.0, False), (0.5, True), ("loop", "missed")),
        ((1.3, False), (0.5, True), ("round-robin", "open")),
        ((1.3, False), (None, False), ("loop", "open")),
        ((None, False), (None, False), (None, "not run")),
    ],
)
def test_a_target_is_met_only_against_every_peer_in_it(loop, round_robin, expected):
    shared = {"workload": "text", "regime": "warm", "devices": 2, "applicable": True}
    rows = [
        shared | {"contender": name, "time_over_ours": ratio, "bound": bound}
        for name, (ratio, bound) in {"loop": loop, "round-robin": round_robin}.items()
    ]
    verdict = targets.judge(rows)[0]
    assert (verdict["target"], verdict["peer"], verdict["verdict"]) == (1.1, *expected)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([1, 1, 1, 1], [2, 2, 2, 2], 1),
        ([5, 1, 1, 1], [3, 3, 3, 3], 2),
        ([1, 7, 1, 1], [3, 3, 3, 3], 3),
        ([11, 1, 1, 1], [2, 2, 2, 2], 10),
        ([11, 1, 1, 1], [4], 4),
        ([11, 2, 2, 2], [2, 2, 2, 2], None),
    ],
)
def test_when_a_compile_has_paid_off(ours, theirs, expected):
    assert results.paid_off(ours, theirs) == expected


@pytest.mark.parametrize(
    "wrong", [[np.array([1.0, 1.01])], [np.array([1.0, np.nan])], [np.ones(1)], [np.ones(2, "f4")], []]
)
def test_a_wrong_answer_is_never_timed(wrong):
    with pytest.raises(BenchError, match="cheat, batch 0"):
        measure.warm({"cheat": lambda _: wrong}, lambda _: [np.ones(2)], [[]], repeats=1, tolerance=1e-4)


def test_a_contender_that_keeps_compiling_is_never_timed():
    def restless(_):
        return np.asarray(jax.jit(lambda x: x + 1)(1.0))

    with pytest.raises(BenchError, match="still compiles"):
        measure.warm({"restless": restless}, restless, [[]], repeats=1, tolerance=1e-4)


def test_impossible_flags_fail_before_any_work(tmp_path):
    with pytest.raises(BenchError, match="pass --devices"):
        contenders.make(Contender("raggedshard", 1000), WORKLOADS["tiny"], None)
    (tmp_path / "file").touch()
    for flag, name in [("--json", "missing/out.json"), ("--chart", "chart.txt"), ("--cache", "file")]:
        with pytest.raises(BenchError, match=f"cannot write .* {flag} needs"):
            bench(flag, tmp_path / name)
