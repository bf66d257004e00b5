"""Run the scenarios of test modules in two real processes of two devices each, joined over loopback.

A scenario is a function named `on_each_*` that returns something picklable. All scenarios run in
one pair of processes, in order, since starting a pair takes seconds.
"""

import contextlib
import importlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROCESSES = DEVICES = 2


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_cluster(*modules, timeout=600, prefix="on_each_", codes=(0, 0)):
    """By scenario, a list of what it returned in each process that lived to its end.

    An exception or a hang fails, as do other exit `codes` than these.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", "tests.hosts.launch", ",".join(modules), prefix]
        command += [f"127.0.0.1:{free_port()}", folder]
        logs = [Path(folder, f"{number}.log") for number in range(PROCESSES)]
        workers = []
        for number, log in enumerate(logs):
            output = stack.enter_context(log.open("w"))
            workers.append(subprocess.Popen([*command, str(number)], cwd=ROOT, stdout=output, stderr=output))
            stack.callback(lambda worker=workers[-1]: (worker.kill(), worker.wait()))
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and None in (found := [worker.poll() for worker in workers]):
            if any(code not in (None, wanted) for code, wanted in zip(found, codes)):
                break
            time.sleep(0.1)
        assert [worker.poll() for worker in workers] == list(codes), "\n".join(log.read_text() for log in logs)
        results = [pickle.loads(log.with_suffix(".pickle").read_bytes()) for log, code in zip(logs, codes) if not code]
    return {name: [found[name] for found in results] for name in results[0]}


def _work(modules, prefix, address, folder, number):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.distributed.initialize(
        address, PROCESSES, int(number), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    from raggedshard._batch import host
    from tests.helpers import poisoned

    host.staging = poisoned([float("nan")])
    results = {}
    for name, scenario in [pair for one in modules.split(",") for pair in vars(importlib.import_module(one)).items()]:
        if name.startswith(prefix):
            assert name.removeprefix(prefix) not in results, f"Two scenarios are called {name}."
            print(name, flush=True)
            with warnings.catch_warnings(action="error"):
                results[name.removeprefix(prefix)] = scenario()
    Path(folder, f"{number}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    try:
        _work(*sys.argv[1:])
    except SystemExit:
        raise
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # An orderly exit would wait for the other process.
