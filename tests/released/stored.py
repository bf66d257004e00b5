"""The buckets and the loaders whose stored forms are on record. A change here would void the record."""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import raggedshard as rs
from tests.optional import require

LENGTHS = [1 + 5 * i % 7 for i in range(23)]
ITEMS = [np.full(length, number, np.float32) for number, length in enumerate(LENGTHS)]
RECORDS = [{"x": item, "label": number, "title": f"item {number}"} for number, item in enumerate(ITEMS)]

IMAGES = [(3, 4 + 7 * i % 11, 5 + 3 * i % 13) for i in range(12)]
GRAPHS = [{"edges": (2 + 5 * i % 9, 2), "label": (), "nodes": (3 + i, 4)} for i in range(12)]
PAIRS = [((1 + i,), (12 - i, 2)) for i in range(12)]

# How each was made, and the shapes of some items to plan with it.
BUCKETS = {
    "one leaf": (lambda: rs.Buckets([(3, 14, 17), (3, 8, 12)]), IMAGES),
    "one leaf, fitted": (lambda: rs.Buckets.fit(IMAGES, count=3), IMAGES),
    "two ranks": (lambda: rs.Buckets([(4,), (9,), (6, 6)]), [(3,), (7,), (2, 5), (5, 3)]),
    "dict, fitted": (lambda: rs.Buckets.fit(GRAPHS, count=3), GRAPHS),
    "tuple": (lambda: rs.Buckets([((6,), (12, 2)), ((12,), (6, 2))]), PAIRS),
}


def padded_shapes(shapes, buckets):
    return json.loads(json.dumps(rs.plan(shapes, devices=2, buckets=buckets).padded_shapes))


# A state names its source's type or generator, so these keep their names.
class Shelf:
    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, position):
        return ITEMS[position]


class Stream:
    def __iter__(self):
        yield from ITEMS


def generate():
    yield from ITEMS


class Counter:
    """An iterator with a state of its own, which it gives as a dict or as bytes."""

    def __init__(self, as_bytes):
        self.as_bytes, self.place = as_bytes, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == len(ITEMS):
            raise StopIteration
        self.place += 1
        return ITEMS[self.place - 1]

    def get_state(self):
        return bytes([self.place]) if self.as_bytes else {"place": self.place}

    def set_state(self, state):
        self.place = state[0] if self.as_bytes else state["place"]


def grain_map():
    return require("grain").MapDataset.source(ITEMS).filter(lambda item: item[0] % 4)


def grain_iter():
    grain = require("grain")
    return grain.MapDataset.source(ITEMS).slice(slice(None, None, -1)).to_iter_dataset(grain.ReadOptions(0, 0))


def hugging_face():
    return require("datasets").Dataset.from_dict({"x": [item.tolist() for item in ITEMS]})


def grain_shuffled():
    return require("grain").MapDataset.source(ITEMS).shuffle(3).map(np.copy)


def hugging_face_records():
    """The release read these as float32, in which 0.155 rounds another way, and a null as NaN."""
    rows = [{"x": [x[0].item(), 0.155], "label": None if i % 4 == 3 else i, "title": "t"} for i, x in enumerate(ITEMS)]
    return require("datasets").Dataset.from_list(rows)


class Case(NamedTuple):
    source: Callable
    options: dict
    epochs: int = 0  # Whole epochs before the state was taken,
    batches: int = 2  # and then this many batches.
    passes: int = 2  # How many passes after it are on record.

    def loader(self):
        return rs.Loader(self.source(), **self.options)


SIZE, BUDGET, SHUFFLE = {"batch_size": 4}, {"budget": 15}, {"shuffle": True, "seed": 7}

LOADERS = {
    "list, before the first batch": Case(lambda: ITEMS, SIZE | SHUFFLE, batches=0),
    "list": Case(lambda: ITEMS, SIZE),
    "list, shuffled, in the second epoch": Case(lambda: ITEMS, SIZE | SHUFFLE, epochs=1),
    "list, shuffled, at the last batch": Case(lambda: ITEMS, SIZE | SHUFFLE, batches=6),
    "list, shuffled, between epochs": Case(lambda: ITEMS, SIZE | SHUFFLE, epochs=1, batches=0),
    "list, drop_last, with shapes": Case(lambda: ITEMS, SIZE | SHUFFLE | {"drop_last": True, "shapes": LENGTHS}),
    "list, budget": Case(lambda: ITEMS, BUDGET),
    "list, budget, shuffled": Case(lambda: ITEMS, BUDGET | SHUFFLE),
    "list, budget, between epochs": Case(lambda: ITEMS, BUDGET | SHUFFLE, epochs=2, batches=0),
    "list, budget by cost": Case(lambda: ITEMS, {"budget": 60.5, "cost": lambda shape: shape[0] ** 2}),
    "list of dicts": Case(lambda: RECORDS, SIZE | SHUFFLE),
    "other sequence": Case(Shelf, SIZE | SHUFFLE),
    "iterable": Case(Stream, SIZE),
    "iterable, budget": Case(Stream, BUDGET),
    "iterable, between epochs": Case(Stream, SIZE, epochs=1, batches=0),
    "generator": Case(generate, SIZE, passes=1),
    "iterator with a dict for a state": Case(lambda: Counter(as_bytes=False), SIZE, passes=1),
    "iterator with bytes for a state, budget": Case(lambda: Counter(as_bytes=True), BUDGET, passes=1),
    "Grain MapDataset": Case(grain_map, SIZE | SHUFFLE),
    "Grain IterDataset": Case(grain_iter, SIZE),
    "Grain IterDataset, budget": Case(grain_iter, BUDGET),
    "Hugging Face Dataset": Case(hugging_face, SIZE | SHUFFLE),
    "Grain MapDataset, shuffled by Grain": Case(grain_shuffled, SIZE),
    "Grain iterator": Case(lambda: iter(grain_iter()), SIZE, passes=1),
    "Hugging Face Dataset, floats and nulls": Case(hugging_face_records, SIZE | SHUFFLE),
    "Hugging Face stream": Case(lambda: hugging_face().to_iterable_dataset(), SIZE),
    "Hugging Face stream, floats and nulls": Case(lambda: hugging_face_records().to_iterable_dataset(), SIZE),
    "Hugging Face stream, shuffled": Case(lambda: hugging_face().to_iterable_dataset(2).shuffle(seed=1), BUDGET),
    "Hugging Face stream's column": Case(lambda: hugging_face().to_iterable_dataset()["x"], SIZE),
}

# Two processes wrote these, each with half of the batch. One process resumes them.
TWO_PROCESS_LOADERS = {
    "two processes, shuffled": Case(lambda: ITEMS, SIZE | SHUFFLE),
    "two processes, iterable": Case(Stream, SIZE),
}


def contents(batches):
    """Batch by batch, each item's position in the source and the number that fills it."""
    number = lambda item: int((item["x"] if isinstance(item, dict) else item)[0])
    return [[[int(i), number(item)] for i, item in zip(batch.indices, rs.unpack(batch))] for batch in batches]
