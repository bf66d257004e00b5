"""Rewrite a trace so that its attention, however it was written, is the attention primitive.

That is done before differentiating. Afterwards the weights have readers all over the backward pass.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from raggedshard._jax import compat
from raggedshard._jax.types import Atom
from raggedshard._lower.packed.attention import masks, scores
from raggedshard._lower.packed.attention.masks import Constant, Known
from raggedshard._lower.packed.attention.match import Match, match
from raggedshard._lower.packed.attention.scores import NearMissError, Operand, Scores
from raggedshard._lower.packed.flatten import InlinedTrace, needed_for
from raggedshard._lower.padded.rules.control import body_of, is_tagged_call
from raggedshard._lower.padded.rules.linear_algebra import hides_signs
from raggedshard._trace import blame
from raggedshard._trace.trace import Trace
from raggedshard._trace.walk import dtype_of, equations, shape_of

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_CALLS = ("jit", "closed_call", "eval_jaxpr")


def _is_square(atom: Atom) -> bool:
    return sum(map(compat.is_symbolic, shape_of(atom))) == 2


def _is_square_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general" or not _is_square(eqn.outvars[0]):
        return False
    return jnp.issubdtype(dtype_of(eqn.outvars[0]), np.floating) and not any(map(_is_square, eqn.invars))


def _is_softmax_of_jax(eqn: JaxprEqn) -> bool:
    """Under `jax_softmax_custom_jvp` it has a rule of its own, which gives the plain derivative."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    source = compat.open_jaxpr(body_of(eqn.params))[0].debug_info.func_src_info or ""
    return source.startswith(f"_softmax at {blame.JAX}")


