"""How items can run side by side, with filler among them: under `vmap`, stepping through loops together, or not."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from raggedshard._core.backend import Backend
from raggedshard._core.leaves import is_key
from raggedshard._jax import callbacks, compat
from raggedshard._jax.types import Length
from raggedshard._lower.padded.registry import RULES, rebind
from raggedshard._lower.padded.rules.control import body_of, is_call, solver_of
from raggedshard._trace.walk import Body, FlatTrace, dtype_of, equations, inner_jaxprs, is_ragged, shape_of
from raggedshard._trace.work import WHILE_STEPS, Elements

# On garbage, these could hang or raise.
_RISKY = {"while", "pure_callback", "unvmap_any", "unvmap_all", "unvmap_max", "random_gamma"}
_RISKY |= {"igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta", "eigh", "svd", "call_hi_primitive"}
# `vmap` changes the first two's bits. The rest iterate or call foreign code, which filler could hang or crash.
_UNTRUSTED = {"rng_bit_generator", "rng_uniform", "eig", "schur", "ffi_call", "call_exported", "custom_partitioning"}
# These have masking rules, but `vmap` takes few forms of them, or none.
_SELDOM_MAPPED = {"composite", "ragged_dot_general"}
LAPACK = {"cholesky", "lu", "qr", "geqrf", "householder_product", "triangular_solve", "eigh", "svd", "hessenberg"}
LAPACK |= {"geqp3", "ormqr", "tridiagonal", "tridiagonal_solve"}
_LEAST_WEIGHT = 2**12  # Elements. Reading a smaller one costs less than the step around it.
_TOLL_SHARE = 8  # A tile whose items' work is this many times its toll gains little from more of them.
_MOST_LANES = 512
_MOST_HELD = 2**28  # Elements, of all that a tile's items take through a loop.


def calls_lapack(jaxpr: Jaxpr | FlatTrace) -> bool:
    return any(eqn.primitive.name in LAPACK for eqn in equations(jaxpr))


def is_risky(eqn: JaxprEqn) -> bool:
    """Whether running it on garbage could hang, raise or be noticed."""
    return bool(eqn.effects) or eqn.primitive.name in _RISKY


def resists_vmap(jaxpr: Jaxpr | FlatTrace) -> bool:
    return any(is_risky(eqn) or _is_awkward(eqn) for eqn in equations(jaxpr))


def round_lanes(count: float) -> int:
    """A product runs whole vectors of rows, so a few more cost nothing."""
    step = 8 if count > 16 else 1
    return math.ceil(count / step) * step


class Loops(NamedTuple):
    """What a tile's loops cost, whatever the number of its items. Each is counted for a row of lengths."""

    weights: Elements  # Those that all items share and that the steps multiply with.
    operations: Elements
    held: Elements  # One item's operands of the loops.

    def toll(self, lengths: np.ndarray, backend: Backend) -> np.ndarray:
        return self.weights(lengths) * backend.weight_work + self.operations(lengths) * backend.operation_work

    def widest(self, bucket: np.ndarray, cost: float, backend: Backend) -> float:
        """How many items are worth stepping together, if each has that `cost`."""
        (toll,) = self.toll(bucket[None], backend)
        (held,) = self.held(bucket[None])
        return max(1, min(_TOLL_SHARE * toll / max(1, cost), _MOST_HELD / max(1, held), _MOST_LANES))


class Pace(NamedTuple):
    """With neither field, items run under a plain `vmap`."""

    alone: str = ""  # Why they must run one at a time.
    loops: Loops | None = None  # Unless `alone`, they step through these together.

    @property
    def steps_together(self) -> bool:
        return self.loops is not None and not self.alone

    @property
    def is_plain(self) -> bool:
        return self.loops is None and not self.alone

    @property
    def notes(self) -> tuple[str, ...]:
        """For the plan."""
        if self.alone:
            return (f"Items run one at a time, as {self.alone}.",)
        return ("A tile's items step through loops together.",) if self.loops else ()


def pace_of(jaxpr: Jaxpr | FlatTrace, shared: int) -> Pace:
    """The jaxpr's constants and its first `shared` inputs are the same for all items."""
    counter = _LoopCounter()
    counter.count(jaxpr, {*jaxpr.constvars, *jaxpr.invars[:shared]}, ())
    loops = None
    if counter.weights or any(map(_has_own_trips, equations(jaxpr))):
        loops = Loops(*map(Elements, (counter.weights, counter.operations, counter.held)))
    for eqn in equations(jaxpr):
        name = eqn.primitive.name
        if _is_awkward(eqn):
            return Pace(f"vmap would refuse or change its '{name}'", loops)
        is_printing = name in ("debug_callback", "debug_print") and not callbacks.is_ordered(eqn)
        if eqn.effects and not is_printing and not any(one.effects for one in inner_jaxprs(eqn.params)):
            return Pace(f"the effect of its '{name}' may depend on their order", loops)
        if is_risky(eqn) and loops is None and not any(inner_jaxprs(eqn.params)):
            return Pace(f"its '{name}' must not run on filler", loops)
    return Pace("", loops)


