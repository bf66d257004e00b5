"""`shard`, `unshard`, `ShardedArray` and `rs.jit`."""

import re
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of, randoms, unmaskable

(X,) = randoms((5, 6))


def grid(kind=AxisType.Explicit):
    return jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind, kind))


def layouts_in(tree):
    return [(x.data.shape, x.data.sharding) for x in jax.tree.leaves(tree) if eqx.is_array(x)]


def test_the_mean_ignores_padding():
    x = rs.shard(np.arange(15, dtype=np.float32).reshape(3, 5), P("data"), mesh=mesh_of(2))
    assert x.data.shape == (4, 5) and np.isclose(rs.jit(jnp.mean)(x), 7)
    assert np.isclose(rs.jit(jnp.mean)(jax.tree.map(lambda leaf: leaf + 1, x)), 8)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("ambient", [False, True])
@pytest.mark.parametrize(
    ("spec", "block"),
    [
        (P("data", None), (2, 6)),
        (P("model", "data"), (3, 2)),
        (P(("data", "model")), (1, 6)),
        (P(), (5, 6)),
        (None, (5, 1)),
    ],
)
def test_any_spec_on_any_mesh(kind, ambient, spec, block):
    mesh = grid(kind)
    with jax.set_mesh(mesh if ambient else None):
        x = rs.shard(X, spec, mesh=None if ambient else mesh)
        assert {shard.data.shape for shard in x.data.addressable_shards} == {block}
        assert (x.shape, x.dtype, x.mask.sharding) == (X.shape, X.dtype, x.data.sharding)
        assert np.array_equal(np.asarray(x.data)[np.asarray(x.mask)], X.ravel())
        assert not np.asarray(x.data)[~np.asarray(x.mask)].any()
        fn = lambda x: (jax.nn.softmax(x, 0) + 1, x.mean(), x.T @ x, rs.shard(x[1:, 1:]))
        like, mean, product, inner = rs.jit(fn)(x)
        assert like.data.sharding.is_equivalent_to(x.data.sharding, 2)
        assert not np.asarray(like.data)[~np.asarray(x.mask)].any()
        assert not isinstance(product, rs.ShardedArray) and isinstance(inner, rs.ShardedArray)
        got = [
            np.asarray(like),
            mean,
            product,
            rs.unshard(inner),
            rs.jit(lambda a: rs.shard(a, spec, mesh=mesh) * 1)(X),
            np.asarray(jax.jit(lambda x: rs.shard(x, spec, mesh=mesh))(X)),
        ]
    assert_same(got, [np.exp(X) / np.exp(X).sum(0) + 1, X.mean(), X.T @ X, X[1:, 1:], X, X])


def test_sixteen_devices():
    code = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 16)
import raggedshard as rs
a, b, v = (np.random.default_rng(0).random(shape, np.float32) for shape in [(32, 64, 7), (4, 3, 2, 7), (7,)])
for axis in range(3):
    np.testing.assert_allclose(rs.jit(lambda x: x.sum(axis))(rs.shard(a)), a.sum(axis), 1e-5)
np.testing.assert_allclose(rs.jit(lambda b, v: b @ v)(*rs.shard((b, v))), b @ v, 1e-5)
for x in rs.shard((a, b)):
    assert len(x.data.sharding.device_set) == 16
    text = rs.jit(lambda x: (x * 2 + 1, x.mean())).lower(x).compile().as_text()
    assert "all-gather" not in text and "all-reduce" in text
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_elementwise_work_and_means_gather_nothing(kind):
    x = rs.shard(X, P("data", None), mesh=grid(kind))
    text = rs.jit(lambda x, y: (jnp.tanh(x) * y, x.mean(), x.mean(0))).lower(x, x).compile().as_text()
    assert "all-reduce" in text and not any(name in text for name in ("all-gather", "all-to-all", "collective-permute"))


def test_a_host_array_goes_straight_to_its_shards():
    with compiles() as seen, jax.transfer_guard_device_to_device("disallow_explicit"):
        x = rs.shard(np.ones((13, 3)), P("data"))
    assert not seen and {shard.data.shape for shard in x.data.addressable_shards} == {(2, 3)}


