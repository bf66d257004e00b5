"""A `ShardedArray` acts as its true array, whatever its padding holds."""

import functools
import operator
import re
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from raggedshard import parallel
from raggedshard._hosts import processes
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
    return jax.tree.map(lambda data: jax.device_put(np.where(x.mask, data, poison), data.sharding), x)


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
    assert isinstance(got, rs.ShardedArray if np.ndim(want) else jax.Array)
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

    for got, want in zip(jax.jit(fn)(poisoned(a)), fn(a), strict=True):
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
    "jax.numpy": lambda x: x * jnp.sum(x),
}


@pytest.mark.parametrize("fn", LARGE.values(), ids=LARGE)
def test_large_arrays_are_not_gathered(fn):
    a = np.random.default_rng(0).permutation(6006).reshape(1001, 6).astype(np.float32) / 1024
    x = poisoned(a, mesh=mesh_of(8))
    compiled = jax.jit(fn).lower(x).compile()
    got = compiled(x)
    assert_stands_for(got, fn(a))
    assert got.data.addressable_shards[0].data.size < got.size / 6
    assert not re.search(r"f32\[(100\d,6|6,100\d|60\d\d)\]", compiled.as_text())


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


def test_numpy_functions_hashing_and_filters_are_as_for_any_object():
    x = poisoned(X)
    fn = lambda x: [np.mean(x, 0), np.sum(x, dtype=np.float64), np.reshape(x, -1), np.tanh(x), np.argmax(x)]
    assert [type(one) for one in fn(x)] == [type(one) for one in fn(X)]
    assert_same(fn(x), fn(X), 0)
    assert {x: 1}[x] and poisoned(X) not in {x} and x not in (None, "x") and not eqx.is_array(x)
    assert eqx.filter(x, eqx.is_inexact_array).data is x.data is jax.tree.leaves(x)[0]


def test_indices_on_the_devices_never_reach_the_padding():
    assert_stands_for(poisoned(X)[jnp.array([5, 7, 100, -1])], X[[4] * 4])
    assert_stands_for(jax.jit(lambda x, i: x[i])(poisoned(X), 6), X[4])


@KIND
@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("part", [np.s_[1::3], np.s_[-1::3], np.s_[2:3:5], np.s_[1::-5]], ids=str)
def test_a_slice_of_one_element_may_have_a_step(size, part, kind):
    x, want = poisoned(V[:size], mesh=grid((4,), kind)), V[:size][part]
    assert_stands_for(x[part], want)
    assert_stands_for(rs.jit(lambda x: x[part])(x), want)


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
    assert "does not fit shape (5, 3)" in repr(jax.tree.map(jnp.ravel, x))


@KIND
def test_shard_inside_jit_computes(kind):
    def fn(a):
        x, scale = rs.shard((a[1:], a[0, 0]))
        return jnp.sum(x), (x - x.mean()) @ W * scale, jnp.tanh(x)

    want = X[1:].sum(), (X[1:] - X[1:].mean()) @ W * X[0, 0], np.tanh(X[1:])
    for argument in (X, poisoned(X, mesh=grid((3,), kind))):
        got = rs.jit(fn)(argument)
        assert isinstance(got[1], rs.ShardedArray)
        assert_same(rs.unshard(got), want)


def test_a_mapped_function_may_close_over_one():
    x, items = poisoned(X), randoms((2, 5), (4, 5))
    fn = lambda x: lambda item: item @ (2 * x)[:, 1:] + jnp.sum(x)
    assert_same(rs.map(fn(x), buckets=1, fallback="error")(items), loop(fn(X), items))


def shorter(v):
    return v[:3] * (v * v).mean()


def alike(v):
    return v * (v * v).mean()


