"""Checkpoints through Orbax hold true shapes, and load on any mesh."""

import collections
import functools
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from tests.helpers import mesh_of
from tests.optional import require

X = np.arange(1, 16, dtype=np.float32).reshape(5, 3)


@pytest.fixture(scope="module")
def ocp():
    return require("orbax.checkpoint")


def save(folder, tree, args=rs.orbax_args):
    with require("orbax.checkpoint").CheckpointManager(folder) as manager:
        manager.save(0, args=args(tree))
    return folder


def load(folder, target, args=rs.orbax_args):
    with require("orbax.checkpoint").CheckpointManager(folder) as manager:
        return manager.restore(0, args=args(target))


def rows(tree, devices):
    return rs.shard(tree, P("data"), mesh=mesh_of(devices))


def as_padded(tree):
    """The tree that Orbax saw while a `ShardedArray` was a pytree."""
    return jax.tree.map(lambda x: {"data": x.data} if isinstance(x, rs.ShardedArray) else x, tree)


def save_padded(folder, tree):
    return save(folder, as_padded(tree), require("orbax.checkpoint").args.StandardSave)


def like(shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_same(found, expected):
    """In structure, type, sharding and value, padding included."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert type(one) is type(other)
        if isinstance(one, rs.ShardedArray):
            assert one.shape == other.shape
            one, other = one.data, other.data
        if isinstance(one, jax.Array):
            assert (one.dtype, one.committed) == (other.dtype, other.committed)
            assert one.sharding.is_equivalent_to(other.sharding, one.ndim)
            if jnp.issubdtype(one.dtype, jax.dtypes.prng_key):
                one, other = jax.random.key_data(one), jax.random.key_data(other)
            assert one.weak_type == other.weak_type
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("true"), {"x": rows(X, 2)})


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    return save_padded(tmp_path_factory.mktemp("padded"), {"x": rows(X, 2), "p": None})


def test_plain_orbax_reads_the_true_shape(ocp, saved):
    with ocp.CheckpointManager(saved) as manager:
        assert manager.metadata(0).item_handlers == {"default": ocp.StandardCheckpointHandler.typestr()}
        assert_same(manager.restore(0), {"x": X})
    np.testing.assert_array_equal(load(saved, {"x": jnp.zeros((5, 3))}, ocp.args.StandardRestore)["x"], X)


@pytest.mark.parametrize("devices", [1, 3, 8])
def test_it_restores_on_other_devices(saved, devices):
    assert_same(load(saved, {"x": rows(like((5, 3)), devices)}), {"x": rows(X, devices)})


def test_an_abstract_tree_is_sharded_like_a_real_one_and_allocates_nothing():
    make = lambda: (eqx.nn.MLP(3, 5, 7, 1, key=jax.random.key(0)), jnp.asarray(1.0))
    shapes, real = eqx.filter_eval_shape(make), rs.shard(make(), mesh=mesh_of(3))
    abstract = rs.shard(rs.shard(shapes), mesh=mesh_of(3))
    assert jax.tree.structure(abstract) == jax.tree.structure(real)
    for one, other in zip(jax.tree.leaves(as_padded(abstract)), jax.tree.leaves(as_padded(real))):
        if isinstance(other, jax.Array):
            assert one == jax.ShapeDtypeStruct(
                other.shape, other.dtype, sharding=other.sharding, weak_type=not one.ndim
            )
    huge = rs.shard(like((10**9 + 1, 10**9 + 1)))
    assert rs.unshard(huge) == like(huge.shape)
    with pytest.raises(rs.RaggedError, match="is abstract"):
        np.asarray(huge)


def test_every_kind_of_leaf_moves_between_meshes(tmp_path):
    def tree(seed, mesh, spec):
        keys = jax.random.split(jax.random.key(seed), 5)
        sharded = {"half": (X * seed).astype(jnp.bfloat16), "flags": X > seed, "zeros": X * 0}
        others = {"keys": keys, "key": keys[0], "weak": jnp.asarray(seed / 2), "count": np.int32(seed)}
        even = jax.device_put(np.full(12, seed), jax.NamedSharding(mesh, P("a")))
        plain = [seed, seed / 3, seed == 1, seed * 1j, str(seed), X * seed, np.float64(seed), keys[1], jnp.asarray(X)]
        return rs.shard(sharded, spec, mesh=mesh), rs.shard(others, mesh=mesh), even, plain, jax.nn.relu, None, {}

    save(tmp_path, tree(1, jax.make_mesh((4, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2), P("a")))
    mesh = jax.make_mesh((3, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)
    assert_same(load(tmp_path, tree(2, mesh, P("b", "a"))), tree(1, mesh, P("b", "a")))


def test_keys_with_dots_and_slashes_keep_their_values(tmp_path):
    def tree(scale):
        names = ["a", "a.b", "a/0", "a/0.0", "a/b", "mlp/~/linear_0"]
        return {name: rows(X * scale + n, 2) for n, name in enumerate(names)} | {"c.d": X * scale, "c": {"d": None}}

    assert_same(load(save(tmp_path, tree(1)), tree(2)), tree(1))


@pytest.mark.parametrize("place", [lambda keys: keys[0], lambda keys: rows(keys, 2)])
def test_keys_of_another_generator_are_refused(tmp_path, place):
    tree = lambda impl: {"keys": place(jax.random.split(jax.random.key(0, impl=impl), 3))}
    assert_same(load(save(tmp_path, tree("rbg")), tree("rbg")), tree("rbg"))
    with pytest.raises(rs.RaggedError, match="key<urbg> at keys, but the checkpoint has key<rbg>"):
        load(tmp_path, tree("unsafe_rbg"))


def test_a_linen_train_state_loads_into_its_abstract_form(tmp_path):
    create = require("flax.training.train_state").TrainState.create
    optim = optax.sgd(0.1, momentum=0.9)
    make = lambda: create(apply_fn=jnp.dot, params={"dense": {"kernel": jnp.asarray(X)}}, tx=optim)
    save(tmp_path, rs.shard(make().replace(step=7)))
    expected = rs.shard(make().replace(step=jnp.asarray(7)), mesh=mesh_of(3))
    assert_same(load(tmp_path, rs.shard(jax.eval_shape(make), mesh=mesh_of(3))), expected)


def test_nothing_holds_the_whole(tmp_path, monkeypatch):
    """Every buffer on a device is seen, when it is made or at the latest when it is read."""
    whole, sizes = np.ones((101, 7), np.float32), []
    x, target = {"x": rows(whole, 8)}, {"x": rows(like(whole.shape), 3)}
    before = {id(array): array for array in jax.live_arrays()}

    def look():
        new = [array for array in jax.live_arrays() if id(array) not in before]
        sizes.extend(np.prod(array.sharding.shard_shape(array.shape)) for array in new)

    def watch(owner, name):
        def watched(*args, **kwargs):
            result = original(*args, **kwargs)
            sizes.append(np.size(result) * isinstance(result, np.ndarray))
            look()
            return result

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    for owner, name in [(jax, "device_put"), (jax, "device_get"), (np, "asarray"), (np, "zeros")]:
        watch(owner, name)
    restored = load(save(tmp_path, x), target)
    look()
    assert max(sizes) == 34 * 7
    rs.unshard(restored)
    assert max(sizes) >= whole.size


def test_a_run_resumes_on_fewer_devices_as_if_never_stopped(ocp, tmp_path):
    optim = optax.adam(0.1)
    examples = [np.random.default_rng(n).normal(size=(2, 3)).astype(np.float32) for n in range(16)]
    loader = lambda devices: rs.Loader(examples, batch_size=4, shuffle=True, prefetch=0, mesh=mesh_of(devices))

    def fresh():
        model = eqx.nn.Sequential([eqx.nn.Linear(3, 5, key=jax.random.key(0)), eqx.nn.Lambda(jnp.tanh)])
        return model, optim.init(eqx.filter(model, eqx.is_array))

    def update(model, opt_state, batch):
        _, grads = rs.value_and_grad(lambda model, x: jax.vmap(model)(x).var())(model, batch)
        updates, opt_state = optim.update(grads, opt_state)
        return eqx.apply_updates(model, updates), opt_state

    step, state, batches = rs.jit(update, donate=True), rs.shard(fresh()), loader(8)
    with ocp.CheckpointManager(tmp_path) as manager:
        for number, batch in enumerate(batches):
            state = step(*state, batch)
            if number == 1:  # The next step donates the state while it is written.
                place = ocp.args.JsonSave(batches.state())
                manager.save(number, args=ocp.args.Composite(state=rs.orbax_args(state), loader=place))
        manager.wait_until_finished()
        target = rs.shard(eqx.filter_eval_shape(fresh), mesh=mesh_of(3))
        found = manager.restore(1, args=ocp.args.Composite(state=rs.orbax_args(target), loader=ocp.args.JsonRestore()))
    resumed, batches = found["state"], loader(3)
    batches.restore(found["loader"])
    for batch in batches:
        resumed = step(*resumed, batch)
    assert resumed[1][0].count == 4
    assert eqx.tree_equal(rs.unshard(resumed), rs.unshard(state), rtol=1e-4, atol=1e-6)


def test_plain_orbax_stores_the_true_shape_too(ocp, tmp_path):
    save(tmp_path, {"x": rows(X, 2)}, ocp.args.StandardSave)
    np.testing.assert_array_equal(load(tmp_path, {"x": rows(X * 0, 2)}, ocp.args.StandardRestore)["x"], X, strict=True)
    assert_same(load(tmp_path, {"x": rows(like((5, 3)), 3)}), {"x": rows(X, 3)})


def test_a_padded_checkpoint_is_never_taken_for_a_plain_one(ocp, padded):
    with pytest.raises(ValueError, match="do not match"):
        load(padded, {"x": rows(X, 2), "p": None}, ocp.args.StandardRestore)
    with pytest.raises(rs.RaggedError, match=r"\['x'\].*through rs.shard"):
        load(padded, {"x": X})


@pytest.mark.parametrize("devices", [1, 4])
def test_a_padded_checkpoint_loads_on_other_devices(padded, devices):
    assert_same(load(padded, {"x": rows(like((5, 3)), devices), "p": 0.5}), {"x": rows(X, devices), "p": 0.5})


def test_a_padded_checkpoint_of_keys_and_two_split_axes_loads(tmp_path):
    tree = {"keys": jax.random.split(jax.random.key(1), 5), "x": X}
    old = rs.shard(tree, {"keys": P(("a", "b")), "x": P("a", "b")}, mesh=jax.make_mesh((4, 2), ("a", "b")))
    assert_same(load(save_padded(tmp_path, old), rows(jax.eval_shape(lambda: tree), 3)), rows(tree, 3))


def test_a_padded_checkpoint_is_not_cut(padded, tmp_path):
    for shape in [(4, 3), (7, 3), (5, 2), (5,)]:
        with pytest.raises(rs.RaggedError, match=rf"\['x'\].* \({shape[0]},.*\(6, 3\), with padding"):
            load(padded, {"x": rows(like(shape), 3)})
    save_padded(tmp_path, {"x": rows(np.ones((6, 3)), 2)})
    with pytest.raises(rs.RaggedError, match=r"\['x'\].*\(5, 3\).*\(6, 3\).*not all zeros"):
        load(tmp_path, {"x": rows(like((5, 3)), 1)})


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"x": like((6, 3))}, r"\['x'\].*\(6, 3\).*\(5, 3\)"),
        ({"x": like((4, 3))}, r"\['x'\].*\(4, 3\).*\(5, 3\)"),
        ({"x": 1.0}, r"\['x'\].*\(\).*\(5, 3\)"),
        ({"x": like((5, 3), jnp.bfloat16)}, r"\['x'\].*bfloat16.*float32"),
        ({"x": like((5, 3), np.int32)}, r"\['x'\].*int32.*float32"),
        ({"x": "text"}, r"\['x'\].*string"),
        ({"x": X, "y": X}, r"\['y'\].*not in the checkpoint"),
        ({"x": X, "step": 0}, r"\['step'\].*not in the checkpoint"),
        ({"x": None}, "a leaf at x"),
        (None, "needs a target"),
    ],
)
def test_another_target_is_refused(saved, target, message):
    with pytest.raises(rs.RaggedError, match=message):
        load(saved, rows(target, 2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"x": rs.shard(like((5,)))}, r"\['x'\].*abstract"),
        (lambda: {"x": rs.shard(X[:0])}, r"\['x'\].*empty"),
        (lambda: {"a.b": rs.shard(X), "a": {"b": X}}, r"\['a.b'\].*\['a'\]\['b'\].*Rename"),
        (lambda: {"a.0": "one", "a": ["other"]}, r"\['a.0'\].*\['a'\]\[0\].*Rename"),
        (lambda: {"a/b": 1, "a//b/": 2}, "'a/b' in Orbax"),
        (lambda: {"x": rs.pack([X])}, r"\['x'\].*rs.unpack"),
        (lambda: {"x": rs.Loader([X], batch_size=1)}, r"\['x'\].*loader.state"),
        (lambda: rs.shard(X), "in a dict"),
    ],
)
def test_what_cannot_be_saved_is_refused(make, message, tmp_path):
    with pytest.raises(rs.RaggedError, match=message):
        save(tmp_path, make())


def test_without_orbax_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    monkeypatch.delitem(sys.modules, "raggedshard._interop.orbax.handler", raising=False)
    with pytest.raises(ModuleNotFoundError, match="extra `orbax`"):
        rs.orbax_args({})


def test_bytes_are_stored(tmp_path):
    tree = {"state": b"\x00\xff new", "empty": b"", "buffer": bytearray(b"new"), "x": X}
    target = {**tree, "state": b"old", "empty": b"old", "buffer": bytearray()}
    assert_same(load(save(tmp_path, tree), target), tree)


def test_an_array_of_another_library_is_refused(tmp_path):
    with pytest.raises(rs.RaggedError, match=r"\['seen'\].*would not be stored"):
        save(tmp_path, {"seen": require("pyarrow").array([7]), "x": X})


def test_an_integer_that_orbax_cannot_store_is_refused_at_once(tmp_path):
    with pytest.raises(rs.RaggedError, match=r"\['state'\]\['inc'\].*over 64 bits"):
        save(tmp_path, np.random.default_rng(0).bit_generator.state)


class Normaliser:
    def __init__(self, mean):
        self.mean = mean

    def __call__(self, x):
        return x - self.mean


HIDING = {
    "namespace": types.SimpleNamespace(ema={"w": X}),
    "deque": collections.deque([jnp.ones(2)]),
    "callable": Normaliser(X),
    "ref": jax.new_ref(X),
    "masked": np.ma.masked_less(X, 3),
}


@pytest.mark.parametrize("hidden", HIDING.values(), ids=HIDING)
def test_arrays_that_would_not_be_stored_are_refused(tmp_path, hidden):
    with pytest.raises(rs.RaggedError, match=r"\['hidden'\].*would"):
        save(tmp_path, {"x": X, "hidden": hidden})


def test_settings_and_functions_are_left_out(tmp_path):
    others = {"settings": types.SimpleNamespace(dtype=X.dtype, mesh=mesh_of(2)), "fn": functools.partial(jnp.add, X)}
    others |= {"relu": jax.nn.relu, "tanh": jnp.tanh, "add": jnp.add}
    got = load(save(tmp_path, {"x": X, **others}), {"x": 0 * X, **others})
    assert np.array_equal(got.pop("x"), X) and got == others


def test_an_nnx_list_of_layers_is_restored(tmp_path):
    nnx = require("flax.nnx")

    def model(seed):
        rngs = nnx.Rngs(seed)
        return rs.shard(nnx.Sequential(nnx.Linear(2, 5, rngs=rngs), nnx.relu, nnx.Linear(5, 5, rngs=rngs)))

    got = load(save(tmp_path, model(0)), model(1))
    assert type(got) is nnx.Sequential
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(one)) for one in (got, model(0))))
