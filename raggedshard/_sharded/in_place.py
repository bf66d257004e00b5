"""Flax under `rs.jit`: NNX objects are changed for the caller, and a Linen `TrainState`'s step is traced."""

from typing import NamedTuple

import jax

from raggedshard._interop import flax
from raggedshard._jax.types import PyTreeDef
from raggedshard._sharded import layouts
from raggedshard._sharded.contents import Call
from raggedshard._sharded.notices import Notices
from raggedshard._sharded.shard import UNITS


def with_traced_steps(leaves: list[object], treedef: PyTreeDef) -> list[object]:
    """`TrainState.create` starts the step as the Python 0, which would stay a number and compile at every step."""
    if int not in map(type, leaves):
        return leaves
    leaves = list(leaves)
    for node in jax.tree.leaves(treedef.unflatten(range(len(leaves))), flax.is_train_state):
        if flax.is_train_state(node) and type(node.step) is int and type(leaves[node.step]) is int:
            leaves[node.step] = jax.device_put(leaves[node.step])
    return leaves


class Updated(NamedTuple):
    """A result, with what the function did to NNX objects. Both are untied."""

    changes: flax.Changes
    result: object

    def deliver(self, graph: flax.Graph) -> object:
        """Change the caller's objects, and return the result, which may refer to them."""
        result, edits = graph.tie((self.result, self.changes.edits), UNITS)
        graph.apply(self.changes._replace(edits=edits))
        return result


def call_in_place(call: Call, is_sharded: bool, donated: bool, notices: Notices) -> object:
    """Under `jit`, make the untied `call`. Whatever takes the place of a sharded argument gets its layout.

    Returns the result, as an `Updated` if the caller has work to do. Objects that were `donated` get all their arrays.
    """
    graph = flax.Graph()
    fn = graph.tie(call[0], UNITS)
    own = len(graph.objects)
    args, kwargs = graph.tie(call[1:], UNITS)
    given = len(graph.objects)
    watch = flax.Watch(graph)
    with notices.watching((fn, args, kwargs)):
        result = fn(*args, **kwargs)
    untied = graph.untie(result, UNITS)
    is_functional = len(graph.objects) > given and not any(watch.changes())  # New objects take the old ones' memory.
    values, edits, deleted = watch.changes(range(own, given) if donated and not is_functional else ())
    edits = graph.untie(edits, UNITS)
    arguments = (call[0], *call[1], *call[2].values()) if is_sharded else ()
    if not (values or edits or graph.has_stand_ins):
        return layouts.like(arguments, result)
    if is_sharded:
        old = flax.Graph()
        old.tie(call, UNITS)
        values = {n: layouts.like([old.objects[n].get_raw_value()], value) for n, value in values.items()}
        for number, edit in edits.items():
            attributes = getattr(old.objects[number], "__dict__", {})
            edits[number] = {name: layouts.like([attributes.get(name)], value) for name, value in edit.items()}
    return Updated(flax.Changes(values, edits, deleted), layouts.like(arguments, untied))
