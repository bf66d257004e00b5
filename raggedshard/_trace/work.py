"""Count the work of a traced function, as a polynomial in its sizes."""

import collections
import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from raggedshard._core import sizes
from raggedshard._core.sizes import Size
from raggedshard._jax import compat
from raggedshard._jax.types import Length
from raggedshard._trace.dims import to_size
from raggedshard._trace.walk import Body, equations, inner_jaxprs, is_ragged, is_ragged_fft, shape_of

# In arithmetic operations of a matrix product, the cheapest kind. Rough, but only proportions matter.
_ELEMENT = 4.0
_WEIGHTS = {"sort": 200.0, "top_k": 50.0, "approx_top_k": 50.0, "fft": 50.0, "random_bits": 60.0}
_WEIGHTS |= {"gather": 12.0, "scatter-add": 24.0}
_WEIGHTS |= dict.fromkeys(("exp", "log", "tanh", "logistic", "erf", "erf_inv", "sin", "cos", "pow"), 16.0)
_WEIGHTS |= dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "iota", "copy"), 0.0)
_CUBIC = {"cholesky": 1.0, "lu": 2.0, "qr": 8.0, "geqrf": 4.0, "eigh": 24.0, "svd": 60.0, "eig": 100.0}
_CUBIC |= {"schur": 100.0, "hessenberg": 10.0, "householder_product": 4.0}
_LAPACK = {*_CUBIC, "triangular_solve"}
# How many products of all queries with all keys each takes.
_ATTENTION = {"attention": 2, "attention_gradient": 5, "attention_tangent": 5}
_ATTENTION |= {"dot_product_attention_fwd_wrapper": 2, "dot_product_attention_bwd_wrapper": 5}
_SOFTMAX = 20.0  # For each of those, and each pair.
_BLUESTEIN = 6  # Along a ragged axis an FFT is three of twice the length.
WHILE_STEPS = 32  # A guess, since only the data knows.
# With its masks, the kernels around a factorisation, a solve or a ragged FFT compile as slowly as so many operations.
_LAPACK_OPERATIONS = 80

Terms = Iterator[tuple[float, tuple[Length, ...]]]


def _signal(fft: JaxprEqn) -> tuple[Length, ...]:
    """The shape that it transforms, of which a real one's spectrum has only half."""
    lengths = fft.params["fft_lengths"]
    return *shape_of(fft.invars[0])[: -len(lengths)], *lengths


def _own_terms(eqn: JaxprEqn) -> Terms:
    name = eqn.primitive.name
    params = eqn.params
    ins = [shape_of(var) for var in eqn.invars]
    outs = [shape_of(var) for var in eqn.outvars]
    if name == "dot_general":
        yield 2.0, (*outs[0], *(ins[0][axis] for axis in params["dimension_numbers"][0][0]))
    elif name == "ragged_dot_general":
        contracted = params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][0]
        yield 2.0, (*outs[0], *(ins[0][axis] for axis in contracted))
    elif name == "conv_general_dilated":
        yield 2.0, (*outs[0], *(ins[1][axis] for axis in params["dimension_numbers"].rhs_spec[1:]))
    elif name in _ATTENTION:
        keys = ins[1][-2 if params.get("layout") == 1 else -3]  # cuDNN's layout 1 has the heads before the sequence.
        yield 2.0 * _ATTENTION[name], (*ins[0], keys)
        yield _SOFTMAX * _ATTENTION[name], (*ins[0][:-1], keys)
    elif is_ragged_fft(eqn):
        yield _WEIGHTS["fft"] * _BLUESTEIN * sum(map(compat.is_symbolic, params["fft_lengths"])), _signal(eqn)
    elif name in _CUBIC:
        yield _CUBIC[name], (*ins[0], ins[0][-1])
    elif name == "triangular_solve":
        yield 1.0, (*ins[1], ins[0][-1])
    elif "window_dimensions" in params:
        yield _ELEMENT, (*outs[0], *params["window_dimensions"])
    elif name.startswith("scatter"):
        yield _WEIGHTS["scatter-add"], ins[-1]
    elif name.startswith(("reduce", "arg", "top_k", "approx_top_k")) and ins:
        yield _WEIGHTS.get(name, _ELEMENT), ins[0]
    elif outs:
        yield _WEIGHTS.get(name, _ELEMENT), outs[0]


def _terms(jaxpr: Body, times: Sequence[int] = ()) -> Terms:
    for eqn, count in zip(jaxpr.eqns, times or itertools.repeat(1)):
        yield from ((count * weight, dims) for weight, dims in _nested_terms(eqn))


def _nested_terms(eqn: JaxprEqn) -> Terms:
    inner = list(inner_jaxprs(eqn.params))
    name = eqn.primitive.name
    if name == "custom_linear_solve":
        inner = [eqn.params["jaxprs"].solve]
    elif not inner or name.startswith(("scatter", "reduce")):
        yield from _own_terms(eqn)
        return
    scale = {"cond": 1 / len(inner), "while": WHILE_STEPS}.get(name, 1.0)
    steps = (eqn.params["length"],) if name == "scan" else ()
    for body in inner:
        for weight, dims in _terms(body):
            yield scale * weight, (*dims, *steps)


