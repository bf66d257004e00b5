import fcntl
import pickle
from pathlib import Path

import pytest

from tests.hosts.launch import run_cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, worker_id):
    """The results of every scenario in this folder. Of pytest's workers, the first runs them for all."""
    folder = tmp_path_factory.getbasetemp()
    with (folder if worker_id == "master" else folder.parent).joinpath("cluster.pickle").open("ab+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, 2):
            modules = [f"tests.hosts.{path.stem}" for path in sorted(Path(__file__).parent.glob("test_*.py"))]
            pickle.dump(run_cluster(*modules), file)
        file.seek(0)
        return pickle.load(file)
