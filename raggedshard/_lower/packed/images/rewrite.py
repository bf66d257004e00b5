"""Walk a flat trace, and move to pixels whatever can be. The rest keeps its images, and so runs in item stages."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._jax.compat import NO_MESH
from raggedshard._jax.types import Atom, Length
from raggedshard._lower.packed.flatten import flatten, needed_for
from raggedshard._lower.packed.images.merged import grid_of, merged, on_pixels
from raggedshard._lower.packed.images.primitives import pixels_p, window_p
from raggedshard._lower.packed.images.windows import MOVES, WINDOWS, Image, Rewrite, repeated
from raggedshard._lower.padded.extent import ragged_axes
from raggedshard._trace.guards import knowing_lengths
from raggedshard._trace.walk import FlatTrace, dtype_of, shape_of, var_like, variables


def to_pixels(flat: FlatTrace, shared: int, of_leaves: bool = False) -> FlatTrace:
    """The inputs, of which the first `shared` are the same for all items, stay as they are. Results may be pixels.

    Images are what windows move over, and with `of_leaves` also what the item brings.
    """
    rewriter = _Rewriter(flat, shared, of_leaves)
    for eqn in flat.eqns:
        rewriter.add(eqn)
    results = [rewriter.result(atom) for atom in flat.outvars]
    return flat._replace(eqns=needed_for(results, _past_views(rewriter.eqns)), outvars=results)


def _past_views(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Let windows read past what only adds or drops axes of length 1, or both values would get a buffer."""
    bases: dict[Atom, Atom] = {}
    for eqn in eqns:
        if eqn.primitive in (lax.broadcast_in_dim_p, lax.squeeze_p) and variables(eqn.invars):
            before, after = ([dim for dim in shape_of(var) if dim != 1] for var in (eqn.invars[0], *eqn.outvars))
            if before == after:
                bases[eqn.outvars[0]] = bases.get(eqn.invars[0], eqn.invars[0])
    return [
        eqn.replace(invars=[bases.get(eqn.invars[0], eqn.invars[0]), *eqn.invars[1:]])
        if eqn.primitive is window_p
        else eqn
        for eqn in eqns
    ]


def _is_image(atom: Atom) -> bool:
    return len(grid_of(atom)) > 1


def _ragged_together(var: Atom) -> list[int]:
    """The order of axes in which the ragged ones follow the first of them."""
    axes = ragged_axes(shape_of(var))
    return sorted(range(len(shape_of(var))), key=lambda axis: axes[0] if axis in axes else axis)


class _Repeated(NamedTuple):
    source: Atom
    repeats: list[int]  # Of each pixel, along each ragged axis.


