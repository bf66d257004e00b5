"""Write this folder's JSON files.

Copy this folder and `tests/optional.py` into a checkout of the release, and there run
`python -m tests.released.record`.
"""

import itertools
import json

from tests.hosts.launch import run_cluster
from tests.released import FOLDER, stored, surface


def write(name, record):
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def unbroken_run(case):
    """A state, and what the loader that gave it went on to yield."""
    loader = case.loader()
    for _ in range(case.epochs):
        list(loader)
    current = iter(loader)
    list(itertools.islice(current, case.batches))
    state = loader.state()
    return {"state": state, "passes": [stored.contents(one) for one in [current, *[loader] * (case.passes - 1)]]}


def on_each_half():
    halve = lambda case: case._replace(options=case.options | {"batch_size": case.options["batch_size"] // 2})
    return {name: unbroken_run(halve(case)) for name, case in stored.TWO_PROCESS_LOADERS.items()}


def two_process_runs():
    """The first process's state, and the global batches."""
    first, second = run_cluster("tests.released.record")["half"]
    for name, run in first.items():
        passes = [[a + b for a, b in zip(*pair)] for pair in zip(run["passes"], second[name]["passes"])]
        yield name, {**run, "passes": passes}


def buckets():
    for name, (make, shapes) in stored.BUCKETS.items():
        yield name, {"json": make().to_json(), "padded_shapes": stored.padded_shapes(shapes, make())}


def options():
    for name in surface.CALLS_WITH_OPTIONS:
        yield name, [option for option in surface.OPTION_DEFAULTS if surface.accepts(name, option)]


if __name__ == "__main__":
    write("names", surface.surface())
    write("options", dict(options()))
    write("buckets", dict(buckets()))
    write("loaders", {name: unbroken_run(case) for name, case in stored.LOADERS.items()} | dict(two_process_runs()))
