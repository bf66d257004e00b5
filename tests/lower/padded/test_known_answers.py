"""Small cases in which plain padding gives a wrong number, each with the right one written out."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, compiles, floats, loop, randoms, run_padded


def ones_conv(x, size, stride):
    kernel = jnp.ones((1, 1, *[size] * x.ndim))
    return lax.conv_general_dilated(x[None, None], kernel, [stride] * x.ndim, "SAME")[0, 0]


CASES = {
    "standardise": (lambda x: (x - x.mean()) / x.std(), [2, 4], [-1, 1]),
    "softmax": (jax.nn.softmax, [0, np.log(3)], [0.25, 0.75]),
    "two convolutions": (lambda x: ones_conv(ones_conv(x, 3, 1), 3, 1), np.ones((2, 2)), np.full((2, 2), 16)),
    "max pool": (
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "SAME"),
        -np.ones((3, 3)),
        -np.ones((2, 2)),
    ),
    "strided convolution": (lambda x: ones_conv(x, 3, 2), [1, 2, 3, 4, 5], [3, 9, 9]),
    "backward scan": (
        lambda x: lax.scan(lambda s, v: (s / 2 + v + 1,) * 2, 0.0, x, reverse=True)[1],
        [1, 2],
        [3.5, 3],
    ),
    "reflect": (lambda x: jnp.pad(x, 1, "reflect"), [1, 2, 3], [2, 1, 2, 3, 2]),
    "numbered grid": (
        lambda x: jnp.arange(x.size).reshape(x.shape) * x,
        np.ones((2, 3)),
        [[0, 1, 2], [3, 4, 5]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_item_in_a_larger_bucket(name):
    fn, item, expected = CASES[name]
    assert_same(run_padded(fn, [np.float32(item)]), [np.float32(expected)])


def test_swapped_axes_are_cut_along_the_right_ones():
    items = [np.ones(shape, np.float32) for shape in [(2, 5, 3), (5, 2, 3), (3, 3, 3)]]
    assert_same(run_padded(lambda x: x.swapaxes(0, 1), items), [items[1], items[0], items[2]])


def test_padded_edges_add_to_no_node():
    def incoming(graph):
        nodes, edges = graph
        return jax.ops.segment_sum(nodes[edges[:, 0]], edges[:, 1], nodes.shape[0])

    graphs = [(floats(1, 2), np.array([[0, 1]])), (floats(10, 20, 30), np.array([[0, 1], [1, 2], [2, 0]]))]
    assert_same(run_padded(incoming, graphs), [floats(0, 1), floats(30, 10, 20)])


def test_an_fft_has_the_true_length():
    assert_same(run_padded(jnp.fft.fft, [floats(1, 1, 1)], 1), [np.complex64([3, 0, 0])])


def test_inverses_of_a_trees_leaves():
    tree = [floats([2]), floats([2, 1], [1, 1]), 4 * np.eye(3, dtype=np.float32)]
    expected = [floats([0.5]), floats([1, -1], [-1, 2]), tree[2] / 16]
    assert_same(rs.tree_map(jnp.linalg.inv, tree), expected)
    assert_same(rs.tree_map(jnp.linalg.inv, tree, buckets=rs.Buckets([(4, 4)]), fallback="error"), expected)


def test_modules_as_items():
    sizes, (x,) = [(1, 4), (1, 7), (3, 4)], randoms((3,))
    models = [eqx.nn.MLP(3, 2, width, depth, jax.nn.sigmoid, key=jax.random.key(width)) for depth, width in sizes]
    buckets = rs.Buckets([[(9, 3), (9,), (2, 9), (2,)], [(9, 3), (9,), (9, 9), (9,), (9, 9), (9,), (2, 9), (2,)]])
    mapped = rs.map(lambda model, x: model(x), in_axes=(0, None), buckets=buckets, fallback="error")
    assert [shapes.layers[0].weight for shapes in mapped.plan(models, x).padded_shapes] == [(9, 3)] * 3
    assert_same(mapped(models, x), loop(lambda model: model(x), models))


@pytest.mark.filterwarnings("ignore::raggedshard.FallbackWarning")  # JAX 0.10 asks for the length as a Python number.
def test_indices_keep_their_dtype_under_x64():
    fn = lambda x: jnp.searchsorted(jnp.sort(x), jnp.zeros(2, x.dtype), method="compare_all")
    with jax.enable_x64(True):
        got = rs.map(fn, buckets=rs.Buckets([8]))(items := randoms((3,), (5,)))
        assert_same(got, loop(fn, items))
    assert got[0].dtype == np.int32


@pytest.mark.parametrize(("stride", "gap", "want"), [(1, 1, [3, 5, np.inf]), (2, 1, [1, 2, 3]), (1, 3, [1, np.inf])])
def test_an_infinity_reaches_only_the_taps_of_a_kernel_that_meet_it(stride, gap, want):
    def gradient(x):
        convolve = lambda k: jax.lax.conv_general_dilated(x[None, None], k, (stride,), "VALID", rhs_dilation=(gap,))
        return jax.grad(lambda k: convolve(k).sum())(jnp.ones((1, 1, len(want))))[0, 0]

    got = run_padded(gradient, items := [floats(1, 2, 3, np.inf), floats(-np.inf, 2, 3, 4, 5, 6, np.nan)])
    assert got[0].tolist() == want
    assert_same(got, loop(gradient, items))


def test_a_complex_product_is_not_multiplied_by_its_padding():
    items = [np.complex64(values) for values in ([np.inf], [2, np.inf], [1j, 2, 3j], [np.inf, 2])]
    for got, want in zip(run_padded(jnp.prod, items), loop(jnp.prod, items)):
        np.testing.assert_array_equal([got.real, got.imag], [want.real, want.imag])


def test_gaussian_likelihoods_of_many_lengths_take_one_compile():
    def likelihood(scale, t):
        covariance = scale * jnp.exp(-jnp.abs(t[:, None] - t)) + jnp.eye(t.shape[0])
        whitened = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(covariance), t, lower=True)
        return whitened @ whitened + t @ jnp.linalg.solve(covariance, t) + jnp.linalg.slogdet(covariance)[1]

    items, scale = randoms(*zip(range(1, 40))), np.float32(0.7)
    with compiles() as seen:
        got = rs.map(jax.value_and_grad(likelihood), in_axes=(None, 0), buckets=2, fallback="error")(scale, items)
    assert len(seen) == 1
    assert_same(got[::19], loop(lambda t: jax.value_and_grad(likelihood)(scale, t), items[::19]), 1e-4)


def test_an_approximate_choice_among_equals_never_picks_padding():
    fn = lambda x: [*lax.approx_max_k(x, 2), *lax.approx_max_k(x, 1), *lax.approx_min_k(-x, 2)]
    items = [np.full(n, -np.inf, np.float32) for n in (2, 4)]
    assert_same(run_padded(fn, items, 1), loop(fn, items))


def test_least_squares_cuts_off_where_the_true_size_says():
    """The first item's lesser singular value is kept at 4 rows, and would be dropped at the bucket's 43."""
    nearly = np.zeros((4, 3), np.float32)
    nearly[0, 0], nearly[1, 1], nearly[:, 2] = 1, 2e-6, [1, 2e-6, 0, 0]
    full, spoilt = randoms((40, 3), (4, 3))
    twice, spoilt[1, 1] = full[:, [0, 0, 2]], np.nan
    fn = lambda x: [*jnp.linalg.lstsq(x[:, :2], x[:, 2]), jnp.linalg.pinv(x[:, :2] + x[:, :2] * floats(0, 9))]
    results = run_padded(fn, items := [nearly, full, twice, spoilt], 1)
    assert_same(results, loop(fn, items), 1e-4)
    assert [int(result[2]) for result in results[:3]] == [2, 2, 1]


def test_the_gradient_of_least_squares_matches_the_loop():
    fn = jax.grad(lambda x: jnp.linalg.lstsq(x[:, :2], x[:, 2])[0].sum() + jnp.sin(jnp.linalg.pinv(x)).sum())
    items = randoms((4, 3), (7, 3))
    assert_same(run_padded(fn, items, 1), loop(fn, items), 1e-4)


def test_singular_vectors_are_refused_in_a_function_that_only_shares_the_name():
    def _pinv(x):
        return jnp.linalg.svd(x, full_matrices=False)[0]

    with pytest.raises(rs.RaggedError, match="'svd'"):
        run_padded(lambda x: (jnp.linalg.pinv(x), jax.jit(_pinv)(x)), randoms((4, 3), (7, 3)), 1)


def test_a_length_that_cancels_in_a_reshape_does_not_swell_the_bucket():
    def pairs(x):
        x = x[:, x.shape[1] // 2 :]
        return jnp.concatenate([x, x[: x.shape[0] % 2]]).reshape(-1, 2, x.shape[1]).sum(1)

    items = randoms((3, 60_000), (6, 11), (5, 400))
    assert_same(run_padded(pairs, items), loop(pairs, items))
