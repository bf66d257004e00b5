"""A JAX whose private parts have moved gives right answers, and one warning that names it."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import raggedshard as rs
from raggedshard._jax import askers, compat, hooks, private
from raggedshard._run import registry
from raggedshard._trace import self_test
from tests.helpers import assert_same, loop, randoms

pytestmark = pytest.mark.slow

ITEMS = randoms((4,), (5,), (1,))

WITH_ALL_MOVED = """
import importlib, warnings
import equinox, jax, jax.numpy as jnp, numpy as np

jax.config.update("jax_num_cpu_devices", 2)
plain = importlib.import_module
importlib.import_module = lambda name, *rest: plain(name.replace("jax._src", "jax._gone"), *rest)
import raggedshard as rs

scale, items, key = 1.0, [np.arange(n, dtype=np.float32) for n in (4, 5, 1)], jax.random.key(0)
fn = lambda w, x, key: scale * w * (x.sum() if len(x) % 2 == 0 else -x.max()) + jax.random.normal(key)
mapped = rs.map(fn, in_axes=(None, 0), out="stack")
with warnings.catch_warnings(record=True, action="always") as caught:
    got = mapped(2.0, items, rs.PerItem(key))
    assert np.allclose(got, [fn(2.0, x, jax.random.fold_in(key, i)) for i, x in enumerate(items)])
    assert np.allclose(jax.jit(lambda: mapped(2.0, items, rs.PerItem(key)))(), got)
(warning,) = caught
assert warning.category is rs.FallbackWarning and f"JAX {jax.__version__}" in str(warning.message)
warnings.simplefilter("ignore", rs.FallbackWarning)
slope = lambda: jax.grad(lambda w: mapped(w, items, rs.PerItem(key)).sum())(2.0)
assert slope() == 2
scale = 3.0
jax.clear_caches()
assert slope() == 6
"""


def test_with_every_private_module_moved():
    subprocess.run([sys.executable, "-c", WITH_ALL_MOVED], check=True, cwd=Path(__file__).parents[2])


def ramp_if_odd(x):
    return jnp.linspace(1, 2, x.shape[0]) if x.shape[0] % 2 else x


CHANGES = {
    "a name has moved": lambda patch: patch.setattr(private, "moved", ["core.is_constant_dim"]),
    "a folder has moved": lambda patch: patch.setattr(askers, "LIBRARY_LAYERS", askers.LIBRARY_LAYERS[1:]),
    "a function was renamed": lambda patch: patch.setitem(askers.NEED_TRUTH, "_resize_again", "image.scale"),
    "sizes have a new method": lambda patch: patch.setattr(compat.Dim, "__round__", lambda _: 1, raising=False),
    "a hook is passed by": lambda patch: patch.setattr(hooks.ObservedSize, "__bool__", lambda _: True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_guards_are_never_lost_in_silence(change, monkeypatch):
    assert self_test.unknown_jax() == ""
    CHANGES[change](monkeypatch)
    monkeypatch.setattr(self_test, "_fault", functools.cache(self_test._fault.__wrapped__))
    registry._engines.cache_clear()
    with pytest.warns(rs.FallbackWarning, match=f"does not know JAX {jax.__version__}") as caught:
        assert_same(rs.map(ramp_if_odd)(ITEMS), loop(ramp_if_odd, ITEMS))
    assert len(caught) == 1
