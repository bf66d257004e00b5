"""A mapping inside the caller's `shard_map` or `pmap`, where it runs on that one device."""

import itertools
from collections.abc import Hashable, Sequence

import jax

from raggedshard._batch.batch import Batch, frame_of, placement_of, table_of
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_inexact
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._jax.variance import varying_in
from raggedshard._run.last_resort import UnfitProgramError
from raggedshard._run.prepared import Prepared
from raggedshard._run.task import Task
from raggedshard._trace.trace import Trace
from raggedshard._trace.walk import equations

_UNCHECKED = "unless shard_map has check_vma=False"


def vet(prepared: Prepared, task: Task, shared: Sequence[Array], mapped: Sequence[object]) -> None:
    """Raise if the function would mean something else in the program than it does in the caller's loop."""
    batches = [arg for arg in mapped if isinstance(arg, Batch) and placement_of(arg) is None]
    is_split = any(len(table_of(batch)) != frame_of(batch).layout.devices for batch in batches)
    if is_split and (task.axis_name is not None or (prepared.example and prepared.example.common is not None)):
        raise RaggedError(
            "shard_map has split this Batch, but axis_name, out_axes and changes to NNX objects need all its items. "
            "Call the mapping outside shard_map."
        )
    axes = jax.sharding.get_abstract_mesh().manual_axes
    typed = compat.checks_variance()
    for trace in {code.trace for code in prepared.traces()}:
        used = [name for effect in trace.jaxpr.effects if (name := getattr(effect, "name", None)) in axes]
        if used and (typed or batches):  # With a batch, devices may take different numbers of steps.
            raise UnfitProgramError(f"it uses the enclosing axis {used[0]!r}, which is better done outside the mapping")
        if typed and not task.divided:
            _vet_gradients(trace, shared, mapped, varying_in([table_of(batch) for batch in batches]))


def _vet_gradients(
    trace: Trace, shared: Sequence[Array], mapped: Sequence[object], of_sizes: frozenset[Hashable]
) -> None:
    """JAX adds a gradient up over devices where a shared value meets one that varies. In the program, all do vary."""
    if not (axes := varying_in((trace.consts, shared, mapped))):
        return
    eqns = list(equations(trace.jaxpr))
    if any("transpose(" in str(eqn.source_info.name_stack) for eqn in eqns):
        raise UnfitProgramError(f"it takes a gradient, which may be added up over devices {_UNCHECKED}")
    own = frozenset.intersection(*map(varying_in, jax.tree.leaves(mapped)), axes)
    inputs = [*map(varying_in, (*trace.consts, *shared)), of_sizes, of_sizes]
    inputs += [own] * (len(trace.consts) + len(trace.jaxpr.invars) - len(inputs))
    moving = [x for x in jax.tree.leaves((trace.consts, shared, mapped)) if isinstance(x, compat.Tracer)]
    if any(varying_in(x) != axes for x in moving if is_inexact(x.dtype)):
        if any(eqn.primitive.name == "custom_vjp_call" for eqn in eqns):
            raise UnfitProgramError(
                f"its custom_vjp may be given a gradient that is added up over devices {_UNCHECKED}"
            )
    for result in range(len(trace.outputs)):
        if of_sizes.union(*itertools.compress(inputs, compat.inputs_of(trace.jaxpr, result))) != axes:
            raise UnfitProgramError(f"a result is the same on several devices, which its type must say {_UNCHECKED}")
