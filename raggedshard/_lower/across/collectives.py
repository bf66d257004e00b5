"""Bring a trace's collectives to its top level, and find what is the same for all items."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Var

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_inexact
from raggedshard._jax import compat
from raggedshard._lower.across.axis import unsupported
from raggedshard._lower.packed.flatten import InlinedTrace, needed_for, variables
from raggedshard._lower.padded.rules.control import body_of, is_call
from raggedshard._trace import blame
from raggedshard._trace.fingerprint import fingerprint
from raggedshard._trace.trace import Trace
from raggedshard._trace.walk import FlatTrace, equations, is_ragged, shape_of, var_like

_REDUCTIONS = {"psum", "pmax", "pmin"}
_PLAIN_CALLS = {"jit", "closed_call", "eval_jaxpr"}  # Others keep their derivative rules.


class Collective(NamedTuple):
    eqn: Any
    operand: Any
    result: Any
    level: int  # How many others must come before it, one after another.
    echoes: int  # The first that was written at the same place, as a backward sum is where its forward one is.
    role: str = ""  # In a differentiated loss, why no gradient passes through it, if none does.

    @property
    def form(self) -> tuple[Any, ...]:
        return (
            self.eqn.primitive.name,
            shape_of(self.result),
            self.result.aval.dtype,
            self.level,
            self.echoes,
            self.role,
        )

    def __str__(self) -> str:
        name, shape, dtype, *_ = self.form
        waits = f" that waits for {self.level} more" * bool(self.level)
        return f"a {name} of {dtype}{list(shape)}{line_of(self.eqn)}{waits}{self.role}"


def line_of(eqn: Any) -> str:
    return blame.place(compat.frames_of(eqn), None)


def _axes(eqn: Any) -> tuple[Any, ...]:
    axes = eqn.params.get("axis_name", eqn.params.get("axes", ()) if eqn.primitive.name in _REDUCTIONS else ())
    return tuple(axes) if isinstance(axes, (tuple, list)) else (axes,)


def _inexact(atoms: Sequence[Any]) -> list[Any]:
    return [var for var in variables(atoms) if hasattr(var.aval, "dtype") and is_inexact(var.aval.dtype)]


class OpenTrace(InlinedTrace):
    """The trace's `eqns` with no call around a collective, and with those taken out into `collectives`."""

    def __init__(self, trace: Trace, shared: int, name: Hashable) -> None:
        super().__init__()
        jaxpr, self._name = trace.jaxpr, name
        self.given, self.own = [*jaxpr.constvars, *jaxpr.invars[:shared]], jaxpr.invars[shared:]
        self.collectives: list[Collective] = []
        self.levels: dict[Any, int] = {}  # By variable, the collectives that it waits for, one after another.
        self.varying: set[Any] = set(self.own)  # What may differ between items.
        self.uses_axis = False
        self._places: dict[str, int] = {}
        self.custom_rule: str | None = None  # Where a derivative rule was lost, if one was.
        self._outer_consts = dict(zip(jaxpr.constvars, trace.consts))
        self.results = self.inline(jaxpr, [*self.given, *self.own])

    def level(self, atoms: Sequence[Any]) -> int:
        return max((self.levels.get(var, 0) for var in variables(atoms)), default=0)

    def emit(self, eqn: Any) -> list[Any]:
        self.levels |= dict.fromkeys(eqn.outvars, self.level(eqn.invars))
        if eqn.effects or is_ragged(eqn) or not self.varying.isdisjoint(variables(eqn.invars)):
            self.varying.update(eqn.outvars)
        return super().emit(eqn)

    def _mentions_axis(self, eqn: Any) -> bool:
        return self._name is not None and any(self._name in _axes(one) for one in equations(FlatTrace.of([eqn])))

    def _refuse(self, eqn: Any, what: str) -> NoReturn:
        inner = next(one for one in equations(FlatTrace.of([eqn])) if self._name in _axes(one))
        raise RaggedError(f"The {inner.primitive.name} over {self._name!r}{line_of(inner)} {what}")

    def rewrite(self, eqn: Any, args: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in _PLAIN_CALLS and not eqn.ctx.xla_metadata:
            return self.call(body_of(eqn.params), args)
        if name == "call_hi_primitive" and eqn.effects:
            self.custom_rule = line_of(eqn)
            return self.call(compat.expand(eqn), args)
        if not self._mentions_axis(eqn):
            return self.emit(eqn.replace(invars=args, outvars=[Var(var.aval) for var in eqn.outvars]))
        self.uses_axis = True
        if name == "axis_index":
            return self.own[:1]
        if name in _REDUCTIONS:
            return [self._collect(eqn, *args)]
        if name == "remat2" or is_call(eqn):
            self.custom_rule = line_of(eqn) if name in ("custom_jvp_call", "custom_vjp_call") else self.custom_rule
            return self.call(body_of(eqn.params), args)
        if name == "scan" and not compat.is_symbolic(eqn.params["length"]) and not eqn.params["length"]:
            shared, carried = compat.scan_arity(eqn.params)
            return [*args[shared : shared + carried], *(self._empty(eqn, var) for var in eqn.outvars[carried:])]
        if name == "scan" and not compat.is_symbolic(eqn.params["length"]):
            return self.unroll(eqn, args)
        if name == "cond" and self.varying.isdisjoint(variables(args[:1])):
            return self._every_branch(eqn, args)
        if name in ("scan", "cond", "while"):
            self._refuse(
                eqn,
                f"lies in a {name} that may differ between items, which would then not meet. Move it out, or use a "
                "scan of fixed length or a cond on a shared value.",
            )
        raise unsupported(f"The {name} over {self._name!r}{line_of(eqn)}")

    def _collect(self, eqn: Any, x: Any) -> Any:
        own = tuple(axis for axis in _axes(eqn) if axis != self._name)
        if eqn.params["axis_index_groups"] is not None or not all(isinstance(axis, int) for axis in own):
            self._refuse(eqn, "must be over all items and no other named axis. Take two collectives, without groups.")
        if own:  # Those of the function's own `vmap`.
            x = self.add(eqn, eqn.primitive, [x], shape_of(eqn.outvars[0]), **eqn.params | {"axes": own})
        if any(map(compat.is_symbolic, shape_of(x))):
            refusal = blame.UnmaskableError(f"a {eqn.primitive.name} across items is given a ragged value", "a sum")
            refusal.frames += compat.frames_of(eqn)
            raise refusal
        echoes = self._places.setdefault(source_info_util.summarize(eqn.source_info), len(self.collectives))
        self.collectives.append(found := Collective(eqn, x, Var(eqn.outvars[0].aval), self.level([x]), echoes))
        self.levels[found.result] = found.level + 1
        return found.result

    def _empty(self, eqn: Any, like: Any) -> Any:
        self.consts[zero := var_like(like, ())] = np.zeros((), like.aval.dtype)
        params = {"shape": shape_of(like), "broadcast_dimensions": (), "sharding": None}
        return self.add(eqn, lax.broadcast_in_dim_p, [zero], shape_of(like), **params)

    def _every_branch(self, eqn: Any, args: list[Any]) -> list[Any]:
        """All items take the same one, but a phase cannot be skipped. So each runs, and its results are chosen."""
        before = len(self.eqns)
        branches = [
            self.call(branch, [self._if_taken(eqn, args[0], number, x) for x in args[1:]])
            for number, branch in enumerate(eqn.params["branches"])
        ]
        if any(one.effects or "callback" in one.params for one in equations(FlatTrace.of(self.eqns[before:]))):
            self._refuse(eqn, "lies in a cond whose branches have effects. Move one of them out.")
        return [self._select(eqn, args[0], cases, var) for var, cases in zip(eqn.outvars, zip(*branches))]

    def _if_taken(self, eqn: Any, index: Any, number: int, x: Any) -> Any:
        """`x`, with a gradient only if that branch is taken. Another's may be NaN, although its cotangent is zero."""
        if not _inexact([x]):
            return x
        still = self.add(eqn, lax.stop_gradient_p, [x], shape_of(x))
        cases = [x if other == number else still for other in range(len(eqn.params["branches"]))]
        return self._select(eqn, index, cases, x)

    def _select(self, eqn: Any, index: Any, cases: Sequence[Any], like: Any) -> Any:
        select = {"primitive": lax.select_n_p, "params": {}, "effects": frozenset()}
        return self.emit(eqn.replace(invars=[index, *cases], outvars=[var_like(like, shape_of(like))], **select))[0]

    def note_roles(self, losses: Sequence[Any], parameters: Sequence[Any]) -> None:
        """Each trace is differentiated alone, so backward sums pair up only if the forward ones are used alike."""
        steps = [(eqn.invars, eqn.outvars) for eqn in self.eqns if eqn.primitive.name != "stop_gradient"]
        steps += [([one.operand], [one.result]) for one in self.collectives]
        steps.sort(key=lambda step: self.level(step[1]) - (self.level(step[0]) < self.level(step[1])) / 2)
        used, moved = set(_inexact(losses)), set(_inexact(parameters))
        for inputs, outputs in steps:
            if not moved.isdisjoint(variables(inputs)):
                moved.update(_inexact(outputs))
        for inputs, outputs in reversed(steps):
            if not used.isdisjoint(outputs):
                used.update(_inexact(inputs))
        for number, one in enumerate(self.collectives):
            if one.result not in used:
                self.collectives[number] = one._replace(role=", in which its loss has no derivative")
            elif one.result not in moved:
                self.collectives[number] = one._replace(role=", to which it adds nothing that has a gradient")

    def check_shared(self, atoms: Sequence[Any], names: Sequence[str]) -> Hashable:
        """Raise unless they are the same for all items. Returns what other traces must agree on for that."""
        for atom, name in zip(atoms, names):
            if variables([atom]) and atom in self.varying:
                line = next((line_of(eqn) for eqn in self.eqns if atom in eqn.outvars), "")
                raise NotSharedError(
                    f"{name} is to be the same for all items, but what is computed{line} depends on the item. Combine "
                    "it across items first, with axis_name= and lax.pmean or lax.psum, or return it for each item."
                )
        eqns = needed_for(atoms, self.eqns)
        read = dict.fromkeys(variables([*(var for eqn in eqns for var in eqn.invars), *atoms]))
        known = self._outer_consts | self.consts
        inputs = [*(var for var in self.given if var not in known), *(one.result for one in self.collectives)]
        consts = [var for var in read if var in known]
        places = tuple(i for i, var in enumerate(inputs) if var in read)  # The others may differ in being weakly typed.
        flat = FlatTrace(consts, [inputs[i] for i in places], eqns, list(atoms), [])
        return places, fingerprint(flat, [known[var] for var in consts])


class NotSharedError(RaggedError):
    """No exact shape would mend it, although a trace at one cannot tell a size from a constant."""
