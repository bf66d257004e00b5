"""Questions about a jaxpr that need no values, and the parts from which one is rewritten."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax.core
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.typing import ArrayLike

from raggedshard._jax import compat
from raggedshard._jax.types import Array, Atom, ClosedJaxpr, Length

T = TypeVar("T")
Change: TypeAlias = Callable[[JaxprEqn], JaxprEqn]
Rewrites: TypeAlias = dict[Jaxpr | ClosedJaxpr, Jaxpr | ClosedJaxpr]


class FlatTrace(NamedTuple):
    """What the interpreter reads of a jaxpr."""

    constvars: list[Var]
    invars: list[Var]
    eqns: list[JaxprEqn]
    outvars: list[Atom]
    consts: Sequence[Array]  # Of calls that were inlined. They follow the jaxpr's own.

    @classmethod
    def of(cls, eqns: Sequence[JaxprEqn]) -> "FlatTrace":
        """From the first equation's operands to the last one's results."""
        if not eqns:
            return cls([], [], [], [], [])
        return cls([], eqns[0].invars, list(eqns), list(eqns[-1].outvars), [])  # pyright: ignore[reportArgumentType]


Body: TypeAlias = Jaxpr | ClosedJaxpr | FlatTrace


def var_like(var: Atom, dims: Sequence[Length]) -> Var:
    aval = compat.aval_of(var)
    return Var(jax.core.ShapedArray(tuple(dims), aval.dtype, aval.weak_type))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def applied(eqn: JaxprEqn, args: Sequence[ArrayLike], **changes: object) -> list[jax.Array]:
    """The results of its primitive on other operands, with these `changes` to its parameters."""
    results = compat.bind(eqn, args, eqn.params | changes)
    return list(results) if eqn.primitive.multiple_results else [results]


def shape_of(var: Atom) -> tuple[Any, ...]:
    return tuple(getattr(var.aval, "shape", ()))


def dtype_of(atom: Atom) -> np.dtype:
    return compat.aval_of(atom).dtype


def _contents(value: object) -> Iterator[object]:
    if isinstance(value, (dict, tuple, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _contents(inner)
    else:
        yield value


def inner_jaxprs(params: Mapping[str, object]) -> Iterator[Jaxpr | ClosedJaxpr]:
    return filter(compat.is_jaxpr, _contents(params))


def is_ragged(eqn: JaxprEqn) -> bool:
    """Whether a symbolic size appears anywhere in the equation."""
    if any(compat.is_symbolic(dim) for var in (*eqn.invars, *eqn.outvars) for dim in shape_of(var)):
        return True
    return any(
        any(map(is_ragged, value.eqns)) if compat.is_jaxpr(value) else compat.is_symbolic(value)
        for value in _contents(eqn.params)
    )


def is_ragged_fft(eqn: JaxprEqn) -> bool:
    """Whether it is a Fourier transform of a symbolic length."""
    return eqn.primitive.name == "fft" and any(map(compat.is_symbolic, eqn.params["fft_lengths"]))


def symbolic_sizes(eqn: JaxprEqn) -> Iterator[Length]:
    """Those that appear anywhere in the equation."""
    for one in equations(FlatTrace.of([eqn])):
        dims = (dim for var in (*one.invars, *one.outvars) for dim in shape_of(var))
        yield from (size for size in (*dims, *_contents(one.params)) if compat.is_symbolic(size))


def equations(jaxpr: Body) -> Iterator[JaxprEqn]:
    """Every equation, nested ones included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn.params):
            yield from equations(inner)


def rewrite(value: Any, change: Change, done: Rewrites) -> Any:
    """A jaxpr, or a parameter that may hold some, with `change` applied to each equation that is not nested.

    What needs no change is returned as it is. `done` keeps the results, as `jit` hands out one jaxpr for many calls.
    """
    if isinstance(value, tuple):
        parts = [rewrite(part, change, done) for part in value]
        return value if all(a is b for a, b in zip(parts, value)) else getattr(value, "_make", tuple)(parts)
    if not compat.is_jaxpr(value):
        return value
    if value not in done:
        jaxpr, _ = compat.open_jaxpr(value)
        eqns = list(map(change, jaxpr.eqns))
        if all(a is b for a, b in zip(eqns, jaxpr.eqns)):
            done[value] = value
        else:
            changed = jaxpr.replace(eqns=eqns)
            done[value] = changed if jaxpr is value else value.replace(jaxpr=changed)
    return done[value]


def rewrite_inside(eqn: JaxprEqn, change: Change, done: Rewrites) -> JaxprEqn:
    """The equation, with `rewrite` applied to its parameters."""
    params = {name: rewrite(value, change, done) for name, value in eqn.params.items()}
    return eqn if all(params[name] is eqn.params[name] for name in params) else eqn.replace(params=params)


def rewritten(
    fn: Callable[..., T], change: Change, enters: Callable[[JaxprEqn], bool] = lambda _: True
) -> Callable[..., T]:
    """`fn`, to be called under `jit`, with `change` applied to its equations, and inside those that it `enters`."""

    def wrapped(*args: object) -> T:
        done: Rewrites = {}

        def throughout(eqn: JaxprEqn) -> JaxprEqn:
            return change(rewrite_inside(eqn, throughout, done) if enters(eqn) else eqn)

        traced, types = jax.make_jaxpr(lambda: fn(*args), return_shape=True)()
        results = compat.eval_jaxpr(*compat.open_jaxpr(rewrite(traced, throughout, done)), [])
        return jax.tree.structure(types).unflatten(results)

    return wrapped
