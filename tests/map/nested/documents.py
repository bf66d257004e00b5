"""Items that hold lists, and the loop in which an inner mapping is a Python loop too."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._map.nested import choice
from tests.helpers import loop

PARAMS = {"w": np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4), "table": np.cos(np.arange(40.0)).reshape(10, 4)}
PARAMS = jax.tree.map(jnp.asarray, PARAMS)


def documents(count, seed=0, most=4):
    rng = np.random.default_rng(seed)

    def image():
        return rng.normal(size=(*rng.integers(2, 12, 2), 3)).astype(np.float32)

    counts = rng.permutation(np.arange(count) % (most + 1))
    return [{"images": [image() for _ in range(k)], "text": rng.integers(0, 10, rng.integers(2, 20))} for k in counts]


def looped(fn, reduce=None, out=None):
    """What `rs.map` means, in plain Python."""

    def run(*lists):
        results = [fn(*element) for element in zip(*lists)]
        if reduce:
            return sum(results, jnp.zeros(())) / (max(len(results), 1) if reduce == "mean" else 1)
        return jnp.stack(results) if out == "stack" else results

    return run


def expected(fn, items, *shared):
    return loop(functools.partial(fn, *shared, each=looped), items)


def expected_gradient(loss, items):
    each = loop(lambda item: jax.value_and_grad(loss)(PARAMS, item, each=looped), items)
    return jax.tree.map(lambda *terms: np.mean(terms, axis=0), *each)


@contextlib.contextmanager
def folded(allowing=()):
    """Fails if a call within it needs real lists."""

    def refusal(self, path=None):
        assert isinstance(self, allowing), "It needs real lists."
        self.path = path

    with mock.patch.object(choice, "Done", wraps=choice.Done) as done:
        with mock.patch.object(choice.NeedsList, "__init__", refusal):
            yield
    assert done.called
