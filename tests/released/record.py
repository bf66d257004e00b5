"""Write a release's folder.

Copy this folder, `tests/optional.py` and `tests/hosts/launch.py` into a checkout of the release, and there run
`JAX_NUM_CPU_DEVICES=4 python -m tests.released.record COMMIT [PART ...]`. By default it writes all of `PARTS`.
"""

import itertools
import json
import sys

import raggedshard as rs
from tests.hosts.launch import run_cluster
from tests.optional import require
from tests.released import FOLDER, checkpoints, manual, stored, surface


def write(path, record):
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]
    path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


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


def loaders():
    yield from ((name, unbroken_run(case)) for name, case in stored.LOADERS.items())
    yield from two_process_runs()


def write_manual(folder):
    folder.mkdir()
    for page, code in manual.programs(FOLDER.parents[1]).items():
        (folder / f"{page}.txt").write_text(code, encoding="utf-8")


def save(folder, args):
    with require("orbax.checkpoint").CheckpointManager(folder) as manager:
        manager.save(0, args=args)
    for marker in folder.rglob("commit_success.txt"):  # It names the absolute path. Only its presence matters.
        marker.write_text("")


def save_padded(folder):
    save(folder, require("orbax.checkpoint").args.StandardSave(checkpoints.arrays(1, checkpoints.SAVED_ON)))


PARTS = {
    "names": lambda path: write(path, surface.surface()),
    "options": lambda path: write(path, dict(options())),
    "buckets": lambda path: write(path, dict(buckets())),
    "loaders": lambda path: write(path, dict(loaders())),
    "manual": write_manual,
    "padded": save_padded,
    "orbax_args": lambda path: save(path, rs.orbax_args(checkpoints.everything(1, checkpoints.SAVED_ON))),
}

if __name__ == "__main__":
    release, *parts = sys.argv[1:]
    (FOLDER / release).mkdir(exist_ok=True)
    for part in parts or PARTS:
        PARTS[part](FOLDER / release / part)
