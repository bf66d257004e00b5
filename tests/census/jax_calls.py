"""`jax.nn`, `jax.lax`, `jax.scipy`, `jax.image`, `jax.ops` and `jax.random`."""

import jax
import jax.numpy as jnp
from jax import image, lax, nn, ops, random
from jax.scipy import linalg, ndimage, signal, special, stats
from jax.scipy.sparse.linalg import cg

from tests.census.entry import (
    FLAGS,
    FRACTION,
    IMAGE,
    LABELS,
    MATRIX,
    OTHER_TOKENS,
    OTHER_VECTOR,
    POSITIVE,
    ROWS,
    SQUARE,
    TOKENS,
    VECTOR,
    call,
    constant,
    definite,
    each,
    integers,
    key,
    normal,
    uniform,
)

HEADS = normal("n, 2, 4")
OTHER_HEADS = normal("m, 2, 4")
BATCH_OF_ONE = normal("1, 4, n, m")
CHANNELS_LAST = normal("1, n, m, 4")
START = integers("()", "n")


def decay(state, x):
    return (state / 2 + x,) * 2


def halve_until_small(x):
    return lax.while_loop(lambda x: jnp.abs(x).sum() > 1, lambda x: x / 2, x)


def convolve_channels_last(x):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, constant(3, 3, 4, 2), (2, 2), "SAME", dimension_numbers=layout)


def pool(x, init, operation, padding):
    return lax.reduce_window(x, init, operation, (1, 3, 3), (1, 2, 2), padding)


def zoom(x):
    return image.scale_and_translate(x, (8, 8), (0, 1), jnp.full(2, 0.75), jnp.zeros(2), "linear")


def segments(reduce):
    return call(lambda x, ids: reduce(x, ids, num_segments=7), TOKENS, LABELS)


NN = {
    **each("jax.nn", nn, "relu relu6 leaky_relu elu selu gelu silu mish sigmoid log_sigmoid", MATRIX),
    **each("jax.nn", nn, "softplus hard_tanh hard_swish softmax log_softmax logsumexp standardize", MATRIX),
    "jax.nn.gelu exact": call(lambda x: nn.gelu(x, approximate=False), MATRIX),
    "jax.nn.glu": call(nn.glu, TOKENS),
    "jax.nn.softmax first axis": call(lambda x: nn.softmax(x, axis=0), TOKENS),
    "jax.nn.softmax where": call(lambda x, keep: nn.softmax(x, where=keep), MATRIX, FLAGS),
    "jax.nn.one_hot": call(lambda x: nn.one_hot(x, 7), LABELS),
    "jax.nn.one_hot ragged classes": call(lambda i, x: nn.one_hot(i, x.shape[0]) @ x, ROWS, TOKENS),
    "jax.nn.dot_product_attention": call(nn.dot_product_attention, HEADS, OTHER_HEADS, OTHER_HEADS),
    "jax.nn.dot_product_attention causal": call(lambda x: nn.dot_product_attention(x, x, x, is_causal=True), HEADS),
}

