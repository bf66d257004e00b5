"""Optax gives the unsharded update, however it is called."""

import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

import raggedshard as rs
from tests.helpers import assert_same, mesh_of, randoms
from tests.sharded.test_sharded_array import poisoned

pytestmark = pytest.mark.slow

PARAMS = dict(zip("wb", randoms((13, 21), (5,))))
GRADS = dict(zip("wb", randoms((13, 21), (5,), seed=1)))
WAYS = {"eager": lambda fn: fn, "jax.jit": jax.jit, "eqx.filter_jit": eqx.filter_jit, "rs.jit": rs.jit}
RATE = 0.1

_ALIASES = [name for name, fn in inspect.getmembers(optax, inspect.isfunction) if fn.__module__.endswith(".alias")]
_CONTRIBUTED = ["acprop", "ademamix", "adopt", "cocob", "dadapt_adamw", "dog", "dowg", "madgrad", "momo", "momo_adam"]
_CONTRIBUTED += ["muon", "prodigy", "schedule_free_adamw", "schedule_free_sgd", "simplified_ademamix", "sophia"]
OPTIMISERS = {name: functools.partial(getattr(optax, name), RATE) for name in _ALIASES}
OPTIMISERS |= {name: functools.partial(getattr(contrib, name), RATE) for name in _CONTRIBUTED}
OPTIMISERS |= {
    "factored adafactor": lambda: optax.adafactor(RATE, min_dim_size_to_factor=2),
    "noisy_sgd": lambda: optax.noisy_sgd(RATE, key=0),
    "dpsgd": lambda: contrib.dpsgd(RATE, 1.0, 0.5, key=0),
    "galore": lambda: contrib.galore(RATE, rank=2),
    "mechanize": lambda: contrib.mechanize(optax.sgd(RATE)),
    "sam": lambda: contrib.sam(optax.sgd(RATE), optax.chain(contrib.normalize(), optax.sgd(RATE))),
}
del OPTIMISERS["optimistic_adam"]  # It warns that `optimistic_adam_v2` replaces it.


def loss(params):
    return jnp.sin(params["w"]).mean() + (params["b"] ** 2).mean()


def two_steps(name, params, grads):
    optim = OPTIMISERS[name]()
    state = optim.init(params)
    if name == "dpsgd":  # It takes a gradient for each example.
        grads = jax.tree.map(lambda g: jnp.stack([g, g * g]), grads)
    extra = {"value": 1.0} if name in ("lbfgs", "polyak_sgd", "momo", "momo_adam") else {}
    extra |= {"lbfgs": {"grad": grads, "value_fn": loss}, "sophia": {"obj_fn": loss}}.get(name, {})
    found = []
    for _ in range(2):
        updates, state = optim.update(grads, state, params, **extra)
        params = eqx.apply_updates(params, updates)
        found.append(updates)
    return found


def stepping(names):
    return lambda params, grads: {name: two_steps(name, params, grads) for name in names}


@functools.cache
def unsharded():
    return jax.jit(stepping(OPTIMISERS))(PARAMS, GRADS)


@pytest.mark.parametrize("devices", [3, 8])
@pytest.mark.parametrize("way", WAYS)
def test_the_update_is_the_unsharded_one(way, devices):
    """Each way into a program runs them all once. The rest run those that take means or norms along an axis."""
    runs_all = (way, devices) in [("rs.jit", 3), ("eqx.filter_jit", 8)]
    names = OPTIMISERS if runs_all else ["adafactor", "factored adafactor", "muon"]
    sharded = jax.tree.map(lambda x: poisoned(x, mesh=mesh_of(devices)), (PARAMS, GRADS))
    assert_same(WAYS[way](stepping(names))(*sharded), {name: unsharded()[name] for name in names})
