"""The census: no call is wrong, none crashes, and all but a named few run padded."""

import re
import warnings
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import raggedshard as rs
from tests.census import ENTRIES, NOT_LAYERS
from tests.census.fallbacks import MAY_FALL_BACK
from tests.helpers import assert_same, loop, mesh_of, packing, padded_items

pytestmark = pytest.mark.slow

SIZES = [(9, 12), (14, 7), (8, 8)]  # Both parities, a square, and the sizes that some idioms single out.
PYPROJECT = (Path(__file__).parents[3] / "pyproject.toml").read_text(encoding="utf-8")
(OLDEST_JAX,) = re.findall(r'"jax>=(\d+\.\d+)', PYPROJECT)


def census_case(name):
    """The mapping, its arguments, and whether it pads."""
    entry, rng = ENTRIES[name], np.random.default_rng(0)
    items = [entry.make(rng, n, m) for n, m in SIZES]
    args = list(map(list, zip(*items)))
    options = {"buckets": 1, "mesh": mesh_of(2)}
    try:
        plan = rs.map(entry.fn, fallback="error", **options).plan(*args)
        pads = padded_items(plan, items) > 0 or "packed rows" in repr(plan)
    except rs.RaggedError as error:
        assert "cannot run padded" in str(error)
        pads = False
    return rs.map(entry.fn, **options), args, pads


@pytest.mark.parametrize("name", ENTRIES)
def test_call_matches_the_loop(name, pytestconfig):
    mapped, args, pads = census_case(name)
    with warnings.catch_warnings():
        warnings.simplefilter("error" if pads else "ignore", rs.FallbackWarning)
        assert_same(mapped(*args), expected := loop(ENTRIES[name].fn, *args), 1e-4)
        if pads:
            with packing():
                assert_same(mapped(*args), expected, 1e-4)
    if name not in MAY_FALL_BACK:
        assert pads, "This call no longer runs padded."
    elif jax.__version__.startswith(f"{OLDEST_JAX}.") and not pytestconfig.getoption("profile"):  # Alignment pads more.
        assert not pads, "This call now runs padded. Remove it from tests/census/fallbacks.py."


def test_the_list_of_fallbacks_names_entries_once_each():
    assert sorted(MAY_FALL_BACK) == sorted(ENTRIES.keys() & MAY_FALL_BACK)


def test_every_equinox_layer_is_listed():
    listed = {name.split()[0].removeprefix("eqx.nn.") for name in ENTRIES if name.startswith("eqx.nn.")}
    assert {name for name in dir(eqx.nn) if not name.startswith("_")} - set(NOT_LAYERS) <= listed
    assert sum(not name.startswith("eqx.") for name in ENTRIES) >= 200