def test_leaves_that_are_no_arrays_and_odd_dtypes_come_back():
    class Holder(eqx.Module):
        weight: jax.Array
        rest: tuple

    batch, keys = rs.pack([X]), jax.random.split(jax.random.key(0), 3)
    model = Holder(
        jnp.asarray(X, jnp.bfloat16),
        ("text", jnp.tanh, None, True, keys, np.zeros((0, 2), bool), jnp.int32(3)),
    )
    sharded = rs.shard(model)
    assert_same(rs.unshard(sharded), model, 0)
    assert_same(rs.unshard(rs.jit(lambda model: model)(sharded)), model, 0)
    assert_same(rs.unshard(rs.shard(sharded, mesh=mesh_of(3))), model, 0)
    assert rs.shard(batch) is rs.unshard(batch) is batch
    assert_same(rs.unpack(rs.jit(lambda _, batch: batch, donate=True)(sharded, batch)), rs.unpack(batch))


def test_results_keep_a_layout_only_where_they_match_an_argument():
    model = rs.shard(eqx.nn.MLP(3, 5, 7, 1, key=jax.random.key(0)))
    a, b = rs.shard((X, X), (P("data"), P(None, "data")))

    @rs.jit
    def fn(state, a, b):
        grads = eqx.filter_grad(lambda model: model(jnp.ones(3)).sum())(state["model"])
        return state["model"](jnp.ones(3)), grads, optax.adam(1.0).init(grads), a, b

    logits, grads, fresh, c, d = fn({"model": model}, a, b)
    assert not isinstance(logits, rs.ShardedArray) and layouts_in((c, d)) == layouts_in((a, b))
    for tree in (grads, fresh[0].mu):
        assert layouts_in(tree) == layouts_in(model)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_model_made_inside_jit_is_never_whole(kind):
    @rs.jit
    def make(scale):
        return rs.shard(scale * jnp.ones((1001, 6)), P("data"), mesh=grid(kind)), {"unhashable"}

    made, name = make(jnp.float32(2))
    assert isinstance(made, rs.ShardedArray) and np.array_equal(made, np.full((1001, 6), 2)) and name == {"unhashable"}
    assert not re.search(r"f32\[100\d,6\]", make.lower(jnp.float32(2)).compile().as_text())


def test_adam_with_clipping_on_five_devices():
    params = dict(zip("wbs", jax.device_put(randoms((7, 3), (3,), ()))))
    optim = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.1))

    def step(params, state):
        grads = jax.grad(lambda p: (jnp.tanh(p["w"] + p["b"]) * p["s"]).mean())(params)
        updates, state = optim.update(grads, state)
        return optax.apply_updates(params, updates), state

    plain = params, optim.init(params)
    ours, sharded_step = rs.shard(plain, mesh=mesh_of(5)), rs.jit(step, donate=True)
    for _ in range(3):
        before, ours, plain = ours, sharded_step(*ours), jax.jit(step)(*plain)
        assert before[0]["w"].data.is_deleted()
    assert_same(rs.unshard(ours), plain)