TRANSFORMED = {
    "grad": jax.grad(lambda v: shorter(v).sum()),
    "jacrev": jax.jacrev(rs.jit(shorter)),
    "jacfwd": jax.jacfwd(rs.jit(shorter)),
    "jacrev, sharded on both sides": jax.jacrev(rs.jit(alike)),
    "jacfwd of operators": jax.jacfwd(shorter),
    "jacfwd by a plain array": lambda v: jax.jacfwd(lambda w: v * w.prod())(V[:2]),
    "hessian": jax.hessian(rs.jit(shorter)),
    "vmap": lambda v: jax.vmap(rs.jit(jnp.multiply), (None, 0))(v, V[:2]),
    "vmap, stacked in the middle": lambda v: jax.vmap(lambda a: v[:, None] * W[0] * a, out_axes=1)(V[:3]),
    "vmap over a whole axis": lambda v: jax.vmap(lambda column: column.mean(), 1)(v[:, None] * W[0]),
    "scan": lambda v: lax.scan(lambda v, _: (v - v.mean() + 1, v), v, length=3)[1],
    "lax.map, twice": lambda v: lax.map(lambda row: row / row.max(), lax.map(lambda a: v * a, V[:2])),
    "tree.map": lambda v: jax.tree.map(lambda *rows: jnp.stack(rows, -1), v, v + 1),
}


@pytest.mark.parametrize("fn", TRANSFORMED.values(), ids=TRANSFORMED)
def test_transformations_give_the_true_array(fn):
    v, want = poisoned(V), np.asarray(fn(V))
    got = jax.jit(fn)(v)
    assert jax.eval_shape(fn, v).shape == want.shape
    assert_stands_for(got, want)
    assert_same(rs.unshard(got), want)


@KIND
def test_a_jacobian_computes_and_passes_through_helpers(kind):
    want = np.asarray(jax.jit(jax.jacrev(alike))(V))
    with jax.set_mesh(grid((4,), kind)):
        v = poisoned(V, mesh=grid((4,), kind))
        got = jax.jacrev(rs.jit(alike))(v)
        assert_stands_for(got.T[1:] @ v, want.T[1:] @ V)
        assert_stands_for(rs.jit(lambda x: x - x.mean())(got), want - want.mean())
        assert_stands_for(jax.vmap(rs.jit(jnp.multiply), (None, 0))(v, V[:2]), V * V[:2, None])
    assert_stands_for(rs.shard(got, mesh=mesh_of(3)), want)
    assert_stands_for(parallel.host_sum(got), want)
    assert got.mask.shape == got.data.shape and got.mask.sum() == 25


def test_an_elementwise_optimiser_works_on_stacked_parameters():
    optim, loss = optax.adam(0.1), lambda w, x: ((w * x).mean(1) ** 2).sum()
    ours = jax.vmap(lambda a: poisoned(V) * a)(V[:2])
    plain, results = rs.unshard(ours), []
    for w in (ours, plain):
        _, grads = rs.value_and_grad(loss)(w, [V])
        results.append(jax.jit(lambda w, g: optax.apply_updates(w, optim.update(g, optim.init(w))[0]))(w, grads))
    assert_stands_for(*results)


BAD = [
    (rs.RaggedError, r"padded to \(8, 3\).*shape \(3,\).*rs.jit\(jax.vmap", lambda x: jax.vmap(jnp.sum)(x)),
    (rs.RaggedError, "cannot be told from padding", lambda x: lax.map(lambda row: row + 1, x)),
    (rs.RaggedError, "cannot be told from padding", lambda x: jax.tree.map(jnp.transpose, x).shape),
    (rs.RaggedError, "cannot be told from padding", lambda x: np.asarray(jax.tree.map(lambda d: d.mean(0), x))),
    (rs.RaggedError, r"\(5, 8, 3\) or \(8, 5, 3\)", lambda x: jax.vmap(lambda _: x)(np.ones(8)).shape),
    (rs.RaggedError, "its data is None", lambda x: eqx.filter(x, False) + 1),
    (rs.RaggedError, "is abstract", lambda x: jax.eval_shape(lambda x: x, x).sum()),
    (rs.RaggedError, "the same mesh=", lambda x: x + rs.shard(X)),
    (rs.RaggedError, r"Use \.any\(\)", bool),
    (rs.RaggedError, "holds 4294967296", lambda x: x + np.array([2**32])),
    (rs.RaggedError, "masked array", lambda x: x + np.ma.masked_less(X, 0)),
    (IndexError, "Index 5 is out of bounds for axis 0 with size 5", lambda x: x[5]),
    (IndexError, "Index -4 is out of bounds for axis 1", lambda x: x[..., [0, -4]]),
    (IndexError, r"mask of shape \(8,\)", lambda x: x[np.ones(8, bool)]),
    (IndexError, "traced mask", jax.jit(lambda x: x[x > 0])),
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
