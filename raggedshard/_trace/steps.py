"""A trace as it runs at given lengths: a flat list of steps, in which every size is a number."""

import enum
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from raggedshard._core import sizes
from raggedshard._core.leaves import is_inexact, is_key, stored_data
from raggedshard._core.sizes import Shape
from raggedshard._jax import compat, origins
from raggedshard._jax.types import Array, Atom, Length
from raggedshard._trace import blame, formulas
from raggedshard._trace.dims import to_size
from raggedshard._trace.trace import Trace
from raggedshard._trace.walk import inner_jaxprs, shape_of

CallSite: TypeAlias = tuple[origins.Call, ...]  # A call in the user's code, and then the user's calls that led to it.
Source: TypeAlias = tuple[int, int]  # A step's number, or `INPUT`, and a position among its results.

INPUT = -1
RESULT = "result"  # The name of a step that stands for a constant which a loop's body or a branch returns.
_FEW = 64  # The most elements that are worked out on the host, but for a range.
_LONGEST_RANGE = 2**22
_COMBINING = ("reduce", "select", "scatter")  # Their jaxprs combine elements.
_CONTROL = {"scan", "while", "cond"}
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "select_n": lambda which, *cases: np.choose(which, cases),
}
_IDENTITIES = {"convert_element_type", "copy", "stop_gradient"}
# Where sizes are plain, Python or NumPy may do these. So they are no steps, if their operands are known.
WORKED_OUT = {*_ARITHMETIC, *_IDENTITIES, "broadcast_in_dim", "concatenate", "stack", "unstack"}


class Constant:
    """An array that is known while tracing. It compares by value, and floats to float32's precision."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return False
        if self.array is other.array:
            return True
        if isinstance(self.array, compat.Tracer) or isinstance(other.array, compat.Tracer):
            return False
        with compat.eagerly():
            ours, theirs = (np.asarray(stored_data(one.array)) for one in (self, other))
        if ours.shape == theirs.shape and ours.dtype.kind in "fc":
            return np.allclose(ours, theirs, rtol=2e-7, atol=0, equal_nan=True)
        return np.array_equal(ours, theirs, equal_nan=is_inexact(ours.dtype))


class Value(NamedTuple):
    shape: Shape
    dtype: np.dtype  # Or the dtype of a key.
    constant: Constant | None = None
    sources: frozenset[Source] = frozenset()  # A branch's result has several.
    is_data: bool = False  # Whether it depends on the function's arrays.
    choice: "Choice | None" = None

    @property
    def label(self) -> Hashable:
        return self.shape, self.dtype, self.constant if math.prod(self.shape) else None

    @property
    def numbers(self) -> np.ndarray | None:
        """Its elements, if they have been worked out. A scan's slice has the whole stack for its constant."""
        array = self.constant and self.constant.array
        return array if type(array) is np.ndarray and array.shape == self.shape and _is_small(self.shape) else None

    @property
    def is_unknown(self) -> bool:
        """Whether it is a constant that has not been worked out."""
        return self.constant is None and not self.is_data


class Choice(NamedTuple):
    """What each branch gave. A derivative branches twice, and passes unrelated values in one array."""

    chooser: frozenset[Source]
    values: Sequence[Value]


def _in_branch(value: Value, index: Value, number: int) -> Value:
    choice = value.choice
    is_same_choice = choice and choice.chooser == index.sources and number < len(choice.values)
    return choice.values[number] if choice and is_same_choice else value


def _is_small(shape: Shape) -> bool:
    return math.prod(shape) <= (_LONGEST_RANGE if len(shape) == 1 else _FEW)


class Place(NamedTuple):
    site: CallSite = ()
    is_in_jax: bool = False  # Within one of JAX's own jitted functions, whose equations remember their first caller.
    is_rerouted: bool = False  # Within a function that has an algorithm of its own for symbolic sizes.
    is_batched: bool = False  # Within a `vmap`.
    branch: int = 0  # Of the innermost `cond`.


class Step(NamedTuple):
    name: str
    eqn: JaxprEqn
    parameters: Hashable
    place: Place
    label: Hashable  # Equal for steps that do the same, to whatever arrays.
    operands: Sequence[Value]
    results: Sequence[Value]


