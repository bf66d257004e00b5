"""The benchmark's peers give the loop's answers."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from bench.harness import measure
from bench.harness.errors import NotApplicable
from bench.peers import concatenated, contenders, packed_sequences, padding, sorted_batches
from bench.peers.contenders import LOOP, Contender
from bench.workloads.catalogue import TEXT, TINY, WORKLOADS, Workload


def agrees_with_the_loop(workload, *peers, drawn=None):
    workload, drawn = workload.miniature(), np.array(drawn or np.array(workload.domain.quick_sizes)[[0, 1, 0]])
    model, items = workload.model(0, drawn), workload.items(0, 0, drawn)
    expected = contenders.make(LOOP, workload, model)(items)
    for peer in peers:
        answer = contenders.make(Contender(peer, 2), workload, model)(items)
        assert measure.check(peer, answer, expected, contenders.tolerance(workload)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["resnet", "u-net", "text", "graphs", "matrices", "sentences", "train-sentences"])
def test_padding_and_filler_change_no_answer(workload):
    agrees_with_the_loop(WORKLOADS[workload], "powers-of-two")


def test_training_peers_add_up_over_devices_and_ignore_filler():
    agrees_with_the_loop(Workload(TINY, 3, training=True), "round-robin", "batch-max")


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("workload", WORKLOADS)
def test_pytorch_computes_the_same(workload):
    if workload in ("images", "resnet", "u-net", "graphs", "train-images", "train-sentences"):
        with pytest.raises(NotApplicable, match="nested tensors have no"):
            agrees_with_the_loop(WORKLOADS[workload], "torch-loop", "torch-nested")
    else:
        agrees_with_the_loop(WORKLOADS[workload], "torch-loop", "torch-nested")


# Two lengths keep the loop's compiles few. There are enough items for several launches, the last of them part filler.
LENGTHS = [(3,), (70,), (3,)] * 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "peers"),
    [
        ("text", ["sorted"]),
        ("train-text", ["sorted"]),
        ("sentences", ["sorted", "packed"]),
        ("train-sentences", ["sorted", "packed"]),
    ],
)
def test_sorted_and_packed_sequences_change_no_answer(workload, peers):
    agrees_with_the_loop(WORKLOADS[workload], *peers, drawn=LENGTHS)


def test_a_pack_grows_to_hold_a_long_item():
    agrees_with_the_loop(WORKLOADS["paragraphs"], "packed", drawn=[(1,), (481,), (1,)])


@pytest.mark.parametrize("copies", [0, 7])  # With one item, a device has none.
@pytest.mark.parametrize(("workload", "peer"), [("graphs", "joined"), ("tiny", "segment-sums")])
def test_concatenated_items_change_no_answer(workload, peer, copies, monkeypatch):
    monkeypatch.setattr(concatenated, "_NODES_AND_EDGES", 50)
    monkeypatch.setattr(concatenated, "_ROWS", 8)
    quick = WORKLOADS[workload].domain.quick_sizes
    agrees_with_the_loop(WORKLOADS[workload], peer, drawn=[quick[1], *quick * copies])


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("workload", ["text", "train-text", "sentences", "train-sentences"])
def test_sorted_batches_in_pytorch_compute_the_same(workload):
    agrees_with_the_loop(WORKLOADS[workload], "torch-sorted", drawn=LENGTHS * 2)


@pytest.mark.parametrize("peer", ["sorted", "packed", "joined", "segment-sums"])
def test_a_peer_says_when_it_does_not_apply(peer):
    with pytest.raises(NotApplicable):
        contenders.make(Contender(peer, 2), WORKLOADS["images"], WORKLOADS["images"].model(0, np.ones((1, 2))))


def test_packs_are_nearly_full_and_sorted_batches_have_few_shapes():
    mesh, workload = Mesh(np.array(jax.devices()[:2]), ("data",)), WORKLOADS["sentences"]
    (drawn,) = workload.draw_sizes(0, 1, 256, None)
    items = workload.items(0, 0, drawn)
    packs = list(packed_sequences.launches(items, 128, 1, mesh, shifted=False))
    assert {launch.data.tokens.shape for launch in packs} == {(2, 128)}
    assert len(packs) <= drawn.sum() / 256 + 1
    shapes = [launch.data.shape for launch in sorted_batches.launches(items, 256, mesh)]
    assert len(set(shapes)) < len(np.unique(drawn)) / 3 and np.prod(shapes, axis=1).sum() < 1.35 * drawn.sum()


def test_the_encoder_has_as_many_weights_as_minilm():
    model = jax.eval_shape(lambda: jax.tree.leaves(WORKLOADS["sentences"].domain.make_model(jax.random.key(0), 128)))
    assert sum(leaf.size for leaf in model if leaf.ndim) == 22_565_376  # Without BERT's pooler, which it does not use.


def test_launches_hold_each_item_once_with_little_filler():
    items = [np.arange(n, dtype=np.int32) + i for i, n in enumerate([5] * 24 + [8, 9])]
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    launches = list(padding.launches(items, padding.powers_of_two, TEXT, mesh))
    assert [launch.data.shape for launch in launches] == [(2, 16), (16, 8), (8, 8), (2, 8)]
    assert sorted(index for launch in launches for index in launch.indices) == list(range(26))
    for launch in launches:
        for index, row, (length,) in zip(launch.indices, np.asarray(launch.data), np.asarray(launch.shapes)):
            assert row.tolist() == [*items[index], *[0] * (len(row) - length)]
