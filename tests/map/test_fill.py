"""`fill`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Struct
from jax.nn import initializers
from jax.sharding import AxisType

import raggedshard as rs
from raggedshard._run.program.executable import Executable, ResultBatches
from tests.helpers import assert_same, compiles, mesh_of, padded_items

KEY = jax.random.key(3)
FEW = [Struct(shape, np.float32) for shape in [(3, 4), (5, 2), (3, 4)]]


def in_a_loop(init, structs):
    jitted = jax.jit(
        lambda index, shape, dtype: init(jax.random.fold_in(KEY, index), shape, dtype), static_argnums=(1, 2)
    )
    return [jitted(index, struct.shape, struct.dtype) for index, struct in enumerate(structs)]


def counting(key, shape, dtype):
    """Depends on the key and on the true shape, and compiles far faster than random bits."""
    return (jnp.arange(np.prod(shape, dtype=object)).reshape(shape) + jax.random.key_data(key)[0] % 5).astype(dtype)


def over_even_share(layout, structs):
    held = sum(length * np.dtype(name).itemsize for name, length in layout.slabs)
    return held * layout.devices / sum(struct.size * struct.dtype.itemsize for struct in structs)


def test_500_leaves_have_the_same_bits_on_1_and_8_devices():
    rng = np.random.default_rng(0)
    structs = [Struct((int(rows), int(columns)), np.float32) for rows, columns in rng.integers(29, 36, (500, 2))]
    with compiles() as seen:
        one, eight = (rs.fill(jax.random.normal, structs, key=KEY, mesh=mesh_of(n), buckets=3) for n in (1, 8))
    assert len(seen) == 2 and padded_items(eight.plan, [np.empty(struct.shape) for struct in structs]) > 300
    leaves = rs.unpack(eight, out="numpy")
    assert [x.tobytes() for x in leaves] == [x.tobytes() for x in rs.unpack(one, out="numpy")]
    # A draw is the start of any longer one from its key, which spares the loop a compile per shape.
    draws = in_a_loop(jax.random.normal, [Struct((35 * 35,), np.float32)] * 500)
    for leaf, draw, struct in zip(leaves, draws, structs, strict=True):
        np.testing.assert_allclose(leaf, np.asarray(draw)[: struct.size].reshape(struct.shape), rtol=0, atol=1e-6)
    held = [shard.data.nbytes for shard in eight.slabs["float32"].addressable_shards]
    assert len(held) == 8 and max(held) <= 1.2 * sum(x.nbytes for x in leaves) / 8


def test_buckets_are_added_until_no_device_holds_over_1_2_times_its_share(monkeypatch):
    monkeypatch.setattr(Executable, "compile", lambda *_: None)  # The layout is enough.
    monkeypatch.setattr(Executable, "launch", lambda self, _, batch: ResultBatches(None, self.layout, [batch]))
    rng = np.random.default_rng(0)
    structs = [
        Struct(rng.integers(1, 20, rng.integers(3)).tolist(), rng.choice(["float32", "int16"])) for _ in range(500)
    ]
    roomy, capped = (rs.fill(counting, structs, key=KEY, **options)._frame.layout for options in ({}, {"buckets": 6}))
    assert over_even_share(roomy, structs) <= 1.2 < over_even_share(capped, structs)
    assert len(capped.cells) <= 6 and len(roomy.cells) < len(set(structs)) / 2


@pytest.mark.parametrize(
    "init", [initializers.glorot_normal(), initializers.variance_scaling(2, "fan_geo_avg", "uniform")]
)
def test_ordinary_initialisers_run_padded(init):
    structs = [Struct(shape, np.float32) for shape in [(2, 3, 4), (3, 5, 2)]]
    batch = rs.fill(init, structs, key=KEY, buckets=1, mesh=mesh_of(2))
    assert batch.plan.padded_shapes == [(3, 5, 4)] * 2
    assert_same(rs.unpack(batch), in_a_loop(init, structs), 1e-6)


def test_what_cannot_be_masked_runs_at_exact_shapes():
    def init(key, shape, dtype):
        return counting(key, shape, dtype) * float(shape[0])

    with pytest.warns(rs.FallbackWarning, match=r"leaf 0 \(tree\[0\]\) and 2 more"):
        batch = rs.fill(init, FEW, key=KEY, buckets=1, mesh=mesh_of(2))
    assert batch.plan.padded_shapes == [struct.shape for struct in FEW]
    assert_same(rs.unpack(batch), in_a_loop(init, FEW), 1e-6)


def test_a_factorised_leaf_has_the_bits_of_its_own_shape():
    def init(key, shape, dtype):
        return jnp.linalg.qr(jax.random.normal(key, shape, dtype))[0]

    structs = [Struct((n, 3), np.float32) for n in (5, 4)]
    with pytest.warns(rs.FallbackWarning, match="rounds differently"):
        batch = rs.fill(init, structs, key=KEY, buckets=1, mesh=mesh_of(2))
    assert batch.plan.padded_shapes == [(5, 3), (4, 3)]
    assert_same(rs.unpack(batch), in_a_loop(init, structs), 1e-6)


def test_mixed_dtypes_and_other_leaves():
    structs = [Struct((2, 3), jnp.bfloat16), Struct((), np.int32), Struct((0, 2), np.float32), Struct((5,), bool)]
    kept = np.arange(3)
    batch = rs.fill(counting, {"a": "relu", "b": kept, "c": None, "d": structs}, key=KEY, mesh=mesh_of(3))
    want = {"a": "relu", "b": kept, "c": None, "d": in_a_loop(counting, structs)}
    assert_same(rs.unpack(batch), want, 0)
    assert rs.unpack(batch)["b"] is kept
    assert_same(jax.jit(lambda batch: rs.unpack(batch)["d"])(batch), want["d"], 0)
    assert rs.unpack(rs.fill(counting, {"a": "relu"}, key=KEY, mesh=mesh_of(2))) == {"a": "relu"}


def test_on_an_explicit_mesh_with_a_model_axis_eagerly_and_under_jit():
    mesh = jax.make_mesh((2, 2), ("model", "data"), (AxisType.Explicit,) * 2, devices=jax.devices()[:4])
    want, other = in_a_loop(counting, FEW), jax.random.key(4)
    with jax.set_mesh(mesh):
        fill = partial(rs.fill, counting, FEW, mesh=mesh, data_axis="data")
        first = rs.unpack(fill(key=other), out="numpy")
        with compiles() as seen:
            batch = fill(key=KEY)
        assert not seen and not np.array_equal(first[0], want[0])
        assert_same(rs.unpack(batch), want, 0)
        assert_same(rs.unpack(jax.jit(fill)(key=KEY)), want, 0)
        assert_same(rs.unpack(rs.tree_map(jnp.negative, batch)), [-np.asarray(x) for x in want], 0)


def test_gradients_reach_what_init_closes_over():
    def total(scale):
        batch = rs.fill(lambda *args: scale * counting(*args), FEW, key=KEY, mesh=mesh_of(2))
        return sum(x.sum() for x in rs.unpack(batch))

    assert jax.jit(jax.grad(total))(2.0) == sum(np.sum(np.asarray(x)) for x in in_a_loop(counting, FEW))


BAD = {
    "init must be a function": lambda: rs.fill(0, FEW, key=KEY),
    "key must be a single random key": lambda: rs.fill(counting, FEW, key=0),
    "never a Padded": lambda: rs.fill(counting, FEW, key=KEY, padding="manual"),
    "must return one array": lambda: rs.fill(lambda *_: "x", FEW, key=KEY),
    r"(?s)float32\[3, 4\] where float32\[5, 2\].*leaf 1 \(tree\[1\]\)": lambda: rs.fill(
        lambda *_: jnp.ones((3, 4)), FEW, key=KEY
    ),
    r"(?s)where int32.*tree\['n'\]": lambda: rs.fill(lambda *_: jnp.ones(2), {"n": Struct((2,), np.int32)}, key=KEY),
    r"tree\['x'\]\) is a traced array": lambda: jax.jit(lambda x: rs.fill(counting, {"x": x}, key=KEY))(1.0),
    "outside the mapping": lambda: rs.map(lambda _: rs.fill(counting, FEW, key=KEY))([1.0]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(rs.RaggedError, match=message):
        BAD[message]()
