"""What a bucket does not prove of a traced batch's items is checked on the devices."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._core.leaves import is_inexact
from raggedshard._core.mesh import DataMesh
from raggedshard._core.sizes import Condition
from raggedshard._lower.deferred import deferred
from raggedshard._lower.padded.extent import highest
from raggedshard._plan.layout import Layout, split_table

_Result = TypeVar("_Result")


def run_checked(
    run: Callable[[jax.Array], _Result],
    table: jax.Array,
    layout: Layout,
    data_mesh: DataMesh,
    checks: Sequence[tuple[int, Condition]],
    complaint: str,
) -> _Result:
    """`run(table)`, unless an item of a cell fails its condition."""

    def fails(row: jax.Array) -> jax.Array:
        counts, slots = split_table(layout, row)
        cell_of_slot = (jnp.arange(len(slots))[:, None] >= jnp.cumsum(counts)).sum(axis=1)
        failed = jnp.zeros((), bool)
        for position, condition in checks:
            holds = condition.holds_on_device(slots[:, 1:].T, layout.cells[position].bucket)
            failed |= ((cell_of_slot == position) & jnp.logical_not(holds)).any()
        return failed

    return _run_unless(run, table, data_mesh, fails, jnp.any, complaint)


def run_counted(
    run: Callable[[jax.Array], _Result], table: jax.Array, layout: Layout, data_mesh: DataMesh, counts: np.ndarray
) -> _Result:
    """`run(table)`, if the number of items is one that `counts` marks."""
    if counts.all():
        return run(table)
    served = np.flatnonzero(counts)[1:].tolist()
    complaint = (
        f"The function uses the length of an all_gather, and was traced for {_spelled(served)} items, but this Batch "
        "has another number. Map outside jit, or take full batches from a Loader with batch_size and drop_last=True."
    )

    def held(row: jax.Array) -> jax.Array:
        return split_table(layout, row)[0].sum()

    return _run_unless(run, table, data_mesh, held, lambda each: jnp.asarray(~counts)[each.sum()], complaint)


def _spelled(counts: Sequence[int]) -> str:
    return f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else "".join(map(str, counts))


def _run_unless(
    run: Callable[[jax.Array], _Result],
    table: jax.Array,
    data_mesh: DataMesh,
    each: Callable[[jax.Array], jax.Array],
    fails: Callable[[jax.Array], jax.Array],
    complaint: str,
) -> _Result:
    """It `fails` by what `each` finds in the devices' tables. Every device then raises, so that none waits.

    An exported program has no way to raise. It gives NaN instead, or the largest value of another dtype.
    """

    def raise_if(failed: jax.Array) -> list[jax.Array]:
        if data_mesh.is_compile_only:  # Such devices have no host to call.
            return [failed]
        return [eqx.error_if(failed, failed, complaint, on_error="raise")]

    def report(by_device: jax.Array) -> jax.Array:
        failed = fails(by_device)
        return deferred("check", raise_if, (jax.typeof(failed),), exported=lambda failed: [failed])(failed)[0]

    def spoiled(x: jax.Array) -> jax.Array:
        return jnp.where(unreported, np.array(np.nan if is_inexact(x.dtype) else highest(x.dtype), x.dtype), x)

    unreported = data_mesh.gathered(each, report, whole=True)(table)
    return jax.tree.map(spoiled, run(jnp.where(unreported, 0, table)))
