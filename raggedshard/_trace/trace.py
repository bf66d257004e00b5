"""Trace a function over symbolic sizes, and find out for which items the trace stands."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh

from raggedshard._core import sizes
from raggedshard._core.leaves import Leaf
from raggedshard._jax import compat, patches
from raggedshard._jax.compat import NO_MESH
from raggedshard._jax.polynomials import SymbolicMath
from raggedshard._jax.types import ClosedJaxpr, Length
from raggedshard._trace import exact_types, stand_ins
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.dims import to_size
from raggedshard._trace.formulas import Guard, symbols_of
from raggedshard._trace.state import Surroundings
from raggedshard._trace.symbols import Symbols
from raggedshard._trace.walk import shape_of
from raggedshard._trace.work import Work

_LONG = 2**13
_MANY_ITEMS = 1009  # The witness of a symbolic count. A function may well ask for a least number.
_inside = ContextVar("inside", default=False)

_MOST_RESTARTS = 32  # Each module that needs the stand-in for `len` takes one.

FlatFunction = Callable[..., Sequence[object]]
Inputs = Sequence[Leaf | jax.ShapeDtypeStruct]
Axes = Sequence[tuple[Hashable, int]]


def is_tracing_item() -> bool:
    """Whether the caller is itself a function that is being mapped."""
    return _inside.get()


def tracing_item() -> contextlib.AbstractContextManager[None]:
    return compat.scoped(_inside, True)


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    jaxpr: Jaxpr
    consts: tuple[jax.Array, ...]
    outputs: tuple[Leaf, ...]
    work: Work
    origin: "PendingTrace"
    shared: int  # How many of its first inputs are the same for all items.


class PendingTrace:
    """One attempt at a trace. After a failure, `guards` still says which items would fail alike."""

    def __init__(
        self,
        witness: Sequence[int],
        mesh: AbstractMesh,
        settle: bool = False,
        *,
        longest: Sequence[int] = (),
        symbols: Symbols | None = None,
    ) -> None:
        self._mesh = mesh
        self._scope = NO_MESH  # The mesh in scope while it is traced.
        self._settle = settle
        self._observe(witness, longest, symbols)
        self.count: Length | None = None  # Of the call's items, if the function gathers from them.
        self.count_symbol: int | None = None  # Unless that is a plain number.
        self._derived_guards: dict[Guard, None] = {}
        self.keeps_sizes = False  # Whether the function stored one where it would have outlived the trace.

    def _observe(self, witness: Sequence[int], longest: Sequence[int], symbols: Symbols | None) -> None:
        self.witness = tuple(map(int, witness))
        self._symbols = symbols or Symbols(len(self.witness))
        self._lengths = self._symbols.lengths
        self._observer = self._symbols.observer(self.witness, self._settle)
        self._observer.longest = longest or self.witness

    def restart_with_count(self, symbol: int) -> None:
        """From now on the number of items is a further length, after the `symbol` that an item has."""
        unseen = [1] * (symbol - len(self.witness))
        self._observe([*self.witness, *unseen, _MANY_ITEMS], [*self._observer.longest, *unseen, _LONG], None)
        self.count = self._lengths[symbol]
        self.count_symbol = symbol

    def plain(self) -> "PendingTrace":
        """For the same function at exact shapes."""
        pending = PendingTrace((), self._mesh)
        pending.count = self.count if self.count_symbol is None else _MANY_ITEMS
        pending._scope = self._scope
        return pending

    def again(self) -> "PendingTrace":
        """For a function made from this one's jaxpr, such as its derivative, which must serve all the same items.

        All such traces have the same guards, since one may find in JAX's caches what another was asked.
        """
        longest = [16 * max(length, _LONG) for length in self._observer.longest]
        pending = PendingTrace(self.witness, self._mesh, self._settle, longest=longest, symbols=self._symbols)
        pending._scope = self._scope
        pending._observer.guards = pending._observer.pins = self._derived_guards
        return pending

    @property
    def guards(self) -> tuple[Any, ...]:
        return tuple(guard for guard in self._observer.guards if not self.is_about_count(guard))

    @property
    def pins(self) -> tuple[Any, ...]:
        """Further guards, which fix lengths that Python looked up. Other lengths may well give an equal trace."""
        return tuple(pin for pin in self._observer.pins if not self.is_about_count(pin))

    @property
    def count_guards(self) -> tuple[Guard, ...]:
        """The guards and pins that no item can be held to alone."""
        return tuple(filter(self.is_about_count, (*self._observer.guards, *self._observer.pins)))

    def is_about_count(self, guard: Guard) -> bool:
        return self.count_symbol is not None and self.count_symbol in symbols_of(guard)

    @property
    def is_doubted(self) -> bool:
        return self._observer.is_doubted

    @property
    def could_settle(self) -> bool:
        return self._observer.could_settle and not self._settle

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Questions about these sizes are answered by the witness, and become guards."""
        with tracing_item(), jax.sharding.use_abstract_mesh(self._scope), compat.plain_scans():
            with compat.unchecked_variance(), patches.observing(self._observer if self._lengths else None):
                if not self._lengths:
                    yield
                    return
                with stand_ins.in_place(), compat.whole_tracebacks():  # The latter is for `blame.explain`.
                    yield

    @contextlib.contextmanager
    def leaving_no_symbol(self, statics: Iterable[object]) -> Iterator[None]:
        """Around a run of the function, which has these static values. If it keeps a size, lengths are pinned."""
        if not self._lengths:
            yield
            return
        surroundings = Surroundings(statics)
        try:
            with patches.hearing_all_threads(self._observer):
                yield
        finally:
            with patches.observing(None):
                if surroundings.take_back(self._observer.scope):
                    self.keeps_sizes = True
                    self._observer.pin(range(len(self._lengths)))

    def abstract(self, leaf: Leaf) -> jax.ShapeDtypeStruct:
        shape = [sizes.evaluate(dim, self._lengths, SymbolicMath) for dim in leaf.dims]
        return jax.ShapeDtypeStruct(shape, leaf.dtype, weak_type=leaf.weak)

    def trace(self, fn: FlatFunction, inputs: Inputs, shared: int, axes: Axes = ()) -> Trace:
        """`fn` maps flat arrays, of which the first `shared` are the same for all items, to flat arrays.

        `axes` are the names and sizes that it may use in collectives.
        """
        try:
            closed = self._make_jaxpr(fn, inputs, axes)
        except RuntimeError as error:
            # With no mesh in scope, closed-over arrays may be on any. A sharding constraint needs one, and raises this.
            if type(error) is not RuntimeError or self._scope is self._mesh:
                raise
            self._scope = self._mesh
            closed = self._make_jaxpr(fn, inputs, axes)
        if unseen := self._symbols.unseen:
            raise UnmaskableError(unseen)
        jaxpr, consts = compat.open_jaxpr(closed)
        outputs = [leaf_of(var.aval) for var in jaxpr.outvars]
        work = Work(jaxpr, [shape_of(var) for var in (*jaxpr.invars[shared:], *jaxpr.outvars)])
        return Trace(jaxpr=jaxpr, consts=tuple(consts), outputs=tuple(outputs), work=work, origin=self, shared=shared)

    def _make_jaxpr(self, fn: FlatFunction, inputs: Inputs, axes: Axes) -> ClosedJaxpr:
        with self.active(), exact_types.listening() if self._lengths else contextlib.nullcontext():
            types = [self.abstract(leaf) if isinstance(leaf, Leaf) else leaf for leaf in inputs]
            for _ in range(_MOST_RESTARTS):
                unseen = self._observer.unseen
                try:
                    return jax.make_jaxpr(lambda *args: fn(*args), axis_env=axes or None)(*types)
                except stand_ins.Restart:
                    self._observer.unseen = unseen
                except Exception as error:
                    if self._observer.unseen:  # Something caught that refusal, and this error follows from it.
                        raise UnmaskableError(self._observer.unseen) from error
                    raise
        raise UnmaskableError("Python needs a plain size in code whose globals are new for every call")


def leaf_of(aval: Any) -> Leaf:
    return Leaf(tuple(map(to_size, aval.shape)), aval.dtype, bool(aval.weak_type))
