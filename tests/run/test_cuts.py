"""An `rs.Padded` in a result is cut to its shape."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of, packing, profile, randoms, staged_traces
from tests.run.test_last_resort import unlowerable

MESH = mesh_of(2)
OPTIONS = {"mesh": MESH, "buckets": 2, "fallback": "error"}
(WEIGHT,) = randoms((3, 3), seed=1)
ROWS = [*randoms((5, 3), (2, 3), (9, 3), (1, 3), (9, 3), (5, 3)), -np.ones((2, 3), np.float32)]


def sliced(fn, *lists):
    """The plain loop, with each `Padded` cut by NumPy."""

    def cut(x):
        return np.asarray(x.data)[tuple(slice(max(int(n), 0)) for n in x.shape)] if isinstance(x, rs.Padded) else x

    return jax.tree.map(cut, loop(fn, *lists), is_leaf=lambda x: isinstance(x, rs.Padded))


def head(x):
    return rs.Padded(x, ((x[:, 0] > 0).sum(), x.shape[1]))


def several(x):
    count = (x[:, 0] > 0).sum()
    y = jnp.tanh(x @ WEIGHT)
    return {
        "a name": "kept",
        "fixed": rs.Padded(jnp.arange(4), (count - 1,)),  # Too short for some items, and negative for one.
        "longer": rs.Padded(jnp.pad(y, ((0, 2), (0, 0)), constant_values=7), (count + 1, count % 4)),
        "sized": rs.Padded(y, (len(x) - 1, 2)),
        "uncut": y.T,
    }


@contextlib.contextmanager
def straight():
    with profile("gpu"), packing():
        yield


@pytest.mark.parametrize("emitter", [contextlib.nullcontext, packing, straight])
def test_other_lengths_need_no_compile(emitter):
    others = [-x for x in ROWS[::-1]]
    with emitter(), staged_traces() as staged:
        mapped = rs.map(lambda x: several(x), **OPTIONS)
        first = mapped(ROWS)
        with compiles() as seen:
            second = mapped(others)
    assert not seen and (emitter is contextlib.nullcontext or (staged and all(staged)))
    assert_same([first, second], [sliced(several, ROWS), sliced(several, others)])


@pytest.mark.parametrize("emitter", [packing, straight])
def test_data_of_a_fixed_length_from_dense_items(emitter):
    fn = lambda x: rs.Padded(jnp.tanh(x @ WEIGHT).sum(0), ((x[:, 0] > 0).sum(),))
    with emitter():
        got = rs.map(fn, **OPTIONS)(ROWS)
    assert_same(got, sliced(fn, ROWS))


def test_generation_ends_at_its_stop_token():
    def generate(prompt):
        def step(state):
            tokens, end = state
            return tokens.at[end].set((tokens[end - 1] + 3) % 7), end + 1

        going = lambda state: (state[0][state[1] - 1] != 0) & (state[1] < len(prompt) + 5)
        tokens, end = jax.lax.while_loop(going, step, (jnp.pad(prompt, (0, 5)), jnp.int32(len(prompt))))
        return rs.Padded(tokens, (end,))

    prompts = [np.arange(n, dtype=np.int32) for n in (5, 2, 9, 1, 4)]
    want = [[0, 1, 2, 3, 4, 0], [0, 1, 4, 0], [*range(9), 4, 0], [0], [0, 1, 2, 3, 6, 2, 5, 1, 4]]
    mapped = rs.map(generate, **OPTIONS)
    assert [x.tolist() for x in mapped(prompts)] == want
    assert [x.tolist() for x in mapped.stream(iter(prompts))] == want
    mapped.check(prompts[:1])


def test_exact_shapes():
    assert_same(rs.map(several, mesh=MESH, padding="none")(ROWS[:2]), sliced(several, ROWS[:2]))


def test_the_last_resort():
    with pytest.warns(rs.FallbackWarning, match="jitted loop"):
        got = rs.map(lambda x: several(unlowerable(x)), mesh=MESH, buckets=1)(ROWS[:2])
    assert_same(got, sliced(several, ROWS[:2]))


def test_kinds_and_branches_that_are_cut_in_different_ways():
    def fn(x):
        if x.ndim == 1:
            return x * 2
        return head(x) if len(x) > 4 else rs.Padded(x, ((x > 0).sum(), (x > 1).sum()))

    items = [*ROWS, *randoms((3,), (6,), (0, 3))]
    assert_same(rs.map(fn, **OPTIONS | {"buckets": 1})(items), sliced(fn, items))


def test_ragged_and_stacked_results():
    want = sliced(head, ROWS)
    assert_same(list(rs.map(head, out="ragged", **OPTIONS)(ROWS)), want)
    stacked = rs.map(head, out="stack", **OPTIONS)
    alike = [np.where(np.arange(len(x))[:, None] < 1, abs(x), -abs(x)) for x in ROWS]
    assert_same(stacked(alike), np.stack([x[:1] for x in alike]))
    with pytest.raises(rs.RaggedError, match=r'Item \d gives float32.* and item 0 .* out="stack" needs'):
        stacked(ROWS)


def test_a_second_mapping_knows_which_axes_end_together():
    def first(x):
        count = (x[:, 0] > 0).sum()
        return rs.Padded(x, (count, 3)), rs.Padded(x[:, 1], (count,)), x

    second = lambda item: (item[1] @ item[0] @ WEIGHT) + item[2].mean(0)
    one, two = rs.map(first, **OPTIONS), rs.map(second, **OPTIONS)
    both = jax.jit(lambda batch: two(one(batch)))
    want = loop(second, sliced(first, ROWS))
    assert_same(rs.unpack(both(rs.pack(ROWS, mesh=MESH, buckets=1))), want)


def test_a_batch_under_jit_may_branch_on_sizes():
    fn = lambda x: head(x if len(x) > 4 else -x)
    batch = rs.pack(ROWS, mesh=MESH, buckets=1)
    results = jax.jit(rs.map(fn))(batch)
    assert_same(rs.unpack(results), sliced(fn, ROWS))
    assert not np.asarray(results.slabs["float32"])[~np.asarray(results.masks["float32"])].any()
    with pytest.raises(rs.RaggedError, match=r"differ in where an rs\.Padded cuts them"):
        jax.jit(rs.map(lambda x: head(x) if len(x) > 4 else x))(batch)


def test_aux_and_gradients():
    loss = lambda w, x: ((w * x).sum(), head(w * x))
    w = jnp.float32(2)
    kept = sliced(head, ROWS)
    (_, aux), _ = rs.value_and_grad(loss, has_aux=True, **OPTIONS)(w, ROWS)
    assert_same(aux, [2 * x for x in kept])
    mapped = rs.map(lambda w, x: head(w * x), in_axes=(None, 0), out="ragged", **OPTIONS)
    assert_same(jax.grad(lambda w: mapped(w, ROWS).values.sum())(w), np.concatenate(kept).sum())


@pytest.mark.parametrize("shape", [lambda n: n, lambda n: (n,), lambda n: (n / 2, 3), lambda n: (n[None], 3)])
def test_a_bad_shape_names_its_item_and_leaf(shape):
    with pytest.raises(rs.RaggedError, match=r"leaf \['y'\], is an rs.Padded .*one true length(.|\n)*item 0"):
        rs.map(lambda x: {"y": rs.Padded(x, shape((x > 0).sum()))}, **OPTIONS)(ROWS)


def test_a_failure_names_the_items_place_in_its_source():
    *_, last = rs.Loader(ROWS, batch_size=4, mesh=MESH, buckets=1)
    with pytest.raises(Exception, match="tem 6"):
        rs.map(lambda x: head(eqx.error_if(x, x[0, 0] == -1, "Negative")))(last)


def test_what_cannot_hold_such_results():
    with pytest.raises(rs.RaggedError, match="cannot be reduced"):
        rs.map(head, reduce="sum", **OPTIONS)(ROWS)
    with pytest.raises(rs.RaggedError, match="only an item's own results are cut"):
        rs.map(lambda x: (x, head(WEIGHT)), out_axes=(0, None), **OPTIONS)(ROWS)
    with pytest.raises(rs.RaggedError, match='Pass out="batch"'):
        jax.jit(rs.map(head, **OPTIONS))(ROWS)
