"""A printed plan says what a device will hold, and how sharded weights reach it."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from tests.helpers import mesh_of, profile

pytestmark = pytest.mark.cpu_profile

FACTOR = 2  # As docs/accelerators.md says.
UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


def typed(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def rows(width, lengths=range(3, 19)):
    return [np.zeros((n, width), np.float32) for n in lengths]


def deep(stack, x):
    return (lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, stack)[0] ** 2).mean()


def attending(w, x):
    x = jnp.tanh(x @ w)
    return (jax.nn.softmax(x @ x.T) @ x).mean()


def normed(w, x):
    x = jnp.tanh(x @ w)
    return (jnp.tanh((x - lax.pmean(x.mean(0), "items")) @ w) ** 2).mean()


def talking(stack, x):
    jax.debug.callback(lambda: None)
    return deep(stack, x)


def waiting(stack, x):
    return deep(stack, x) * lax.while_loop(lambda n: n < 9, lambda n: n + 1, x[0, 0].astype(np.int32))


def amounts(plan):
    """In bytes, by noun."""
    (line,) = re.findall("A device holds .*", str(plan))
    found = {noun: float(number) * UNITS[unit] for number, unit, noun in re.findall(r"([\d.]+) (\w+) of (\w+)", line)}
    return {"weights": 0, "gradients": 0, "activations": 0} | found


def sharded(tree):
    return rs.shard(tree, mesh=mesh_of(4))


LONG = range(100, 400, 10)
train = functools.partial(rs.value_and_grad, mesh=mesh_of(4), buckets=1)
infer = functools.partial(rs.map, in_axes=(None, 0), mesh=mesh_of(4), buckets=1)

FORMS = {
    "plain weights": lambda: (train(deep), typed(6, 256, 256), rows(256)),
    "by stage": lambda: (train(deep), sharded(typed(24, 256, 256)), rows(256)),
    "by stage, uneven": lambda: (train(deep), sharded(typed(25, 255, 255)), rows(255)),
    "by stage, inference": lambda: (infer(deep), sharded(typed(24, 256, 256)), rows(256)),
    "small and sharded": lambda: (train(deep), sharded(typed(3, 256, 256)), rows(256)),
    "padded attention": lambda: (train(attending), typed(4, 4), rows(4, range(100, 180, 10))),
    "padded and sharded": lambda: (train(talking), sharded(typed(6, 256, 256)), rows(256)),
    "collectives": lambda: (train(normed, axis_name="items"), typed(64, 64), rows(64, LONG)),
    "straight line": lambda: (train(deep), typed(4, 128, 128), rows(128, LONG)),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_estimate_is_near_the_compiler_s_account(form):
    with profile("gpu") if form == "straight line" else contextlib.nullcontext():
        mapped, weights, items = FORMS[form]()
        estimate = sum(amounts(mapped.plan(weights, items)).values())
        compiled = mapped.lower(weights, items).compile().memory_analysis()
    true = compiled.argument_size_in_bytes + compiled.output_size_in_bytes + compiled.temp_size_in_bytes
    assert true / FACTOR < estimate < true * FACTOR


def test_weights_and_gradients_are_told_apart():
    stack = typed(4, 50, 50)
    trained = amounts(train(deep).plan(stack, rows(50)))
    assert trained["weights"] == trained["gradients"] == 40_000
    assert "40 kB of weights, no gradients and " in str(infer(deep).plan(stack, rows(50)))
    assert amounts(infer(deep).plan(sharded(stack), rows(50)))["weights"] == 52_000  # The padded shard, and the whole.


def test_small_arrays_beside_a_large_one_count_as_whole():
    mapped = infer(lambda w, x: deep(w[0], x) + w[1].sum())
    stack = sharded(typed(24, 256, 256))
    whole, in_shards = (amounts(mapped.plan((stack, b), rows(256))) for b in (typed(12_000), sharded(typed(12_000))))
    assert whole["weights"] < in_shards["weights"] < 0.5 * 4 * stack.size


@pytest.mark.parametrize(
    ("mapped", "shape", "lengths", "note"),
    [
        (infer(deep), (24, 256, 256), range(3, 19), "stage by stage."),
        (infer(deep), (3, 8, 8), range(3, 19), "once, as the model is small."),
        (train(deep), (16, 128, 128), range(3000, 3008), "once, as the model is small beside its activations"),
        (infer(talking), (24, 256, 256), range(3, 19), "once, as the function runs padded."),
        (infer(talking, padding="none"), (24, 256, 256), (3, 4), "once, as the function runs at exact shapes."),
        (infer(waiting), (24, 256, 256), range(3, 19), "once, as the function has a while_loop"),
    ],
    ids=["large", "small", "long items", "callback", "exact", "while"],
)
def test_the_plan_says_how_weights_are_gathered(mapped, shape, lengths, note):
    plan = mapped.plan(sharded(typed(*shape)), rows(shape[-1], lengths))
    assert f"Sharded weights are gathered {note}" in str(plan)


def test_only_what_is_known_is_said():
    items = rows(8)
    stack = np.zeros((4, 8, 8), np.float32)
    assert "gathered" not in str(infer(deep).plan(stack, items))
    placed = jax.device_put(stack, NamedSharding(mesh_of(4), P("data")))
    assert "once, as they do not come from rs.shard" in str(infer(deep).plan(placed, items))
    under_jit = rs.jit(lambda stack: str(infer(deep).plan(stack, items)))(sharded(stack))
    assert "once, as the model is small." in under_jit
    batch = rs.pack(items)
    assert "no weights, no gradients" in str(rs.map(jnp.sum).plan(batch))
    for plan in (batch.plan, rs.plan([3, 4], devices=2), rs.map(jnp.sum).plan([])):
        assert "holds" not in str(plan)