class _Opened(InlinedTrace):
    """Calls are inlined if they take or give scores or a mask, as `jnp.where` and `jnp.tril` do."""

    def rewrite(self, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
        is_call = eqn.primitive.name in _CALLS and not (is_tagged_call(eqn) or hides_signs(eqn))
        if (is_call or _is_softmax_of_jax(eqn)) and any(map(_is_square, (*eqn.invars, *eqn.outvars))):
            if not compat.open_jaxpr(body_of(eqn.params))[1]:
                return self.call(body_of(eqn.params), args)
        return self.emit(eqn.replace(invars=args, outvars=[Var(var.aval) for var in eqn.outvars]))


class Recogniser:
    """For one trace."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}  # For the plan.
        self.ended: weakref.WeakSet[object] = weakref.WeakSet()  # JAX's traces that `with_attention` made.
        self._done: dict[Jaxpr, Jaxpr] = {}  # `jit` hands out one jaxpr for many calls.

    def rewrite(self, given: Jaxpr, known: Sequence[Known | None] = ()) -> Jaxpr:
        """Returns `given` itself if it has no attention. It may be closed. `known` describes its first arguments."""
        jaxpr, _ = compat.open_jaxpr(given)
        inner = list(equations(jaxpr))
        has_softmax = any(eqn.primitive.name == "exp" and _is_square(eqn.outvars[0]) for eqn in inner)
        has_refs = any(not isinstance(atom.aval, ShapedArray) for eqn in inner for atom in eqn.invars)
        if has_refs or not has_softmax:
            return given
        opened = _Opened()
        results = opened.inline(jaxpr, [*jaxpr.constvars, *jaxpr.invars])
        eqns, matches = self._search(opened.eqns, dict(zip(jaxpr.invars, known)))
        kept = set(map(id, _spliced(eqns, matches, results)))
        for position, one in list(matches.items()):
            if id(one.product) in kept:
                self._note(one.product, "its weights or logits are also used elsewhere")
                del matches[position]
        if not matches and all(new is old for new, old in zip(eqns, opened.eqns)):
            return given
        rewritten = jaxpr.replace(eqns=_spliced(eqns, matches, results), outvars=results)
        return rewritten if jaxpr is given else given.replace(jaxpr=rewritten)

    def _search(self, eqns: Sequence[JaxprEqn], known: dict[Var, Operand]) -> tuple[list[JaxprEqn], dict[int, Match]]:
        """The equations with their bodies rewritten, and by position those that finish an attention."""
        rewritten = []
        matches = {}
        missed = {}
        for position, eqn in enumerate(eqns):
            operands = [_of_literal(atom) if isinstance(atom, Literal) else known.get(atom) for atom in eqn.invars]
            followed = [one for one in operands if isinstance(one, Scores)]
            plain = [None if isinstance(one, Scores) else one for one in operands]
            rewritten.append(self._inside(eqn, plain))
            try:
                if eqn.primitive.name == "dot_general" and len(followed) == 1 and followed[0].step == "weights":
                    matches[position] = match(eqn, int(operands[1] is followed[0]), followed[0])
                elif followed:
                    known[eqn.outvars[0]] = scores.follow(eqn, operands)
                elif _is_square_product(eqn):
                    known[eqn.outvars[0]] = Scores.of(eqn)
                elif len(eqn.outvars) == 1 and all(plain):
                    known[eqn.outvars[0]] = masks.follow(eqn, list(filter(None, plain)))
            except NearMissError as error:
                missed.setdefault(id(followed[0].product), (followed[0].product, str(error)))
        matched = {id(one.product) for one in matches.values()}
        for product, reason in missed.values():
            if id(product) not in matched:
                self._note(product, reason)
        return rewritten, matches

    def _inside(self, eqn: JaxprEqn, known: list[Known | None]) -> JaxprEqn:
        name = eqn.primitive.name
        if name not in (*_CALLS, "remat2", "scan"):
            return eqn
        body = body_of(eqn.params)
        known = known[: compat.scan_arity(eqn.params)[0]] if name == "scan" else known
        if not any(known) and body not in self._done:
            self._done[body] = self.rewrite(body)
        rewritten = self.rewrite(body, known) if any(known) else self._done[body]
        if rewritten is body:
            return eqn
        return eqn.replace(params={key: rewritten if value is body else value for key, value in eqn.params.items()})

    def _note(self, product: JaxprEqn, reason: str) -> None:
        self.notes[f"The attention{blame.place(compat.frames_of(product), None)} is not fused, as {reason}."] = None


def _of_literal(literal: Literal) -> Constant | None:
    dtype = dtype_of(literal)
    is_real = any(jnp.issubdtype(dtype, kind) for kind in (np.floating, np.integer, np.bool_))
    return Constant(np.asarray(literal.val).astype(dtype)) if is_real and not shape_of(literal) else None


def _spliced(eqns: Sequence[JaxprEqn], matches: dict[int, Match], results: Sequence[Atom]) -> list[JaxprEqn]:
    """With each match in the place of its last equation, and without the code that is then dead."""
    spliced = InlinedTrace()
    for position, eqn in enumerate(eqns):
        if position in matches:
            spliced.call(matches[position].body, matches[position].operands)
            spliced.eqns[-1] = spliced.eqns[-1].replace(outvars=eqn.outvars)
        else:
            spliced.emit(eqn)
    return needed_for(results, spliced.eqns, keep_effects=True)


_active: ContextVar[Recogniser | None] = ContextVar("recogniser", default=None)


def recognised(make: Callable[[], Trace], *, differentiates: bool) -> tuple[Trace, list[str]]:
    """`make`'s trace with the attention primitive, and notes on where that could not be used.

    A function that `differentiates` marks the place with `with_attention`.
    """
    recogniser = Recogniser()
    if not differentiates:
        trace = make()
        with trace.origin.active():
            jaxpr = recogniser.rewrite(trace.jaxpr)
        return dataclasses.replace(trace, jaxpr=jaxpr, work=trace.work.of(jaxpr)), list(recogniser.notes)
    # The rewritten function is differentiated after its trace has ended. A custom rule may still hold its values.
    with contextlib.suppress(jax.errors.UnexpectedTracerError), compat.scoped(_active, recogniser):
        trace = make()
        if not any(compat.trace_of(const) in recogniser.ended for const in trace.consts):
            return trace, list(recogniser.notes)
    return make(), []


def with_attention(fn: Callable[[Argument], Result]) -> Callable[[Argument], Result]:
    """For a function that is about to be differentiated. It is rewritten only within `recognised`."""
    recogniser = _active.get()
    if recogniser is None:
        return fn

    def rewritten(argument: Argument) -> Result:
        structures = []

        def flat(argument: Argument) -> list[jax.Array]:
            results, structure = jax.tree.flatten(fn(argument))
            structures.append(structure)
            recogniser.ended.add(compat.current_trace())
            return results

        jaxpr, consts = compat.open_jaxpr(recogniser.rewrite(cast(Jaxpr, jax.make_jaxpr(flat)(argument))))
        return structures[0].unflatten(compat.eval_jaxpr(jaxpr, consts, jax.tree.leaves(argument)))

    return rewritten
