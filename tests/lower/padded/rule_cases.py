"""The one table of cases for the masking rules. Each case is a function of one `(n, m)` float matrix.

`stop_gradient` marks the operations that JAX cannot differentiate, or not over symbolic sizes.
"""

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import compute_on, xla_metadata
from jax.scipy import special

KEY = jax.random.key(7)
RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((32, 3)).astype(np.float32)


def weights(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype(np.float32)


def each(names, *args, module=lax):
    """Those of the functions that this JAX has."""
    return [getattr(module, name)(*args) for name in names.split() if hasattr(module, name)]


def on_one_device(kind):
    return jax.NamedSharding(jax.make_mesh((1,), ("data",), axis_types=(kind,)), jax.P())


def fraction(x):
    return jax.nn.sigmoid(x) * 0.8 + 0.1


def ints(x, below=7):
    return (jnp.abs(x) * 100).astype(jnp.int32) % below


def definite(x):
    return x @ x.T / 8 + jnp.eye(x.shape[0])


def image(x):
    return jnp.stack([x, x * x])[None]


def conv(x, kernel, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(image(x), weights(*kernel), strides, padding, **options)


def kernel_gradient(x, kernel, *args, **options):
    """A convolution whose kernel is ragged too."""
    x = lax.stop_gradient(x)
    return jax.grad(lambda w: jnp.sin(lax.conv_general_dilated(image(x), w, *args, **options)).sum())(weights(*kernel))


def pool(x, init, op, window=(3, 2), strides=(2, 2), padding="SAME", **options):
    return lax.reduce_window(x, init, op, window, strides, padding, **options)


def largest_pair(a, b):
    return jax.tree.map(lambda p, q: jnp.where(a[0] >= b[0], p, q), a, b)


def recurrence(x, reverse):
    return lax.scan(lambda c, row: (jnp.tanh(c / 2 + row + 1), c.mean()), x[0], x, reverse=reverse)


def halvings(value):
    """Never ends on NaN or zero."""
    return lax.while_loop(lambda c: ~(c[0] > 8), lambda c: (c[0] * 2, c[1] + 1), (value, 0))[1]


@jax.custom_vjp
def reversed_gradient(x):
    return x * x


reversed_gradient.defvjp(lambda x: (x * x, x), lambda x, g: (g[::-1] * x.mean(),))


@jax.custom_jvp
def centred_tangent(x):
    return jnp.sin(x)


centred_tangent.defjvp(lambda x, t: (jnp.sin(x[0]), t[0] - t[0].mean()))


def matrices(x):
    """A ragged batch of well-conditioned 3x3 matrices."""
    rows = x[:, :3, None] * x[:, None, 1:4] / 10
    return rows + rows.mT + jnp.diag(jnp.array([2.0, 5.0, 9.0]))


def with_specials(x):
    bad = jnp.array([jnp.nan, -jnp.nan, jnp.inf, -jnp.inf, -0.0, 0.0], x.dtype)
    return jnp.where(ints(x, 3) > 0, bad[ints(x * 3, 6)], x)


def without_finite_entries(x):
    """Softmaxes that are NaN or empty in places, where a shortcut past a mask would show."""
    weights = jax.nn.softmax(x.at[0].set(-jnp.inf).at[1, 0].set(jnp.inf).at[2, 0].set(jnp.nan))
    return [weights @ x.T, weights.sum(1), jnp.pad(weights, 1), jax.nn.softmax(x[5:], 0).sum(0)]


def across_dtypes(x):
    results = []
    for dtype in (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.int8, jnp.uint8, jnp.uint32, bool):
        y = (ints(x) + 1).astype(dtype) if dtype is not bool else x > 0
        results += [y.max(0), y.min(1), y.argmax(0), y.argmin(1), y[::-1].ravel()]
    return results


def complex_numbers(x):
    z = lax.complex(x, x[::-1])
    return [
        z.mean(0),
        lax.stop_gradient(z / 2).prod(1),
        z @ z.conj().T,
        jnp.cumsum(z, 0),
        jnp.sort(z, 0),
        z.real * z.imag,
        abs(z),
    ]


def on_host(fn):
    decorator = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return decorator(fn, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


def offloaded(x):
    return jax.device_put(jax.device_put(x, jax.memory.Space.Host), jax.memory.Space.Device)


def grouped_products(x):
    """The groups end before the last row of one item, and after that of another."""
    sizes = jnp.array([2, 0, 5])
    over_rows = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    return [
        lax.ragged_dot(x, jnp.stack([x.T, x.T * 2, -x.T]), sizes),
        lax.ragged_dot_general(lax.stop_gradient(x), lax.stop_gradient(x), sizes, over_rows),
    ]


CASES = {
    "unary": lambda x: (
        each(
            "abs acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil cos cosh cospi "
            "digamma "
            "erf erf_inv erfc exp exp2 exp2m1 expm1 floor is_finite lgamma log log1p log2 log2p1 logistic neg "
            "one_minus_square round rsqrt sign sin sinh sinpi sqrt square stop_gradient tan tanh optimization_barrier",
            fraction(x),
        )
        + each("tanpi", fraction(x) / 4)
    ),
    "binary": lambda x: [
        *each("add sub mul div rem pow atan2 atan2pi eq ne lt le gt ge", fraction(x), fraction(x[::-1] + 1)),
        *each("max min", x, x[::-1] * 2),
        *each("fma fmuladd", x, x, x),
        lax.acosh(2 + x * x),
        lax.clamp(-0.5, x, 0.5) ** 3,
        jnp.where(x > 0, x, 0.1),
        checkpoint_name(jnp.copy(x), "kept"),
        lax.reduce_precision(x, 8, 23),
        lax.polygamma(1.0, 1 + fraction(x)),
        jnp.polyval(weights(4), x),
        *each("polynomial", x, [1.0, 2.0, 3.0]),
        lax.zeta(lax.stop_gradient(2 + fraction(x)), 2.0),
        lax.nextafter(lax.stop_gradient(x), 9.0),
    ],
    "integers": lambda x: [
        *each("bitwise_and bitwise_or bitwise_xor div rem", ints(x, 99), ints(x) + 1),
        *each("shift_left shift_right_logical shift_right_arithmetic", ints(x, 99), ints(x)),
        *each("bitwise_not clz population_count", ints(x, 99)),
        lax.bitcast_convert_type(lax.stop_gradient(x), jnp.uint8),
        jnp.searchsorted(jnp.arange(-2.0, 3), x, method="compare_all"),
        jnp.searchsorted(jnp.arange(-2.0, 3) + 0j, x + 0j, method="compare_all"),
        jnp.searchsorted(jnp.arange(-2.0, 3), x, method="compare_all", side="right"),
    ],
    "iterative": lambda x: [
        special.gammainc(1 + fraction(x), fraction(x)),
        special.gammaincc(2.0, fraction(x)),
        special.betainc(2.0, 3.0, fraction(x)),
    ],
    "placement": lambda x: [
        jax.device_put(x) * 2,
        jax.sharding.reshard(ints(x), on_one_device(jax.sharding.AxisType.Explicit)),
        lax.with_sharding_constraint(ints(x), on_one_device(jax.sharding.AxisType.Auto)),
        eqxi.nonbatchable(ints(x)),
        offloaded(lax.stop_gradient(x)).mean(),
        xla_metadata.set_xla_metadata(x * 2, tag="value"),
        on_host(jnp.mean)(x),
        xla_metadata.xla_metadata_call(jnp.mean, tag="call")(x) if hasattr(xla_metadata, "xla_metadata_call") else x,
    ],
    "sizes": lambda x: [
        x / x.shape[0],
        jnp.asarray(x.shape[1] * x.size),
        jnp.arange(x.size).reshape(x.shape),
        jnp.eye(x.shape[0]),
    ],
    "reductions": lambda x: [
        x.sum(),
        x.mean(0),
        x.var(1),
        lax.stop_gradient(x).prod(0),
        x.max(0),
        x.min(),
        jax.nn.softmax(x),
    ],
    "softmax": lambda x: [
        jax.nn.softmax(x @ x.T) @ x,
        jax.nn.log_softmax(x, 0),
        jax.nn.softmax(x, 0).sum(),
        jax.nn.softmax(x)[:, : x.shape[1] // 2 * 2].sum(1),
        jnp.exp(x - x.max(1, keepdims=True)).T @ x,
        jnp.exp(x @ x.T / 9 - (x @ x.T / 9).max(1)).sum(1),
        *without_finite_entries(lax.stop_gradient(x)),
    ],
    "logical reductions": lambda x: [
        (x > -2).all(0),
        (x > 1).any(1),
        *each("reduce_and reduce_or reduce_xor", ints(x) + 8, [0]),
    ],
    "general reduction": lambda x: lax.reduce((lax.stop_gradient(x), ints(x)), (-jnp.inf, 0), largest_pair, (0, 1)),
    "arg-reductions": lambda x: [
        x.argmax(0),
        x.argmin(),
        with_specials(x).argmax(1),
        (x - jnp.inf).argmax(0),
    ],
    "cumulative": lambda x: [
        lax.cumsum(x, 0),
        lax.cumsum(x, 1, reverse=True),
        *each("cumprod cummax cummin cumlogsumexp", lax.stop_gradient(x), 0, True),
    ],
    "dtypes": across_dtypes,
    "complex": complex_numbers,
    "axes": lambda x: [x.T, x[None, :, None].squeeze((0, 2)), *jnp.unstack(jnp.stack([x, -x], 1), axis=1)],
    "fresh arrays": lambda x: [jnp.empty(x.shape).at[:].set(x), jnp.ones_like(x).sum(), jnp.tril(x)],
    "reverse": lambda x: [x[::-1], jnp.flip(x), jnp.rot90(x)],
    "slices": lambda x: [x[1:], x[:-2, 1], x[::2, 1::3], x[-3:], x[x.shape[0] // 2 :], x[:7], x[-2::-2]],
    "lax slice": lambda x: lax.slice(x, (1, x.shape[1] // 3), (x.shape[0] - 1, x.shape[1]), (2, 1)),
    "split": lambda x: [
        *jnp.split(x, [2], 1),
        *lax.split(x, (x.shape[0] // 2, x.shape[0] - x.shape[0] // 2)),
    ],
    "concatenate": lambda x: [
        jnp.concatenate([x[:1], x, x[::2], x[:2]]),
        jnp.hstack([x, x @ x.T]),
        jnp.roll(x, 2, 0),
    ],
    "pad": lambda x: [jnp.pad(x, ((1, 2), (0, 3)), mode) for mode in ("constant", "edge", "reflect", "symmetric")],
    "lax pad": lambda x: [
        lax.pad(x, x.mean(), ((-1, 2, 1), (2, -1, 2))),
        jnp.pad(x, ((x.shape[1] % 3, -x.shape[0] % 4), (0, 0))),
    ],
    "tile": lambda x: [jnp.tile(x, (2, 3)), jnp.tile(x[0, :2], x.shape[0]), jnp.repeat(x, 2, 0)],
    "reshape": lambda x: [
        x.ravel(),
        x.reshape(x.shape[::-1]),
        image(x).reshape(2, -1),
        image(x).T.reshape(-1, 2),
        x.ravel(order="F"),
        x[: x.shape[0] // 2 * 2].reshape(-1, 2, x.shape[1]),
    ],
    "products": lambda x: [
        x @ x.T,
        x.T @ x,
        jnp.einsum("nm,nm->n", x, x),
        jnp.outer(x[0], x[:, 0]),
        jnp.vdot(x, x),
    ],
    "grouped products": grouped_products,
    "convolution": lambda x: [conv(x, (3, 2, 3, 2)), conv(x, (3, 2, 2, 3), padding="VALID")],
    "strided convolution": lambda x: [
        conv(x, (3, 2, 3, 4), (2, 3)),
        conv(x, (1, 2, 1, 2), (3, 2), "SAME_LOWER"),
        conv(x, (2, 2, 3, 3), (2, 2), ((1, 0), (-1, 2))),
    ],
    "dilated and grouped convolution": lambda x: [
        conv(x, (2, 2, 3, 2), (1, 2), rhs_dilation=(2, 3)),
        conv(x, (4, 1, 3, 3), (2, 1), feature_group_count=2),
    ],
    "transposed convolution": lambda x: [
        lax.conv_transpose(image(x), weights(3, 2, 3, 4), (2, 3), padding, dimension_numbers=("NCHW", "OIHW", "NCHW"))
        for padding in ("SAME", "VALID")
    ],
    "ragged kernel": lambda x: [
        kernel_gradient(x, (3, 2, 3, 2), (2, 3), "SAME"),
        kernel_gradient(x, (4, 1, 2, 3), (1, 2), "VALID", feature_group_count=2),
    ],
    "two ragged signals": lambda x: lax.conv(x[:, 0][None, None], x[0][None, None], (1,), "SAME"),
    "convolution over a ragged batch": lambda x: jax.vmap(lambda row: jnp.convolve(row[:5], weights(3)))(x),
    "max and min pooling": lambda x: [
        pool(x - 9, -jnp.inf, lax.max),
        pool(x + 9, jnp.inf, lax.min, padding="VALID"),
        pool(x, -jnp.inf, lax.max, (2, 3), (1, 3), ((1, 1), (0, 2))),
    ],
    "sum pooling": lambda x: [
        pool(x, 0.0, lax.add),
        pool(x, 0.0, lax.add, padding=((2, 1), (0, 1)), base_dilation=(2, 1), window_dilation=(1, 2)),
    ],
    "global pooling": lambda x: pool(lax.stop_gradient(x), 0.0, lax.add, x.shape, (1, 1), "VALID"),
    "general pooling": lambda x: pool(lax.stop_gradient(x), 1.0, lax.mul),
    "pooling tangent": lambda x: jax.jvp(lambda x: pool(x, -jnp.inf, lax.max), (x,), (x * x,))[1],
    "look-up": lambda x: [
        jnp.asarray(TABLE)[ints(x, 32)] * x[..., None],
        jnp.asarray(TABLE)[: x.shape[0]] + x[:, :3],
    ],
    "gather": lambda x: [
        x[ints(x[0], 5)],
        x[:, jnp.array([-1, 0, 40])],
        jnp.take(x, ints(x[0], 14), 0, fill_value=7),
        jnp.take(x, ints(x[0], 14).astype(jnp.uint8), 1, mode="clip"),
        jnp.take_along_axis(x, ints(x, 5), 1),
        jnp.diagonal(x),
    ],
    "dynamic slices": lambda x: [
        lax.dynamic_slice(x, (ints(x[0, 0]) + 6, -1), (3, x.shape[1] - 2)),
        lax.dynamic_update_slice(x, x[2:, :3] * 2, (1, ints(x[0, 0], 20))),
        x[-1],
    ],
    "scatter": lambda x: [
        x.at[1:-1].set(x[2:] * 2),
        x.at[jnp.arange(x.shape[1]) + 3].set(x.T @ x, mode="drop"),
        x.at[jnp.array([0, 2]), 1:].set(x[:2, :-1]),
        x.at[50].set(1.0, mode="clip"),
        x.at[:2, 2:].add(x[:2, 2:]),
    ],
    "accumulating scatter": lambda x: [
        x.at[ints(x[:, 0], 14)].add(x),
        x.at[ints(x[0], 5), 0].subtract(x[1]),
        x.at[ints(x[:, 0], 5)].max(x + 1),
        x.at[ints(x[:, 0], 5)].min(x - 1),
        x.at[2:].multiply(x[:-2], unique_indices=True),
        jax.ops.segment_sum(x[0], ints(x[0]), x.shape[0]),
        jax.vmap(lambda row: row.at[ints(row[1:], 5)].add(row[1:]))(x),
    ],
    "sort": lambda x: [
        jnp.sort(x, 0),
        jnp.argsort(with_specials(x), 1),
        jnp.argsort(ints(x), 0, descending=True),
    ],
    "top k": lambda x: [
        *lax.top_k(x, 3),
        lax.top_k(with_specials(x), 5)[1],
        *lax.top_k(ints(x), x.shape[1] - 1),
    ],
    "approximate top k": lambda x: [
        *lax.approx_max_k(x, 3),
        *lax.approx_min_k(x, 2, 0),
        *lax.approx_max_k(x[:, :4], 2),
        *lax.approx_min_k(jnp.floor(x), 1),
    ],
    "random bits": lambda x: [
        eqx.nn.Dropout(0.5)(x, key=KEY),
        jax.random.bits(KEY, (2, *x.shape), jnp.uint8),
        jax.random.randint(KEY, (x.shape[0], 3), 0, 9),
    ],
    "keys": lambda x: [
        jax.vmap(lambda key: jax.random.bits(key, x.shape[1:]))(jax.random.split(KEY, x.shape[0])),
        jax.random.split(KEY, x.shape)[::-1],
        jax.vmap(lambda i: jax.random.fold_in(jax.random.clone(jax.random.key(i)), i))(ints(x[0])),
        jax.random.wrap_key_data(jax.random.key_data(jax.random.split(KEY, x.shape[0]))),
    ],
    "a number from sizes": lambda x: x / (x.shape[0] * x.shape[1]) ** 0.5,
    "gamma": lambda x: jax.random.gamma(KEY, 1 + lax.stop_gradient(fraction(x))),
    "calls": lambda x: [
        jax.jit(jax.nn.softmax)(x),
        jax.checkpoint(lambda x: jnp.sin(x @ x.T))(x),
        lax.composite(jax.nn.softmax, "test.softmax")(lax.stop_gradient(x)),
    ],
    "custom derivatives": lambda x: [reversed_gradient(x), centred_tangent(x), jax.nn.relu(x)],
    "custom vmap": lambda x: jax.custom_batching.sequential_vmap(lambda x: x.mean())(lax.stop_gradient(x)),
    "scan": lambda x: [recurrence(x, False), recurrence(x, True)],
    "counted loop": lambda x: lax.fori_loop(0, 3, lambda i, x: x - x.mean() / 2, x),
    "while": lambda x: [
        halvings(lax.stop_gradient(fraction(x)).mean()),
        jax.vmap(halvings)(lax.stop_gradient(jnp.abs(x[0]) + 0.1)),
        lax.map(halvings, lax.stop_gradient(jnp.abs(x[0]) + 0.1)),
    ],
    "branches": lambda x: [
        lax.cond(x.mean() > 0, jnp.flip, jax.nn.softmax, x),
        lax.switch(ints(x[0, 0], 3), [jnp.mean, jnp.max, jnp.std], x),
        lax.platform_dependent(x, cpu=jnp.mean, default=jnp.sum),
    ],
    "error_if": lambda x: [
        eqx.error_if(x, ~(jnp.abs(x) < 99), "padding was read"),
        jax.vmap(lambda row: eqx.error_if(row, ~(jnp.abs(row[0]) < 99), "padding was read"))(x),
        jax.vmap(eqxi.unvmap_all, out_axes=None)(jnp.abs(x[0]) < 99),
        jax.vmap(eqxi.unvmap_max, out_axes=None)(ints(x[0], 50) - 60),
    ],
    "batched fft": lambda x: jnp.abs(jnp.fft.rfft(x[:, :4])),
    "fft": lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x[:3]) * x[:3, :1], (3, x.shape[1]), norm="ortho"),
    "eigenvalues": lambda x: jnp.linalg.eigvalsh(x @ x.T / 8 - jnp.diag(jnp.arange(x.shape[0]))),
    "collectives of a vmap": jax.vmap(
        lambda row: [
            row - lax.pmean(row, "rows") + lax.psum(0.5, "rows"),
            *(extreme(lax.stop_gradient(row), "rows") for extreme in (lax.pmax, lax.pmin)),
        ],
        axis_name="rows",
    ),
    "cholesky": lambda x: [
        factor := jnp.linalg.cholesky(definite(x)),
        lax.linalg.triangular_solve(factor, x, left_side=True, lower=True, transpose_a=True),
        lax.linalg.triangular_solve(factor.T, x.T, unit_diagonal=True),
    ],
    "solve": lambda x: [jnp.linalg.solve(definite(x)[::-1], x), *jnp.linalg.slogdet(definite(x)[::-1])],
    "oblong factorisations": lambda x: [
        *(found := lax.linalg.lu(lax.stop_gradient(x))),
        lax.linalg.lu_pivots_to_permutation(found[1], x.shape[0]),
        *jnp.linalg.qr(lax.stop_gradient(x)),
        *jnp.linalg.qr(lax.stop_gradient(x), "complete"),
        jnp.linalg.svdvals(lax.stop_gradient(x)),
    ],
    "reflectors": lambda x: [
        *(raw := jnp.linalg.qr(fixed := lax.stop_gradient(x), "raw")),
        lax.linalg.ormqr(raw[0].mT, raw[1], fixed, transpose=True),
        lax.linalg.ormqr(raw[0].mT, raw[1], fixed.T, left=False),
    ],
    "batched factorisations": lambda x: [
        jnp.linalg.cholesky(matrices(x)),
        jnp.linalg.eigvalsh(matrices(x)),
        jnp.linalg.inv(matrices(x)),
        *jnp.linalg.qr(matrices(x)),
        jnp.linalg.svdvals(matrices(x)),
        lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(matrices(x)[:, ::-1])[1], 3),
        jnp.linalg.solve(matrices(x)[0], x[:3]),
    ],
}