def test_shared_weights_and_batch_norm_state():
    def build(key):
        tied = (eqx.nn.Linear(3, 3, key=key), eqx.nn.Linear(3, 3, key=key))
        return eqx.nn.Shared(tied, lambda t: t[1].weight, lambda t: t[0].weight), eqx.nn.BatchNorm(
            3, "batch", mode="batch"
        )

    model, state = eqx.nn.make_with_state(build)(jax.random.key(0))
    _, state = jax.vmap(model[1], (0, None), (0, None), "batch")(X[:, :3], state)
    model, items = eqx.nn.inference_mode(model), randoms((3, 4), (3, 9), (3, 2))

    def loss(model, x, state):
        first, second = model[0]()
        return jnp.tanh(second(first(model[1](x, state)[0].mean(1)))).sum()

    expected = eqx.filter_value_and_grad(lambda model: sum(loss(model, x, state) for x in items) / 3)(model)
    gradient = rs.value_and_grad(loss, in_axes=(None, 0, None), buckets=1, fallback="error")
    model, state = rs.shard((model, state), mesh=mesh_of(3))
    for got in (
        gradient(model, items, state),
        rs.jit(gradient)(model, rs.pack(items, mesh=mesh_of(3), buckets=1), state),
    ):
        assert isinstance(got[1][1].weight, rs.ShardedArray)
        assert_same(rs.unshard(got), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_mappings_take_sharded_modules(kind):
    layer, items = eqx.nn.Conv1d(3, 6, 3, key=jax.random.key(0)), randoms((3, 4), (3, 9), (3, 7))
    sharded, expected = rs.shard(layer, P("model", "data"), mesh=grid(kind)), loop(layer, items)
    assert_same(rs.map(sharded, buckets=1)(items), expected)
    assert_same(rs.jit(lambda layer, items: rs.map(layer, buckets=1)(items))(sharded, items), expected)
    assert_same(rs.jit(lambda layer: rs.map(layer, buckets=1)(items))(sharded), expected)
    assert_same(rs.tree_map(jnp.mean, sharded), jax.tree.map(jnp.mean, layer))


def test_jit_repacks_a_batch_that_does_not_suit():
    pack = lambda *lengths: rs.pack(randoms(*((n,) for n in lengths)), buckets=rs.Buckets([9]), capacity=4)
    for fn, batches in [
        (lambda x: x.sum() if x.shape[0] % 2 else abs(unmaskable(x)).max(), [(3, 5), (3, 4), (7, 1)]),
        (lambda x: abs(unmaskable(x)).sum(), [(3, 5), (2, 4)]),
    ]:
        step = rs.jit(lambda batch, fn=fn: rs.map(fn, reduce="sum")(batch))
        with pytest.warns(rs.FallbackWarning, match="packed again at exact shapes"):
            for lengths in batches:
                assert_same(step(pack(*lengths)), sum(loop(fn, rs.unpack(pack(*lengths)))))
    with pytest.raises(rs.RaggedError, match="'tridiagonal_solve'"):
        rs.jit(rs.map(unmaskable, fallback="error"))(pack(3, 5))


def test_jit_binds_as_a_method_and_keeps_its_name():
    class Scaler(eqx.Module):
        weight: jax.Array

        @rs.jit
        def total(self, factor):
            return self.weight.sum() * factor

    assert rs.shard(Scaler(jnp.ones(5))).total(2) == 10 and rs.jit(loop).__name__ == "loop"


BAD = {
    r"leaf \['b'\], has shape \(6,\), but its spec .* has 2 entries": lambda: rs.shard(
        {"w": X, "b": X[0]}, P(None, "data")
    ),
    r"(?s)specs does not fit.*'v'": lambda: rs.shard({"w": X}, {"v": P()}),
    r"leaf \['w'\], has the spec .*'rows'.*mesh has the axes": lambda: rs.shard({"w": X}, P("rows")),
    r"has the spec 'data'. Give a": lambda: rs.shard(X, "data"),
    r"the same mesh=": lambda: rs.jit(jnp.add)(rs.shard(X), rs.shard(X, mesh=mesh_of(2))),
    r"Use one mesh": lambda: rs.value_and_grad(jnp.vdot)(rs.shard(X, mesh=mesh_of(3)), rs.pack([X])),
    r"holds 4294967296": lambda: rs.shard(np.array([2**32])),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(rs.RaggedError, match=message):
        BAD[message]()


def test_gradients_of_a_model_with_an_integer_leaf_keep_its_layout():
    model = rs.shard({"w": np.ones(5, np.float32), "ids": np.arange(3)})
    gradient = rs.value_and_grad(lambda model, x: model["w"][model["ids"]].sum() * x)
    for _, grads in (gradient(model, [2.0]), rs.jit(gradient)(model, [2.0])):
        assert grads["ids"] is None and isinstance(grads["w"], rs.ShardedArray)
        assert np.asarray(grads["w"]).tolist() == [2, 2, 2, 0, 0]


def test_a_checkpoint_outlives_donation_and_its_mesh():
    state = rs.shard({"w": X, "count": jnp.asarray(1.0)}, mesh=mesh_of(3))
    with jax.set_mesh(grid()):
        saved = rs.unshard(state)
        rs.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate=True)(state)
    assert state["count"].is_deleted() and saved["count"].weak_type
    assert_same(saved, {"w": X, "count": np.float32(1)}, 0)


def test_unshard_also_copies_what_other_code_left_on_the_mesh():
    state = jax.jit(lambda x: x + 1)(rs.shard(X, mesh=mesh_of(3)))
    saved = rs.unshard(state)
    state.delete()
    assert not saved.committed
    assert_same(saved, X + 1, 0)


def test_a_constraint_on_the_model_axis_inside_a_mapped_function():
    fn = lambda x: jax.lax.with_sharding_constraint(x.T @ x, P(None, "model"))
    items = randoms((3, 4), (5, 4))
    assert_same(rs.map(fn, mesh=grid(), buckets=1, fallback="error")(items), [x.T @ x for x in items])


def test_a_closure_on_an_explicit_mesh_is_told_to_be_an_argument():
    x = rs.shard(np.ones(8), mesh=grid())
    with pytest.raises(ValueError) as caught:
        rs.jit(lambda y: y + x)(x)
    assert any("make that an argument" in note for note in caught.value.__notes__)
