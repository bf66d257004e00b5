"""A model of cuDNN's attention for CPU devices. It reads the same lengths and offsets, and writes NaN where the kernel
would write nothing. Only the lowering and two questions about the hardware are replaced, so JAX's own checks all run.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

from bench.accelerators import h100
from raggedshard._core import mesh
from tests.helpers import profile


class _Sequences:
    """The sequences of one operand, each at the length of its second axis."""

    def __init__(self, x, lengths, offsets, mask_type):
        batch, longest = x.shape[:2]
        assert longest, "The kernel takes no length of zero."
        self.shape = x.shape
        starts = jnp.arange(batch) * longest
        if offsets.size and offsets.shape[1] > 2:  # With one sequence to a row, the kernel ignores them.
            starts = offsets.ravel()[: lengths.size] // x[0, 0].size
        lengths = lengths.ravel() if cudnn.has_padding(mask_type) else jnp.full(batch, longest)
        self.real = jnp.arange(longest) < lengths[:, None]
        self.rows = jnp.where(self.real, starts[:, None] + jnp.arange(longest), batch * longest)
        self.overflows = (lengths > longest).any()

    def read(self, x):
        return x.reshape(-1, *x.shape[2:]).at[self.rows].get(mode="fill", fill_value=0).astype(np.float32)

    def write(self, values, dtype):
        rows = jnp.full((self.shape[0] * self.shape[1], *values.shape[2:]), np.nan, dtype)
        rows = rows.at[self.rows].set(values.astype(dtype), mode="drop")
        return jnp.where(self.overflows, np.nan, rows).reshape(self.shape)


@jax.numpy_rank_promotion("allow")
def _model(q, k, v, bias, q_lengths, k_lengths, q_offsets, k_offsets, *rest, mask_type, scale, **params):
    queries, keys = _Sequences(q, q_lengths, q_offsets, mask_type), _Sequences(k, k_lengths, k_offsets, mask_type)
    seen = keys.real[:, None, None]
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    if "CAUSAL" in mask_type.name:
        seen &= distance >= 0
    if params["sliding_window_length"]:
        seen &= distance < params["sliding_window_length"]

    def attend(*operands):
        return jax.nn.dot_product_attention(*operands, mask=seen, scale=scale)

    result, pull_back = jax.vjp(attend, queries.read(q), keys.read(k), keys.read(v))
    if "is_training" in params:
        statistics = jnp.zeros((max(len(q), q_lengths.size), q.shape[2], q.shape[1]), np.float32)
        return [queries.write(result, q.dtype), *[statistics] * params["is_training"]]
    assert q.shape[1] % 2 == k.shape[1] % 2 == 0, "A gradient needs even lengths."
    return [own.write(x, q.dtype) for own, x in zip((queries, keys, keys), pull_back(queries.read(rest[-1])))]


for primitive in (cudnn._dot_product_attention_fwd_p, cudnn._dot_product_attention_bwd_p):
    mlir.register_lowering(primitive, mlir.lower_fun(_model), platform="cpu")


@contextlib.contextmanager
def as_on_a_gpu(capability=9.0):
    """Within it, CPU devices get the programs of a GPU of that generation, probe included. A real GPU is left be."""
    if jax.default_backend() == "gpu":
        yield
        return
    with profile("gpu"), h100.answering_for_hardware():
        with mock.patch.object(
            mesh, "CPU", mesh.CPU._replace(capability=capability, device=jax.devices()[0], filler=np.nan)
        ):
            yield
