"""All that depends on the kind of device."""

import math
from typing import NamedTuple


class Backend(NamedTuple):
    """Work is in counted operations. A tile is what one step of a device's loop holds."""

    tile_work: float
    lapack_tile_work: float  # Where the function factorises or solves.
    tile_elements: float
    fewest_tiles: int  # On a device, so that the load can be balanced.
    compile_work: float  # What a core could do while one operation compiles for one bucket: about a millisecond.
    byte_work: float  # And while the host makes one byte of a slab, and sends it.
    cpu_rewrites: bool  # Whether those of `_padded/cpu` apply.
    packs_images: bool  # Whether a convolution as a gather and a product is about as fast as the compiler's own.
    block_rows: int  # The fewest rows at which a product with a weight runs near full speed.
    block_elements: int  # What the widest value of a block may hold, where that allows more rows.
    pack_bytes: int  # What the buffers between stages may hold, unless one item needs more,
    pack_blocks: int  # and how many of the smallest blocks.
    tile_values: float = math.inf  # The elements of any one array that a step makes.
    launch_work: float = 0  # What the device could do while one operation is launched. It makes steps few and large.
    multiples: tuple[int, ...] = ()  # To which buckets' lengths are rounded up, largest first.
    shares_host_memory: bool = True
    always_packs: bool = False  # For tests: whether to cut stages even where it does not pay,
    filler: float | None = None  # and what buffers hold before they are written.

    def compile_price(self, operations: int) -> float:
        """The work that could be done while one bucket of a function compiles."""
        return self.compile_work * (50 + operations)

    def step_price(self, operations: int) -> float:
        """The work that could be done while one step of it is launched. A loop's wait for the host counts as ten."""
        return self.launch_work * (10 + operations)


# On a CPU, a larger tile only spills out of the cache.
CPU = Backend(
    tile_work=2**22,
    # jaxlib splits a larger batch over the devices' thread pool, and waits. If all its threads do so, none wakes.
    lapack_tile_work=2**17,
    tile_elements=2**15,
    fewest_tiles=32,
    compile_work=3e7,
    byte_work=16,
    cpu_rewrites=True,
    packs_images=True,
    block_rows=384,
    block_elements=2**15,
    pack_bytes=2**24,
    pack_blocks=16,
)
# Worked out, not measured: 10**14 operations a second, 2 microseconds a traced operation, and 16 GiB or more of memory.
GPU = Backend(
    tile_work=2**42,
    lapack_tile_work=2**42,
    tile_elements=2**27,
    fewest_tiles=2,
    compile_work=1e11,
    byte_work=5e4,
    cpu_rewrites=False,
    packs_images=False,
    block_rows=2**12,
    block_elements=2**27,
    pack_bytes=2**32,
    pack_blocks=8,
    tile_values=2**27,
    launch_work=2e8,
    multiples=(8,),
    shares_host_memory=False,
)
TPU = GPU._replace(launch_work=5e7, multiples=(128, 8))  # Its loops do not wait for the host.
