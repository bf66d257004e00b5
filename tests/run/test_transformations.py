"""A mapping under JAX's transformations, singly and in pairs, against the plain loop under the same."""

import contextlib
import functools
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import checkify

import raggedshard as rs
from raggedshard._jax import private
from raggedshard._lower.across import axis
from tests.helpers import assert_same, compiles, floats, mesh_of, packing, randoms, roomy_bucket, staged_traces
from tests.optional import require

pytestmark = pytest.mark.slow

ITEMS = [np.abs(x) + 0.5 for x in randoms((3, 2), (1, 2), (4, 2))]
OPTIONS = {"buckets": roomy_bucket(ITEMS, 1), "mesh": mesh_of(2), "fallback": "error"}
W = floats(0.3, 0.8)


def fn(w, x):
    """Its derivatives are infinite on zero padding."""
    return jnp.sqrt(x * w).mean()


def mean_root(x):
    return fn(1.0, x)


def looped(w):
    return (jnp.stack([fn(w, x) for x in ITEMS]) ** 3).sum()


def over_list(w):
    return (jnp.stack(rs.map(fn, in_axes=(None, 0), **OPTIONS)(w, ITEMS)) ** 3).sum()


@jax.jit
def with_batch(w, batch):
    return (rs.map(fn, in_axes=(None, 0), out="stack", fallback="error")(w, batch) ** 3).sum()


def over_batch(w):
    return with_batch(w, rs.pack(ITEMS, capacity=8, buckets=OPTIONS["buckets"], mesh=mesh_of(2)))


def over_tree(w):
    """Here it is the items that move."""
    tree = {name: x * w for name, x in zip("abc", ITEMS)}
    return sum(mean**3 for mean in rs.tree_map(mean_root, tree, **OPTIONS).values())


def two(w):
    return jnp.stack([w, w * 1.5])


def by_device(f, **options):
    def body(w):
        return f(w[0])[None] * (1 + lax.axis_index("data"))

    return lambda w: jax.jit(jax.shard_map(body, mesh=mesh_of(2), in_specs=P("data"), out_specs=P("data"), **options))(
        two(w)
    ).sum()


def exported(f):
    stored = jax.export.export(jax.jit(f))(jax.ShapeDtypeStruct(W.shape, W.dtype)).serialize(vjp_order=1)
    return lambda w: jax.export.deserialize(stored).call(jax.device_put(w, jax.NamedSharding(mesh_of(2), P())))


# Each takes a function from a vector to a scalar, and gives another.
TRANSFORMATIONS = {
    "jit": jax.jit,
    "grad": lambda f: lambda w: jax.grad(f)(w) @ W,
    "jvp": lambda f: lambda w: jax.jvp(f, [w], [w + 1])[1],
    "vmap": lambda f: lambda w: jax.vmap(f)(two(w)) @ W,
    "jacfwd": lambda f: lambda w: jax.jacfwd(f)(w) @ W,
    "jacrev": lambda f: lambda w: jax.jacrev(f)(w) @ W,
    "hessian": lambda f: lambda w: W @ jax.hessian(f)(w) @ W,
    "linearize": lambda f: lambda w: jax.linearize(f, w)[1](w + 1),
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda w: lax.scan(lambda total, v: (total + f(v) + f(w), None), 0.0, two(w))[0],
    "shard_map": by_device,
    "unchecked": functools.partial(by_device, check_vma=False),
    "pmap": lambda f: lambda w: jax.pmap(f, devices=jax.devices()[:2])(two(w)).sum(),
    "export": exported,
}
CORE = ["jit", "grad", "jvp", "vmap"]
CHAINS = [
    *itertools.product(TRANSFORMATIONS, repeat=1),
    *itertools.product(CORE, repeat=2),
    *[pair for name in ("shard_map", "pmap") for other in CORE[1:] for pair in [(name, other), (other, name)]],
    *[("export", name) for name in (*CORE[1:], "hessian")],
    *[("grad", name) for name in ("export", "checkpoint", "scan", "unchecked")],
    ("hessian", "scan"),
    ("hessian", "checkpoint"),
]


