"""The data sets of Grain and PyTorch, with the real packages."""

import itertools
import json
import os
import threading

import numpy as np
import pytest

import raggedshard as rs
from tests.feed.common import Stream, loader_threads, numbered, positions
from tests.helpers import assert_same
from tests.optional import require


def contents(batches):
    return [[int(item[0]) for item in rs.unpack(batch)] for batch in batches]


def test_a_grain_map_dataset_skips_what_it_filters_out_and_may_repeat_for_ever():
    grain = require("grain")
    dataset = grain.MapDataset.source(numbered(10))
    odd = positions(rs.Loader(dataset.filter(lambda x: x[0] % 2), batch_size=2, shuffle=True))
    assert sorted(itertools.chain(*odd)) == [1, 3, 5, 7, 9] and len(odd) == 3
    assert contents(itertools.islice(rs.Loader(dataset.repeat(), batch_size=4), 3))[2] == [8, 9, 0, 1]


@pytest.mark.parametrize("limit", [{"batch_size": 4}, {"budget": 20}], ids=str)
@pytest.mark.parametrize("form", [lambda dataset: dataset, iter], ids=["dataset", "iterator"])
def test_a_grain_iter_dataset_resumes_from_its_own_state(form, limit):
    grain = require("grain")
    loaded = []

    def make():
        dataset = grain.MapDataset.source(numbered(60)).shuffle(seed=1).map(lambda x: loaded.append(x[0]) or x)
        return rs.Loader(form(dataset.to_iter_dataset(grain.ReadOptions(2, 4))), **limit)

    unbroken, first, second = contents(make()), make(), make()
    head = contents(itertools.islice(first, 6))
    second.restore(json.dumps(first.state()))
    loaded.clear()
    assert head + contents(second) == unbroken
    assert not set(loaded) & set(itertools.chain(*head[:5]))


def double(x):
    return 2 * x


def jitter(x, rng):
    return x + rng.random()


def pipelines(grain, threads=0):
    """All different, and of twelve items each."""
    source, read = grain.MapDataset.source(numbered(12)), grain.ReadOptions(threads, threads)
    indexed = [
        source,
        source.shuffle(0),
        source.shuffle(1),
        source.seed(1).shuffle(),
        source.seed(2).shuffle(),
        source.shuffle(0).shuffle(1),
        source.shuffle(1).shuffle(0),
        source.shuffle(0)[::-1],
        source[::-1].shuffle(0),
        source.map(double).map(np.abs),
        source.map(np.abs).map(double),
        source.random_map(jitter, seed=0),
        source.random_map(jitter, seed=1),
        grain.MapDataset.source(numbered(12)[::-1]),
        grain.MapDataset.concatenate([source[:5], source[5:]]),
        grain.MapDataset.concatenate([source[5:], source[:5]]),
        grain.MapDataset.mix([source[:6], source[6:]]),
        grain.MapDataset.mix([source[6:], source[:6]]),
    ]
    streams = [dataset.to_iter_dataset(read) for dataset in indexed]
    window = grain.experimental.WindowShuffleIterDataset
    streams += [window(streams[0], window_size=size, seed=seed) for size, seed in ((4, 0), (4, 1), (5, 0))]
    streams += [streams[0].random_map(jitter, seed=seed).map(double) for seed in (0, 1)]
    return {"map": indexed, "iter": streams, "iterator": [iter(stream) for stream in streams]}


@pytest.mark.parametrize("form", ["map", "iter", "iterator"])
def test_a_state_fits_its_own_grain_pipeline_and_no_other(form):
    grain = require("grain")
    states = [rs.Loader(source, batch_size=4).state() for source in pipelines(grain)[form]]
    for own, source in enumerate(pipelines(grain, threads=1)[form]):
        loader = rs.Loader(source, batch_size=4)
        loader.restore(states[own])
        for state in states[:own] + states[own + 1 :]:
            with pytest.raises(rs.RaggedError, match="another source"):
                loader.restore(state)