class _Rewriter:
    def __init__(self, flat: FlatTrace, shared: int, of_leaves: bool) -> None:
        self.eqns: list[JaxprEqn] = []
        self._leaves = flat.invars[shared:]
        self._whole: dict[Atom, Atom] = {var: var for var in (*flat.constvars, *flat.invars)}
        self._pixels: dict[Atom, Atom] = {}
        self._repeats: dict[Atom, _Repeated] = {}
        self._sums: dict[tuple[Atom, Shape], JaxprEqn] = {}
        self._makers: dict[Atom, JaxprEqn] = {var: eqn for eqn in flat.eqns for var in eqn.outvars}
        # Attention's scores have two ragged axes too, but no window moves over them.
        windows = [eqn for eqn in flat.eqns if eqn.primitive.name in WINDOWS]
        images = [var for eqn in windows for var in (*eqn.invars, *eqn.outvars)]
        images += self._leaves if of_leaves else []
        self._grids = {grid_of(var) for var in images if _is_image(var)}
        self._current: JaxprEqn  # The one being rewritten. Those that are added take its line in the user's code.

    def add(self, eqn: JaxprEqn) -> None:
        self._current = eqn
        name = eqn.primitive.name
        has_images = any(grid_of(var) in self._grids for var in (*eqn.invars, *eqn.outvars))
        rule = WINDOWS.get(name) or (MOVES.get(name) if has_images else None)
        if has_images and (found := on_pixels(eqn)) is not None:
            self._add_merged(*found)
        elif rule and (rewrite := rule(eqn)) is not None:
            self._keep(eqn.outvars[0], self._apply(rewrite, eqn.invars))
        elif not (has_images and name == "reshape" and self._add_repeat(eqn)):
            self.eqns.append(eqn.replace(invars=list(map(self._as_whole, eqn.invars))))
            self._whole |= zip(eqn.outvars, eqn.outvars)

    def result(self, atom: Atom) -> Atom:
        return self._as_pixels(atom) if isinstance(atom, Var) and atom not in self._whole else self._as_whole(atom)

    def _keep(self, var: Atom, pixels: Atom) -> None:
        if (shape_of(pixels), dtype_of(pixels)) != (merged(shape_of(var)), dtype_of(var)):
            raise TypeError(f"The rewrite of '{self._current.primitive.name}' gives {pixels.aval}.")
        if _is_image(var):
            self._grids.add(grid_of(var))
            self._pixels[var] = pixels
        else:
            self._whole[var] = pixels

    def _add_merged(self, eqn: JaxprEqn, shapes: Sequence[Sequence[Length]]) -> None:
        operands = list(map(self._as_pixels, eqn.invars))
        operands = [x if shape_of(x) == shape else self._reshaped(x, shape) for x, shape in zip(operands, shapes)]
        eqn = eqn.replace(invars=operands, outvars=[var_like(var, merged(shape_of(var))) for var in eqn.outvars])
        self.eqns.append(eqn)
        if eqn.primitive is lax.reduce_sum_p:  # A norm takes its mean twice, and each would get a buffer.
            eqn = self._sums.setdefault((operands[0], eqn.params["axes"]), eqn)
        for var, pixels in zip(self._current.outvars, eqn.outvars):
            self._keep(var, pixels)

    def _add_repeat(self, eqn: JaxprEqn) -> bool:
        """`jnp.repeat` along a ragged axis is a broadcast and a reshape. Its readers go straight to its source."""
        (wide,) = eqn.invars
        (out,) = eqn.outvars
        maker = self._makers.get(wide)
        dims = shape_of(wide)
        if maker is None or maker.primitive.name != "broadcast_in_dim" or eqn.params["dimensions"] is not None:
            return False
        x = maker.invars[0]
        kept = list(maker.params["broadcast_dimensions"])
        new = [axis for axis in range(len(dims)) if axis not in kept]
        if len(new) != 1 or new[0] - 1 not in ragged_axes(shape_of(x)) or ragged_axes(dims, new):
            return False
        if shape_of(x) != tuple(dims[axis] for axis in kept) or shape_of(out) != merged(dims, [new[0] - 1, new[0]]):
            return False
        source, repeats = self._source_of(x)
        each = zip(ragged_axes(shape_of(x)), repeats)
        repeats = [times * int(dims[new[0]]) if axis == new[0] - 1 else times for axis, times in each]
        self._repeats[out] = _Repeated(source, repeats)
        rewrite = functools.partial(repeated, out, grid_of(source), repeats)
        self._keep(out, self._trace(rewrite, [self._as_pixels(source)]))
        return True

    def _source_of(self, atom: Atom) -> _Repeated:
        own = _Repeated(atom, [1] * len(grid_of(atom)))
        return self._repeats.get(atom, own) if isinstance(atom, Var) else own

    def _apply(self, rewrite: Rewrite, operands: Sequence[Atom]) -> Atom:
        sources = list(map(self._source_of, operands))

        def on_operands(*args: jax.Array) -> jax.Array:
            each = zip(args, args[len(operands) :], sources)
            return rewrite(*(Image(x, base, repeats, grid_of(source)) for x, base, (source, repeats) in each))

        return self._trace(on_operands, list(map(self._as_pixels, [*operands, *(source for source, _ in sources)])))

    def _as_whole(self, atom: Atom) -> Atom:
        if isinstance(atom, Literal):
            return atom
        if atom not in self._whole:
            order = _ragged_together(atom)
            spread = self._reshaped(self._pixels[atom], [shape_of(atom)[axis] for axis in order])
            back = functools.partial(lax.transpose, permutation=np.argsort(order).tolist())
            self._whole[atom] = self._trace(back, [spread])
        return self._whole[atom]

    def _as_pixels(self, atom: Atom) -> Atom:
        if not _is_image(atom):
            return self._as_whole(atom)
        if atom not in self._pixels and atom in self._leaves:
            result = var_like(atom, merged(shape_of(atom)))
            self._pixels[atom] = self._insert(pixels_p, [], result, position=self._leaves.index(atom))
        elif atom not in self._pixels:
            together = functools.partial(lax.transpose, permutation=_ragged_together(atom))
            self._pixels[atom] = self._reshaped(self._trace(together, [self._whole[atom]]), merged(shape_of(atom)))
        return self._pixels[atom]

    def _insert(self, primitive: Primitive, operands: list[Atom], result: Var, **params: object) -> Var:
        self.eqns.append(self._current.replace(operands, [result], primitive, params, frozenset()))
        return result

    def _reshaped(self, x: Atom, dims: Sequence[Length]) -> Var:
        return self._insert(
            lax.reshape_p, [x], var_like(x, dims), new_sizes=tuple(dims), dimensions=None, sharding=None
        )

    def _trace(self, fn: Rewrite, operands: Sequence[Atom]) -> Atom:
        """Add the equations of `fn`, and return its result."""
        types = [jax.ShapeDtypeStruct(shape_of(atom), dtype_of(atom)) for atom in operands]
        shapes = list(map(shape_of, (*operands, *self._current.outvars)))
        lengths = [dim for shape in shapes for dim in (*shape, *merged(shape))]
        with jax.sharding.use_abstract_mesh(NO_MESH), knowing_lengths(lengths):
            added = flatten(compat.open_jaxpr(jax.make_jaxpr(fn)(*types))[0])
        assert not added.constvars
        given = dict(zip(added.invars, operands))

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else given.get(atom, atom) for atom in atoms]

        line = self._current.source_info
        self.eqns += [eqn.replace(invars=read(eqn.invars), source_info=line) for eqn in added.eqns]
        return read(added.outvars)[0]
