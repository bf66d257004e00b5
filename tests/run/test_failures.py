"""A device that fails or is slow. A fault here aborts the process, so the cases in `uneven.py` get their own."""

import os
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import raggedshard as rs
from tests.helpers import floats, mesh_of, packing, profile
from tests.run.uneven import PATIENCE

pytestmark = pytest.mark.slow

ITEMS = [floats(1, 1), floats(-1, -1, -1), floats(1, 1, 1, 1)]


@pytest.mark.cpu_profile
@pytest.mark.cpu_only
def test_no_device_is_left_waiting():
    flags = f"{os.environ['XLA_FLAGS']} --xla_cpu_collective_call_warn_stuck_timeout_seconds=1"
    flags += f" --xla_cpu_collective_call_terminate_timeout_seconds={PATIENCE}"
    command = [sys.executable, "-m", "pytest", "-n0", "-q", str(Path(__file__).with_name("uneven.py"))]
    done = subprocess.run(command, env=os.environ | {"XLA_FLAGS": flags}, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.cpu_profile
def test_only_work_that_may_be_long_leaves_its_sum_to_a_second_launch():
    def adds_up_itself(fn):
        return "all_reduce" in rs.map(fn, reduce="sum", buckets=1, mesh=mesh_of(2)).lower(ITEMS).as_text()

    def counted(steps):
        return lambda x: jax.lax.fori_loop(0, steps, lambda _, y: jnp.sin(y), x.sum())

    assert adds_up_itself(counted(1000))
    assert not adds_up_itself(counted(10**9))
    assert not adds_up_itself(lambda x: jax.lax.while_loop(lambda y: y < 9, jnp.exp, x.sum()))


def test_a_lone_accelerator_names_the_item_without_a_further_wait():
    def checked(x):
        return eqx.error_if(x.sum(), x.sum() < 0, "negative")

    with profile("gpu"):
        mapped = rs.map(checked, reduce="sum", buckets=1, mesh=mesh_of(1))
        assert mapped.lower(ITEMS).as_text().count("stablehlo.case") == 1
        with pytest.raises(Exception, match=r"Item 1 failed.*negative"):
            jax.block_until_ready(mapped(ITEMS))


@pytest.mark.parametrize(
    ("debugging", "filler"), [(jax.debug_nans, jnp.nan), (jax.debug_infs, jnp.inf)], ids=["nan", "inf"]
)
def test_debugging_finds_nothing_in_the_room_around_large_results(debugging, filler):
    with packing(filler=filler), debugging(True):
        mapped = rs.map(lambda x: jnp.broadcast_to(x, (2**20, len(x))), buckets=1, mesh=mesh_of(2))
        assert mapped(ITEMS)[1].sum() == -3 * 2**20


def test_a_derivative_never_takes_a_second_answer_of_the_host():
    drawn = []
    draw = lambda _: drawn.append(0) or np.float32(len(drawn))
    loss = lambda w, x: w * io_callback(draw, jnp.float32(0), x.sum())
    mapped = rs.map(loss, in_axes=(None, 0), reduce="sum", mesh=mesh_of(1))
    assert rs.value_and_grad(loss, reduce="sum", mesh=mesh_of(1))(jnp.float32(1), ITEMS) == (6, 6)
    for total in (lambda w: mapped(w, ITEMS), lambda w: rs.distribute([lambda: loss(w, ITEMS[0])], mesh=mesh_of(2))[0]):
        with pytest.raises(rs.RaggedError, match="io_callback that returns a value"):
            jax.grad(total)(1.0)
