import pytest

from tests.cluster.launch import run_cluster


@pytest.fixture(scope="module")
def cluster(request):
    return run_cluster(request.module.__name__)