LAX = {
    **each("jax.lax", lax, "rsqrt erf stop_gradient", POSITIVE),
    **each("jax.lax", lax, "cumsum cummax cummin cumlogsumexp sort", MATRIX),
    "jax.lax.cumsum reverse": call(lambda x: lax.cumsum(x, axis=1, reverse=True), MATRIX),
    "jax.lax.select": call(lax.select, FLAGS, MATRIX, MATRIX),
    "jax.lax.clamp": call(lambda x: lax.clamp(-1.0, x, 1.0), MATRIX),
    "jax.lax.bitcast_convert_type": call(lambda x: lax.bitcast_convert_type(x, jnp.int32) >> 23, POSITIVE),
    "jax.lax.broadcasted_iota": call(lambda x: lax.broadcasted_iota(jnp.int32, x.shape, 1), MATRIX),
    "jax.lax.dot_general": call(lambda x: lax.dot_general(x, x, (((1,), (1,)), ((0,), (0,)))), IMAGE),
    "jax.lax.conv": call(lambda x: lax.conv(x, constant(2, 4, 3, 3), (1, 1), "VALID"), BATCH_OF_ONE),
    "jax.lax.conv_general_dilated": call(convolve_channels_last, CHANNELS_LAST),
    "jax.lax.conv_general_dilated_patches": call(
        lambda x: lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "SAME"), BATCH_OF_ONE
    ),
    "jax.lax.conv_transpose": call(
        lambda x: lax.conv_transpose(x, constant(3, 3, 4, 2), (2, 2), "SAME"), CHANNELS_LAST
    ),
    "jax.lax.reduce_window max": call(lambda x: pool(x, -jnp.inf, lax.max, "SAME"), IMAGE),
    "jax.lax.reduce_window sum": call(lambda x: pool(x, 0.0, lax.add, "VALID"), IMAGE),
    "jax.lax.reduce": call(lambda x: lax.reduce(x, -jnp.inf, lax.max, (0,)), MATRIX),
    "jax.lax.rev": call(lambda x: lax.rev(x, (1, 2)), IMAGE),
    "jax.lax.pad": call(lambda x: lax.pad(x, 0.0, [(1, 2, 1), (-1, 0, 0)]), MATRIX),
    "jax.lax.slice_in_dim": call(lambda x: lax.slice_in_dim(x, 1, x.shape[0] - 1), MATRIX),
    "jax.lax.dynamic_slice": call(lambda x, i: lax.dynamic_slice(x, (i, i), (3, 3)), MATRIX, START),
    "jax.lax.dynamic_slice_in_dim": call(lambda x, i: lax.dynamic_slice_in_dim(x, i, 4), TOKENS, START),
    "jax.lax.dynamic_index_in_dim": call(lax.dynamic_index_in_dim, MATRIX, START),
    "jax.lax.dynamic_update_slice": call(
        lambda x, y, i: lax.dynamic_update_slice(x, y, (i, 0)), TOKENS, normal("3, 8"), START
    ),
    "jax.lax.sort_key_val": call(lax.sort_key_val, LABELS, VECTOR),
    "jax.lax.top_k": call(lambda x: lax.top_k(x, 3), MATRIX),
    "jax.lax.approx_max_k": call(lambda x: lax.approx_max_k(x, 3), VECTOR),
    "jax.lax.scan": call(lambda x: lax.scan(decay, jnp.zeros(8), x), TOKENS),
    "jax.lax.scan reverse": call(lambda x: lax.scan(decay, jnp.zeros(8), x, reverse=True), TOKENS),
    "jax.lax.scan ragged carry": call(lambda x: lax.scan(decay, jnp.zeros(x.shape[1]), x), MATRIX),
    "jax.lax.scan over layers": call(
        lambda x: lax.scan(lambda x, w: (jnp.tanh(x @ w), x.mean()), x, constant(3, 8, 8)), TOKENS
    ),
    "jax.lax.associative_scan": call(lambda x: lax.associative_scan(jnp.add, x), TOKENS),
    "jax.lax.map": call(lambda x: lax.map(nn.softmax, x), MATRIX),
    "jax.lax.fori_loop": call(lambda x: lax.fori_loop(0, 3, lambda i, x: x - x.mean() / 2, x), MATRIX),
    "jax.lax.fori_loop over a size": call(
        lambda x: lax.fori_loop(0, x.shape[0], lambda i, total: total / 2 + x[i], 0.0), VECTOR
    ),
    "jax.lax.while_loop": call(halve_until_small, VECTOR),
    "jax.lax.cond": call(lambda x: lax.cond(x.sum() > 0, jnp.cumsum, jnp.flip, x), VECTOR),
    "jax.lax.switch": call(lambda x, i: lax.switch(i % 3, [jnp.mean, jnp.max, jnp.std], x), MATRIX, START),
}

