"""Which kernel runs an attention stage, and why."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from raggedshard._core.backend import Backend
from raggedshard._jax import cudnn
from raggedshard._lower.packed.attention.probe import Form, fault_of

_AMPERE = 8.0
_HOPPER = 9.0
_NEAR_LOWEST = 2 / 3  # Of a dtype's lowest value. JAX's own attention fills in 0.7 of it.


class Choice(NamedTuple):
    kernel: Literal["offsets", "lengths", "tiles"]
    note: str  # For the plan.


def choose_kernel(eqn: JaxprEqn, backend: Backend, trains: bool) -> Choice:
    """For attention or its gradient, in a program that `trains` or not."""
    form = Form.of(eqn, by_offsets=backend.capability >= _HOPPER, trains=trains)
    obstacle = _obstacle(form, backend)
    if not obstacle and backend.device is not None:
        obstacle = fault_of(form, backend.device)
    if obstacle:
        return Choice("tiles", f"Attention runs in static tiles, as {obstacle}.")
    if form.by_offsets:
        return Choice("offsets", "Attention is fused by cuDNN, on packed rows.")
    return Choice("lengths", "Attention is fused by cuDNN, in static tiles, as packed rows need Hopper or later.")


def _obstacle(form: Form, backend: Backend) -> str:
    kind = form.kind
    dtypes = {*form.dtypes, kind.weights, kind.result}
    widest = 256 if form.by_offsets else 128
    if backend.capability < _AMPERE:
        return "cuDNN's kernel needs an NVIDIA GPU from Ampere on, and a mesh with no model axis"
    if not cudnn.is_available():
        return "this version of JAX has moved cuDNN's kernel"
    if dtypes not in ({jnp.dtype("bfloat16")}, {jnp.dtype("float16")}):
        names = " and ".join(sorted(map(str, dtypes)))
        return f"cuDNN's kernel needs bfloat16 or float16 throughout, and it has {names}"
    if form.widths[0] != form.widths[1] or form.widths[0] % 8 or form.widths[0] > widest:
        return f"cuDNN's kernel needs heads of one width, a multiple of 8 up to {widest}"
    if kind.after not in (None, 0) or (kind.before is not None and kind.after is None):
        return "cuDNN's kernel has windows only for causal attention"
    if (kind.before, kind.after) != (None, None) and kind.fill > _NEAR_LOWEST * float(jnp.finfo(kind.logits).min):
        return f"cuDNN's kernel hides with minus infinity, and the mask fills in {kind.fill:.3g}"
    return ""
