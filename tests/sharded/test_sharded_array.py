"""A `ShardedArray` acts as its true array, whatever its padding holds."""

import functools
import operator
import re
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from raggedshard._hosts import processes
from raggedshard._sharded import array as sharded_array
from raggedshard._sharded.array import split_of
from tests.helpers import assert_same, compiles, loop, mesh_of, randoms

X, W, V = randoms((5, 3), (3, 2), (5,))


@functools.cache
def grid(shape, kind=AxisType.Auto):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, ("data", "model")[: len(shape)], axis_types=(kind,) * len(shape))


def poisoned(array, spec=P("data"), mesh=None):  # noqa: B008
    """Sharded, with padding that would show in any result that read it."""
    x = rs.shard(array, spec, mesh=mesh or mesh_of(4))
    poison = np.array(np.nan if x.dtype.kind == "f" else 101).astype(x.dtype)
    return rs.ShardedArray(jax.device_put(np.where(x.mask, x.data, poison), x.data.sharding), split_of(x))


def cuts():
    """Spies on the step that gives other code a plain array."""
    return mock.patch.object(sharded_array, "cut_all", wraps=sharded_array.cut_all)


def assert_stands_for(got, want):
    """`want` is NumPy's answer, which may have 64 bits."""
    want = np.asarray(want)
    assert_same(np.asarray(got), want.astype(jax.dtypes.canonicalize_dtype(want.dtype)))
    assert got.shape == want.shape


class Swapped:
    def __init__(self, op):
        self.op = op

    def __call__(self, a, b):
        return self.op(b, a)