SCIPY = {
    **each("jax.scipy.special", special, "erf erfinv expit logit ndtri entr", FRACTION),
    **each("jax.scipy.special", special, "gammaln digamma i0e", POSITIVE),
    **each("jax.scipy.special", special, "xlogy betaln rel_entr", POSITIVE, POSITIVE),
    "jax.scipy.special.logsumexp": call(lambda x, b: special.logsumexp(x, axis=0, b=b), MATRIX, POSITIVE),
    **each("jax.scipy.stats.norm", stats.norm, "logpdf cdf", MATRIX),
    **each("jax.scipy.stats", stats, "rankdata sem", VECTOR),
    "jax.scipy.stats.poisson.logpmf": call(lambda k: stats.poisson.logpmf(k, 2.5).sum(), LABELS),
    "jax.scipy.stats.gamma.logpdf": call(lambda x: stats.gamma.logpdf(x, 2.0).mean(), POSITIVE),
    "jax.scipy.stats.multivariate_normal.logpdf": call(
        lambda x: stats.multivariate_normal.logpdf(x, jnp.zeros(8), jnp.eye(8) + 0.5), TOKENS
    ),
    **each("jax.scipy.linalg", linalg, "expm lu_factor", definite),
    "jax.scipy.linalg.cho_solve": call(lambda a, b: linalg.cho_solve(linalg.cho_factor(a), b), definite, VECTOR),
    "jax.scipy.linalg.solve_triangular": call(linalg.solve_triangular, definite, VECTOR),
    "jax.scipy.linalg.block_diag": call(linalg.block_diag, SQUARE, OTHER_TOKENS),
    "jax.scipy.linalg.toeplitz": call(linalg.toeplitz, VECTOR),
    "jax.scipy.sparse.linalg.cg": call(lambda a, b: cg(lambda x: a @ x, b, tol=1e-6)[0], definite, VECTOR),
    "jax.scipy.signal.convolve2d": call(lambda x: signal.convolve2d(x, constant(3, 3), mode="same"), MATRIX),
    "jax.scipy.signal.correlate": call(lambda x: signal.correlate(x, constant(3), mode="valid"), VECTOR),
    "jax.scipy.signal.fftconvolve": call(signal.fftconvolve, VECTOR, OTHER_VECTOR),
    "jax.scipy.signal.stft": call(lambda x: signal.stft(x, nperseg=8)[2], normal("8 * n")),
    "jax.scipy.ndimage.map_coordinates": call(
        lambda x, at: ndimage.map_coordinates(x, list(at), order=1), MATRIX, uniform("2, 6", 0, 12)
    ),
}

IMAGES = {
    "jax.image.resize bilinear": call(lambda x: image.resize(x, (4, 24, 24), "bilinear"), IMAGE),
    "jax.image.resize bicubic shrink": call(lambda x: image.resize(x, (4, 4, 4), "bicubic"), IMAGE),
    "jax.image.resize nearest double": call(
        lambda x: image.resize(x, (2 * x.shape[0], 2 * x.shape[1]), "nearest"), MATRIX
    ),
    "jax.image.resize bilinear double": call(
        lambda x: image.resize(x, (2 * x.shape[0], 2 * x.shape[1]), "bilinear"), MATRIX
    ),
    "jax.image.resize halve": call(lambda x: image.resize(x, (x.shape[0] // 2, x.shape[1] // 2), "linear"), MATRIX),
    "jax.image.scale_and_translate": call(zoom, MATRIX),
}

OPS = {
    "jax.ops.segment_sum": segments(ops.segment_sum),
    "jax.ops.segment_max": segments(ops.segment_max),
    "jax.ops.segment_min": segments(ops.segment_min),
    "jax.ops.segment_prod": segments(ops.segment_prod),
    "jax.ops.segment_sum ragged segments": call(
        lambda x, i, j: ops.segment_sum(x[i], j, x.shape[0]), TOKENS, ROWS, ROWS
    ),
}

RANDOM = {
    "jax.random.normal": call(lambda x, k: x + random.normal(k, x.shape), MATRIX, key),
    "jax.random.uniform": call(lambda x, k: x * random.uniform(k, x.shape), IMAGE, key),
    "jax.random.bernoulli": call(lambda p, k: random.bernoulli(k, p), FRACTION, key),
    "jax.random.randint": call(lambda x, k: x[random.randint(k, (3,), 0, x.shape[0])], TOKENS, key),
    "jax.random.categorical": call(lambda x, k: random.categorical(k, x), MATRIX, key),
    "jax.random.permutation": call(lambda x, k: random.permutation(k, x), VECTOR, key),
    "jax.random.choice": call(lambda x, k: random.choice(k, x, (3,)), VECTOR, key),
    "jax.random.split": call(lambda x, k: x + jax.vmap(random.normal)(random.split(k, x.shape[0])), VECTOR, key),
}

ENTRIES = {**NN, **LAX, **SCIPY, **IMAGES, **OPS, **RANDOM}
