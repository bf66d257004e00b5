"""Check cuDNN's kernel on the device before using it, on a pack that is mostly empty and holds NaN."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from raggedshard._core import errors
from raggedshard._core.backend import Device
from raggedshard._jax.cudnn import check_supported
from raggedshard._lower.packed.attention import cudnn
from raggedshard._lower.packed.nodes import domain_of
from raggedshard._trace.attention import AttentionKind, attend, pull_back
from raggedshard._trace.blame import summary
from raggedshard._trace.walk import dtype_of, shape_of

_QUERIES = (37, 5, 1, 70, 19)  # They fill a tenth of the pack, and one runs on into the second fold.
_OTHER_KEYS = (9, 33, 4, 66, 1)
_POISONED = 1  # The item that is full of NaN.
_FOLDS = 16
_FOLD = 80
_SLOTS = 9
_TOLERANCE = 0.05  # Of the largest value.


class Form(NamedTuple):
    """All that may decide whether the kernel is right."""

    kind: AttentionKind
    dtypes: tuple[np.dtype, ...]  # Of queries, keys and values.
    heads: tuple[int, int]  # Of queries, and of keys.
    widths: tuple[int, int]  # Of keys, and of values.
    crosses: bool  # Whether queries and keys differ in number.
    by_offsets: bool
    trains: bool

    @classmethod
    def of(cls, eqn: JaxprEqn, *, by_offsets: bool, trains: bool) -> Self:
        operands = eqn.invars[:3]
        queries, keys, values = map(shape_of, operands)
        dtypes = tuple(dtype_of(x) for x in operands)
        crosses = domain_of(operands[0]) != domain_of(operands[1])
        return cls(eqn.params["kind"], dtypes, (queries[1], keys[1]), (keys[2], values[2]), crosses, by_offsets, trains)


@functools.cache
def fault_of(form: Form, device: Device) -> str:
    """What is wrong with the kernel, if anything. It runs on a new thread, where no trace or mesh is in scope."""
    with ThreadPoolExecutor(1) as pool:
        try:
            fault = "" if pool.submit(_agrees, form, device).result() else "its results were wrong"
        except Exception as error:
            fault = summary(error)
    if fault:
        errors.warn(
            f"cuDNN's attention failed its check on {device.device_kind} ({fault}). Attention runs without it, with "
            "right results but more slowly. A newer JAX and cuDNN may mend that."
        )
    return fault and f"cuDNN's kernel failed its check ({fault})"


def _agrees(form: Form, device: Device) -> bool:
    queries = np.array(_QUERIES)
    keys = np.array(_OTHER_KEYS if form.crosses else _QUERIES)
    rng = np.random.default_rng(0)
    # The fourth is the cotangent. Logits of about 1 keep the softmax from hiding a wrong key.
    sides = [(queries, form.heads[0]), (keys, form.heads[1]), (keys, form.heads[1]), (queries, form.heads[0])]
    tiles = [rng.standard_normal((len(queries), _FOLD, heads, form.widths[0])) for _, heads in sides]
    tiles[0] /= form.kind.scale * form.widths[0] ** 0.5
    real = [np.arange(_FOLD) < lengths[:, None] for lengths, _ in sides]
    tiles = [(x * own[..., None, None]).astype(form.dtypes[0]) for x, own in zip(tiles, real)]
    rows = [_poisoned_rows(x, own) for x, own in zip(tiles, real)]
    folded = [jax.ShapeDtypeStruct((_FOLDS, _FOLD, *x.shape[1:]), x.dtype) for x in rows[:3]]
    check_supported(folded, has_offsets=form.by_offsets, trains=form.trains)

    with jax.default_device(device), jax.debug_nans(False), jax.disable_jit(False):
        got, wanted = jax.device_get(jax.jit(functools.partial(_both, form))(rows, tiles, queries, keys))
    for ours, theirs, own in zip(got, wanted, [real[0], *real]):
        ours = ours[: own.sum()] if form.by_offsets else ours[own]
        is_sound = np.nonzero(own)[0] != _POISONED
        ours, theirs = (x[is_sound].astype(np.float32) for x in (ours, theirs[own]))
        if not (np.abs(ours - theirs) <= _TOLERANCE * np.abs(theirs).max()).all():
            return False
    return True


def _poisoned_rows(tile: np.ndarray, real: np.ndarray) -> np.ndarray:
    """The tile's items end to end, with NaN in one of them and after the last."""
    rows = np.full((_FOLDS * _FOLD, *tile.shape[2:]), np.nan, tile.dtype)
    tile[_POISONED] = np.nan
    rows[: real.sum()] = tile[real]
    return rows


def _both(
    form: Form, rows: Sequence[jax.Array], tiles: Sequence[jax.Array], *lengths: jax.Array
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The kernel's result and any gradients, and those of plain operations in float32."""
    lengths = tuple(own.astype(np.int32) for own in lengths)
    starts = [jnp.pad(own, (1, _SLOTS - len(own))).cumsum(dtype=np.int32) for own in lengths]

    def kernel(operands: int) -> list[jax.Array]:
        if form.by_offsets:
            return cudnn.by_offsets(form.kind, rows[:operands], starts, _FOLDS, trains=form.trains)
        return cudnn.by_lengths(form.kind, tiles[:operands], lengths, trains=form.trains)

    wide = np.dtype(np.float32)
    kind = form.kind._replace(precisions=(None, None), logits=wide, weights=wide, result=wide)
    exact = [x.astype(wide) for x in tiles]
    wanted = [jax.vmap(functools.partial(attend, kind))(lengths[1], *exact[:3])]
    if not form.trains:
        return kernel(3), wanted
    return kernel(3) + kernel(4), wanted + jax.vmap(functools.partial(pull_back, kind))(lengths[1], *exact)
