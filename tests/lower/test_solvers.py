"""Lineax, Optimistix and Diffrax, and other libraries' primitives at large, run in the device program."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of, packing, run_padded
from tests.optional import require

pytestmark = pytest.mark.slow

TIMES = [np.linspace(0.5, 2, n, dtype=np.float32) for n in (5, 9)]


def programs(seen):
    """The libraries compile a few scalar operations of their own."""
    return sum("ragged_map" in info["fun_name"] for info in seen)


def line(t):
    lx = require("lineax")
    return lx.linear_solve(lx.MatrixLinearOperator(jnp.vander(t, 2)), 2 * t + 1, lx.QR()).value


def smoothed(solver, scale, t):
    lx = require("lineax")
    kernel = jnp.exp(-scale * (t[:, None] - t) ** 2) + jnp.eye(t.shape[0])
    return lx.linear_solve(lx.MatrixLinearOperator(kernel, lx.positive_semidefinite_tag), t, solver).value


@pytest.mark.parametrize("padding", ["auto", "none", "manual"])
def test_least_squares_runs_in_one_program(padding):
    lx = require("lineax")

    def by_hand(t):
        matrix = jnp.where(t.mask[:, None], jnp.vander(t.data, 2), 0)
        return lx.linear_solve(lx.MatrixLinearOperator(matrix), 2 * t.data + 1, lx.QR()).value

    mapped = rs.map(by_hand if padding == "manual" else line, padding=padding, mesh=mesh_of(2), fallback="error")
    with compiles() as seen:
        got = mapped(TIMES)
    np.testing.assert_allclose(got, [[2, 1]] * 2, atol=1e-4)
    assert programs(seen) == 1


def test_a_solver_keeps_its_branch_on_the_shape():
    """One point leaves the line underdetermined."""
    items = [TIMES[0][:1], *TIMES]
    assert_same(run_padded(line, items), loop(line, items), 1e-4)


@pytest.mark.parametrize("name", ["Cholesky", "LU", "CG"])
def test_a_ragged_solve_and_its_gradient_run_padded(name):
    solver = getattr(require("lineax"), name)(*[1e-6, 1e-6] * (name == "CG"))
    fn = jax.value_and_grad(lambda t: jnp.sin(smoothed(solver, 1.0, t)).sum())
    with packing():
        assert_same(run_padded(fn, TIMES)[:1], loop(fn, TIMES[:1]), 1e-4)


def test_the_callers_gradient_passes_through_a_solve():
    solver = require("lineax").QR()

    def loss(scale, t):
        return smoothed(solver, scale, t).sum()

    mapped = rs.map(loss, in_axes=(None, 0), reduce="sum", buckets=rs.Buckets([(11,)]), fallback="error")
    want = jax.jit(jax.grad(lambda scale: sum(loss(scale, t) for t in TIMES)))(2.0)
    assert_same(jax.jit(jax.grad(lambda scale: mapped(scale, TIMES)))(2.0), want, 1e-4)


def test_only_a_real_item_fails_a_solve():
    """The scan's padded steps, like the filler in a tile, would solve with NaN."""
    lx = require("lineax")

    def inverses(t):
        return jax.lax.map(lambda x: lx.linear_solve(lx.MatrixLinearOperator(x * jnp.eye(2)), jnp.ones(2)).value, t)

    assert_same(run_padded(inverses, TIMES), [np.stack([1 / t, 1 / t], 1) for t in TIMES])
    with pytest.raises(Exception, match="linear solver"):
        run_padded(inverses, [0 * t for t in TIMES], devices=1)


def test_levenberg_marquardt_runs_padded():
    optx = require("optimistix")

    def fit(t):
        def residuals(p, _):
            return p[0] * jnp.exp(-p[1] * t) - 2 * jnp.exp(-0.7 * t)

        return optx.least_squares(residuals, optx.LevenbergMarquardt(1e-6, 1e-6), jnp.ones(2)).value

    with compiles() as seen:
        got = run_padded(fit, TIMES)
    np.testing.assert_allclose(got, [[2, 0.7]] * 2, atol=1e-4)
    assert programs(seen) == 1


def test_an_implicit_ode_solver_equals_the_loop():
    dfx = require("diffrax")

    def decay(y):
        term, control = dfx.ODETerm(lambda t, y, _: -y * y.mean()), dfx.PIDController(1e-3, 1e-5)
        return dfx.diffeqsolve(term, dfx.Kvaerno3(), 0.0, 1.0, 0.1, y, stepsize_controller=control).ys

    with compiles() as seen:
        got = run_padded(decay, TIMES)
    assert_same(got[:1], loop(decay, TIMES[:1]), 1e-4)
    assert programs(seen) == 1


def primitive(lowered, on_cpu=None):
    """Its eager form is not what `jit` runs."""
    made = Primitive("centred")
    made.def_impl(lambda x: x)
    made.def_abstract_eval(lambda x: x)
    mlir.register_lowering(made, mlir.lower_fun(lowered, multiple_results=False))
    if on_cpu:
        mlir.register_lowering(made, mlir.lower_fun(on_cpu, multiple_results=False), platform="cpu")
    return lambda x: made.bind(x)


def test_a_primitive_is_masked_as_jit_would_lower_it():
    fn = primitive(lambda x: x - x.mean() if x.shape[0] > 6 else x / x.sum())
    assert_same(run_padded(fn, TIMES), loop(fn, TIMES))


def test_a_primitive_beside_a_convolution_is_masked():
    conv, centred = eqx.nn.Conv1d(1, 2, 3, key=jax.random.key(0)), primitive(lambda x: x - x.mean())

    def fn(t):
        return centred(conv(t[None]))

    assert_same(run_padded(fn, TIMES), loop(fn, TIMES))


def test_a_primitive_with_a_lowering_for_the_platform_keeps_it():
    fn = primitive(lambda x: x + 1, on_cpu=lambda x: x + 2)
    with pytest.warns(rs.FallbackWarning, match="'centred'"):
        assert_same(rs.map(fn)(TIMES), [t + 2 for t in TIMES])


def test_a_solve_runs_on_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))):
        np.testing.assert_allclose(rs.map(line, buckets=1, fallback="error")(TIMES), [[2, 1]] * 2, atol=1e-4)