def packed_pipelines(grain, threads=0):
    """Those of one step differ in one argument."""
    records = grain.MapDataset.source([{"x": x} for x in numbered(40, longest=6)])
    source, steps = records.to_iter_dataset(grain.ReadOptions(threads, threads)), grain.experimental
    packing = {"length_struct": {"x": 8}, "num_packing_bins": 2}
    changes = [{}, {"length_struct": {"x": 16}}, {"num_packing_bins": 3}, {"shuffle_bins": False}]
    found = [steps.FirstFitPackIterDataset(source, **packing | change) for change in changes]
    found.append(steps.BestFitPackIterDataset(source, **packing))
    changes = [{}, {"length_struct": {"x": 16}}, {"split_full_length_features": False}]
    found += [steps.ConcatThenSplitIterDataset(source, **{"length_struct": {"x": 8}} | change) for change in changes]
    return found + [steps.LimitIterDataset(source, count) for count in (10, 20)]


@pytest.mark.parametrize("form", [lambda dataset: dataset, iter], ids=["dataset", "iterator"])
def test_a_state_fits_no_grain_step_with_other_arguments(form):
    grain = require("grain")
    states, rests = [], []
    for source in packed_pipelines(grain):
        loader = rs.Loader(form(source), batch_size=4)
        batches = iter(loader)
        next(batches)
        states.append(json.dumps(loader.state()))
        rests.append(list(map(rs.unpack, batches)))
    for own, source in enumerate(packed_pipelines(grain, threads=1)):
        loader = rs.Loader(form(source), batch_size=4)
        for state in states[:own] + states[own + 1 :]:
            with pytest.raises(rs.RaggedError, match="another source"):
                loader.restore(state)
        loader.restore(states[own])
        assert_same(list(map(rs.unpack, loader)), rests[own])


def test_a_grain_state_resumes_in_a_fresh_process():
    """That of an earlier run, which also had other addresses, lines and hashes."""
    grain = require("grain")
    dataset = lambda seed: grain.MapDataset.source(numbered(12)).shuffle(seed).map(lambda x: x).filter(np.size)
    state = """{"format": "raggedshard.Loader", "version": 1, "epoch": 0, "processes": [{"batch_size": 4,
    "budget": null, "shuffle": false, "seed": 0, "drop_last": false, "shard": true,
    "source": {"type": "grain", "length": 12, "pipeline": 311623371},
    "place": 4, "mark": {"place": 0, "state": null}}]}"""
    loader = rs.Loader(dataset(0), batch_size=4)
    loader.restore(state)
    assert contents(loader) == contents(rs.Loader(dataset(0), batch_size=4))[1:]
    with pytest.raises(rs.RaggedError, match=r"this Grain pipeline differs.*Build the same"):
        rs.Loader(dataset(1), batch_size=4).restore(state)


@pytest.mark.torch
def test_pytorch_datasets_of_tensors():
    import torch

    items = numbered(9)

    class Indexed(torch.utils.data.Dataset):
        def __len__(self):
            return len(items)

        def __getitem__(self, index):
            return torch.from_numpy(items[index]), torch.tensor(index)

    class Streamed(torch.utils.data.IterableDataset):
        def __len__(self):
            return len(items)

        def __iter__(self):
            return map(Indexed().__getitem__, range(len(items)))

    for loader in (
        rs.Loader(Indexed(), batch_size=4, shuffle=True),
        rs.Loader(Streamed(), budget=20),
        rs.Loader(torch.utils.data.DataLoader(Indexed(), batch_size=None, collate_fn=tuple), batch_size=4),
    ):
        batches = list(loader)
        assert sum(map(len, batches)) == 9
        for batch in batches:
            assert_same(rs.unpack(batch), [(items[i], np.int32(i)) for i in batch.indices])
    with pytest.raises(rs.RaggedError, match=r"Item 0 cannot become a NumPy array.*detach"):
        list(rs.Loader([torch.ones(2, requires_grad=True)], batch_size=1))


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.parametrize("form", [lambda rows: rows, Stream, "generator"])
def test_pytorch_workers_are_forked_by_the_caller_before_our_threads_exist(form, monkeypatch):
    import torch

    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append((threading.current_thread(), loader_threads())) or fork())
    rows = torch.utils.data.DataLoader(numbered(5), batch_size=None, num_workers=1, multiprocessing_context="fork")

    def generate():
        yield from rows

    loader = rs.Loader(generate() if form == "generator" else form(rows), batch_size=2)
    assert positions(loader) == [[0, 1], [2, 3], [4]]
    assert forks == [(threading.current_thread(), [])]