def transformed(chain, f):
    return functools.reduce(lambda f, name: TRANSFORMATIONS[name](f), chain[::-1], f)


def case(chain):
    return pytest.param(chain, marks=[pytest.mark.cpu_only] if "pmap" in chain else [])


@pytest.mark.parametrize("chain", list(map(case, CHAINS)), ids=" of ".join)
def test_transformations_equal_the_loop(chain):
    expected = jax.jit(transformed([name for name in chain if name != "export"], looped))(W)
    for mapped in (over_list, over_batch, over_tree):
        assert_same(np.asarray(transformed(chain, mapped)(jnp.asarray(W))), np.asarray(expected))


@pytest.mark.parametrize("chain", [("hessian",), ("grad", "shard_map")], ids=" of ".join)
def test_values_with_offsets_go_through_them_too(chain):
    def over_ragged(w):
        items = rs.Ragged(np.concatenate(ITEMS) * w, [0, 3, 4, 8])
        return (rs.map(mean_root, out="stack", **OPTIONS)(items) ** 3).sum()

    assert_same(*(np.asarray(jax.jit(transformed(chain, f))(W)) for f in (over_ragged, looped)))


def test_a_repeated_hessian_compiles_nothing():
    total = rs.map(fn, in_axes=(None, 0), reduce="sum", **OPTIONS)
    expected = jax.jit(jax.hessian(lambda w: sum(fn(w, x) for x in ITEMS)))(W)
    assert_same(jax.hessian(total)(W, ITEMS), expected)
    with compiles() as seen:
        jax.hessian(total)(W + 1, ITEMS)
    assert not seen


def test_tangents_of_ragged_results_and_of_some_leaves_only():
    """The root has an infinite slope at 0, but that leaf does not move."""
    own = lambda x, y: {"rows": jnp.cumsum(x**2, 0) * jnp.sqrt(y), "count": (x > 1).sum()}
    still = [np.zeros_like(x) + (x > 1) for x in ITEMS]
    mapped = rs.map(own, buckets=1, mesh=mesh_of(3), fallback="error")
    got, expected = (
        jax.jit(lambda xs, f=f: [one["rows"] for one in jax.jvp(lambda xs: f(xs, still), [xs], [xs])[1]])(ITEMS)
        for f in (mapped, lambda *lists: list(map(own, *lists)))
    )
    assert_same(got, expected)


def test_second_derivatives_of_packed_rows_and_through_collectives():
    def layer(w, x):
        hidden = jnp.tanh(x @ jnp.outer(w, w))
        return (hidden - lax.pmean(hidden.mean(0), "items")).var() * lax.pmax(x.sum(), "items")

    items = [x[:1].repeat(3, 0) + np.eye(3, 2, dtype="f") for x in ITEMS]
    expected = jax.jit(jax.hessian(lambda w: jax.vmap(layer, (None, 0), axis_name="items")(w, np.stack(items)).sum()))
    with packing(), staged_traces() as staged:
        total = rs.map(layer, in_axes=(None, 0), reduce="sum", axis_name="items", **OPTIONS)
        assert_same(jax.jit(jax.hessian(lambda w: total(w, items)))(W), expected(W))
    assert any(staged)


@pytest.mark.cpu_only
def test_forward_mode_through_value_and_grad_and_on_an_explicit_mesh():
    expected = jax.jit(jax.hessian(lambda w: sum(fn(w, x) for x in ITEMS)))(W)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        step = rs.value_and_grad(fn, reduce="sum", buckets=1)
        assert_same(jax.jit(jax.jacfwd(lambda w: step(w, ITEMS)[1]))(W), expected)
        total = rs.map(fn, in_axes=(None, 0), reduce="sum", buckets=1)
        assert_same(jax.jit(jax.hessian(lambda w: total(w, ITEMS)))(W), expected)
        scaled = lambda mapping: jax.jit(jax.jacfwd(lambda w: mapping([x * w for x in ITEMS])))(W)
        lanes = lambda mapping: jax.jit(jax.vmap(lambda w: mapping([x * w for x in ITEMS])))(two(W))
        for lifted in (scaled, lanes):
            assert_same(lifted(rs.map(jnp.sqrt, buckets=1)), lifted(lambda xs: [jnp.sqrt(x) for x in xs]))


