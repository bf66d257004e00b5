"""The data sets of Grain, Hugging Face and PyTorch, with the real packages."""

import itertools
import json

import numpy as np
import pytest

import raggedshard as rs
from tests.feeding.common import numbered, positions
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


def test_a_hugging_face_dataset_gives_arrays_and_strings(tmp_path, monkeypatch):
    datasets = require("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    rows = [{"ids": list(range(1 + i % 5)), "label": i, "text": f"row {i}"} for i in range(11)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = datasets.Dataset.from_json(str(tmp_path / "rows.jsonl"), cache_dir=str(tmp_path))
    wanted = [{**row, "ids": np.array(row["ids"], np.int32), "label": np.int32(row["label"])} for row in rows]
    shapes = [len(row["ids"]) for row in rows]
    for loader in (
        rs.Loader(dataset, batch_size=4, shuffle=True, shapes=shapes),
        rs.Loader(dataset.to_iterable_dataset(), batch_size=4),
    ):
        batches = list(loader)
        assert sorted(np.concatenate([batch.indices for batch in batches])) == list(range(11))
        for batch in batches:
            assert_same(rs.unpack(batch), [wanted[i] for i in batch.indices])
    with pytest.raises(rs.RaggedError, match="another source"):
        rs.Loader(dataset.shuffle(seed=0), batch_size=4).restore(rs.Loader(dataset, batch_size=4).state())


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
