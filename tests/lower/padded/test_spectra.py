"""Fourier transforms and eigenvalues along a ragged axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.signal import fftconvolve

import raggedshard as rs
from raggedshard._lower.padded.rules.fourier import _squares_modulo
from tests.helpers import assert_same, compiles, floats, loop, mesh_of, randoms, run_padded

ROUNDING = 2**-24  # A transform of a few points may happen to be more exact than one rounding.


def test_ffts_are_as_exact_as_the_loops_to_within_a_factor_of_four():
    def transforms(x, xp=jnp):
        return xp.fft.fft(x), xp.fft.ifft(x), xp.fft.rfft(x.real), xp.fft.irfft(x, len(x))

    def error(got, exact):
        return np.linalg.norm(np.asarray(got) - exact) / np.linalg.norm(exact)

    items = [real + 1j * imaginary for real, imaginary in randoms(*((2, n) for n in (1, 6, 1024, 46_341, 50_000)))]
    for x, ours, theirs in zip(items, run_padded(transforms, items, 2), loop(transforms, items)):
        for got, plain, exact in zip(ours, theirs, transforms(x.astype(np.complex128), np)):
            assert error(got, exact) <= 4 * max(error(plain, exact), ROUNDING)


@pytest.mark.parametrize("size", [2**16, 2**16 + 1, 1_500_007])
def test_squares_are_exact_beyond_int32(size):
    found = jax.jit(_squares_modulo, static_argnums=0)(size, np.int32(2 * size))
    np.testing.assert_array_equal(found, np.arange(size, dtype=np.int64) ** 2 % (2 * size))


def test_the_first_and_the_middle_term_of_real_data_are_real():
    items = [-abs(x) for x in randoms((6,), (7,), (10,))]
    for x, found in zip(items, run_padded(lambda x: jnp.stack([jnp.fft.fft(x), jnp.fft.ifft(x)]), items, 1)):
        assert (np.angle(found[:, 0]) == np.float32(np.pi)).all()
        assert len(x) % 2 or not found[:, len(x) // 2].imag.any()


def test_a_convolution_by_fft_and_its_gradient_take_one_compile_for_both_parities():
    loss = lambda w, x: jnp.sin(fftconvolve(x, w * jnp.ones(50), "same")).sum()
    total = rs.map(loss, in_axes=(None, 0), reduce="sum", buckets=rs.Buckets([90]), mesh=mesh_of(2), fallback="error")
    step = jax.jit(jax.value_and_grad(total))
    items = randoms((60,), (71,), (64,), (83,))
    (w,) = floats(0.25)
    with compiles() as seen:
        got = [step(w, batch) for batch in rs.Loader(items, batch_size=2, buckets=rs.Buckets([90]), mesh=mesh_of(2))]
    assert len(seen) == 1
    for found, some in zip(got, (items[:2], items[2:])):
        sums = np.concatenate([np.convolve(x, np.ones(50), "same") for x in some])
        assert_same(found, tuple(floats(np.sin(w * sums).sum(), np.cos(w * sums) @ sums)), 1e-4)


def laplacian(n):
    """Of a path, whose eigenvalues are known."""
    edges = np.eye(n, k=1, dtype=np.float32) + np.eye(n, k=-1, dtype=np.float32)
    return np.diag(edges.sum(axis=1)) - edges


def test_eigenvalues_are_exact_at_any_scale():
    cases = [(n, scale) for n in (1, 2, 9) for scale in floats(1e-25, -1, 1e25)]
    found = run_padded(jnp.linalg.eigvalsh, [scale * laplacian(n) for n, scale in cases], 2)
    for (n, scale), values in zip(cases, found):
        assert_same(values / abs(scale), np.sort(np.sign(scale) * floats(*(2 - 2 * np.cos(np.pi * np.arange(n) / n)))))


def test_eigenvalues_read_only_their_triangle():
    items = [np.where(np.tri(n, dtype=bool).T, laplacian(n), np.nan) for n in (3, 4)]
    fn = lambda a: jnp.linalg.eigvalsh(a, "U", symmetrize_input=False)
    assert_same(run_padded(fn, items, 1), loop(fn, items))


def test_eigenvectors_fall_back_and_say_why():
    fn = lambda a: (jnp.linalg.eigvalsh(a), jnp.linalg.eigh(a).eigenvectors)
    items = [laplacian(3), laplacian(4)]
    with pytest.warns(rs.FallbackWarning, match=r"eigenvectors of a ragged matrix.*signs.*test_spectra\.py.*eigvalsh"):
        assert_same(rs.map(fn, buckets=1, mesh=mesh_of(1))(items), loop(fn, items))
