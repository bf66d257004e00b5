"""A tile's items step through loops together, and filler is never noticed."""

import contextlib
import functools

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from raggedshard._lower.padded import lanes
from raggedshard._trace.walk import equations, shape_of
from tests.helpers import assert_same, compiles, floats, loop, mesh_of, packing, profile, randoms
from tests.lower.padded.looping import stepping_tiles
from tests.optional import require

pytestmark = pytest.mark.slow

WIDTH = 64
NEW = 6
TABLE, MIX = (w / 4 for w in randoms((11, WIDTH), (WIDTH, WIDTH)))
PROMPTS = [np.arange(first, first + 2 + first % 2 * 3, dtype=np.int32) % 11 for first in range(19)]
NUMBERS = list(floats(*np.geomspace(1.5, 4000, 19)))


@pytest.fixture
def tiles():
    """The widths of the tiles that stepped together. Fails unless there was one."""
    with stepping_tiles() as seen:
        yield seen
    assert seen


def on(emitter):
    return profile("gpu") if emitter == "gpu" else contextlib.nullcontext()


def mapped(fn, **options):
    return rs.map(fn, mesh=mesh_of(2), fallback="error", **options)


def prefilled(prompt):
    return jnp.pad(jnp.tanh(jnp.asarray(TABLE)[prompt] @ MIX), [(0, NEW), (0, 0)])


def next_token(cache, place, token, key):
    row = jnp.tanh(jnp.asarray(TABLE)[token] @ MIX)
    cache = cache.at[place].set(row)
    weights = jax.nn.softmax(jnp.where(jnp.arange(len(cache)) <= place, cache @ row, -np.inf))
    return cache, jax.random.categorical(key, (weights @ cache @ MIX) @ TABLE.T)


def generate(prompt, key):
    """It stops at a token below 3."""

    def step(state):
        count, token, cache, tokens, key = state
        key, used = jax.random.split(key)
        cache, token = next_token(cache, len(prompt) + count, token, used)
        return count + 1, token, cache, tokens.at[count].set(token), key

    start = 0, prompt[-1] + 3, prefilled(prompt), jnp.full(NEW, -1), key
    count, _, _, tokens, _ = lax.while_loop(lambda state: (state[0] < NEW) & (state[1] >= 3), step, start)
    return tokens, count


def generate_by_scan(prompt, key):
    def step(state, own):
        cache, token = next_token(state[0], len(prompt) + own[0], state[1], own[1])
        return (cache, token), token

    (cache, _), tokens = lax.scan(step, (prefilled(prompt), prompt[-1]), (jnp.arange(NEW), jax.random.split(key, NEW)))
    return tokens, cache


@pytest.mark.parametrize(("fn", "emitter"), [(generate, "cpu"), (generate_by_scan, "cpu"), (generate, "gpu")])
def test_sampled_tokens_are_the_loops(tiles, fn, emitter):
    key = jax.random.key(3)
    keys = [jax.random.fold_in(key, i) for i in range(len(PROMPTS))]
    with on(emitter):
        generator = mapped(fn)
        assert_same(generator(PROMPTS, rs.PerItem(key)), loop(fn, PROMPTS, keys))
        with compiles() as seen:
            generator(PROMPTS[::-1], rs.PerItem(key))
    assert not seen and max(tiles) >= 9


@pytest.mark.parametrize("returns_cache", [False, True])
def test_a_step_only_writes_into_its_cache(tiles, returns_cache):
    """It is not masked for a product, nor selected for the items that have finished."""

    def fn(prompt):
        def step(state):
            return state[0] + 1, *next_token(state[1], len(prompt) + state[0], state[2], jax.random.key(0))

        _, cache, token = lax.while_loop(
            lambda state: state[0] < prompt[0] % NEW, step, (0, prefilled(prompt), prompt[0])
        )
        return cache if returns_cache else token

    with profile("gpu"):
        jaxpr = jax.make_jaxpr(mapped(fn))(PROMPTS)
        assert_same(mapped(fn)(PROMPTS), loop(fn, PROMPTS))
    (decoding,) = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "while")
    made = [(eqn.primitive.name, shape_of(eqn.outvars[0])) for eqn in equations(decoding.params["body_jaxpr"])]
    caches = [name for name, shape in made if len(shape) == 3 and shape[1] > NEW and shape[2] == WIDTH]
    assert caches == ["scatter"]