def test_a_custom_vjp_has_no_forward_mode_here_either():
    double = jax.custom_vjp(lambda x: x.sum())
    double.defvjp(lambda x: (x.sum(), x), lambda x, g: (2 * g * jnp.ones_like(x),))
    total = rs.map(lambda w, x: double(w * x), in_axes=(None, 0), reduce="sum", **OPTIONS)
    assert_same(jax.grad(total)(W, ITEMS), 2 * np.concatenate(ITEMS).sum(0))
    with pytest.raises(rs.RaggedError, match="custom_vjp, which has no forward mode"):
        jax.jacfwd(total)(W, ITEMS)


@pytest.mark.parametrize("second", [jax.hessian, lambda f: jax.grad(jax.grad(f))], ids=["forward", "reverse"])
def test_a_second_derivative_differentiates_a_custom_rule_as_jax_does(second):
    reversal = jax.custom_vjp(lambda x: x)
    reversal.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    own = lambda w, x: reversal(w * x).sum()
    total = rs.map(own, in_axes=(None, 0), reduce="sum", **OPTIONS)
    ways = lambda w: total(w, ITEMS) ** 2, lambda w: sum(own(w, x) for x in ITEMS) ** 2
    assert_same(*(jax.jit(second(f))(1.0) for f in ways))


@pytest.mark.parametrize("reduce", [None, "sum"])
def test_a_kind_of_item_in_which_nothing_moves(reduce):
    mapped = rs.map(lambda x: jnp.sin(x).sum(), reduce=reduce, mesh=mesh_of(2))
    _, tangent = jax.jvp(lambda x: mapped([x, np.arange(3)]), [W], [W])
    assert_same(jnp.stack(tangent) if reduce is None else jnp.stack([tangent, 0]), floats(np.cos(W) @ W, 0))


def test_one_of_many_leaves_moves_beside_others_whose_slope_is_infinite():
    def fn(leaves):
        roots = jnp.sqrt(leaves[1]) + leaves[0] - sum(jnp.sqrt(x) for x in leaves[2:])
        return lax.scan(lambda total, row: (total + row[0] * jnp.sqrt(row[1]), None), roots.sum(), leaves[:2])[0]

    def tangents(run):
        still = [[np.zeros(n, np.float32)] * 8 for n in (3, 2)]
        return jax.jit(jax.jacfwd(lambda x: run([[x, *still[0]], [x[:2], *still[1]]])))(floats(1, 2, 3))

    assert_same(tangents(rs.map(fn, buckets=1, mesh=mesh_of(2))), [floats(1, 1, 1), floats(1, 1, 0)])


@pytest.mark.cpu_only
def test_what_a_transformation_cannot_do_is_said():
    with pytest.raises(rs.RaggedError, match=r"jax\.vjp gives the transpose"):
        total = rs.map(lambda w, x: (x @ w).sum(), in_axes=(None, 0), reduce="sum", **OPTIONS)
        jax.jit(lambda: jax.linear_transpose(lambda w: total(w, ITEMS), W)(1.0))()
    batch = rs.pack(ITEMS, buckets=1, mesh=mesh_of(2))
    lanes = jax.vmap(rs.map(jnp.multiply, in_axes=(None, 0)), (0, None))(two(W), batch)
    with pytest.raises(rs.RaggedError, match="gained or lost an axis"):
        rs.unpack(lanes)
    assert_same(rs.unpack(jax.tree.map(lambda x: x[1], lanes)), [1.5 * W * x for x in ITEMS])
    with pytest.raises(rs.RaggedError, match="need all its items"):
        inside(rs.map(lambda x: lax.axis_index("i"), axis_name="i", out="stack"))(batch)
    with pytest.raises(rs.RaggedError, match="need all its items"):
        inside(lambda batch: rs.map(lambda x: (x.sum(), W), out_axes=(0, None), out="stack")(batch))(batch)
    with pytest.raises(rs.RaggedError, match="cannot split a packed tree"):
        inside(lambda tree: rs.tree_map(jnp.sum, tree, reduce="sum")[None])(rs.pack_tree(ITEMS, mesh=mesh_of(2)))


