"""What planning and emitting need to know of a kind of device."""

import functools
import math
from typing import NamedTuple

from raggedshard._jax.types import Device


class Backend(NamedTuple):
    """Work is in counted operations. A tile is the items that run side by side at one padded shape."""

    straight: bool  # Whether stages are emitted as one straight line, and not as loops over blocks.
    tile_work: float
    lapack_tile_work: float  # Where the function factorises or solves.
    tile_elements: float
    fewest_tiles: int  # On a device, so that the load can be balanced.
    compile_work: float  # What the device could do while one operation compiles for one bucket.
    byte_work: float  # And while the host makes one byte of a slab, and sends it.
    pack_bytes: int  # What the values between stages may take, unless one item needs more.
    weight_work: float  # What the device could do while a product reads one element of a weight,
    operation_work: float  # and while a loop's step starts one operation.
    tile_values: float = math.inf  # The elements of any one array that a step makes.
    launch_work: float = 0  # What the device could do while one operation is launched. It makes steps few and large.
    multiples: tuple[int, ...] = ()  # To which buckets' lengths are rounded up, largest first.
    shares_host_memory: bool = False
    rounds_products: bool = False  # Whether by default it multiplies float32 in fewer bits.
    fused_length: int = 0  # The usual length from which attention is recognised, and run as one operation.

    # For a CPU.
    cpu_rewrites: bool = False  # Whether those of `_lower/padded/cpu` apply.
    packs_images: bool = False  # Whether a convolution as a gather and a product is as fast as the compiler's own.
    block_rows: int = 0  # The fewest rows at which a product with a weight runs near full speed.
    block_elements: int = 0  # What the widest value of a block may hold, where that allows more rows.
    pack_blocks: int = 0  # How many of the smallest blocks a pack may hold.

    # For a GPU.
    capability: float = 0  # CUDA's compute capability; 0 where cuDNN is not to be used.
    device: Device | None = None  # On which to probe a kernel; `None` if it can only be compiled for.

    # For tests.
    always_packs: bool = False  # Whether to cut stages even where it does not pay,
    filler: float | None = None  # and what rows hold before they are written.

    def compile_price(self, operations: int) -> float:
        """The work that could be done while one bucket of a function compiles."""
        return self.compile_work * (50 + operations)

    def step_price(self, operations: int) -> float:
        """The work that could be done while one step of it is launched. A loop's wait for the host counts as ten."""
        return self.launch_work * (10 + operations)


# On a CPU, a larger tile only spills out of the cache.
CPU = Backend(
    straight=False,
    tile_work=2**22,
    # jaxlib splits a larger batch over the devices' thread pool, and waits. If all its threads do so, none wakes.
    lapack_tile_work=2**17,
    tile_elements=2**15,
    fewest_tiles=32,
    compile_work=3e7,
    byte_work=16,
    pack_bytes=2**24,
    weight_work=54,  # A product takes as long as if it had 27 more rows.
    operation_work=4e3,
    shares_host_memory=True,
    fused_length=192,  # Below it, an item's weights stay in the cache anyway.
    cpu_rewrites=True,
    packs_images=True,
    block_rows=384,
    block_elements=2**15,
    pack_blocks=16,
)
# Worked out, not measured: a few 10**14 operations a second, and for a traced operation 3 ms to compile and under a
# microsecond to launch, as several fuse into one kernel.
GPU = Backend(
    straight=True,
    tile_work=2**42,
    lapack_tile_work=2**42,
    tile_elements=2**27,
    fewest_tiles=2,
    compile_work=1e12,
    byte_work=5e4,
    pack_bytes=6 * 2**30,  # Unless the device tells its memory.
    weight_work=300,
    operation_work=2e8,
    tile_values=2**27,
    launch_work=2e8,
    multiples=(8,),
    rounds_products=True,
)
TPU = GPU._replace(launch_work=5e7, multiples=(128, 8))  # Its loops do not wait for the host.

_ALLOCATED = 0.75  # The share of a GPU's memory that JAX takes by default.
_FOR_PACKS = 0.85  # Of that, the share for a straight line and the weights.


def is_compile_only(device: Device) -> bool:
    return device.client.runtime_type == "compile_only_runtime"


@functools.cache
def of_accelerator(device: Device) -> Backend:
    """The profile of its kind, with what this device says of itself."""
    kind = TPU if device.platform == "tpu" else GPU
    if is_compile_only(device):
        memory = _ALLOCATED * getattr(device, "device_memory_bytes_limit", 0)
    else:
        memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    capability = str(getattr(device, "compute_capability", ""))  # AMD's are names, such as "gfx942".
    return kind._replace(
        pack_bytes=int(memory * _FOR_PACKS) or kind.pack_bytes,
        capability=float(capability) if capability[:1].isdigit() else 0,
        device=None if is_compile_only(device) else device,
    )
