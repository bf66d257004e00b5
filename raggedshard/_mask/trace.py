"""Trace a function over symbolic sizes, and find out for which items the trace stands."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from raggedshard._base import compat, sizes
from raggedshard._base.leaves import Leaf, is_key
from raggedshard._base.sizes import Condition, Shape
from raggedshard._base.tiles import power_of_two_below, tile_work
from raggedshard._mask.cost import Work
from raggedshard._mask.extent import Extent
from raggedshard._mask.interpret import interpret
from raggedshard._mask.registry import RULES, Unmaskable
from raggedshard._mask.relayout import Flat, channels_last
from raggedshard._mask.rules.control import must_run_alone
from raggedshard._mask.symbols import Symbols
from raggedshard._mask.walk import equations, shape_of

NO_MESH = AbstractMesh((), ())


class _Depth(threading.local):
    inside = False


_depth = _Depth()


def is_tracing_item() -> bool:
    """Whether the caller is itself a function that is being mapped."""
    return _depth.inside


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    jaxpr: Any
    consts: tuple[Any, ...]
    outputs: tuple[Leaf, ...]
    guards: tuple[Condition, ...]  # Other items need another trace.
    needs: dict[Condition, str]  # Other items need their exact shapes.
    work: Work
    alone: bool  # Whether items must run one at a time, with no filler beside them.
    calls_host: bool
    tracer: "Tracer"

    def tile(self, most: int, bucket: Shape, platform: str) -> int:
        """How many items to run at once. The layout's own tile was chosen without knowing this function."""
        if self.alone or most == 1:
            return 1
        work = self.work(np.array([bucket], np.int64))[0]
        return power_of_two_below(min(most, tile_work(platform) / work))

    def run(
        self, consts: Sequence[Any], args: Sequence[Any], bucket: Shape, lengths: Sequence[Any], platform: str
    ) -> list[Any]:
        """The padded results for one item, whose padded `args` may hold anything in their padding."""
        extent = Extent(bucket if self.tracer.symbols else (), lengths, self.tracer.expansions, platform == "cpu")
        if extent.on_cpu and (flat := self._channels_last) is not None:
            return interpret(flat, args, extent, [*consts, *flat.consts])
        return interpret(self.jaxpr, args, extent, consts)

    @functools.cached_property
    def _channels_last(self) -> Flat | None:
        return channels_last(self.jaxpr)


class Tracer:
    """One attempt at a trace. After a failure, `guards` still says which items would fail alike."""

    def __init__(
        self, witness: Sequence[int], mesh: AbstractMesh, settle: bool = False, symbols: Symbols | None = None
    ) -> None:
        self._witness = tuple(map(int, witness))
        self.expansions: dict[int, Any] = {}
        self._mesh, self._scope = mesh, NO_MESH
        self._settle = settle
        self._symbols = symbols or Symbols(len(self._witness))
        self._lengths, self._observer = self._symbols.lengths, self._symbols.observer(self._witness, settle)

    def again(self) -> "Tracer":
        """For a function made from this one's jaxpr, such as its derivative."""
        tracer = Tracer(self._witness, self._mesh, self._settle, self._symbols)
        tracer._scope = self._scope
        return tracer

    @property
    def symbols(self) -> int:
        return len(self._lengths)

    @property
    def guards(self) -> tuple[Condition, ...]:
        return tuple(self._observer.guards)

    @property
    def could_settle(self) -> bool:
        return self._observer.could_settle and not self._settle

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        previous, _depth.inside = _depth.inside, True
        try:
            with compat.observing(self._observer if self._lengths else None):
                with jax.sharding.use_abstract_mesh(self._scope):
                    yield
        finally:
            _depth.inside = previous

    def abstract(self, leaf: Leaf) -> jax.ShapeDtypeStruct:
        shape = [sizes.evaluate(dim, self._lengths, compat.SymbolicMath) for dim in leaf.dims]
        return jax.ShapeDtypeStruct(shape, leaf.dtype, weak_type=leaf.weak)

    def trace(self, fn: Callable[..., Sequence[Any]], inputs: Sequence[Any], shared: int) -> Trace:
        """`fn` maps flat arrays, of which the first `shared` are the same for all items, to flat arrays."""
        try:
            closed = self._make_jaxpr(fn, inputs)
        except RuntimeError as error:
            # With no mesh in scope, closed-over arrays may be on any. Only a sharding constraint needs one.
            if "mesh" not in str(error):
                raise
            self._scope = self._mesh
            closed = self._make_jaxpr(fn, inputs)
        if self._observer.unseen:
            raise Unmaskable(self._observer.unseen)
        jaxpr, consts = compat.open_jaxpr(closed)
        outputs = [leaf_of(var.aval) for var in jaxpr.outvars]
        work = Work(jaxpr, [shape_of(var) for var in (*jaxpr.invars[shared:], *jaxpr.outvars)])
        needs = self._rehearse(jaxpr) if self._lengths else {}
        alone = must_run_alone(jaxpr) or any(_is_awkward(eqn) for eqn in equations(jaxpr))
        calls_host = any("callback" in eqn.params or eqn.effects for eqn in equations(jaxpr))
        return Trace(jaxpr, tuple(consts), tuple(outputs), self.guards, needs, work, alone, calls_host, self)

    def _make_jaxpr(self, fn: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> Any:
        with self._active():
            types = [self.abstract(leaf) if isinstance(leaf, Leaf) else leaf for leaf in inputs]
            return jax.make_jaxpr(lambda *args: fn(*args))(*types)

    def _rehearse(self, jaxpr: Any) -> dict[Condition, str]:
        """Interpret once without computing, so that a rule refuses now and not in the middle of a compile."""
        bucket = tuple(length + 1 for length in self._witness)
        needs = {}

        def run(lengths: list[Any], consts: list[Any], args: list[Any]) -> list[Any]:
            extent = Extent(bucket, lengths, self.expansions, on_cpu=False)
            results = interpret(jaxpr, args, extent, consts)
            needs.update(extent.needs)
            return results

        def padded(variables: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
            leaves = [leaf_of(var.aval) for var in variables]
            return [jax.ShapeDtypeStruct(leaf.padded(bucket), leaf.dtype) for leaf in leaves]

        lengths = [jax.ShapeDtypeStruct((), np.int32)] * len(bucket)
        with self._active():
            jax.eval_shape(run, lengths, padded(jaxpr.constvars), padded(jaxpr.invars))
        return needs


def leaf_of(aval: Any) -> Leaf:
    return Leaf(tuple(map(compat.to_size, aval.shape)), aval.dtype, bool(aval.weak_type))


def _is_awkward(eqn: Any) -> bool:
    """Whether `vmap` might refuse this equation, or change its answer."""
    name = eqn.primitive.name
    if name.startswith("random_"):
        dtypes = [var.aval.dtype for var in (*eqn.invars, *eqn.outvars) if is_key(var.aval.dtype)]
        return name not in RULES or any("fry" not in str(dtype) for dtype in dtypes)
    return name not in RULES
