"""Random programs over ragged arrays. `python -m tests.masking.programs FIRST LAST` checks a range of seeds.

With `packed` after those, it forces packing on.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import raggedshard as rs
from raggedshard._packed.nodes import ITEMS
from tests.helpers import assert_same, mesh_of, packing, padded_items, roomy_bucket, staged_traces


def along(fn):
    """Apply `fn(x, k)` with the chosen axis first."""
    return lambda x, axis, k: jnp.moveaxis(fn(jnp.moveaxis(x, axis, 0), k), 0, axis)


def only(x, axis, value, others):
    return [value if other == axis else others for other in range(x.ndim)]


def convolve(x, k):
    kernel = np.linspace(-1, 1.5, 2 + k % 3, dtype=np.float32)[None, None]
    rows = x.reshape(x.shape[0], -1).T[:, None]
    out = lax.conv_general_dilated(rows, kernel, [1 + k % 2], "SAME", rhs_dilation=[1 + k // 4])
    return out[:, 0].T.reshape(out.shape[-1], *x.shape[1:])


def pool(x, axis, k):
    init, op = [(-jnp.inf, lax.max), (0.0, lax.add), (jnp.inf, lax.min)][k % 3]
    return lax.reduce_window(x, init, op, only(x, axis, 2 + k % 2, 1), only(x, axis, 1 + k // 3, 1), "SAME")


def attend(x, _):
    rows = x.reshape(x.shape[0], -1)
    return (jax.nn.softmax(rows @ rows.T / rows.shape[1]) @ rows).reshape(x.shape)


def scrambled(count, k, below):
    return (jnp.arange(count) * (k + 2) + k) % below


def settle(x, axis, k):
    return lax.while_loop(
        lambda c: c[1] < 2 + k % 2, lambda c: (c[0] - c[0].mean(axis, keepdims=True) / 2, c[1] + 1), (x, 0)
    )[0]


# Each takes an array, an axis and a small integer. All are continuous, so rounding cannot flip a result.
OPERATIONS = {
    "tanh": lambda x, axis, k: jnp.tanh(x) + k / 9,
    "centre": lambda x, axis, k: x - x.mean(axis, keepdims=True),
    "standardise": lambda x, axis, k: x / (1 + x.std()),
    "extreme": lambda x, axis, k: x + [jnp.max, jnp.min][k % 2](x, axis, keepdims=True) / 2,
    "reduce": lambda x, axis, k: jax.nn.logsumexp(x, axis) if x.ndim > 1 else x[:, None] * x[None, :3],
    "softmax": lambda x, axis, k: jax.nn.softmax(x, axis) * 3,
    "cumulative": lambda x, axis, k: [lax.cumsum, lax.cummax, lax.cumlogsumexp][k % 3](x, axis, k > 2) / 3,
    "flip": lambda x, axis, k: jnp.flip(x, axis),
    "transpose": lambda x, axis, k: jnp.moveaxis(x, axis, -1),
    "roll": lambda x, axis, k: jnp.roll(x, k - 2, axis),
    "slice": along(lambda x, k: x[[np.s_[::2], np.s_[:4], np.s_[-3:], np.s_[::-2]][k % 4]]),
    "half": along(lambda x, k: x[x.shape[0] // 2 :]),
    "concatenate": along(lambda x, k: jnp.concatenate([x[k % 3 :], -x, x[:1]])),
    "pad": lambda x, axis, k: jnp.pad(x, only(x, axis, (k % 2, 1), (0, 0)), ["constant", "edge", "reflect"][k % 3]),
    "tile": lambda x, axis, k: jnp.tile(x, only(x, axis, 2, 1)),
    "repeat": lambda x, axis, k: jnp.repeat(x, 2, axis),
    "merge": lambda x, axis, k: x.reshape(-1, *x.shape[2:]),
    "reshape": lambda x, axis, k: x.reshape(x.shape[::-1]),
    "pairs": along(lambda x, k: jnp.concatenate([x, x[: x.shape[0] % 2]]).reshape(-1, 2, *x.shape[1:]).mean(1)),
    "sort": lambda x, axis, k: jnp.sort(x, axis, descending=k > 2),
    "top k": lambda x, axis, k: lax.top_k(x, min(2, x.shape[-1]))[0],
    "gather": along(lambda x, k: x[scrambled(x.shape[0] + 1, k, x.shape[0] + 2) - 1]),
    "scatter": along(lambda x, k: x.at[scrambled(x.shape[0], k, x.shape[0] + 1)].add(x / 2)),
    "assign": along(lambda x, k: x.at[1:].set(x[:-1])),
    "dynamic slice": along(lambda x, k: lax.dynamic_slice_in_dim(x, jnp.int32(k), (x.shape[0] + 1) // 2)),
    "convolve": along(convolve),
    "pool": pool,
    "attend": along(attend),
    "scan": along(lambda x, k: lax.scan(lambda c, v: (jnp.tanh(c / 2 + v),) * 2, x[0], x, reverse=k > 2)[1]),
    "while": settle,
    "cond": lambda x, axis, k: lax.cond(jnp.asarray(x.size % 3) > 0, lambda: jnp.flip(x, axis), lambda: x - x.mean()),
    "branch": lambda x, axis, k: -x if x.shape[axis] % 2 == k % 2 else x + 1,
    "position": lambda x, axis, k: x + jnp.arange(x.size).reshape(x.shape) / x.size,
    "dropout": lambda x, axis, k: x * jax.random.bernoulli(jax.random.key(k), 0.7, x.shape),
    "gradient": lambda x, axis, k: jax.grad(lambda x: jnp.sin(jnp.cumsum(x, axis) - x.mean()).sum())(x) / 3,
    "remat": lambda x, axis, k: jax.checkpoint(lambda x: x * jnp.tanh(x.mean(axis, keepdims=True) + 1))(x),
}


def check(seed):
    """Compare one program with the loop, and return whether it ran padded."""
    rng = np.random.default_rng(seed)
    steps = [(str(rng.choice(list(OPERATIONS))), *rng.integers(6, size=2).tolist()) for _ in range(rng.integers(5, 9))]

    def program(x):
        for name, axis, k in steps:
            x = OPERATIONS[name](x, axis % x.ndim, k)
        return x

    ragged = int(rng.integers(1, 4))
    shapes = np.transpose([rng.choice(np.arange(1, 10), 3, replace=False) for _ in range(ragged)])
    items = [rng.standard_normal((*shape, *[2] * (ragged < 3 and seed % 2)), np.float32) for shape in shapes]
    mapped = rs.map(program, buckets=roomy_bucket(items, 1 + seed % 3), mesh=mesh_of(2))
    with warnings.catch_warnings(record=True, action="always") as fallbacks:
        got = mapped(items)
    for item, result in zip(items, got):
        expected = jax.jit(program)(item)
        if result.shape == expected.shape and not np.allclose(result, expected, atol=1e-4):
            # XLA can miscompile the loop itself, as for `x.at[1:].set(x[:-1])` in place.
            stepwise = program(jnp.asarray(item))
            if not np.allclose(stepwise, expected, atol=1e-2):
                print(f"seed {seed}: jit differs from JAX run one operation at a time, which is taken instead")
                expected = stepwise
        try:
            assert_same(result, expected, 1e-4)
        except AssertionError as error:
            raise AssertionError(f"{steps} on {item.shape}") from error
    return not fallbacks and padded_items(mapped.plan(items), items) == len(items)


def check_packed(seed):
    """With packing forced on: whether any of its own equations ran on packed rows; `None` with several ragged axes."""
    with packing(), staged_traces() as traces:
        check(seed)
    staged = [one for one in traces if one is not None]
    if any(len(one.padded.trace.origin.witness) > 1 for one in staged) or not staged:
        return None
    nodes = [
        node for one in staged for stage in one.stages if stage.domain not in (None, ITEMS) for node in stage.nodes
    ]
    return any(node.role in ("row", "segment") and node.eqn.primitive.name != "copy" for node in nodes)


if __name__ == "__main__":
    from tests import conftest

    conftest.eager.staging = conftest.poisoned([np.nan])
    seeds, packed, outcomes = range(int(sys.argv[1]), int(sys.argv[2])), sys.argv[3:] == ["packed"], []
    for seed in seeds:
        try:
            outcomes.append((check_packed if packed else check)(seed))
        except Exception as error:
            print(f"seed {seed}: {error!r}"[:400], flush=True)
        if seed % 20 == 0:
            jax.clear_caches()
    failed, counted = len(seeds) - len(outcomes), outcomes.count(True) + outcomes.count(False)
    what = f"of {counted} with one ragged axis had a row or segment stage" if packed else "ran padded"
    print(f"{len(seeds)} programs, {failed} failed, {outcomes.count(True)} {what}")
    sys.exit(failed > 0)
