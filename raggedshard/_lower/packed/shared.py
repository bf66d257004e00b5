"""The values that are the same for all items, and when each is computed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import jax
from jax.extend.core import JaxprEqn, Var

from raggedshard._lower.packed.flatten import needed_for
from raggedshard._lower.packed.repeats import derived
from raggedshard._lower.packed.shards import Shard, keeps_shards
from raggedshard._lower.padded.interpret import evaluate
from raggedshard._trace.walk import FlatTrace, variables

Weight: TypeAlias = jax.Array | Shard


class SharedValues:
    """Most are computed once, before the stages. Those that follow from a step or a shard are *late*: each reader
    computes its own, and so nothing that is gathered outlives the stage that uses it.
    """

    def __init__(
        self, eqns: Sequence[JaxprEqn], inputs: Mapping[Var, Weight], steps: Iterable[Var], wanted: Sequence[Var]
    ) -> None:
        eqns = needed_for(wanted, eqns)
        self.shards = {var: value for var, value in inputs.items() if isinstance(value, Shard)}
        self._by_step = derived(eqns, steps)
        late = self._by_step | derived(eqns, self.shards)
        self._late = [eqn for eqn in eqns if eqn.outvars[0] in late]
        self._makers = {var: position for position, eqn in enumerate(self._late) for var in eqn.outvars}
        self._in_shards = set(self.shards)
        for eqn in self._late:
            if keeps_shards(eqn) and isinstance(eqn.invars[0], Var) and eqn.invars[0] in self._in_shards:
                self._in_shards.update(eqn.outvars)
        read = [*wanted, *(var for eqn in self._late for var in variables(eqn.invars))]
        early = [var for var in dict.fromkeys(read) if var not in late]
        plain = {var: value for var, value in inputs.items() if not isinstance(value, Shard)}
        jaxpr = FlatTrace([], list(plain), needed_for(early, eqns), [*early], [])
        self._early = dict(zip(early, evaluate(jaxpr, list(plain.values()))))

    def read(self, wanted: Sequence[Var], given: Mapping[Var, Weight]) -> list[jax.Array]:
        """`given` has the step, and may have any other late value or shard."""
        eqns, needed = self._needed(wanted, given)
        values: dict[Var, Weight] = {var: self.shards[var] for var in needed if var in self.shards} | dict(given)
        gathered: dict[Var, jax.Array] = {}

        def whole(var: Var) -> jax.Array:
            value = values[var] if var in values else self._early[var]
            if isinstance(value, Shard) and var not in gathered:
                gathered[var] = value.whole()
            return gathered[var] if isinstance(value, Shard) else value

        for eqn in eqns:
            if eqn.outvars[0] in self._in_shards:
                shard = values[variables(eqn.invars)[0]]
                assert isinstance(shard, Shard)
                indices = [whole(x) if isinstance(x, Var) else x.val for x in eqn.invars[1:]]
                values |= {var: shard.through(eqn, var, indices) for var in eqn.outvars if var in needed}
            else:
                operands = variables(eqn.invars)
                results = evaluate(FlatTrace([], operands, [eqn], list(eqn.outvars), []), list(map(whole, operands)))
                values |= zip(eqn.outvars, results)
        return list(map(whole, wanted))

    def sources(self, wanted: Sequence[Var], given: Mapping[Var, Weight]) -> list[Var]:
        """The sharded inputs that reading these would gather from."""
        return [var for var in self._needed(wanted, given)[1] if var in self.shards]

    def before_loop(self, wanted: Sequence[Var], given: Mapping[Var, Weight]) -> dict[Var, Weight]:
        """What a repeat that reads these would otherwise compute from whole weights, alike in every step."""
        by_step = (eqn for eqn in self._needed(wanted, given)[0] if eqn.outvars[0] in self._by_step)
        read = dict.fromkeys([*wanted, *(var for eqn in by_step for var in variables(eqn.invars))])
        fixed = [var for var in read if var in self._makers and var not in self._by_step and var not in self._in_shards]
        return dict(zip(fixed, self.read(fixed, given)))

    def _needed(self, wanted: Sequence[Var], given: Mapping[Var, Weight]) -> tuple[list[JaxprEqn], dict[Var, None]]:
        """The late equations that lead to these, and the variables on the way."""
        positions: set[int] = set()
        needed: dict[Var, None] = {}
        pending = list(wanted)
        while pending:
            var = pending.pop()
            if var not in needed and var not in given:
                needed[var] = None
                if var in self._makers:
                    positions.add(self._makers[var])
                    pending += variables(self._late[self._makers[var]].invars)
        return [self._late[position] for position in sorted(positions)], needed
