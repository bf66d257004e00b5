"""A trace is never staler than that of `jit`."""

import copy
import dataclasses
import functools
import operator
import pickle
import threading
import types
import weakref

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, floats, loop, mesh_of, randoms

ITEMS = [floats(1), floats(1, 1)]
ONE = {"mesh": mesh_of(1)}


class Model:
    def __init__(self):
        self.scale, self.inner, self.weights = 1, {"shift": jnp.zeros(())}, np.ones(1, np.float32)

    def apply(self, x):
        return x[0] * self.scale * self.weights[0] + self.inner["shift"]

    def loss(self, w, x):
        return w * self.apply(x)


CHANGES = {
    "a number": lambda model: setattr(model, "scale", 2),
    "an array deep inside": lambda model: model.inner.update(shift=jnp.ones(())),
    "NumPy, in place": lambda model: model.weights.fill(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_new_mapping_of_a_method_sees_its_object_as_it_is(change):
    model = Model()
    gradient = lambda: rs.value_and_grad(model.loss, **ONE)(jnp.float32(1), ITEMS)[1]
    assert rs.map(model.apply, **ONE)(ITEMS) == [1, 1] and gradient() == 1
    with compiles() as seen:
        rs.map(model.apply, **ONE)(ITEMS)
    assert not seen
    CHANGES[change](model)
    assert rs.map(model.apply, **ONE)(ITEMS) == [2, 2] and gradient() == 2


def test_a_trace_made_after_a_change_does_not_pass_for_the_state_before():
    model = Model()
    mapped = rs.map(model.apply, **ONE)
    model.scale = 2
    assert mapped(ITEMS) == [2, 2]
    model.scale = 1
    assert rs.map(model.apply, **ONE)(ITEMS) == [1, 1]
    assert pickle.loads(pickle.dumps(rs.map(model.apply)))(ITEMS) == [1, 1]


def test_an_object_that_cannot_be_pickled_is_traced_for_each_mapping():
    model = Model()
    model.lock = threading.Lock()
    for model.scale in (1, 2):
        assert rs.map(model.apply, **ONE)(ITEMS) == [model.scale] * 2


def test_the_apply_method_of_a_flax_model_compiles_once():
    model, items = linen.Dense(2), randoms((3, 4), (5, 4))
    params = model.init(jax.random.key(0), items[0])
    for expected in (1, 0):
        with compiles() as seen:
            rs.map(model.apply, in_axes=(None, 0), **ONE)(params, items)
        assert len(seen) == expected


def test_every_setting_that_jit_keys_on_counts():
    context = jax.make_user_context(1)
    mapped = rs.map(lambda x: (x[0] * context.value, jax.random.bits(jax.random.key(0))), **ONE)
    first = mapped(ITEMS)[0]
    with context(5):
        assert mapped(ITEMS)[0] == (5, first[1])
    jax.config.update("jax_random_seed_offset", 3)
    try:
        assert mapped(ITEMS)[0] == (1, jax.random.bits(jax.random.key(0))) != first
    finally:
        jax.config.update("jax_random_seed_offset", 0)


def test_check_names_a_stale_trace_and_clear_caches_drops_it():
    scale = [1]
    mapped = rs.map(lambda x: x[0] * scale[0], **ONE)
    assert mapped(ITEMS) == [1, 1]
    scale[0] = 2
    with pytest.raises(rs.RaggedError, match=r"has changed since it was traced.*jax\.clear_caches"):
        mapped.check(ITEMS)
    jax.clear_caches()
    assert mapped(ITEMS) == [2, 2]
    mapped.check(ITEMS)


@dataclasses.dataclass(frozen=True)
class Config:
    factors: tuple


class Scaled(eqx.Module):
    x: np.ndarray
    config: Config = eqx.field(static=True)


def times(scaled):
    return scaled.x * scaled.config.factors[0]


@pytest.mark.parametrize("form", ["items", "calls", "shared", "a static leaf"])
def test_equal_numbers_of_other_types_are_other_static_values(form):
    x = np.int8([100])
    values = [Scaled(x, Config((factor,))) for factor in (2, 2.0, 2, 0.0, -0.0)]
    if form in ("items", "calls"):
        mapped = rs.map(times, **ONE)
        got = mapped(values) if form == "items" else [mapped([value])[0] for value in values]
    else:
        mapped = rs.map(lambda x, by: x * getattr(by, "config", by).factors[0], **ONE)
        got = [mapped([x], by=value if form == "shared" else value.config)[0] for value in values]
    assert [repr(result[0].item()) for result in got] == ["-56", "200.0", "-56", "0.0", "-0.0"]


def test_very_many_kinds_warn_before_they_are_traced():
    with pytest.warns(rs.FallbackWarning, match="101 kinds.*Item 0 and item 1"):
        rs.map(lambda x: 0, **ONE).plan([{key: 1.0} for key in range(101)])


@pytest.mark.cpu_profile
def test_a_pattern_may_go_by_key():
    items = [{"a": x, "b": (x, np.float32(1)), "c": floats(1, 2)} for x in randoms((2,), (6,))]
    fn = lambda item: item["a"] @ item["b"][0] + item["c"]
    mapped = rs.map(fn, pattern={"a": "n", "b": "n"}, buckets=1)
    assert mapped.plan(items).padded_shapes[0] == {"a": (6,), "b": ((6,), ()), "c": (2,)}
    assert_same(mapped(items), loop(fn, items))


class Settings:
    shift = 0

    def __init__(self):
        self.scale, self.inner, self.weights, self.traces = 1, {"gains": [1]}, np.ones(1, np.float32), 0

    def __call__(self, x):
        self.traces += 1
        return x[0] * self.scale * self.inner["gains"][-1] * self.weights[0] + self.shift


class Holder(eqx.Module):
    settings: Settings = eqx.field(static=True)


WAYS = {
    "shared": lambda one: rs.map(operator.call, in_axes=(None, 0), **ONE)(one, ITEMS),
    "the function": lambda one: rs.map(one, **ONE)(ITEMS),
    "a static field": lambda one, fn=lambda x, by: by.settings(x): rs.map(fn, **ONE)(ITEMS, by=Holder(one)),
    "a shared method": lambda one: rs.map(operator.call, in_axes=(None, 0), **ONE)(one.__call__, ITEMS),
    "in the items": lambda one: rs.map(operator.call, **ONE)([one, one], ITEMS),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_plain_object_is_seen_as_it_is_now_and_an_earlier_state_compiles_nothing(way):
    settings = Settings()
    assert WAYS[way](settings) == [1, 1]
    settings.scale = 10
    assert WAYS[way](settings) == [10, 10]
    with compiles() as seen:
        for settings.scale in (10, 1, 10):
            assert WAYS[way](settings) == [settings.scale] * 2
    assert not seen


def test_a_change_deep_in_a_plain_object_is_seen(monkeypatch):
    settings = Settings()
    mapped = rs.map(settings, **ONE)
    assert mapped(ITEMS) == [1, 1]
    settings.inner["gains"].append(2)
    assert mapped(ITEMS) == [2, 2]
    settings.weights.fill(3)
    assert mapped(ITEMS) == [6, 6]
    monkeypatch.setattr(Settings, "shift", 1)
    assert mapped(ITEMS) == [7, 7]


def test_an_object_that_keeps_changing_warns_once():
    settings = Settings()
    mapped = rs.map(settings, **ONE)
    with pytest.warns(rs.FallbackWarning, match="'scale' of a Settings") as caught:
        for settings.scale in range(11):
            mapped.plan(ITEMS)
    assert len(caught) == 1


def test_only_what_a_trace_has_read_is_watched():
    settings = Settings()
    settings.log = []
    mapped = rs.map(lambda x, by: by(x) if x.ndim == 1 else x * by.step, **ONE)
    mapped.plan(ITEMS, by=settings)
    traces = settings.traces
    for settings.step in range(3):
        settings.log.append(0.5)
        mapped.plan(ITEMS, by=settings)
    assert settings.traces == traces and "__getattribute__" not in vars(Settings)
    for settings.step in (5, 2):
        assert mapped([np.float32(1)], by=settings) == [settings.step]


def test_a_default_that_the_function_fills_in_is_watched():
    def fn(x, by):
        by.scale = by.scale or 1
        return x[0] * by.scale * by.inner.setdefault(0, 1)

    settings = Settings()
    settings.scale = None
    mapped = rs.map(fn, **ONE)
    assert mapped(ITEMS[:1], by=settings) == [1]
    settings.inner[1] = 5
    with compiles() as seen:
        mapped(ITEMS[:1], by=settings)
    assert not seen
    settings.scale = 2
    assert mapped(ITEMS[:1], by=settings) == [2]
    settings.inner[0] = 3
    assert mapped(ITEMS[:1], by=settings) == [6]


def test_a_container_in_a_partial_is_seen_as_it_is_now():
    options = {"gains": [1]}
    mapped = rs.map(functools.partial(lambda x, by: x[0] * by["gains"][0], by=options), **ONE)
    for options["gains"][0] in (1, 2):
        assert mapped(ITEMS[:1]) == options["gains"]


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    rows: dict


@pytest.mark.parametrize("read", [lambda one: one.rows, lambda one: vars(one)["rows"], lambda one: copy.copy(one).rows])
def test_a_frozen_object_is_watched_however_it_is_read(read):
    table = Table({})
    mapped = rs.map(lambda x, by: x[0] * read(by)["gain"], **ONE)
    for table.rows["gain"] in (1, 2):
        assert mapped(ITEMS[:1], by=table) == [table.rows["gain"]]


class Gains(dict):
    pass


def held_and_changed():
    """By kind: what is held, how the function reads 1 from it, and how that becomes 2."""
    array = np.ones(1)
    view = array[:]
    view.flags.writeable = False
    behind = {"gain": 1}
    attributed = Gains()
    attributed.gain = 1
    set_first = lambda held: held.__setitem__(0, 2)
    return {
        "read-only view": (view, lambda held: float(held[0]), lambda _: array.fill(2)),
        "objects": (np.array([1], object), lambda held: held[0], set_first),
        "bytes": (bytearray([1]), lambda held: held[0], set_first),
        "mask": (np.ma.array([0, 2], mask=False), lambda held: held.mean(), lambda held: held.mask.put(0, True)),
        "proxy": (types.MappingProxyType(behind), lambda held: held["gain"], lambda _: behind.update(gain=2)),
        "order": ({1: 0, 2: 0}, lambda held: next(iter(held)), lambda held: held.update({1: held.pop(1)})),
        "attribute": (attributed, lambda held: held.gain, lambda held: setattr(held, "gain", 2)),
    }


@pytest.mark.parametrize("kind", held_and_changed())
def test_a_change_in_any_container_is_seen(kind):
    held, read, change = held_and_changed()[kind]
    table = Table(held)
    mapped = rs.map(lambda x, by: x[0] * read(by.rows), **ONE)
    assert mapped(ITEMS[:1], by=table) == [1]
    change(held)
    assert mapped(ITEMS[:1], by=table) == [2]


def test_a_function_may_close_over_a_dead_proxy():
    dead = weakref.proxy(type("Gone", (), {})())
    fn = lambda x: jax.debug.callback(lambda: id(dead)) or 2 * x
    assert_same(rs.map(fn, **ONE)(ITEMS), [2 * x for x in ITEMS])


def test_a_function_may_close_over_what_holds_itself():
    root = {"scale": 2.0, "children": []}
    root["children"].append({"parent": root})
    assert_same(rs.map(lambda x: x * root["scale"], **ONE)(ITEMS), [2 * x for x in ITEMS])
