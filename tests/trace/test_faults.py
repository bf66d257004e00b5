"""The CPU compiler's known faults, in everything that compiles a user's function.

The race needs idle cores, so these look for its fusion among the programs that were compiled.
"""

import re
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import compiler
from jax.experimental import checkify

import raggedshard as rs
from raggedshard._trace.faults import without_faults
from tests.helpers import assert_same, loop, mesh_of, packing, randoms

X, A, B = randoms((70, 64), (64, 64), (64, 64))


def racy_fusions(run):
    """How many of the library's fusions, in all that `run` compiles, have a reduction and several products."""
    texts = []
    compile_ = compiler.compile_or_get_cached

    def spy(*args, **kwargs):
        executable = compile_(*args, **kwargs)
        texts.append(executable.hlo_modules()[0].to_string())
        return executable

    with mock.patch.object(compiler, "compile_or_get_cached", spy):
        run()
    assert any(" dot(" in text for text in texts)
    bodies = [
        text.partition(f"\n{name} (")[2].partition("\n}")[0]
        for text in texts
        for name in re.findall(r"calls=(%[\w.]+).*__ynn_fusion", text)
    ]
    return sum(body.count(" dot(") > 1 and " reduce" in body for body in bodies)


def block(x, a=A, b=B):
    return (x + jnp.tanh(x @ a) @ b).mean(0)


def ordered(x):
    jax.debug.callback(lambda: None, ordered=True)
    return block(x)


def last_resort(fn, x):
    with pytest.warns(rs.FallbackWarning, match="jitted loop"):
        return rs.map(fn, mesh=mesh_of(1))([x])


def packed(fn):
    with packing(block_rows=64):
        rs.map(fn, mesh=mesh_of(1))([X, X[1:]])


def per_row(x):
    return jnp.tanh(jnp.tanh(x @ A) @ B).sum(1)


def unpacked(x):
    jax.debug.callback(lambda: None)
    return per_row(x)


ROUTES = {
    "exact shapes": lambda: rs.map(block, mesh=mesh_of(2))([X, X]),
    "padded": lambda: rs.map(unpacked, buckets=1, mesh=mesh_of(1))([X, X[1:]]),
    "packed": lambda: packed(per_row),
    "last resort": lambda: last_resort(ordered, X),
    "check": lambda: rs.map(lambda x: block(x), mesh=mesh_of(1)).check([X]),
    "distribute": lambda: rs.distribute([lambda: block(jnp.asarray(X))], mesh=mesh_of(2)),
    "rs.jit": lambda: rs.jit(lambda x: block(x))(X),
    "rs.jit, sharded": lambda: rs.jit(lambda x: block(x))(rs.shard(np.vstack([X, X]), mesh=mesh_of(2))),
    "oracle": lambda: loop(block, [X]),
}


@pytest.mark.race
@pytest.mark.parametrize("route", ROUTES)
def test_no_route_fuses_a_sum_with_two_products(route):
    assert racy_fusions(ROUTES[route]) == 0


def layer(x, w=A):
    return jnp.tanh(x @ w)


FORMS = {
    "plain": block,
    "calls": lambda x: jax.jit(jnp.sum)(jax.jit(layer)(jax.checkpoint(layer)(x))),
    "unrolled": lambda x: lax.scan(lambda x, _: (layer(x), None), x, length=3, unroll=True)[0].sum(0),
    "in a loop": lambda x: lax.fori_loop(0, 2, lambda _, x: x + block(x), x),
    "constant branch": lambda x: lax.cond(True, layer, jnp.sin, layer(x)).max(0),
    "unread results": lambda x: jax.jit(lambda x: (layer(h := layer(x)).sum(0), jnp.sort(h)))(x)[0],
    "normalised": lambda x: (y := layer(layer(x))) / y.sum(0),
    "gradient": lambda x: jax.grad(lambda bias: jnp.vdot(x, (x + bias) @ A @ B))(x[0]),
}


