"""What is planned for an accelerator: few, large steps at aligned sizes."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from bench.workloads import sizes
from bench.workloads.catalogue import GRAPHS, Workload
from bench.workloads.language_models import BERT, Encoder
from bench.workloads.vision_models import RESNET_18, ResNet
from raggedshard._core import backend
from raggedshard._core.sizes import rounded_up
from tests.helpers import compiles, mesh_of, only_launch, profile, randoms


def weightless(make):
    """Planning reads no weight, so these take no memory."""
    model = eqx.filter_eval_shape(make, jax.random.key(0))
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x, model)


def test_256_sentences_through_bert_are_one_pack_with_a_few_tiles():
    mapped, executables = rs.map(weightless(lambda key: Encoder(key, 512, BERT)), mesh=mesh_of(1)), set()
    for seed in range(5):
        items = [np.zeros(n, np.int32) for n in sizes.sentences(np.random.default_rng(seed), 256)[:, 0]]
        with profile("gpu"):
            (executable, _), plan = only_launch(mapped, items), mapped.plan(items)
        executables.add(executable)
        assert plan.efficiency > 0.8 and 1 < len(set(plan.padded_shapes)) <= 6
        assert all(padded >= item.shape for padded, item in zip(plan.padded_shapes, items))
    assert len(executables) <= 2


def test_graphs_are_mostly_useful_work():
    workload = Workload(GRAPHS, 4096)
    (drawn,) = workload.draw_sizes(0, 1, workload.batch_size, None)
    with profile("gpu"):
        assert rs.map(workload.model(0, drawn), mesh=mesh_of(1)).plan(workload.items(0, 0, drawn)).efficiency > 0.9


def test_64_photos_through_resnet_take_few_steps_on_a_gpu():
    model = weightless(lambda key: ResNet(key, RESNET_18))
    for seed in range(3):
        photos = [np.zeros((3, *size), np.float32) for size in sizes.imagenet(np.random.default_rng(seed), 64)]
        mapped = rs.map(model, mesh=mesh_of(1), buckets=16 + seed)  # Other options start another stream.
        with profile("gpu"):
            (executable, placement), plan = only_launch(mapped, photos), mapped.plan(photos)
            tiles = [executable._step(cell, trace).tile for cell, trace in enumerate(executable.traces)]
        assert sum(map(math.ceil, placement.counts[0] / tiles)) <= 16
        assert plan.efficiency > 0.8
        assert all(side % 8 == 0 for shape in plan.padded_shapes for side in shape[1:])


def test_lengths_are_aligned_without_much_padding():
    lengths = np.array([1, 3, 5, 9, 91, 100, 158, 200, 1000])
    assert rounded_up(lengths, backend.GPU.multiples).tolist() == [1, 4, 8, 16, 96, 104, 160, 200, 1000]
    assert rounded_up(lengths, backend.TPU.multiples).tolist() == [1, 4, 8, 16, 96, 128, 160, 256, 1024]


def test_a_steps_arrays_stay_within_the_budget():
    items = [np.zeros(n, np.float32) for n in range(4000, 4256)]
    with profile("gpu"):
        executable, _ = only_launch(rs.map(lambda x: jnp.sort(x[:, None] * x).sum(), mesh=mesh_of(1)), items)
    assert all(cell.tile * cell.bucket[0] ** 2 <= backend.GPU.tile_values for cell in executable.layout.cells)


@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_a_stream_of_fresh_sizes_compiles_once(name):
    rng, mapped = np.random.default_rng(0), rs.map(lambda x: jnp.cumsum(x).max(), mesh=mesh_of(3))
    with profile(name), compiles() as seen:
        for _ in range(20):
            items = randoms(*sizes.sentences(rng, 128))
            np.testing.assert_allclose(mapped(items), [x.cumsum().max() for x in items], atol=1e-4)
    assert len(seen) == 1