class Draws:
    """Random operations. Each is a function, and the NumPy arrays to call it with, of which the first is sharded."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.mesh = grid(
            self.pick([(2,), (3,), (8,), (2, 2), (2, 3), (4, 2)]), self.pick(AxisType.Auto, AxisType.Explicit)
        )

    def pick(self, *options):
        options = options[0] if len(options) == 1 else options
        return options[self.rng.integers(len(options))]

    def array(self, shape=None, dtype=np.float32):
        shape = self.rng.integers(1, 12, self.pick(1, 2, 2, 3)) if shape is None else shape
        values = self.rng.uniform(1, 3, shape) * self.rng.choice([-1, 1], shape)
        return np.asarray(values > 0 if dtype is bool else values * (4 if dtype is np.int32 else 1)).astype(dtype)

    def shard(self, array):
        spec = [() for _ in array.shape]
        for name in self.rng.permutation(self.mesh.axis_names).tolist():
            if spec and self.rng.random() < 0.9:
                spec[self.rng.integers(array.ndim)] += (name,)
        return poisoned(array, P(*(entry or None for entry in spec)), self.mesh) if spec else array

    def operator(self):
        floats = [operator.add, operator.sub, operator.mul, operator.truediv, operator.lt, operator.ge]
        integers = [operator.floordiv, operator.mod, operator.and_, operator.or_, operator.xor, operator.eq]
        op, dtype = self.pick((self.pick(floats), np.float32), (self.pick(integers), np.int32))
        a = self.array(dtype=dtype)
        b = self.array([self.pick(n, n, 1) for n in a.shape[self.rng.integers(a.ndim + 1) :]], dtype)
        return self.pick(op, Swapped(op)), a, b

    def product(self):
        a = self.array()
        right = self.array([a.shape[-1], *self.pick([], [7])])
        left = self.array([*self.pick([], [7]), a.shape[-min(2, a.ndim)]])
        return self.pick(
            (operator.matmul, a, right), (Swapped(operator.matmul), a, left), (lambda a: a @ a.T, a.reshape(len(a), -1))
        )

    def reduction(self):
        name = self.pick("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all")
        a = self.array(dtype=bool if name in ("any", "all") else np.float32)
        a = abs(a) ** 0.05 if name == "prod" else a
        axis = self.pick(None, int(self.rng.integers(-a.ndim, a.ndim)), 0 if "arg" in name else tuple({0, a.ndim - 1}))
        return operator.methodcaller(name, axis=axis, keepdims=self.pick(False, True)), a

    def index(self):
        def part(n):
            start, stop = (self.pick(None, int(self.rng.integers(-n - 1, n + 2))) for _ in range(2))
            span = slice(start, stop, self.pick(None, None, 2, 3, -1, -2))
            return self.pick(int(self.rng.integers(-n, n)), span, span, self.rng.integers(-n, n, 9))

        a = self.array()
        count = self.rng.integers(a.ndim) + 1
        index = self.pick([*map(part, a.shape[:count])], [..., *map(part, a.shape[-count:])])
        index.insert(self.rng.integers(len(index) + 1), None) if self.pick(False, False, True) else None
        return operator.itemgetter(tuple(index)), a

    def selection(self):
        a = self.array()
        positions = self.rng.integers(-len(a), len(a), self.pick([13], [3, 5]), np.int32)
        return operator.getitem, a, self.pick(positions, self.array(a.shape[: self.rng.integers(a.ndim) + 1], bool))

    def rearrangement(self):
        a = self.array()
        shape = self.pick((-1,), a.shape[::-1], (-1, a.shape[0]), (1, a.shape[-1], -1))
        reshape = operator.methodcaller("reshape", shape, order=self.pick("C", "C", "F"))
        return self.pick(reshape, reshape, lambda a: a.T, lambda a: abs(-a).astype(np.int8) ** 2), a


KINDS = ["operator", "product", "reduction", "index", "selection", "rearrangement"]


def check_a_random_operation(kind, seed):
    draws = Draws([seed, KINDS.index(kind)])
    fn, first, *others = getattr(draws, kind)()
    want = fn(first, *others)
    forms = [draws.shard, draws.shard, np.asarray, jnp.asarray, lambda a: a if a.ndim else a.item()]
    operands = [draws.shard(first), *(draws.pick(forms)(other) for other in others)]
    with jax.set_mesh(draws.pick(None, draws.mesh)):
        got = fn(*operands)
    assert_stands_for(got, want)
    if isinstance(fn, Swapped) and isinstance(operands[-1], np.ndarray):  # It is NumPy's own operator.
        assert isinstance(got, (np.ndarray, np.generic))
        return
    assert isinstance(got, jax.Array) and isinstance(got, rs.ShardedArray) == bool(np.ndim(want))
    if np.ndim(want):
        assert (len(got), got.ndim, got.size) == (len(want), want.ndim, want.size)
        assert not np.asarray(got.data)[~np.asarray(got.mask)].any()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", KINDS)
def test_random_operations_equal_numpy(kind, seed):
    check_a_random_operation(kind, seed)


KIND = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def test_the_other_operators():
    a = np.arange(1, 6, dtype=np.int32)

    def fn(x):
        return [+x, ~x, x << 1, 64 >> x, 2**x, x**0.5, x**3, *divmod(x, 2), *divmod(7, x), x != 2, x <= 2, x > 2]

    for got, want in zip(fn(poisoned(a)), fn(a), strict=True):
        assert_stands_for(got, want)


def test_a_jax_array_on_the_left_gives_way_and_numpy_gives_its_own():
    x = poisoned(X)
    assert type(X + x) is np.ndarray and np.array_equal(X + x, 2 * X)
    for got, want in [
        (jnp.asarray(V) @ x, V @ X),
        (x.max() - x, X.max() - X),
        (float(X[0, 0]) < x, X[0, 0] < X),
    ]:
        assert isinstance(got, rs.ShardedArray)
        assert_stands_for(got, want)


def test_other_numbers_and_positions_compile_nothing():
    def work(x, n):
        return [(x - x.mean()) @ (n * W), x * (n + 0.5), x[n], x[[n, 0], 1:], x.sum(axis=0).reshape(-1, 1).T]

    work(poisoned(X), 1)
    x = poisoned(2 * X)
    with compiles() as seen:
        results, rows = work(x, 4), list(x)
    assert not seen
    for got, want in zip(results + rows, work(2 * X, 4) + list(2 * X), strict=True):
        assert_stands_for(got, want)


LARGE = {
    "elementwise and product": lambda x: (x.mean() - x) @ np.ones((6, 4), np.float32),
    "product from the left": lambda x: x * (jnp.ones(1001) @ x),
    "slice": lambda x: x[100::2],
    "row": lambda x: x.reshape(13, -1)[7],
    "look-up": lambda x: x[np.arange(1001)[::-1]],
    "reshape": lambda x: x.reshape(7, 143, 6),
    "transposed and flat": lambda x: x.T.reshape(-1),
    "argmax": lambda x: x * x.argmax(),
}


@pytest.mark.parametrize("fn", LARGE.values(), ids=LARGE)
def test_large_arrays_are_not_gathered(fn):
    a = np.random.default_rng(0).permutation(6006).reshape(1001, 6).astype(np.float32) / 1024
    x = poisoned(a, mesh=mesh_of(8))
    compiled = sharded_array._compiled
    with mock.patch.object(sharded_array, "_compiled", wraps=compiled) as operations, cuts() as cut:
        got = fn(x)
    text = "".join(compiled.lower(*call.args).compile().as_text() for call in operations.call_args_list)
    assert text and not cut.called
    assert_stands_for(got, fn(a))
    assert got.data.addressable_shards[0].data.size < got.size / 6
    assert not re.search(r"f32\[(100\d,6|6,100\d|60\d\d)\]", text)


def test_an_operation_reads_nothing_back():
    x = poisoned(X)
    with mock.patch.object(processes, "to_host", side_effect=np.asarray) as to_host:
        (x + X)[1:].reshape(-1).astype(int).T.sum(keepdims=True).block_until_ready()
    assert not to_host.called


@KIND
def test_jax_numpy_gives_plain_arrays(kind):
    x = poisoned(X, P("data", "model"), grid((2, 2), kind))

    def fn(x):
        return [jnp.asarray(x), jnp.mean(x, 0), jnp.reshape(x, -1), jnp.dot(x.T, x), jnp.stack([x, x]), jnp.sort(x, 0)]

    assert_same(fn(x), fn(X))


def test_a_plain_array_stays_split_where_it_can():
    assert jnp.asarray(poisoned(np.ones((5, 8)))).addressable_shards[0].data.shape == (5, 2)


def test_numpy_functions_give_numpy_arrays_and_the_hash_is_the_identity():
    x = poisoned(X)
    fn = lambda x: [np.mean(x, 0), np.sum(x, dtype=np.float64), np.reshape(x, -1), np.tanh(x), np.argmax(x)]
    assert [type(one) for one in fn(x)] == [type(one) for one in fn(X)]
    assert_same(fn(x), fn(X), 0)
    assert {x: 1}[x] and poisoned(X) not in {x} and x not in (None, "x")


def test_indices_on_the_devices_never_reach_the_padding():
    assert_stands_for(poisoned(X)[jnp.array([5, 7, 100, -1])], X[[4] * 4])


@KIND
@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("part", [np.s_[1::3], np.s_[-1::3], np.s_[2:3:5], np.s_[1::-5]], ids=str)
def test_a_slice_of_one_element_may_have_a_step(size, part, kind):
    x, want = poisoned(V[:size], mesh=grid((4,), kind)), V[:size][part]
    assert_stands_for(x[part], want)
    assert_stands_for(rs.jit(lambda x: x[part])(x), want)


@pytest.mark.parametrize("size", [5, 8])
def test_an_extreme_keeps_a_nan_from_any_device(size):
    def extremes(x):
        one_segment = np.zeros(size, int)
        return x.max(), x.min(), jnp.ptp(x), jax.ops.segment_max(x, one_segment, 2), jnp.ones(1).at[one_segment].min(x)

    for position in (0, 2, size - 1, slice(0)):
        a = np.arange(1, size + 1, dtype=np.float32)
        a[position] = np.nan
        x = rs.shard(a, mesh=mesh_of(4))
        assert_same([x.max(), x.min(), x.argmax(), x.argmin()], [a.max(), a.min(), *np.int32([a.argmax(), a.argmin()])])
        assert_same(rs.jit(extremes)(x), jax.jit(extremes)(a), 0)


def test_extremes_and_look_ups_run_with_jit_disabled():
    a = np.arange(15, dtype=np.float32).reshape(5, 3)
    x = rs.shard(a, jax.sharding.PartitionSpec("data"), mesh=mesh_of(4))
    order = np.arange(5)[::-1]
    with jax.disable_jit():
        found = [x.max(), rs.jit(jnp.min)(x), np.asarray(x[order])]
    assert_same(found, [a.max(), a.min(), a[order]])


def test_the_debugging_modes_see_values():
    x = poisoned(V[:3])
    with jax.disable_jit():
        assert rs.jit(lambda x: float(x.sum()))(x) == pytest.approx(V[:3].sum())
        assert_stands_for(x[1::3], V[1:2])

    def culprit(x):
        return jnp.log(x - 100)

    with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        rs.jit(culprit)(rs.shard(V))
    assert "culprit" in [entry.name for entry in caught.traceback]


NESTINGS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x[0] < 100, f, lambda x: 2 * f(x), x),
    "scan": lambda f: lambda x: lax.scan(lambda x, _: (2 * x, f(x)), x, length=2)[1],
    "grad": lambda f: jax.grad(lambda x: jnp.sum(f(x) ** 2)),
    "custom_jvp": lambda f: (g := jax.custom_jvp(f), g.defjvps(lambda t, *_: f(t)))[0],
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_such_a_slice_may_be_nested(nesting):
    fn = NESTINGS[nesting](lambda x: x[1::3])
    assert_stands_for(rs.jit(fn)(poisoned(V[:3])), fn(jnp.asarray(V[:3])))


def test_keys_and_single_truths():
    keys = jax.random.split(jax.random.key(0), 5)
    assert_same(rs.unshard([rs.shard(keys)[3], rs.shard(keys)[[4, 0, 1]]]), [keys[3], keys[np.array([4, 0, 1])]])
    assert poisoned(np.ones(1, bool)) and not poisoned(np.zeros(1, bool))


def test_printing_shows_what_each_device_holds():
    x = poisoned(X)
    held = ["device 0: [0:2, :]", "device 1: [2:4, :]", "device 2: [4:5, :]", "device 3: nothing"]
    assert [line.strip() for line in str(x).splitlines()[1:]] == held
    assert repr(x).startswith("ShardedArray(float32[5, 3], ") and "; ".join(held) in repr(x)
    assert "devices 1, 3: [3:5, :]" in str(poisoned(X, P("model"), grid((2, 2))))


@KIND
def test_what_shard_gives_inside_jit_comes_back_sharded(kind):
    def fn(a):
        x, scale = rs.shard((a[1:], a[0, 0]))
        return jnp.sum(x), rs.shard((x - x.mean()) @ W * scale), jnp.tanh(x), scale

    want = X[1:].sum(), (X[1:] - X[1:].mean()) @ W * X[0, 0], np.tanh(X[1:]), X[0, 0]
    for argument in (X, poisoned(X, mesh=grid((3,), kind))):
        got = rs.jit(fn)(argument)
        assert [isinstance(one, rs.ShardedArray) for one in got] == [False, True, False, False]
        assert_same(rs.unshard(got), want)


def test_a_mapped_function_may_close_over_one():
    x, items = poisoned(X), randoms((2, 5), (4, 5))
    fn = lambda x: lambda item: item @ (2 * x)[:, 1:] + jnp.sum(x)
    assert_same(rs.map(fn(x), buckets=1, fallback="error")(items), loop(fn(X), items))


BAD = [
    (rs.RaggedError, "is abstract", lambda x: rs.shard(jax.eval_shape(lambda: x)).sum()),
    (rs.RaggedError, "is abstract", lambda x: rs.jit(jnp.sum)(rs.shard(jax.eval_shape(lambda: x)))),
    (rs.RaggedError, "the same mesh=", lambda x: x + rs.shard(X)),
    (rs.RaggedError, r"Use \.any\(\)", bool),
    (rs.RaggedError, "holds 4294967296", lambda x: x + np.array([2**32])),
    (rs.RaggedError, "masked array", lambda x: x + np.ma.masked_less(X, 0)),
    (IndexError, "Index 5 is out of bounds for axis 0 with size 5", lambda x: x[5]),
    (IndexError, "Index -4 is out of bounds for axis 1", lambda x: x[..., [0, -4]]),
    (IndexError, r"mask of shape \(8,\)", lambda x: x[np.ones(8, bool)]),
    (IndexError, "Too many", lambda x: x[0, 0, 0]),
    (IndexError, "must be an integer", lambda x: x[1.0]),
    (ValueError, "size 15 into shape", lambda x: x.reshape(24)),
    ((TypeError, ValueError), r"\(5, 3\), \(8, 3\)", lambda x: x + x.data),
    (TypeError, "np.asarray", lambda x: x == [1, 2, 3]),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call(poisoned(X))


def test_numpy_gets_an_array_with_no_gaps():
    (a,) = randoms((13, 21))
    got = jax.device_get(poisoned(a, P(None, "data"), mesh_of(8)))
    assert got.flags.c_contiguous and np.array_equal(got, a)


def by_chunks(a):
    return sum((jax.lax.dynamic_slice_in_dim(a, start, 4) ** 2).sum() for start in range(0, 10, 4))


@pytest.mark.parametrize("fn", [lambda a: jax.lax.dynamic_update_slice(a, -a[:3], (9,)), jax.grad(by_chunks)])
def test_a_constant_start_is_clamped_on_a_split_axis(fn):
    a = np.arange(1, 11, dtype=np.float32)
    wanted = jax.jit(fn)(a)
    np.testing.assert_allclose(rs.jit(fn)(poisoned(a, P("data"), mesh_of(3))), wanted)
    np.testing.assert_allclose(rs.jit(lambda a: fn(rs.shard(a, P("data"), mesh=mesh_of(3))))(a), wanted)


def test_a_plain_result_that_lies_split_keeps_its_nan_in_the_next_call():
    a = np.arange(24, dtype=np.float32).reshape(6, 4)
    a[0, 0] = a[5, 1] = np.nan
    plain = rs.jit(lambda x: 2 * x[:, :3])(poisoned(a, P("data"), mesh_of(3)))
    assert not plain.is_fully_replicated
    np.testing.assert_array_equal(rs.jit(lambda x: x.max(0))(plain), 2 * a[:, :3].max(0))


def test_a_look_up_inside_a_partly_manual_shard_map():
    mesh = grid((2, 2), jax.sharding.AxisType.Auto)
    picked = jax.shard_map(
        lambda x, i: x[i][None], mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"}
    )
    a = np.arange(8, dtype=np.float32).reshape(4, 2)
    np.testing.assert_array_equal(rs.jit(picked)(a, jnp.int32(1)), a[1::2])


def test_a_guard_needs_no_mesh_for_a_split_array_that_is_not_read():
    split = jax.device_put(np.ones(6, np.float32), jax.NamedSharding(mesh_of(3), P("data")))
    guarded = rs.jit(lambda w, loss: (eqx.error_if(loss, loss < 0, "negative"), w.sum()))
    only_guard = rs.jit(lambda w, loss: eqx.error_if(loss, loss < 0, "negative"))
    assert only_guard(split, jnp.ones(())) == jax.jit(lambda *args: guarded(*args)[0])(split, jnp.ones(())) == 1
