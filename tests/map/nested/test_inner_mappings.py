"""A mapping inside a mapping equals the loop in which the inner one is a Python loop too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from raggedshard._map.nested import choice
from tests.helpers import assert_same, compiles, mesh_of, packing
from tests.map.nested.documents import PARAMS, documents, expected, expected_gradient, folded


def features(params, document, each=rs.map):
    words = params["table"][document["text"]]
    seen = each(lambda image: jnp.tanh(image @ params["w"]).mean((0, 1)), reduce="mean")(document["images"])
    return words.mean(0) + seen


def attending(params, document, each=rs.map):
    """The inner function closes over a ragged value of its owner's, and over a size."""
    words = params["table"][document["text"]]

    def attend(image):
        scores = (image @ params["w"]).reshape(-1, 4) @ words.T
        return (jax.nn.softmax(scores) @ words).sum(0) / words.shape[0]

    return words.max(0) + each(attend, reduce="sum")(document["images"])


def in_two_rounds(params, document, each=rs.map):
    """A result is passed to another mapping, which also closes over a reduction of it."""
    mapped = each(lambda image: image @ params["w"])(document["images"])
    mean = each(lambda x: x.mean((0, 1)), reduce="mean")(mapped)
    spread = each(lambda x, image: ((x - mean) ** 2).mean() * image.max(), reduce="sum")(mapped, document["images"])
    return spread + len(document["images"]) * params["table"][document["text"]].mean(0)


def in_layers(params, document, each=rs.map):
    """Each inner function reads variables that have changed by the time that its results are used."""
    images = document["images"]
    options = {}
    for rows, scale in [(7, params["w"][0, 0]), (4, document["text"].mean()), (9, 3.0)]:
        options["rows"] = rows
        images = each(lambda image: jnp.sin(image[: options["rows"]] * scale))(images)  # noqa: B023
    options.clear()
    return each(jnp.sum, reduce="sum")(images)


@pytest.mark.parametrize("fn", [features, attending, in_two_rounds, in_layers])
def test_inner_mappings_equal_the_loop(fn):
    items = documents(5, most=2)
    with folded():
        got = rs.map(fn, in_axes=(None, 0), mesh=mesh_of(3), fallback="error")(PARAMS, items)
    assert_same(got, expected(fn, items, PARAMS))


def test_an_inner_function_over_elements_of_one_shape_reads_its_variables_when_it_is_mapped():
    def fn(rows, each=rs.map):
        shifted = [each(lambda row: row + shift)(rows) for shift in (1.0, 5.0)]  # noqa: B023
        return each(jnp.vdot, reduce="sum")(*shifted)

    items = [[np.arange(3.0) + k for k in range(count)] for count in (2, 1, 4)]
    with folded():
        got = rs.map(fn, fallback="error")(items)
    assert_same(got, expected(fn, items))


def test_gradients_pass_through_closures_and_results():
    items = documents(4, seed=1, most=2)

    def loss(params, item, each=rs.map):
        return (attending(params, item, each) ** 2).sum()

    want = expected_gradient(loss, items)
    with folded(), packing():
        assert_same(rs.value_and_grad(loss, mesh=mesh_of(2))(PARAMS, items), want, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["list", "jit"])
def test_thirty_batches_of_documents_train_with_few_compiles(how):
    items = documents(240, seed=2)

    def loss(params, item, each=rs.map):
        return (features(params, item, each) ** 2).sum()

    step = rs.value_and_grad(loss, mesh=mesh_of(2))
    batches = [items[start : start + 8] for start in range(0, 240, 8)]
    if how == "jit":
        step = jax.jit(step)
        batches = rs.Loader(items, batch_size=8, mesh=mesh_of(2))
    with folded(), compiles() as count:
        results = [step(PARAMS, batch) for batch in batches]
    assert len(count) <= 3
    want = expected_gradient(loss, items[-8:])
    assert_same(results[-1], want, 1e-4)


def test_totals_and_aux_come_through():
    items = documents(4, seed=3, most=2)

    def loss(params, item, each=rs.map):
        return (features(params, item, each) ** 2).sum()

    def with_aux(params, item):
        return (loss(params, item), item["text"].shape[0]), item["text"] + 1

    with folded():
        totals, aux = rs.value_and_grad(with_aux, reduce="weighted", has_aux=True).totals(PARAMS, items)
    scale = len(items) / sum(len(item["text"]) for item in items)
    assert_same(
        (totals + totals).result(), jax.tree.map(lambda x: x * np.float32(scale), expected_gradient(loss, items))
    )
    assert_same(aux, [np.int32(item["text"] + 1) for item in items])


