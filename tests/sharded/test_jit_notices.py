"""`rs.jit` drops no change to an argument, and compiles again for no number, in silence."""

import dataclasses
import functools

import equinox as eqx
import jax
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import mesh_of

X = np.ones(3, np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    value: object
    mode: str = dataclasses.field(default="train", metadata={"static": True})


class Plain:
    def __init__(self):
        self.weights, self.calls, self._memo, self.itself = {"w": X}, 0, {}, self
        self.table = np.zeros(2)

    @functools.cached_property
    def size(self):
        return self._memo.setdefault("size", 3)

    def count(self, x):
        self.calls += 1
        return x


CHANGES = {
    "state['a']": (lambda: {"a": X, "b": X}, lambda state: state.update(a=state["a"] + 1)),
    "state['new']": (lambda: {"a": X}, lambda state: state.update(new=1)),
    "state['b']": (lambda: {"a": X, "b": X}, lambda state: state.pop("b")),
    "state[0][1]": (lambda: ([X],), lambda state: state[0].append(X)),
    "state.value": (lambda: Record(X), lambda state: setattr(state, "value", state.value * 2)),
    "state.mode": (lambda: Record(X), lambda state: setattr(state, "mode", "eval")),
    "state.weights['w']": (Plain, lambda state: state.weights.update(w=2 * X)),
    "state.table": (Plain, lambda state: state.table.fill(1)),
    "state.calls": (Plain, lambda state: state.count(X)),
    "state['x']": (lambda: rs.shard({"x": X}, mesh=mesh_of(2)), lambda state: state.update(x=state["x"] + 1)),
}


@pytest.mark.parametrize("path", CHANGES)
def test_a_change_to_an_argument_is_named_once(path):
    make, change = CHANGES[path]
    step = rs.jit(lambda state, flag: (change(state), None)[1])
    with pytest.warns(rs.FallbackWarning) as caught:
        step(make(), True)
    assert [f"changes {path} in place" in str(one.message) for one in caught] == [True]
    assert caught[0].filename == __file__
    step(make(), False)


def test_a_method_that_changes_its_object_is_named_but_a_cache_is_not():
    with pytest.warns(rs.FallbackWarning, match=r"changes fn\.__self__\.calls in"):
        rs.jit(Plain().count)(X)
    assert rs.jit(lambda plain, data: plain.size + {**data, "a": 1}["a"])(Plain(), {"a": X}) == 4


def test_a_state_that_equinox_uses_up_is_no_lost_change():
    index, state = eqx.nn.make_with_state(lambda: eqx.nn.StateIndex(jax.device_put(X)))()
    assert rs.jit(lambda index, state: state.set(index, state.get(index) + 1))(index, state).get(index)[0] == 2


class Scaled(eqx.Module):
    scale: float = eqx.field(static=True)


@pytest.mark.parametrize(("path", "make"), [(r"given\['lr'\]", lambda n: {"lr": n, "k": 3}), (r"given\.scale", Scaled)])
def test_a_number_that_forces_compiles_is_named_once(path, make):
    step = rs.jit(lambda given: None)
    for number in (0, 1, 2, 1, 0):
        step(make(number))
    with pytest.warns(rs.FallbackWarning, match=f"each new value of {path}, since"):
        step(make(3))
    step(make(4))


def test_a_number_that_follows_the_shapes_is_static_and_costs_nothing():
    step = rs.jit(lambda x, n: len(range(n)))
    assert [step(np.ones(n), n) for n in range(5)] == list(range(5))
