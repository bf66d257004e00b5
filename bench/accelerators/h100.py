"""H100s that are not there. XLA compiles for them with `jax[cuda13]` installed, and nothing can run on them."""

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies
from jax.sharding import Mesh

# What it reaches in practice: operations a second by the width of the operands, and outside the tensor cores.
TENSOR_RATES = {1: 1300e12, 2: 650e12, 4: 325e12, 8: 45e12}
PLAIN_RATE = 30e12
BYTES_A_SECOND = 2.6e12
LAUNCH_SECONDS = 2.5e-6

_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 81_008 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_CUDNN = 91300


@functools.cache
def mesh(devices: int = 1) -> Mesh:
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = f"gpu_device_info {{ {fields} }} dnn_version_info {{ major: 9 minor: 10 }}"
    target += ' platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'
    jax.devices()  # It loads the plugin.
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology=f"1x1x{devices}")
    return Mesh(np.array(topology.devices), ("data",))


def compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Without a device nothing can be tuned, so products go to cuBLAS and none to Triton."""
    return lowered.compile(compiler_options={"xla_gpu_enable_triton_gemm": False})


@contextlib.contextmanager
def answering_for_hardware() -> Iterator[None]:
    """JAX's own wrapper of cuDNN asks for its version and the GPU's generation. All its other checks still run."""
    with (
        mock.patch.object(cudnn, "check_cudnn_version", return_value=_CUDNN),
        mock.patch.object(cudnn, "check_compute_capability", return_value=True),
    ):
        yield
