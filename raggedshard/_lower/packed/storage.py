"""What passes from stage to stage: which values are stored, and which are computed again."""

import collections
from collections.abc import Iterable, Sequence

from jax.extend.core import Var

from raggedshard._lower.packed.nodes import Node, Repeat, domain_of, width
from raggedshard._lower.packed.stages import Stage
from raggedshard._trace.walk import dtype_of, variables

_MOST_REPEATED = 24  # Equations that may be computed again in place of one stored value.
_MOST_READ = 2.5  # The bytes that those may read, as a multiple of that value's.


def fill_stages(
    nodes: Sequence[Node], stages: Sequence[Stage], homes: dict[Node, Stage], stored: set[Var]
) -> list[Stage]:
    """Give each stage its nodes, loads and stores. Returns those that are left with something to do."""
    makers = {var: node for node in nodes for var in node.outvars}
    order = {node: position for position, node in enumerate(nodes)}
    wanted: dict[Stage, dict[Var, None]] = collections.defaultdict(dict)
    for stage in reversed(stages):
        stage.stores = sorted(wanted[stage], key=lambda var: (order[makers[var]], makers[var].outvars.index(var)))
        sinks = [node for node, home in homes.items() if home is stage and node.role in ("sum", "write", "leave")]
        pending = [*sinks, *(makers[var] for var in stage.stores)]
        run: set[Node] = set()
        while pending:
            node = pending.pop()
            if node not in run:
                run.add(node)
                pending += [makers[v] for v in variables(node.invars) if v not in stored or homes[makers[v]] is stage]
        ordered = sorted(run, key=order.__getitem__)
        stage.nodes = [node for node in ordered if node.role != "shared" or node.cheap]
        own = {var for node in stage.nodes for var in node.outvars}
        for var in dict.fromkeys(var for node in stage.nodes for var in variables(node.invars)):
            if var in own and (var not in stored or homes[makers[var]] is stage):
                continue
            if makers[var].role == "shared":
                stage.shared.append(var)
            else:
                stage.loads.append(var)
                wanted[homes[makers[var]]][var] = None
    return [stage for stage in stages if stage.nodes or stage.is_boundary]


def kept_by_step(stages: Sequence[Stage]) -> dict[Var, Repeat]:
    """The values that a repeat keeps from each of its steps, because a later one reads them."""
    makers = {var: stage.repeat for stage in stages if stage.kind != "leave" for var in stage.stores}
    loaded = ((var, makers.get(var), stage.repeat) for stage in stages for var in stage.loads)
    return {var: maker for var, maker, reader in loaded if maker and maker is not reader}


def _readers(homes: dict[Node, Stage], makers: dict[Var, Node]) -> dict[Var, set[Stage]]:
    """The values that cross from one stage to others, with those others."""
    readers: dict[Var, set[Stage]] = collections.defaultdict(set)
    seen: set[tuple[Var, Stage]] = set()
    pending = [(var, stage) for node, stage in homes.items() for var in variables(node.invars)]
    while pending:
        var, stage = pending.pop()
        maker = makers[var]
        if (var, stage) in seen or homes.get(maker) is stage:
            continue
        seen.add((var, stage))
        if maker in homes and domain_of(var) is not None:
            readers[var].add(stage)
        else:
            pending += [(operand, stage) for operand in variables(maker.invars)]
    return readers


def all_crossing(nodes: Sequence[Node], homes: dict[Node, Stage]) -> set[Var]:
    """Every value that crosses. On a straight line storing is free, and the compiler decides what to compute again."""
    return set(_readers(homes, {var: node for node in nodes for var in node.outvars}))


def worth_storing(nodes: Sequence[Node], homes: dict[Node, Stage], word: int) -> set[Var]:
    """Of the values that cross, those that are not cheaper to compute again. An element takes at least a `word`."""
    makers = {var: node for node in nodes for var in node.outvars}
    readers = _readers(homes, makers)
    stored = {node.buffered for node in nodes if node.table or node.takes_over}
    stored |= {var for node in nodes if node.role in ("attention", "enter", "leave") for var in variables(node.invars)}

    def nbytes(some: Iterable[Var]) -> int:
        return sum(width(var) * max(word, dtype_of(var).itemsize) for var in some)

    def sources(var: Var) -> set[Var] | None:
        """What it would be computed from, if that is cheap."""
        pending = [var]
        passed: set[Node] = set()
        found: set[Var] = set()
        while pending and len(passed) <= _MOST_REPEATED:
            value = pending.pop()
            maker = makers[value]
            if maker in homes and (value in stored or not maker.cheap):
                found.add(value)
            elif maker in homes and maker not in passed:
                passed.add(maker)
                pending += variables(maker.invars)
        return None if pending else found

    for var in (var for node in nodes for var in node.outvars if var in readers):
        found = sources(var)
        own = nbytes([var])
        # At equal bytes the sources are stored, as other values may follow from them too. For an item stage they must
        # be smaller, since what it computes again is compiled for each bucket.
        room = own - any(stage.domain is None for stage in readers[var])
        if found is not None and nbytes(found - stored) <= room and nbytes(found) <= _MOST_READ * own:
            stored |= found
        else:
            stored.add(var)
    return stored