def test_an_export_needs_no_callback_and_gives_nothing_for_sizes_that_it_cannot_serve():
    top = jax.jit(rs.map(lambda x: lax.top_k(x, 2)[0], reduce="sum"))
    good, bad = (
        rs.pack([np.arange(n, dtype="f") for n in lengths], buckets=rs.Buckets([(6,)]), mesh=mesh_of(2), capacity=4)
        for lengths in ([3, 5, 2], [3, 1, 4])
    )
    stored = jax.export.export(top)(good)
    assert_same(np.asarray(stored.call(good)), floats(7, 4))
    with pytest.raises(ValueError, match="same pytree structure"):
        stored.call(bad)
    leaves, treedef = jax.tree.flatten(good)
    flat = jax.export.export(jax.jit(lambda *leaves: top(treedef.unflatten(leaves))))(*leaves)
    flat = jax.export.deserialize(flat.serialize())
    assert_same(np.asarray(flat.call(*leaves)), floats(7, 4))
    assert np.isnan(flat.call(*jax.tree.leaves(bad))).all()


SPLIT = P("data")


def inside(body, in_specs=SPLIT, out_specs=SPLIT, **options):
    return jax.jit(jax.shard_map(body, mesh=mesh_of(2), in_specs=in_specs, out_specs=out_specs, **options))


@pytest.mark.cpu_only
def test_shard_map_gives_each_device_its_own_items_of_a_batch():
    batch = rs.pack(ITEMS, buckets=OPTIONS["buckets"], mesh=mesh_of(2))
    total = rs.map(fn, in_axes=(None, 0), reduce="sum", fallback="error")
    own = inside(lambda w, batch: total(w, batch)[None], (P(), P("data")))
    share = lambda w: jnp.zeros(2).at[np.array(batch.plan.device_of)].add(jnp.stack([fn(w, x) for x in ITEMS]))
    assert_same(own(W, batch), jax.jit(share)(W))
    assert_same(jax.jacrev(own)(W, batch), jax.jit(jax.jacrev(share))(W))
    whole = inside(lambda w, batch: total(w[0], batch)[None], (P("data"), P()))
    assert_same(np.asarray(whole(two(W), batch)), np.asarray(jax.jit(jax.vmap(share))(two(W)).sum(1)))
    with pytest.raises(rs.RaggedError, match="close over the Batch"):
        jax.pmap(total, in_axes=(None, 0), devices=jax.devices()[:2])(W, jax.device_get(batch))
    with pytest.raises(rs.RaggedError, match="enclosing axis 'data'"):
        inside(lambda batch: rs.map(lambda x: lax.psum(x.sum(), "data"), reduce="sum")(batch)[None])(batch)


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize(
    "own",
    [
        lambda w, x: lax.scan(lambda c, row: (c * w + row, None), w, x)[0],
        lambda w, x: lax.pmean(fn(w, x), "data") * lax.axis_index("data"),
        lambda w, x: jax.grad(fn, 1)(w, x).sum(),
    ],
    ids=["closure", "collective", "gradient"],
)
@pytest.mark.filterwarnings("ignore::raggedshard.FallbackWarning")
def test_a_function_inside_shard_map_means_what_it_does_in_the_loop(own, checked):
    def body(mapping, w):
        return (jnp.stack(mapping(lambda x: own(w[0], x))(ITEMS)) * w.sum())[None]

    ways = functools.partial(rs.map, buckets=1), lambda f: lambda xs: [f(jnp.asarray(x)) for x in xs]
    assert_same(*(inside(functools.partial(body, mapping), check_vma=checked)(two(W)) for mapping in ways))