def test_grad_goes_around_a_batch_under_jit():
    items = documents(4, seed=1, most=2)

    def loss(params, item, each=rs.map):
        return attending(params, item, each).sum()

    step = rs.jit(jax.value_and_grad(rs.map(loss, in_axes=(None, 0), reduce="mean")))
    with folded():
        assert_same(step(PARAMS, rs.pack(items, mesh=mesh_of(2), buckets=2)), expected_gradient(loss, items), 1e-4)


def test_three_levels_with_keys_for_each():
    rng = np.random.default_rng(0)
    shelves = [[[rng.normal(size=n).astype(np.float32) for n in book] for book in shelf] for shelf in SHELVES]

    def total(shelf, key):
        size = jax.random.uniform(key)

        def of_book(book, key):
            shift = size + len(book)
            pages = rs.map(lambda page, key: (page + shift).prod() + jax.random.normal(key), reduce="sum")
            return pages(book, rs.PerItem(key))

        return rs.map(of_book, reduce="mean")(shelf, rs.PerItem(key))

    def plain(shelf, key):
        keys = [jax.random.fold_in(key, i) for i in range(len(shelf))]
        pages = [
            (page + jax.random.uniform(key) + len(book)).prod() + jax.random.normal(jax.random.fold_in(own, j))
            for book, own in zip(shelf, keys)
            for j, page in enumerate(book)
        ]
        return sum(pages, np.float32(0)) / max(len(shelf), 1)

    key = jax.random.key(0)
    with folded():
        got = rs.map(total, mesh=mesh_of(2))(shelves, rs.PerItem(key))
    assert_same(got, [jax.jit(plain)(shelf, jax.random.fold_in(key, i)) for i, shelf in enumerate(shelves)])


SHELVES = [[[2, 3], [], [4]], [], [[1, 5, 2]], [[3], [2, 2]]]


def test_lists_of_equal_length_are_mapped_together():
    items = [
        {"crops": [np.ones(n, np.float32) for n in lengths], "labels": list(lengths), "names": ["a"] * len(lengths)}
        for lengths in [(2, 3), (4,), (1, 5, 2)]
    ]

    def scores(item):
        each = rs.map(lambda crop, label, name: crop.astype(jnp.float16).sum() * label, out="stack")
        return each(item["crops"], item["labels"], item["names"])

    got = rs.map(scores)(items)
    assert_same(got, [np.float16(item["labels"]) ** 2 for item in items])


def test_items_that_go_other_ways_meet_other_mappings():
    items = documents(6, seed=4, most=2)

    def either(params, item, each=rs.map):
        if not item["images"]:
            return jnp.float32(-1)
        return each(jnp.max if item["text"].shape[0] % 2 else jnp.min, reduce="sum")(item["images"])

    with folded():
        assert_same(rs.map(either, in_axes=(None, 0))(PARAMS, items), expected(either, items, PARAMS))


def test_the_rows_of_an_array_are_mapped_without_a_fallback():
    items = [np.arange(2.0 * n, dtype=np.float32).reshape(n, 2) for n in (1, 3, 4)]
    got = rs.map(lambda x: rs.map(jnp.prod, reduce="mean")(x), fallback="error")(items)
    assert_same(got, [x.prod(axis=1).mean() for x in items])


def test_a_change_to_a_plain_object_is_seen():
    class Settings:
        scale = 1.0

    def loss(w, item, settings):
        return rs.map(lambda x: (w * x).sum() * settings.scale, reduce="sum")(item)

    items = [[np.ones(2), np.ones(3)], [np.ones(4)]]
    step = rs.value_and_grad(loss, in_axes=(None, 0, None), reduce="sum")
    settings = Settings()
    for settings.scale in (1.0, 10.0):
        assert step(jnp.float32(1), items, settings)[1] == 9 * settings.scale


