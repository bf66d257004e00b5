"""The oracle, which is the plain loop, and ways to force padding and to count compiles."""

import contextlib
import functools
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import raggedshard as rs
from raggedshard._batch import host
from raggedshard._core import mesh
from raggedshard._core.backend import GPU, TPU
from raggedshard._run import engine, task
from raggedshard._run.program import derivative
from raggedshard._trace.faults import without_faults

clean_staging = host.staging


def poisoned(chosen):
    """A `host.staging` that fills with `chosen[0]`, or with something like it."""

    def staging(shape, dtype, zeroed=True):
        array = clean_staging(shape, dtype)
        if jax.dtypes.issubdtype(array.dtype, np.inexact):
            array[...] = np.minimum(chosen[0], float(jax.dtypes.finfo(array.dtype).max))
        else:
            array[...] = 1 if array.dtype == bool else 101 if np.isnan(chosen[0]) else 3
        return array

    return staging


def packing(**changes):
    """Within it, whatever can run packed does: in blocks that items straddle, with NaN after the last row."""
    small = {"block_rows": 4, "block_elements": 1, "pack_blocks": 5, "always_packs": True, "filler": np.nan}
    if jax.default_backend() == "gpu":
        forced = mesh.of_accelerator(jax.devices()[0])._replace(**small | changes)
        return mock.patch.object(mesh, "of_accelerator", lambda _: forced)
    return mock.patch.object(mesh, "CPU", mesh.CPU._replace(packs_images=not mesh.CPU.straight, **small | changes))


def profile(name):
    """Within it, CPU devices get the plans and programs of a "gpu" or a "tpu", but for the limit that LAPACK needs."""
    backend = {"gpu": GPU, "tpu": TPU}[name]
    return mock.patch.object(mesh, "CPU", backend._replace(lapack_tile_work=mesh.CPU.lapack_tile_work))


def padding_images():
    """Within it, convolutions run at buckets' shapes, as they do on an accelerator."""
    return mock.patch.object(mesh, "CPU", mesh.CPU._replace(packs_images=False))


@contextlib.contextmanager
def staged_traces():
    """Yields a list that gains, for each trace of a function or of its derivative, its stages or `None`."""
    found = []

    def spying(module, name):
        make = getattr(module, name)

        def spy(*args, **kwargs):
            cut = make(*args, **kwargs)
            found.append(cut.staged)
            return cut

        return mock.patch.object(module, name, spy)

    with spying(task, "stage"), spying(derivative, "cut"):
        yield found


def only_launch(mapped, *args):
    """The executable and the placement of a call that has one launch."""
    with mock.patch.object(engine.Prepared, "report", lambda self, *_, **__: self.launches):
        ((executable, _, placement),) = mapped.plan(*args)
    return executable, placement


@functools.cache
def mesh_of(devices):
    return jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("data",))


def randoms(*shapes, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def floats(*values):
    return np.array(values, np.float32)


def unmaskable(x):
    """Twice `x`, by the primitive `tridiagonal_solve`, which has no masking rule."""
    zeros = jnp.zeros(x.shape[0], x.dtype)
    return jax.lax.linalg.tridiagonal_solve(zeros, zeros + 0.5, zeros, x.reshape(x.shape[0], -1)).reshape(x.shape)


@eqx.filter_jit
@without_faults
def _one(fn, *item):
    return fn(*item)


def loop(fn, *lists):
    """`jit` of each item, less the compiler's known faults."""
    return [_one(fn, *item) for item in zip(*lists)]


def assert_same(got, want, tolerance=1e-5):
    """Equal in structure, shape and dtype; floats to within `tolerance` of the leaf's scale."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        if not eqx.is_array(b):
            assert a == b
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if tolerance and jax.dtypes.issubdtype(b.dtype, np.inexact):
            a, b = (np.asarray(x).astype(np.complex128) for x in (a, b))
            scale = np.abs(b[np.isfinite(b)]).max(initial=1)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(a, b)


def shapes_in(tree):
    return [leaf.shape for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)]


def padded_items(plan, items):
    """How many items run at a shape that is not their own."""

    def is_shape(value):
        return isinstance(value, tuple) and all(isinstance(size, int) for size in value)

    return sum(jax.tree.leaves(padded, is_shape) != shapes_in(x) for padded, x in zip(plan.padded_shapes, items))


def roomy_bucket(items, extra=3):
    """One bucket, larger than every item along each axis on which they differ; along all, for one item."""
    shapes = []
    for column in zip(*map(shapes_in, items)):
        sizes = np.array(column).reshape(len(items), -1)
        varies = (sizes != sizes[0]).any(axis=0) | (len(items) == 1)
        shapes.append(tuple((sizes.max(axis=0) + extra * varies).tolist()))
    return rs.Buckets([shapes])


def run_padded(fn, items, devices=3, **options):
    """Map with no fallback, having checked that every item really is padded."""
    mapped = rs.map(fn, buckets=roomy_bucket(items), mesh=mesh_of(devices), fallback="error", **options)
    assert padded_items(mapped.plan(items), items) == len(items)
    return mapped(items)


_counters = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **info: [seen.append(info) for seen in _counters if event.endswith("backend_compile_duration")]
)


@contextlib.contextmanager
def compiles():
    """Yields a list that gains an entry for each program compiled, by anything."""
    _counters.append([])
    try:
        yield _counters[-1]
    finally:
        _counters.pop()
