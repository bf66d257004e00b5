"""Python that looks at sizes, JAX's own short cuts on shapes, and transformations inside the function."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from tests.census.entry import (
    IMAGE,
    LABELS,
    MATRIX,
    OTHER_TOKENS,
    OTHER_VECTOR,
    POSITIVE,
    TOKENS,
    VECTOR,
    call,
    constant,
    normal,
)


def ones(size):
    return lambda rng, n, m: np.ones({"n": n, "m": m}[size], np.float32)


def centre_crop(x):
    top, left = (x.shape[0] - 4) // 2, (x.shape[1] - 4) // 2
    return x[top : top + 4, left : left + 4]


def next_token_loss(logits, ids):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits[:-1]), ids[1:, None], axis=1).mean()


@jax.custom_vjp
def centre_gradient(x):
    return x


centre_gradient.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(),))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), *tangents))


def sort_on_host(x):
    return jax.pure_callback(np.sort, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="sequential")


def pooled_convolution(kernel, x):
    return eqx.nn.MaxPool2d(2, 2)(jax.lax.conv(x[None], kernel, (2, 2), "SAME")[0]).mean()


IDIOMS = {
    # Sizes as numbers.
    "len(x)": call(lambda x: x.sum(axis=0) / len(x), TOKENS),
    "x / n": call(lambda x: x.sum(axis=0) / x.shape[0], TOKENS),
    "x / x.size": call(lambda x: x.sum() / x.size, MATRIX),
    "np.sqrt(n)": call(lambda x: x / np.sqrt(x.shape[0]), TOKENS),
    "math.sqrt(n)": call(lambda x: x / math.sqrt(x.shape[0]), TOKENS),
    "jnp.sqrt(n)": call(lambda x: x / jnp.sqrt(x.shape[0]), TOKENS),
    "n ** -0.5": call(lambda x: x * x.shape[0] ** -0.5, TOKENS),
    "math.prod(shape)": call(lambda x: x.reshape(math.prod(x.shape)), MATRIX),
    "n ** 8, beyond int32": call(lambda x: x * (x.shape[0] ** 8 // 19**6 % 7), VECTOR),
    "for row in x": call(lambda x: sum(row.max() for row in x), TOKENS),
    "range(n)": call(lambda x: sum(i * x[i] for i in range(x.shape[0])), VECTOR),
    # Branches on sizes.
    "n % 2 == 0": call(lambda x: x + 1 if x.shape[0] % 2 == 0 else x - 1, VECTOR),
    "if n % 2": call(lambda x: x[:-1] if x.shape[0] % 2 else x, VECTOR),
    "h == w": call(lambda x: x + x.T if x.shape[0] == x.shape[1] else 2 * x, MATRIX),
    "h != w": call(lambda x: -x if x.shape[0] != x.shape[1] else x, MATRIX),
    "m > n": call(lambda x: x.T if x.shape[1] > x.shape[0] else x, MATRIX),
    "n > 10": call(lambda x: x[:10] if x.shape[0] > 10 else x, TOKENS),
    "min(n, m)": call(lambda x: x[: min(x.shape), : min(x.shape)], MATRIX),
    "x.shape == y.shape": call(lambda x, y: x + y if x.shape == y.shape else x, VECTOR, OTHER_VECTOR),
    "n in (..)": call(lambda x: -x if x.shape[0] in (5, 6, 7, 11, 12, 13, 17) else x, VECTOR),
    "n in {..}": call(lambda x: -x if x.shape[0] in {5, 6, 7, 11, 12, 13, 17} else x, VECTOR),
    "dict.get(n)": call(lambda x: x * dict.fromkeys(range(5, 20, 2), 2.0).get(x.shape[0], 1.0), VECTOR),
    # JAX's own short cuts.
    "array_equal": call(jnp.array_equal, ones("n"), ones("m")),
    "array_equal with a constant": call(lambda x: jnp.array_equal(x, jnp.ones(9)), ones("n")),
    "resize to a size it may have": call(lambda x: jax.image.resize(x, (9, 12), "lanczos3"), MATRIX),
    "resize to the same size": call(lambda x: jax.image.resize(x, x.shape, "bilinear"), MATRIX),
    "resize to another's size": call(lambda x, y: jax.image.resize(x, y.shape, "cubic"), TOKENS, OTHER_TOKENS),
    # Bounds and relations between sizes.
    "table[:n]": call(lambda x: x + jnp.asarray(constant(512, 8))[: x.shape[0]], TOKENS),
    "NumPy table[:n]": call(lambda x: x + constant(512, 8)[: x.shape[0]], TOKENS),
    "table[arange(n)]": call(lambda x: x + jnp.asarray(constant(512, 8))[jnp.arange(x.shape[0])], TOKENS),
    "x[:10], perhaps shorter": call(lambda x: x[:10], TOKENS),
    "x[: n // 2]": call(lambda x: x[: x.shape[0] // 2], TOKENS),
    "reshape(n // 4, 4)": call(lambda x: x.reshape(x.shape[0] // 4, 4).max(axis=1), normal("4 * n")),
    "crop to a multiple": call(lambda x: x[: x.shape[0] // 4 * 4].reshape(-1, 4), VECTOR),
    "pad to a multiple": call(lambda x: jnp.pad(x, (0, -x.shape[0] % 4)).reshape(-1, 4), VECTOR),
    "pad to a fixed length": call(lambda x: jnp.pad(x, (0, 32 - x.shape[0])), VECTOR),
    "the last n % 4": call(lambda x: x[x.shape[0] - x.shape[0] % 4 :], VECTOR),
    "centre crop": call(centre_crop, MATRIX),
    "number a grid": call(lambda x: jnp.arange(x.size).reshape(x.shape), MATRIX),
    "tokens and labels": call(next_token_loss, TOKENS, LABELS),
    "lengths n and n - 1": call(lambda x, y: x[1:] * y, VECTOR, normal("n - 1")),
    "an axis that may be empty": call(lambda x: (x.sum(axis=0), 2 * x), normal("n % 3, m")),
    # Transformations.
    "jit": call(jax.jit(lambda x: x / x.sum()), POSITIVE),
    "vmap": call(jax.vmap(jnp.dot, in_axes=(0, None)), MATRIX, OTHER_VECTOR),
    "checkpoint": call(jax.grad(jax.checkpoint(lambda x: jnp.sin(x).mean(axis=0).max())), MATRIX),
    "grad": call(jax.grad(jax.nn.logsumexp), MATRIX),
    "grad of log(x*x*w)/x": call(lambda x: jax.grad(lambda w: (jnp.log(x * x * w) / x).sum())(2.0), POSITIVE),
    "grad of a look-up": call(lambda i: jax.grad(lambda t: (t[i] ** 2).sum())(jnp.arange(7.0)), LABELS),
    "grad of a pooled convolution": call(lambda x: jax.grad(pooled_convolution)(constant(2, 4, 3, 3), x), IMAGE),
    "jvp": call(lambda x, t: jax.jvp(jax.nn.softmax, (x,), (t,)), VECTOR, VECTOR),
    "jacobian": call(jax.jacobian(jax.nn.softmax), VECTOR),
    "hessian": call(jax.hessian(jax.nn.logsumexp), VECTOR),
    "custom_vjp": call(jax.grad(lambda x: jnp.sin(centre_gradient(x)).sum()), VECTOR),
    "custom_jvp": call(jax.grad(lambda x: (straight_through(x) ** 2).mean()), VECTOR),
    "error_if": call(lambda x: jnp.log(eqx.error_if(x, ~(x > 0), "not positive")), POSITIVE),
    "pure_callback": call(sort_on_host, VECTOR),
}

ENTRIES = {f"idiom {name}": entry for name, entry in IDIOMS.items()}