def halvings(x):
    return lax.while_loop(lambda state: state[0] > 1, lambda state: (state[0] / 2, state[1] + 1), (x, 0))


def collatz(x):
    """On the zero or the NaN of filler, neither loop would end. The inner one is in a branch."""

    def step(state):
        n, count = state
        odd = lax.while_loop(lambda n: n % 2 == 0, lambda n: n // 2, n)
        return lax.cond(odd == 1, lambda: (odd, count), lambda: (3 * odd + 1, count + halvings(1.0 * odd)[1]))

    return lax.while_loop(lambda state: state[0] != 1, step, (x.astype(np.int32), 0))[1]


def power_steps(x):
    def step(_, a):
        values, vectors = jnp.linalg.eigh(a)
        return (vectors * jnp.tanh(values)) @ vectors.T + jnp.linalg.inv(a + 9 * jnp.eye(2))

    return lax.fori_loop(0, halvings(x)[1] // 3, step, jnp.array([[1.0, 0.5], [0.5, 2.0]]))


def in_a_scan(x):
    return lax.scan(lambda x, scale: halvings(x * scale), x, floats(1, 9, 300))


@pytest.mark.parametrize(
    ("fn", "emitter"), [(collatz, "cpu"), (collatz, "gpu"), (power_steps, "cpu"), (in_a_scan, "cpu")]
)
def test_trips_that_depend_on_the_data(tiles, fn, emitter):
    with on(emitter):
        assert_same(mapped(fn)(NUMBERS), loop(fn, NUMBERS))


def conjugate_gradients(x):
    return jax.scipy.sparse.linalg.cg(lambda v: x * (x @ v) + 3 * v, jnp.cos(x))[0]


def bounded(x):
    return eqxi.while_loop(lambda x: x @ x > 0.1, lambda x: x / 2, x, max_steps=8, kind="bounded")


@pytest.mark.parametrize("fn", [conjugate_gradients, bounded])
def test_a_librarys_loop_steps_together(tiles, fn):
    items = randoms(*[2, 5] * 4)
    assert_same(mapped(fn)(items), loop(fn, items))
    assert max(tiles) > 1


def test_a_solve_of_one_size_is_a_loop_of_the_whole_tile(tiles):
    items = randoms(*[3] * 6)
    jaxpr = jax.make_jaxpr(mapped(conjugate_gradients))(items)
    assert "custom_linear_solve" not in {eqn.primitive.name for eqn in equations(jaxpr)}
    assert_same(mapped(conjugate_gradients)(items), loop(conjugate_gradients, items))


def test_loops_step_together_beside_a_collective(tiles):
    def fn(x):
        return halvings(x * lax.pmean(halvings(x)[1], "items"))

    together = mapped(fn, axis_name="items")
    assert_same(together(NUMBERS), list(zip(*jax.jit(jax.vmap(fn, axis_name="items"))(floats(*NUMBERS)))))
    assert min(tiles) >= 9 and "step through loops together" in str(together.plan(NUMBERS))


def recurrent(weights, x):
    def step(state, row):
        state = jnp.tanh(state @ weights + row)
        return state, state[:2]

    last, forward = lax.scan(step, jnp.zeros(WIDTH), x)
    return lax.scan(step, last, x, reverse=True)[1] + forward


@pytest.mark.parametrize("emitter", ["cpu", "gpu"])
def test_a_recurrent_model_and_its_gradient(tiles, emitter):
    def loss(weights, x):
        rows = recurrent(weights, x)
        return (rows**2).sum(), rows

    items = randoms(*((n, WIDTH) for n in (1, 7, 3) * 2))
    each = loop(jax.value_and_grad(loss, has_aux=True), [MIX / 4] * len(items), items)
    with on(emitter):
        (_, rows), grad = rs.value_and_grad(loss, reduce="sum", has_aux=True, mesh=mesh_of(2))(MIX / 4, items)
    assert_same(rows, [own for (_, own), _ in each])
    assert_same(grad, sum(own for _, own in each))


@pytest.mark.cpu_profile
def test_no_device_gets_an_extra_tile_for_the_sake_of_balance(tiles):
    def fn(weights, x):
        return recurrent(weights, jnp.tanh(x @ weights))

    items = randoms(*((n, WIDTH) for n in [40, 40, 30, *[12] * 13]))
    mapping = mapped(fn, in_axes=(None, 0), buckets=1)
    with packing():
        assert_same(mapping(MIX / 4, items), loop(fn, [MIX / 4] * len(items), items))
        assert np.bincount(mapping.plan(MIX / 4, items).device_of).tolist() == [8, 8]


@pytest.mark.cpu_profile
@pytest.mark.parametrize("huge", [2**16, 2**24])
def test_products_of_few_rows_with_large_weights(tiles, monkeypatch, huge):
    monkeypatch.setattr(lanes, "_HUGE_WEIGHTS", huge)
    up, down, square = (w / 16 for w in randoms((256, 300), (256, 300), (300, 300)))

    def fn(x):
        def step(state):
            rows = jnp.tanh(state[1] @ up)
            return state[0] / 4, jnp.tanh((square @ rows.T).T @ jnp.asarray(down).T)

        return lax.while_loop(
            lambda state: state[0] > 1, step, (x, jnp.sin(x * jnp.arange(512.0) / 999).reshape(2, 256))
        )[1]

    assert_same(mapped(fn)(NUMBERS), loop(fn, NUMBERS))


def test_only_live_items_fire_a_callback(tiles):
    seen = []

    def fn(x):
        def step(x):
            jax.debug.callback(lambda x: seen.append(float(x)), x)
            return jax.pure_callback(lambda x: x / 8, x, x, vmap_method="sequential")

        return lax.while_loop(lambda x: x > 1, step, x)

    got = mapped(fn)(NUMBERS)
    jax.effects_barrier()
    ours = sorted(seen)
    seen.clear()
    assert_same(got, loop(fn, NUMBERS))
    jax.effects_barrier()
    assert ours == sorted(seen)


def test_only_a_live_item_raises_and_the_first_is_named(tiles):
    def fn(x):
        return lax.while_loop(lambda x: x > 1, lambda x: eqx.error_if(x, (x <= 1) | (x == 7), "seven") / 2, x)

    checked = mapped(fn)
    assert_same(checked(NUMBERS), loop(fn, NUMBERS))
    with pytest.raises(rs.RaggedError, match=r"Item 4 failed.*seven"):
        checked([*NUMBERS[:4], np.float32(56), np.float32(7), *NUMBERS[6:]])
    scaled = jax.jit(jax.vmap(lambda scale: jnp.stack(checked([scale * x for x in NUMBERS]))))(floats(1, 64))
    assert_same(scaled, jnp.stack([jnp.stack(loop(fn, NUMBERS))] * 2))


def test_the_gradient_of_an_adaptive_solve(tiles):
    diffrax = require("diffrax")

    def solve(rate, y):
        term = diffrax.ODETerm(lambda t, y, _: -rate * y**3)
        control = diffrax.PIDController(1e-2, 1e-4)
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, y, stepsize_controller=control, max_steps=64).ys[0]

    items = list(floats(0.1, 3, 0.5, 2, 1))
    each = loop(jax.value_and_grad(solve), [jnp.float32(0.7)] * len(items), items)
    got = rs.value_and_grad(solve, reduce="sum", mesh=mesh_of(2))(jnp.float32(0.7), items)
    assert_same(got, jax.tree.map(lambda *terms: sum(terms), *each))


def test_the_plan_shows_the_tile_that_runs_and_why_items_run_alone(tiles):
    def tile_in(plan):
        return max(int(line.split()[-3]) for line in str(plan).splitlines() if line.startswith("("))

    def alone(x):
        return halvings(x + jax.random.uniform(jax.random.key(x.astype(np.int32), impl="rbg")))

    together = mapped(functools.partial(generate))
    together.lower(PROMPTS, rs.PerItem(jax.random.key(0)))
    plan = together.plan(PROMPTS, rs.PerItem(jax.random.key(0)))
    assert tile_in(plan) == max(tiles) and "step through loops together" in str(plan)
    plan = mapped(alone).plan(NUMBERS)
    assert tile_in(plan) == 1 and "one at a time, as vmap would" in str(plan)
