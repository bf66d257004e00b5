"""From softmax weights and the product that takes them, to the same result through the attention primitive."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from raggedshard._jax import compat
from raggedshard._jax.types import Atom
from raggedshard._lower.packed.attention.scores import NearMissError, Scores
from raggedshard._lower.packed.attention.views import is_unit, same_size
from raggedshard._trace.attention import AttentionKind, attention_p
from raggedshard._trace.walk import dtype_of, shape_of


class Match(NamedTuple):
    product: JaxprEqn  # Of queries and keys.
    operands: list[Atom]  # Queries, keys and values, as the function has them.
    body: Jaxpr


class _Side(NamedTuple):
    """An operand of a product, with its axes by what they become."""

    atom: Atom
    batch: list[int]
    free: list[int]
    contracted: list[int]

    @classmethod
    def of(cls, product: JaxprEqn, side: int) -> "_Side":
        contracted, batch = (list(map(int, pair[side])) for pair in product.params["dimension_numbers"])
        atom = product.invars[side]
        free = [axis for axis in range(len(shape_of(atom))) if axis not in (*batch, *contracted)]
        return cls(atom, batch, free, contracted)


class _Operand(NamedTuple):
    """Queries, keys or values."""

    atom: Atom
    ragged: int  # The axis that becomes its rows.
    heads: dict[int, int]  # By label, its axis.
    width: list[int]

    def arranged(self, x: jax.Array, heads: dict[int, int]) -> jax.Array:
        """As `(rows, heads, width)`, for `heads` that are lengths by label."""
        own = [label for label in heads if label in self.heads]
        order = [self.ragged, *(self.heads[label] for label in own), *self.width]
        x = lax.transpose(x, [*order, *(axis for axis in range(x.ndim) if axis not in order)])
        rows = x.shape[0]
        width = math.prod(x.shape[1 + len(own) :])
        x = lax.reshape(x, (rows, *(length if label in own else 1 for label, length in heads.items()), width))
        x = lax.broadcast_in_dim(x, (rows, *heads.values(), width), range(x.ndim))
        return lax.reshape(x, (rows, math.prod(heads.values()), width))


def match(eqn: JaxprEqn, side: int, scores: Scores) -> Match:
    """`eqn` is a product that has the weights on that `side`."""
    dims = shape_of(scores.product.outvars[0])
    weights = _Side.of(eqn, side)
    values = _Side.of(eqn, 1 - side)
    if [scores.labels[axis] for axis in weights.contracted] != [(scores.keys,)]:
        raise NearMissError("its softmax is not over the keys")
    paired = [(scores.labels[own], theirs) for own, theirs in zip(weights.batch, values.batch) if scores.labels[own]]
    queries, keys, query_label = _queries_and_keys(scores)
    ragged = [compat.is_symbolic(dim) for one in (queries.atom, keys.atom, values.atom) for dim in shape_of(one)]
    if sum(ragged) != 3 or any(compat.is_symbolic(dims[axis]) for label, _ in paired for axis in label):
        raise NearMissError("it has a ragged axis beside those of its queries and keys")

    # Heads that were merged on the weights are parted on the values.
    of_values = [axis for label, _ in paired for axis in label]
    shared = {label: dims[label] for label in dict.fromkeys([*keys.heads, *of_values])}
    heads = shared | {label: dims[label] for label in queries.heads}
    results = [*(scores.labels[axis] for axis in weights.batch)]
    own = [[scores.labels[axis] for axis in weights.free], [(-1,)]]
    results += [label for labels in (own if side == 0 else own[::-1]) for label in labels]
    order = [[query_label, *heads, -1].index(axis) for label in results for axis in label]
    before, after = _band(scores, query_label)
    kind = AttentionKind(
        scale=scores.scale,
        before=before,
        after=after,
        fill=scores.fill,
        precisions=(scores.product.params["precision"], eqn.params["precision"]),
        logits=dtype_of(scores.product.outvars[0]),
        weights=dtype_of(weights.atom),
        result=dtype_of(eqn.outvars[0]),
    )

    def body(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        v = lax.transpose(v, [*values.contracted, *values.batch, *values.free])
        width = math.prod(v.shape[1 + len(values.batch) :])
        v = lax.reshape(v, (v.shape[0], *(dims[label] for label in of_values), width))
        parted = _Operand(values.atom, 0, {label: 1 + i for i, label in enumerate(of_values)}, [v.ndim - 1])
        operands = queries.arranged(q, heads), keys.arranged(k, shared), parted.arranged(v, shared)
        result = attention_p.bind(*operands, kind=kind)
        result = lax.reshape(result, (result.shape[0], *heads.values(), width))
        return lax.reshape(lax.transpose(result, order), shape_of(eqn.outvars[0]))

    operands = [queries.atom, keys.atom, values.atom]
    traced = jax.make_jaxpr(body)(*(compat.struct_of(x.aval) for x in operands))
    return Match(scores.product, operands, compat.open_jaxpr(traced)[0])


def _queries_and_keys(scores: Scores) -> tuple[_Operand, _Operand, int]:
    """The two operands of the scores' product, and the label of the queries' ragged axis."""
    dims = shape_of(scores.product.outvars[0])
    sides = [_Side.of(scores.product, side) for side in (0, 1)]
    labels = iter(range(len(sides[0].batch), len(dims)))
    found = []
    for side in sides:
        axes = dict(enumerate(side.batch)) | {next(labels): axis for axis in side.free}
        ragged = [label for label in axes if compat.is_symbolic(dims[label]) and label >= len(side.batch)]
        if len(ragged) != 1:
            raise NearMissError("it has a ragged axis beside those of its queries and keys")
        heads = {label: axis for label, axis in axes.items() if label not in ragged and not is_unit(dims[label])}
        found.append((ragged[0], _Operand(side.atom, axes[ragged[0]], heads, side.contracted)))
    (query_label, queries), (_, keys) = found if found[1][0] == scores.keys else found[::-1]
    if not keys.heads.keys() <= queries.heads.keys():
        raise NearMissError("its keys have heads that its queries lack")
    return queries, keys, query_label


def _band(scores: Scores, query_label: int) -> tuple[int | None, int | None]:
    """How many keys before and after its own position a query sees."""
    assert scores.keys is not None
    bands = [mask.towards((query_label, scores.keys)) for mask in scores.masks]
    distances = np.unique([0, *(distance for band in bands for distance in band.distances)])
    sees = np.all([np.ones(len(distances), bool), *(band.at(distances) for band in bands)], axis=0)
    seen = distances[sees]
    if 0 not in seen or not sees[(seen[0] <= distances) & (distances <= seen[-1])].all():
        raise NearMissError("its mask is neither a causal one nor a window")
    dims = shape_of(scores.product.outvars[0])
    if not sees[0] and not same_size(dims[query_label], dims[scores.keys]):
        raise NearMissError("its window could leave a query with no key")
    return None if sees[0] else -int(seen[0]), None if sees[-1] else int(seen[-1])
