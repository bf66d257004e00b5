"""The census: common calls on ragged input, chosen by what people write and not by what can be padded.

Entries are added, never removed. `entry.make(rng, n, m)` builds one item's arguments from two sizes,
each from 5 to 19, and `entry.fn(*args)` is the call for that item.
"""

from tests.census import einops_calls, idioms, jax_calls, layers, numpy_calls
from tests.census.entry import Entry
from tests.census.layers import NOT_LAYERS

__all__ = ["ENTRIES", "NOT_LAYERS", "Entry"]

ENTRIES: dict[str, Entry] = {
    **layers.ENTRIES,
    **einops_calls.ENTRIES,
    **numpy_calls.ENTRIES,
    **jax_calls.ENTRIES,
    **idioms.ENTRIES,
}