class Work:
    """Called with a row of lengths per item, it gives their work."""

    def __init__(self, jaxpr: Body, touched: list[tuple[Length, ...]], times: Sequence[int] = ()) -> None:
        """`touched` has the shapes of arrays that are moved whatever the function does, and `times` how often each
        equation runs.
        """
        totals: dict[tuple[Length, ...], float] = collections.defaultdict(float)
        self._counted = 0
        self._jaxpr = jaxpr
        self._touched = touched
        for weight, dims in [*_terms(jaxpr, times), *((_ELEMENT, shape) for shape in touched), (1.0, ())]:
            constant = math.prod(float(dim) for dim in dims if not compat.is_symbolic(dim))
            totals[tuple(dim for dim in dims if compat.is_symbolic(dim))] += weight * constant
            self._counted += 1
        self._terms: list[tuple[float, list[Size]]] = [
            (weight, [to_size(dim) for dim in dims]) for dims, weight in totals.items() if weight
        ]
        self._sizes = {size for _, factors in self._terms for size in factors}

    def of(self, jaxpr: Body) -> "Work":
        """For the same function, stated otherwise."""
        return Work(jaxpr, self._touched)

    def given(self, symbol: int, length: int) -> "Work":
        """For rows of lengths that end before this symbol."""
        known = {other: sizes.symbol(other) for other in range(symbol)} | {symbol: length}
        work = copy.copy(self)
        work._terms = [(weight, [sizes.substitute(size, known) for size in some]) for weight, some in self._terms]
        work._sizes = {size for _, factors in work._terms for size in factors}
        work._shapes = {tuple(sizes.substitute(size, known) for size in dims) for dims in self._shapes}
        return work

    @functools.cached_property
    def operations(self) -> int:
        """How many there are to compile."""
        solves = (eqn for eqn in equations(self._jaxpr) if eqn.primitive.name in _LAPACK or is_ragged_fft(eqn))
        return self._counted + _LAPACK_OPERATIONS * sum(map(is_ragged, solves))

    def __call__(self, lengths: np.ndarray) -> np.ndarray:
        value = sizes.evaluator(lengths.T.astype(np.float64))
        values = {size: np.maximum(value(size), 0) for size in self._sizes}
        total = np.zeros(len(lengths))
        for weight, factors in self._terms:
            total += math.prod((values[size] for size in factors), start=weight)
        return total

    def largest(self, lengths: np.ndarray) -> np.ndarray:
        """For each row, the elements of the largest ragged array that the function makes."""
        columns = lengths.T.astype(np.float64)
        found = np.zeros(len(lengths))
        for dims in self._shapes:
            found = np.maximum(found, math.prod(sizes.evaluate(dim, columns) for dim in dims))
        return found

    def items_within(self, elements: float, bucket: np.ndarray) -> float:
        """How many items of a bucket can run at once, if no array is to have more than so many elements."""
        return elements / max(1, self.largest(bucket[None])[0]) if elements < math.inf else elements

    @functools.cached_property
    def _shapes(self) -> set[tuple[Size, ...]]:
        made = (var for eqn in equations(self._jaxpr) if _WEIGHTS.get(eqn.primitive.name, 1) for var in eqn.outvars)
        shapes = list(map(shape_of, made))
        for eqn in equations(self._jaxpr):
            if eqn.primitive.name.startswith("attention"):  # Padded, it writes its weights out.
                shapes.append((*shape_of(eqn.invars[0])[:2], shape_of(eqn.invars[1])[0]))
            elif is_ragged_fft(eqn):  # It convolves complex numbers at twice the length.
                shapes.append((*_signal(eqn), 4))
        return {tuple(map(to_size, dims)) for dims in shapes if any(map(compat.is_symbolic, dims))}


class Elements:
    """Called with a row of lengths per item, it gives how many elements arrays of these shapes have in all."""

    def __init__(self, shapes: Sequence[tuple[Length, ...]]) -> None:
        self._counts = collections.Counter(tuple(map(to_size, shape)) for shape in shapes)

    def __bool__(self) -> bool:
        return bool(self._counts)

    def __call__(self, lengths: np.ndarray) -> np.ndarray:
        value = sizes.evaluator(lengths.T.astype(np.float64))
        total = np.zeros(len(lengths))
        for dims, count in self._counts.items():
            total += math.prod((np.maximum(value(dim), 0.0) for dim in dims), start=count)
        return total


def count_work(jaxpr: Body, touched: Sequence[tuple[Length, ...]], times: Sequence[int] = ()) -> Work:
    return Work(jaxpr, list(touched), times)


def counted_cost(jaxpr: Jaxpr) -> float:
    work = Work(jaxpr, [shape_of(var) for var in jaxpr.outvars])
    return float(work(np.zeros((1, 0), np.int64))[0])
