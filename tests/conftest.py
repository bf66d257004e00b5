"""A strict environment: eight devices, and padding that is never zero."""

import contextlib
import os
from unittest import mock

import jax
import numpy as np
import pytest

# The suite's time goes into compiling. This spares LLVM's share, and leaves the HLO passes on.
FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
FLAGS += " --xla_cpu_parallel_codegen_split_count=1"
if jax.__version__.startswith("0.10."):  # It still has an older generator of kernels, which takes half as long.
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
else:
    FLAGS += " --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
os.environ.setdefault("XLA_FLAGS", FLAGS)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

from raggedshard._base.cache import Cache  # noqa: E402
from raggedshard._batch import eager, streams  # noqa: E402
from tests.helpers import poisoned, profile  # noqa: E402

assert jax.device_count() == 8

pytest_plugins = ["tests.optional"]


def pytest_addoption(parser):
    parser.addoption("--profile", choices=["gpu", "tpu"], help="plan and emit as for that device, on CPU devices")


def pytest_collection_modifyitems(config, items):
    if config.getoption("profile"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cpu_profile")])
        items[:] = [item for item in items if not item.get_closest_marker("cpu_profile")]


@pytest.fixture(autouse=True, scope="session")
def chosen_profile(request):
    with profile(name) if (name := request.config.getoption("profile")) else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def poison(monkeypatch):
    """Fill every slab with NaN before items are copied in. Call it to choose another value."""
    chosen = [np.nan]
    monkeypatch.setattr(eager, "staging", poisoned(chosen))
    return lambda value: chosen.__setitem__(0, value)


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def fresh_streams():
    """`rs.pack` remembers like data, so one module's items would widen the layouts of whichever runs next."""
    with mock.patch.object(streams, "_streams", Cache(32)):
        yield
