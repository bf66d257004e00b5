"""A strict environment: eight devices, and padding that is never zero."""

import contextlib
import gc
import os
import sys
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
if os.environ.setdefault("RAGGEDSHARD_TEST_ON_GPU", "1" if "--gpu" in sys.argv else ""):  # Workers inherit it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # They share the GPU.
    jax.config.update("jax_default_matmul_precision", "highest")  # The tolerances are those of float32.
else:
    os.environ.setdefault("XLA_FLAGS", FLAGS)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Or each operation carries pytest's deep stack.
gc.set_threshold(20_000)  # Most of what a trace allocates stays in a cache, so frequent collections find little.

from raggedshard._batch import host, planners  # noqa: E402
from raggedshard._core.cache import Cache  # noqa: E402
from raggedshard._jax import xla_bugs  # noqa: E402
from tests.helpers import poisoned, profile  # noqa: E402

pytest_plugins = ["tests.optional"]
# What `--gpu` runs. The rest is about several devices or processes, the host, or the CPU's own programs.
ON_A_GPU = ["lower/emitters", "lower/padded", "lower/packed", "lower/test_across.py", "lower/test_batch_norm.py"]
ON_A_GPU += ["trace/test_guards.py", "trace/test_python_on_sizes.py", "trace/test_arithmetic.py", "feed/test_loader.py"]
ON_A_GPU += ["map/test_gradients.py", "map/test_map.py", "batch/test_ragged.py", "run/test_transformations.py"]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests, as naming their files does")
    parser.addoption("--profile", choices=["gpu", "tpu"], help="plan and emit as for that device, on CPU devices")
    parser.addoption("--gpu", action="store_true", help="run on JAX's GPUs, however few; with --profile, on one CPU")


def pytest_configure(config):
    if not config.getoption("gpu"):
        assert jax.device_count() == 8
    elif jax.default_backend() != "gpu" and not config.getoption("profile"):
        raise pytest.UsageError('JAX sees no GPU. Install its plugin, as with: pip install "jax[cuda13]"')


def pytest_ignore_collect(collection_path, config):
    if config.getoption("gpu") and collection_path.name.startswith("test_"):
        tests = config.rootpath / "tests"
        return not any(collection_path.is_relative_to(tests / part) for part in ON_A_GPU) or None


def wants_slow_tests(config):
    names_files = config.args_source is pytest.Config.ArgsSource.ARGS
    return names_files or config.getoption("slow") or config.getoption("gpu")


def pytest_collection_modifyitems(config, items):
    unfit = {"cpu_profile"} if config.getoption("profile") else set()
    unfit |= {"cpu_profile", "cpu_only"} if config.getoption("gpu") else set()
    unfit |= set() if xla_bugs.RACES_IN_SUMS else {"race"}
    unfit |= set() if wants_slow_tests(config) else {"slow"}
    left_out = {item for item in items if unfit & {mark.name for mark in item.iter_markers()}}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True, scope="session")
def chosen_profile(request):
    with profile(name) if (name := request.config.getoption("profile")) else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def poison(monkeypatch):
    """Fill every slab with NaN before items are copied in. Call it to choose another value."""
    chosen = [np.nan]
    monkeypatch.setattr(host, "staging", poisoned(chosen))
    return lambda value: chosen.__setitem__(0, value)


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def fresh_planners():
    """`rs.pack` remembers like data, so one module's items would widen the layouts of whichever runs next."""
    with mock.patch.object(planners, "_planners", Cache(32)):
        yield