@pytest.mark.race
@pytest.mark.parametrize("form", FORMS)
def test_the_fusion_is_found_however_it_is_written(form):
    assert racy_fusions(lambda: jax.jit(FORMS[form]).lower(X).compile()) == 1
    assert racy_fusions(lambda: jax.jit(without_faults(FORMS[form])).lower(X).compile()) == 0


@pytest.mark.parametrize(
    ("fn", "platform"),
    [
        (lambda x: layer(x).sum(0), "cpu"),
        (lambda x: layer(layer(x)), "cpu"),
        (block, "cuda"),
        (lambda x: (h := layer(x), layer(h).sum()), "cpu"),
    ],
    ids=["one product", "no sum", "no CPU", "read twice"],
)
def test_what_cannot_race_has_no_fence(fn, platform):
    assert "barrier" not in jax.jit(without_faults(fn)).trace(X).lower(lowering_platforms=(platform,)).as_text()


def test_rs_jit_inside_a_mapping_stays_padded():
    jitted = rs.jit(lambda x: block(x) + x.max(0))
    jitted.lower(X)
    items = [X / 8, X[1:] / 8]
    assert_same(rs.map(jitted, buckets=1, mesh=mesh_of(1), fallback="error")(items), loop(jitted, items), 1e-4)


def shifted(x):
    y = jnp.sort(x[:3, :16].ravel()).reshape(4, -1)
    return jnp.roll(y.at[1:].set(y[:-1]), 1, 0)


def test_whatever_is_not_interpreted_keeps_nan_and_reads_before_it_writes():
    def fn(x):
        jax.debug.callback(lambda: None, ordered=True)
        return x.max(0), x.min(), shifted(x)

    x = X.copy()
    x[40, 5] = np.nan
    y = np.sort(x[:3, :16].ravel()).reshape(4, -1)
    want = [(x.max(0), x.min(), y[[2, 0, 0, 1]])]
    assert_same(last_resort(fn, x), want)
    assert_same(loop(fn, [x]), want)
    assert_same([rs.jit(fn)(x)], want)
    rs.map(lambda x: (x.max(0), shifted(x)), mesh=mesh_of(1)).check([x])


def test_derivatives_and_batching_are_unchanged():
    def fn(x):  # Ties share a maximum's gradient.
        return block(x / 8).sum() + jnp.minimum(x, 1).max() + x.at[0].set(x[1] * 2)[0].sum()

    spec = jax.P("data")
    manual = jax.shard_map(lambda x: fn(x[0])[None], mesh=mesh_of(2), in_specs=spec, out_specs=spec)
    xs = np.stack([X, -X])
    want = jax.jit(jax.vmap(jax.grad(fn)))(xs)
    assert_same(jax.jit(jax.vmap(jax.grad(without_faults(fn))))(xs), want)
    assert_same(jax.jit(jax.grad(lambda xs: without_faults(manual)(xs).sum()))(xs), want)


def test_checkify_takes_a_mended_function():
    error, got = checkify.checkify(rs.jit(shifted), errors=checkify.all_checks)(X)
    assert error.get() is None
    assert_same([got], loop(shifted, [X]))


def test_a_constant_result_stays_an_array():
    def initialise():
        return jnp.array(2.0), jnp.array(0), jnp.array(True), jnp.full((), 1.0, jnp.bfloat16), 3.0

    got, wanted = rs.jit(initialise)(), eqx.filter_jit(initialise)()
    assert list(map(type, got)) == list(map(type, wanted)) and got == wanted
    assert list(map(jax.typeof, got)) == list(map(jax.typeof, wanted))


@pytest.mark.parametrize("channels", [2, 40])
def test_a_convolution_with_negative_padding_reads_only_its_input(channels):
    *items, w = randoms((2, channels, 12, 22), (2, channels, 9, 22), (12, channels, 3, 4))
    fn = lambda x: lax.conv_general_dilated(x, w, (1, 1), [(-1, 1)] * 2)
    wanted = [lax.conv_general_dilated(x[..., 1:, 1:], w, (1, 1), [(0, 1)] * 2) for x in items]
    for got in (rs.map(fn)(items), rs.map(fn, padding="none")(items), list(map(rs.jit(fn), items)), loop(fn, items)):
        assert_same(got, wanted)
