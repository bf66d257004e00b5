"""Run unmodified JAX functions over mixed-size data, on all devices, with few compiles."""

from raggedshard import parallel, progress
from raggedshard._batch.batch import Batch
from raggedshard._batch.pack import pack
from raggedshard._batch.ragged import Ragged
from raggedshard._batch.tree import pack_tree
from raggedshard._batch.unpack import unpack
from raggedshard._core.errors import FallbackWarning, RaggedError
from raggedshard._distribute.distribute import distribute
from raggedshard._feed.loader import Loader
from raggedshard._interop.orbax.args import orbax_args
from raggedshard._map.fill import fill
from raggedshard._map.grad import value_and_grad
from raggedshard._map.map import map, tree_map
from raggedshard._plan.buckets import Buckets
from raggedshard._plan.planner import plan
from raggedshard._plan.report import Plan
from raggedshard._run.function import PerItem
from raggedshard._run.manual import Padded
from raggedshard._sharded.array import ShardedArray
from raggedshard._sharded.jit import jit
from raggedshard._sharded.shard import shard, unshard

__all__ = [
    "Batch",
    "Buckets",
    "FallbackWarning",
    "Loader",
    "Padded",
    "PerItem",
    "Plan",
    "Ragged",
    "RaggedError",
    "ShardedArray",
    "distribute",
    "fill",
    "jit",
    "map",
    "orbax_args",
    "pack",
    "pack_tree",
    "parallel",
    "plan",
    "progress",
    "shard",
    "tree_map",
    "unpack",
    "unshard",
    "value_and_grad",
]