clipped = jax.custom_vjp(lambda x: x)
clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@pytest.mark.parametrize(
    ("own", "loops"),
    [
        (lambda w, scale, x: (fn(w, x * scale), x.sum() * scale), False),
        (lambda w, scale, x: (fn(w, x), x.sum() * scale), True),
        (lambda w, scale, x: (fn(clipped(w), x * scale), x.sum() * scale), True),
    ],
    ids=["all vary", "a shared result", "a custom rule"],
)
def test_a_shared_parameter_gets_the_gradient_that_it_does_in_the_loop(own, loops):
    def body(mapping, w, scale):
        return jax.grad(lambda w: sum(loss for loss, _ in mapping(functools.partial(own, w, scale[0]))(ITEMS)))(w)

    ways = functools.partial(rs.map, buckets=1), lambda f: lambda xs: [f(jnp.asarray(x)) for x in xs]
    with pytest.warns(rs.FallbackWarning, match="check_vma=False") if loops else contextlib.nullcontext():
        assert_same(*(inside(functools.partial(body, way), (P(), SPLIT), P())(W, floats(1, 2)) for way in ways))


def test_a_first_axis_name_and_a_sharded_parameter_inside_shard_map(monkeypatch):
    own = lambda w, x: fn(w[:2], x) * lax.pmean(w.mean() * x.sum(), "i")
    mean, w = np.mean([x.sum() for x in ITEMS]), floats(0.3, 0.8, 0.5)
    parallel = private.find("lax.parallel")
    monkeypatch.setattr(parallel, "_psum", inspect.getclosurevars(parallel._psum).nonlocals.get("psum", parallel._psum))
    monkeypatch.setattr(axis, "_sums_constants", functools.cache(axis._sums_constants.__wrapped__))
    total = rs.map(own, in_axes=(None, 0), axis_name="i", reduce="sum", buckets=1)
    got = inside(lambda w: total(w, ITEMS), P(), P())(rs.shard(w, mesh=mesh_of(2)))
    assert_same(got, sum(fn(W, x) for x in ITEMS) * w.mean() * np.float32(mean))


@pytest.mark.cpu_only
def test_value_and_grad_inside_shard_map_gives_each_device_its_own_gradient():
    scaled = lambda w, x, scale: fn(w, x * scale)
    step = rs.value_and_grad(scaled, in_axes=(None, 0, None), reduce="sum", **OPTIONS)
    got = inside(lambda w, scale: step(w, ITEMS, scale)[1][None], (P(), P("data")))(W, floats(1, 2))
    expected = jax.vmap(jax.grad(lambda w, scale: sum(scaled(w, x, scale) for x in ITEMS)), (None, 0))
    assert_same(got, jax.jit(expected)(W, floats(1, 2)))


@pytest.mark.cpu_only
def test_numpyro_samples_parallel_chains():
    numpyro, infer, dist = map(require, ["numpyro", "numpyro.infer", "numpyro.distributions"])
    likelihood = rs.map(lambda mean, x: dist.Normal(mean, 0.1).log_prob(x).sum(), in_axes=(None, 0), reduce="sum")

    def model(batch):
        numpyro.factor("data", likelihood(numpyro.sample("mean", dist.Normal(0, 10)), batch))

    chains = infer.MCMC(infer.NUTS(model), num_warmup=100, num_samples=200, num_chains=2, progress_bar=False)
    chains.run(jax.random.key(0), rs.pack(ITEMS, buckets=1))
    means = chains.get_samples(group_by_chain=True)["mean"].mean(1)
    assert means[0] != means[1] and np.abs(means - np.concatenate(ITEMS).mean()).max() < 0.02


@pytest.mark.filterwarnings("ignore::raggedshard.FallbackWarning")  # JAX 0.10 numbers its errors anew in each trace.
@pytest.mark.parametrize("reduce", [None, "sum"])
def test_checkify_s_automatic_checks_are_refused_around_a_mapping_and_right_inside(reduce):
    items = [floats(2, 2), floats(2, -1, 2), floats(2, 2, 2, 2)]
    fn = lambda x: jnp.log(x).sum()
    with pytest.raises(rs.RaggedError, match="Put it inside"):
        checkify.checkify(rs.map(fn, reduce=reduce, mesh=mesh_of(2)), checkify.float_checks)(items)
    found = rs.map(checkify.checkify(fn, checkify.float_checks), mesh=mesh_of(2))(items)
    assert [error.get() is None for error, _ in found] == [True, False, True]
