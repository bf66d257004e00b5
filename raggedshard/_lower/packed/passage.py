"""One pack's way through the stages and their repeats. How a stage runs, and where its values lie, is the emitter's."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from raggedshard._jax import compat
from raggedshard._lower.packed.nodes import Node, Repeat
from raggedshard._lower.packed.records import Slabs
from raggedshard._lower.packed.repeats import LAST, OF_STEP, STACKED
from raggedshard._lower.packed.shared import SharedValues, Weight
from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._lower.packed.stages import Stage
from raggedshard._lower.packed.tally import Moment, Scattered, Tally
from raggedshard._trace.walk import variables


class Common:
    """What all the packs of a device share. If the totals are `scattered`, the devices must run them in step."""

    def __init__(self, staged: StagedTrace, inputs: Sequence[Weight], scattered: Scattered | None) -> None:
        self.staged = staged
        self.scattered = scattered
        wanted = [*dict.fromkeys([*(var for stage in staged.stages for var in stage.shared), *staged.totals.reads])]
        self.shared = SharedValues(
            staged.flat.eqns, dict(zip(staged.inputs, inputs, strict=True)), staged.steps, wanted
        )
        self.tally = Tally(staged.totals, scattered)

    def anywhere(self, flag: jax.Array) -> jax.Array:
        """Whether it holds on this device, or on any with which that keeps step."""
        return flag if self.scattered is None else lax.psum(flag.astype(np.int32), self.scattered.devices) > 0

    def moment(self, items: jax.Array, given: dict[Var, Weight]) -> Moment:
        return Moment(lambda var: self.shared.read([var], given)[0], items)

    def totals(self, running: Sequence[jax.Array], items: jax.Array) -> list[jax.Array]:
        return self.tally.finish(running, self.moment(items, {}))


class State(NamedTuple):
    """What stages change."""

    arrays: list[jax.Array]  # The emitter's own.
    stacks: list[jax.Array]  # For each value that is kept by step.
    running: list[jax.Array]  # The tally's.
    slabs: Slabs


@dataclasses.dataclass(eq=False)
class Passage(abc.ABC):
    """A value has a row for each of its domain's. Those that enter or leave a repeat are among the `values`."""

    common: Common
    items: jax.Array
    state: State
    values: dict[Var, jax.Array] = dataclasses.field(default_factory=dict, init=False)
    given: dict[Var, Weight] = dataclasses.field(default_factory=dict, init=False)  # As for `SharedValues.read`.
    repeat: Repeat | None = dataclasses.field(default=None, init=False)  # That in hand.

    @property
    def step(self) -> jax.Array:
        assert self.repeat is not None
        return self.common.shared.read([self.repeat.step], self.given)[0]

    def is_made_in_stack(self, var: Var) -> bool:
        """Whether a value that is kept by step is written straight to its stack."""
        return False

    @abc.abstractmethod
    def type_of(self, var: Var) -> jax.ShapeDtypeStruct: ...

    @abc.abstractmethod
    def read(self, var: Var) -> jax.Array:
        """With the type of `type_of`."""

    @abc.abstractmethod
    def emit(
        self, stage: Stage, shared: list[jax.Array], sums: list[jax.Array], slabs: Slabs
    ) -> tuple[list[jax.Array], Slabs]:
        """Run a stage and keep what it stores. Returns its new sums and slabs."""

    @abc.abstractmethod
    def in_turn(self, stages: Sequence[Stage], run: Callable[[], None]) -> None:
        """Call `run` for the first of these stages, so that the compiler cannot gather for it much sooner."""

    def run(self) -> State:
        for repeat, group in itertools.groupby(self.common.staged.stages, lambda stage: stage.repeat):
            if repeat is None:
                self._run_stages(list(group))
            else:
                self._run_repeat(repeat, list(group))
        return self.state

    def _run_stages(self, stages: Sequence[Stage]) -> None:
        for position, stage in enumerate(stages):
            if self.common.scattered and stage.weights:
                self.in_turn(stages[position:], functools.partial(self._run_stage, stage))
            else:
                self._run_stage(stage)

    def _run_stage(self, stage: Stage) -> None:
        tally = self.common.tally
        nodes = stage.with_roles("sum")
        writes = bool(stage.with_roles("write"))
        shared = self.common.shared.read(stage.shared, self.given)
        sums = [tally.start(self.state.running, node) for node in nodes]
        sums, slabs = self.emit(stage, shared, sums, self.state.slabs if writes else [])
        now = self.common.moment(self.items, self.given)
        running = tally.add(self.state.running, dict(zip(nodes, sums, strict=True)), now)
        self.state = self.state._replace(running=running, slabs=slabs if writes else self.state.slabs)

    def _run_repeat(self, repeat: Repeat, stages: Sequence[Stage]) -> None:
        enter, *body, leave = stages
        kept = self.common.staged.kept
        entering = {node.outvars[0]: (node, self.read(_operand(node))) for node in enter.nodes}
        loads = {var for stage in stages[1:] for var in stage.loads}
        outside = self.values
        given = self.given
        self.repeat = repeat
        fixed = given | self.common.shared.before_loop([var for stage in body for var in stage.shared], given)

        def step(carry: tuple[State, list[jax.Array]], index: jax.Array) -> tuple[tuple[State, list[jax.Array]], None]:
            self.state, leaving = carry
            self.given = fixed | {repeat.step: index}
            self.values = dict(outside)
            self.values |= {variables(node.invars)[1]: x for node, x in zip(leave.nodes, leaving) if _is(node, LAST)}
            for var, (node, stack) in entering.items():
                if _is(node, OF_STEP):
                    self.values[var] = _at(stack.reshape(self._by_step(var, repeat)), index, 1)
            for (var, maker), stack in zip(kept.items(), self.state.stacks):
                if maker is not repeat and var in loads:
                    self.values[var] = _at(stack, index, 0)
            self._run_stages(body)
            stacks = [
                _put(stack, self.read(var), index, 0) if maker is repeat and not self.is_made_in_stack(var) else stack
                for (var, maker), stack in zip(kept.items(), self.state.stacks)
            ]
            running = self.common.tally.end_step(self.state.running, repeat, self.common.moment(self.items, self.given))
            leaving = [self._after_step(node, x, index) for node, x in zip(leave.nodes, leaving)]
            return (self.state._replace(stacks=stacks, running=running), leaving), None

        def first(node: Node) -> jax.Array:
            if _is(node, LAST):
                return entering[variables(node.invars)[1]][1]
            own = self.type_of(_operand(node))
            return jnp.zeros(self._by_step(_operand(node), repeat) if _is(node, STACKED) else own.shape, own.dtype)

        start = self.state, list(map(first, leave.nodes))
        with compat.plain_scans():
            (state, left), _ = lax.scan(step, start, lax.iota(np.int32, repeat.length), reverse=repeat.reverse)
        self.state = state
        self.given = given
        self.repeat = None
        self.values = outside
        for node, value in zip(leave.nodes, left):
            self.values[node.outvars[0]] = value.reshape(self.type_of(node.outvars[0]).shape)

    def _by_step(self, var: Var, repeat: Repeat) -> tuple[int, ...]:
        """The shape of a stack of this value that other stages read or make. Its rows come first, as all others' do."""
        rows, *rest = self.type_of(var).shape
        return rows, repeat.length, *rest

    def _after_step(self, node: Node, before: jax.Array, index: jax.Array) -> jax.Array:
        value = self.read(_operand(node))
        if _is(node, LAST):
            return value
        return _put(before, value, index, 1) if _is(node, STACKED) else before + value


def _is(node: Node, name: str) -> bool:
    return node.eqn.primitive.name == name


def _operand(node: Node) -> Var:
    return variables(node.invars)[0]


def _at(stack: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_index_in_dim(stack, index, axis, keepdims=False, allow_negative_indices=False)


def _put(stack: jax.Array, value: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_update_index_in_dim(stack, value, index, axis, allow_negative_indices=False)