def with_patches(params, document, each=rs.map):
    """Each image gives a row for each square of 2 by 2 pixels, and those attend to the text."""
    words = params["table"][document["text"]]

    def embed(image):
        height, width, _ = image.shape
        return image.reshape(height // 2, 2, width // 2, 2, 3).max((1, 3)).reshape(-1, 3) @ params["w"] * words[0]

    if each is rs.map:
        patches = rs.map(embed, out="ragged")(document["images"])
        rows, offsets = patches.values, patches.offsets
    else:
        patches = list(map(embed, document["images"]))
        rows, offsets = jnp.concatenate([jnp.zeros((0, 4)), *patches]), np.cumsum([0, *map(len, patches)])
    x = jnp.concatenate([rows, words])
    return (jnp.cumsum(x, axis=0) ** 2).mean() + (offsets**2).sum() / 100


@pytest.mark.slow
def test_joined_results_need_no_trace_for_each_length():
    items = documents(6, seed=5, most=3)
    items = [item | {"images": [image.repeat(2, 0).repeat(2, 1) for image in item["images"]]} for item in items]
    with folded(allowing=choice.NeedsTotals):
        got = rs.map(with_patches, in_axes=(None, 0), mesh=mesh_of(2))(PARAMS, items)
        step = jax.jit(rs.value_and_grad(with_patches))
        gradient = step(PARAMS, rs.pack(items, mesh=mesh_of(2), buckets=2))
    assert_same(got, expected(with_patches, items, PARAMS), 1e-4)
    assert_same(gradient, expected_gradient(with_patches, items), 1e-4)


def small(*counts, seed=0):
    rng = np.random.default_rng(seed)
    return [[rng.normal(size=(2 + i + j, 3)).astype(np.float32) for j in range(k)] for i, k in enumerate(counts)]


def pooled(w, xs):
    return rs.map(lambda x: (x @ w).mean(0), reduce="sum")(xs)


def test_a_call_in_which_all_lists_are_empty_gives_zeros_of_the_usual_shape():
    mapped = rs.map(pooled, in_axes=(None, 0), mesh=mesh_of(2), buckets=2, out="stack")
    items = small(2, 1, 0, 0)
    mapped(PARAMS["w"], items[:2])
    assert_same(mapped(PARAMS["w"], items[2:]), np.zeros((2, 4), np.float32))
    step = rs.jit(mapped)
    _, last = (step(PARAMS["w"], batch) for batch in rs.Loader(items, batch_size=2, mesh=mesh_of(2), buckets=2))
    assert_same(last, np.zeros((2, 4), np.float32))


def test_an_item_with_an_empty_list_joins_a_gather_that_has_a_gradient():
    def loss(w, xs):
        return (jax.lax.all_gather(pooled(w, xs), "items") ** 2).sum()

    items = small(2, 0, 1)
    step = jax.jit(rs.value_and_grad(loss, axis_name="items"))
    want = jax.value_and_grad(lambda w: sum((sum((x @ w).mean(0) for x in xs) ** 2).sum() for xs in items[::2]))
    with folded():
        assert_same(step(PARAMS["w"], rs.pack(items, mesh=mesh_of(2), buckets=2)), jax.jit(want)(PARAMS["w"]), 1e-4)


def test_the_result_for_one_list_is_closed_over_for_another():
    def both(item, each=rs.map):
        first = each(jnp.sum, reduce="sum")(item[0])
        return each(lambda x: (x * first).max(), reduce="sum")(item[1])

    items = list(zip(small(2, 0, 1), small(1, 2, 0, seed=1)))
    with folded():
        assert_same(rs.map(both, mesh=mesh_of(2), buckets=2)(items), expected(both, items))


def test_results_keep_their_weak_types():
    def halves(xs, each=rs.map):
        return each(lambda x: 0.5, out="stack")(xs) * jnp.ones((), jnp.float16)

    with folded():
        assert_same(rs.map(halves, buckets=1)(small(2, 1)), expected(halves, small(2, 1)))


def test_all_pairs_of_a_list_run_with_no_warning():
    def pairs(xs, each=rs.map):
        return each(lambda x: each(lambda y: x.max() * y.sum(), reduce="sum")(xs), reduce="sum")(xs)

    assert_same(rs.map(pairs, buckets=1)(small(2, 1)), expected(pairs, small(2, 1)))


def test_plan_and_check_follow_the_inner_mapping():
    items = [[np.ones(2), np.ones(3)], [np.ones(4)]]
    step = rs.value_and_grad(lambda w, xs: rs.map(lambda x: (w * x).sum() ** 2, reduce="sum")(xs))
    mapped = rs.map(rs.map(jnp.sum, out="stack"))
    with folded():
        assert "on the 3 elements" in str(step.plan(jax.ShapeDtypeStruct((), jnp.float32), items))
        assert "on the 3 elements" in str(mapped.plan(items))
        step.check(jnp.float32(2), items)
        mapped.check(items)
    with pytest.raises(rs.RaggedError, match="several programs"):
        mapped.lower(items)


@pytest.mark.parametrize("closes", [False, True])
def test_a_nested_ragged_is_reduced_by_its_columns(closes):
    events = rs.Ragged(rs.Ragged(np.arange(9, dtype=np.float32), [0, 2, 2, 5, 9]), [0, 3, 3, 4])
    scales = np.float32([2, 3, 5])

    def total(muons, scale):
        return rs.map(lambda hits: hits.sum() ** 2 * (scale if closes else 1), reduce="sum")(muons)

    with folded(allowing=choice.NeedsOwners if closes else ()):
        got = rs.map(total, out="stack", mesh=mesh_of(2))(events, scales)
    assert got.tolist() == ([164, 0, 3380] if closes else [82, 0, 676])