def _has_own_trips(eqn: JaxprEqn) -> bool:
    """Equinox's bounded loop is a scan that asks at each step whether to go on."""
    if eqn.primitive.name == "scan":
        return any(inner.primitive.name == "unvmap_any" for inner in equations(eqn.params["jaxpr"]))
    return eqn.primitive.name == "while"


class _LoopCounter:
    """Each entry is a shape, to which the steps of the loops around it are added as axes."""

    def __init__(self) -> None:
        self.weights: list[tuple[Length, ...]] = []
        self.operations: list[tuple[Length, ...]] = []
        self.held: list[tuple[Length, ...]] = []

    def count(self, jaxpr: Body, shared: set[Var], steps: tuple[Length, ...]) -> None:
        """`shared` gains all that follows from it."""
        if steps:
            self.operations.append((len(jaxpr.eqns), *steps))
        for eqn in jaxpr.eqns:
            flags = [not isinstance(x, Var) or x in shared for x in eqn.invars]
            if all(flags) and not is_ragged(eqn):
                shared.update(eqn.outvars)
            elif eqn.primitive.name == "dot_general" and steps and any(flags) and not is_ragged(eqn):
                weight = shape_of(eqn.invars[flags.index(True)])
                self.weights += [(*weight, *steps)] if np.prod(weight) >= _LEAST_WEIGHT else []
            else:
                self._inside(eqn, flags, steps)

    def _inside(self, eqn: JaxprEqn, flags: list[bool], steps: tuple[Length, ...]) -> None:
        """A carry counts as the item's own."""
        name = eqn.primitive.name
        params = eqn.params
        if name in ("while", "scan") and not steps:
            self.held += [shape_of(x) for x, flag in zip(eqn.invars, flags) if not flag]
            self.held += map(shape_of, eqn.outvars[compat.scan_arity(params)[1] :] if name == "scan" else ())
        if name == "while":
            start = params["cond_nconsts"]
            self._enter(params["body_jaxpr"], flags[start : start + params["body_nconsts"]], (*steps, WHILE_STEPS))
        elif name == "scan":
            consts, carries = compat.scan_arity(params)
            flags[consts : consts + carries] = [False] * carries
            self._enter(params["jaxpr"], flags, (*steps, params["length"]))
        elif name == "cond":
            for branch in params["branches"]:
                self._enter(branch, flags[1:], steps)
        elif name == "custom_linear_solve":
            self._enter(*solver_of(eqn, flags), steps)
        elif name == "remat2" or is_call(eqn):
            self._enter(body_of(params), flags, steps)

    def _enter(self, body: Jaxpr, flags: Collection[bool], steps: tuple[Length, ...]) -> None:
        jaxpr, _ = compat.open_jaxpr(body)
        self.count(jaxpr, {*jaxpr.constvars, *itertools.compress(jaxpr.invars, flags)}, steps)


def _is_awkward(eqn: JaxprEqn) -> bool:
    """Whether `vmap` might refuse this equation, or change its answer."""
    name = eqn.primitive.name
    if name.startswith("random_"):
        dtypes = filter(is_key, map(dtype_of, (*eqn.invars, *eqn.outvars)))
        return name not in RULES or any("fry" not in str(dtype) for dtype in dtypes)
    if is_call(eqn) or (name in RULES and name not in _SELDOM_MAPPED):
        return False
    # Only the masking rules step around a user's own rule for `vmap`.
    inner = {one.primitive.name for body in inner_jaxprs(eqn.params) for one in equations(body)}
    return name in _UNTRUSTED or "custom_vmap_call" in inner or is_ragged(eqn) or not _maps(eqn)


def _maps(eqn: JaxprEqn) -> bool:
    """Whether `vmap` takes it, with all operands mapped and with each alone."""
    operands = range(len(eqn.invars))

    def over(mapped: Sequence[int], *args: jax.Array) -> object:
        given = [jax.lax.broadcast(x, (2,)) if i in mapped else x for i, x in enumerate(args)]
        in_axes = [0 if i in mapped else None for i in operands]
        return jax.vmap(lambda xs: rebind(eqn, xs), (in_axes,))(given)

    try:
        types = [compat.struct_of(var.aval) for var in eqn.invars]
        for mapped in [operands, *zip(operands)] if types else ():
            jax.eval_shape(functools.partial(over, mapped), *types)
    except Exception:
        return False
    return True
