"""An entry, and the makers of its arguments. A maker is a function of `(rng, n, m)`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np


class Entry(NamedTuple):
    fn: Callable
    make: Callable[[np.random.Generator, int, int], tuple]


def call(fn, *makers):
    return Entry(fn, lambda rng, n, m: tuple(maker(rng, n, m) for maker in makers))


def each(prefix, module, names, *makers):
    """An entry for each of the functions in `names`, all called with the same kind of arguments."""
    return {f"{prefix}.{name}": call(getattr(module, name), *makers) for name in names.split()}


def sizes(text, n, m):
    """The value of a size or a shape written like `"3, 2 * n, m"`."""
    return eval(text, {"n": n, "m": m})


def normal(shape):
    return lambda rng, n, m: rng.standard_normal(sizes(shape, n, m), np.float32)


def uniform(shape, low, high):
    return lambda rng, n, m: rng.uniform(low, high, sizes(shape, n, m)).astype(np.float32)


def integers(shape, below):
    return lambda rng, n, m: rng.integers(0, sizes(below, n, m), sizes(shape, n, m), np.int32)


def booleans(shape, share=0.5):
    return lambda rng, n, m: rng.random(sizes(shape, n, m)) < share


def increasing(size):
    return lambda rng, n, m: np.cumsum(rng.uniform(0.2, 0.5, sizes(size, n, m))).astype(np.float32) - 2


def key(rng, n, m):
    return jax.random.key(int(rng.integers(2**31)))


def permutation(rng, n, m):
    return rng.permutation(n).astype(np.int32)


def with_nans(rng, n, m):
    """A matrix with some NaNs, but no row or column of nothing else."""
    x = rng.standard_normal((n, m), np.float32)
    x[1:, 1:][rng.random((n - 1, m - 1)) < 0.2] = np.nan
    return x


def complex_matrix(rng, n, m):
    return (rng.standard_normal((n, m)) + 1j * rng.standard_normal((n, m))).astype(np.complex64)


def definite(rng, n, m):
    """A symmetric (n, n) matrix with evenly spaced eigenvalues from 0.5 to 1.5."""
    q, _ = np.linalg.qr(rng.standard_normal((n, n)))
    return ((q * np.linspace(0.5, 1.5, n)) @ q.T).astype(np.float32)


VECTOR = normal("n")
OTHER_VECTOR = normal("m")
MATRIX = normal("n, m")
SQUARE = normal("n, n")
POSITIVE = uniform("n, m", 0.5, 2)
FRACTION = uniform("n, m", 0.1, 0.9)
COUNTS = integers("n, m", "7")
FLAGS = booleans("n, m")
LABELS = integers("n", "7")
ROWS = integers("m", "n")  # m indices into an axis of size n.
TOKENS = normal("n, 8")
OTHER_TOKENS = normal("m, 8")
SIGNAL = normal("4, n")
IMAGE = normal("4, n, m")
VOLUME = normal("4, n, m, 6")


def constant(*shape):
    """Fixed weights."""
    return np.random.default_rng(0).standard_normal(shape, np.float32) / 2