class Steps:
    def __init__(self, trace: Trace, lengths: Sequence[int]) -> None:
        self._lengths = lengths
        self._length = functools.cache(lambda dim: int(sizes.evaluate(to_size(dim), lengths)))
        self.steps: list[Step] = []
        self.inputs = [
            self._typed(var)._replace(sources=frozenset([(INPUT, position)]), is_data=True)
            for position, var in enumerate(trace.jaxpr.invars)
        ]
        self.results = self._read(trace.jaxpr, trace.consts, self.inputs, Place())

    def plain(self, parameter: object) -> Hashable:
        """With numbers for its sizes. What may be a new object in each trace is left out."""
        if compat.is_symbolic(parameter):
            return self._length(parameter)
        if isinstance(parameter, (tuple, list)):
            return tuple(map(self.plain, parameter))
        if isinstance(parameter, (float, np.floating)):
            return repr(float(parameter))
        return parameter if isinstance(parameter, (int, np.integer, np.dtype, enum.Enum)) else None

    def shape(self, dims: Sequence[Length]) -> Shape:
        return tuple(self._length(dim) if compat.is_symbolic(dim) else dim for dim in dims)

    def _typed(self, atom: Atom) -> Value:
        return Value(self.shape(shape_of(atom)), getattr(atom.aval, "dtype", np.dtype(np.void)))

    def _known(self, atom: Atom, array: Array) -> Value:
        value = self._typed(atom)
        if not (isinstance(array, compat.Tracer) or is_key(value.dtype)) and self._is_at_hand(array, value):
            array = np.asarray(array).astype(value.dtype, copy=False)
        return value._replace(constant=Constant(array))

    @staticmethod
    def _is_at_hand(array: Array, value: Value) -> bool:
        return _is_small(value.shape) and getattr(array, "is_fully_addressable", True)

    def _read(self, jaxpr: Jaxpr, consts: Sequence[Array], inputs: Sequence[Value], outer: Place) -> list[Value]:
        """The last of the `inputs` are its arguments. A loop's body is read as in its first trip."""
        values: dict[Var, Value] = {var: self._known(var, const) for var, const in zip(jaxpr.constvars, consts)}
        for var, value in zip(reversed(jaxpr.invars), reversed(inputs)):
            values[var] = value._replace(shape=self.shape(shape_of(var)))

        def value_of(atom: Atom) -> Value:
            return self._known(atom, atom.val) if isinstance(atom, Literal) else values.get(atom) or self._typed(atom)

        for eqn in jaxpr.eqns:
            calls = [] if outer.is_in_jax else origins.calls_of(eqn, blame.is_users)
            site = (*calls, *outer.site)
            place = outer._replace(
                site=site,
                is_rerouted=outer.is_rerouted or origins.is_rerouted(eqn),
                is_batched=outer.is_batched or origins.is_batched(eqn),
            )
            values.update(zip(eqn.outvars, self._apply(eqn, list(map(value_of, eqn.invars)), place)))
        return list(map(value_of, jaxpr.outvars))

    def _apply(self, eqn: JaxprEqn, operands: list[Value], place: Place) -> list[Value]:
        name = eqn.primitive.name
        results = list(map(self._typed, eqn.outvars))
        bodies = [compat.open_jaxpr(body) for body in inner_jaxprs(eqn.params)]
        if name in _CONTROL:
            return self._control(eqn, operands, place)
        if len(bodies) == 1 and len(bodies[0][0].invars) == len(operands) and not name.startswith(_COMBINING):
            place = place._replace(is_in_jax=place.is_in_jax or origins.is_jitted_by_jax(eqn))
            return self._read(*bodies[0], operands, place)
        if name == "convert_element_type" and operands[0].dtype == results[0].dtype:
            return operands
        if (numbers := self._worked_out(eqn, operands, results)) is not None:
            return [self._known(var, array) for var, array in zip(eqn.outvars, numbers)]
        parameters = place.branch, *((key, self.plain(value)) for key, value in eqn.params.items())
        label = name, parameters, tuple(value.label for value in (*operands, *results))
        is_data = any(operand.is_data for operand in operands)
        results = [
            result._replace(sources=frozenset([(len(self.steps), position)]), is_data=is_data)
            for position, result in enumerate(results)
        ]
        self.steps.append(Step(name, eqn, parameters, place, label, operands, results))
        return results

    def _control(self, eqn: JaxprEqn, operands: list[Value], place: Place) -> list[Value]:
        """For a loop or a branch."""
        name = eqn.primitive.name
        parameters = self.plain(eqn.params.get("length")), eqn.params.get("reverse")
        self.steps.append(Step(name, eqn, parameters, place, (name, parameters), [], []))
        bodies = []
        for number, body in enumerate(inner_jaxprs(eqn.params)):
            inputs = operands
            inside = place
            if name == "cond":
                inputs = [_in_branch(value, operands[0], number) for value in operands]
                inside = place._replace(branch=number)
            bodies.append(self._read(*compat.open_jaxpr(body), inputs, inside))
            for value in bodies[-1]:
                if value.constant is not None:
                    self.steps.append(Step(RESULT, eqn, number, place, (number, value.label), [value], []))
        bodies = [body for body in bodies if len(body) == len(eqn.outvars)]
        return [
            self._typed(var)._replace(
                sources=frozenset().union(*(value.sources for value in values)),
                is_data=any(value.is_data for value in values),
                choice=Choice(operands[0].sources, values) if name == "cond" else None,
            )
            for var, *values in zip(eqn.outvars, *bodies)
        ]

    def _worked_out(self, eqn: JaxprEqn, operands: list[Value], results: list[Value]) -> Sequence[Array] | None:
        numbers = [operand.numbers for operand in operands if operand.numbers is not None]
        if len(numbers) < len(operands) or not results or not _is_small(results[0].shape):
            return None
        params = eqn.params
        match eqn.primitive.name:
            case "dim_as_value":
                return [np.array(self.plain(params["dim"]))]
            case "formula":
                return [formulas.value(params["formula"], self._lengths)]
            case "iota" if len(results[0].shape) == 1:
                return [np.arange(*results[0].shape)]
            case name if name in _IDENTITIES:
                return numbers
            case "broadcast_in_dim":
                new = [axis for axis in range(len(results[0].shape)) if axis not in params["broadcast_dimensions"]]
                return [np.broadcast_to(np.expand_dims(numbers[0], new), results[0].shape)]
            case "concatenate":
                return [np.concatenate(numbers, params["dimension"])]
            case "rev" if not is_inexact(results[0].dtype):  # The indices of `x[::-1]`, where its size is symbolic.
                return [np.flip(numbers[0], params["dimensions"])]
            case "stack":
                return [np.stack(numbers, params["axis"])]
            case "unstack":
                return list(np.moveaxis(numbers[0], params["axis"], 0))
            case name if name in _ARITHMETIC and numbers[-1].dtype.kind != "c":
                return [_ARITHMETIC[name](*numbers)]
        return None
