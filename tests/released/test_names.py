"""A later release may add names and optional arguments, and may change none that was released."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import unmaskable
from tests.released import distinct_records
from tests.released.surface import INSTANCES, ITEMS, accepts, is_compatible, parameters, surface

NAMES = [(name, arguments) for _, name, arguments in distinct_records("names")]
OPTIONS = [(name, options) for _, name, options in distinct_records("options")]


@pytest.fixture(scope="module")
def current():
    return surface()


def test_no_name_is_gone(current):
    assert dict(NAMES).keys() - current.keys() == set()


def test_no_attribute_has_become_a_method(current):
    uncalled = [name for name, arguments in NAMES if arguments is None]
    attributes = [name for name in uncalled if name.partition(".")[0] in INSTANCES.keys() - {name}]
    assert [name for name in attributes if current[name] is not None] == []


@pytest.mark.parametrize(("name", "released"), [record for record in NAMES if record[1] is not None])
def test_the_arguments_are_kept(name, released, current):
    assert is_compatible(released, current[name]), f"Released: {released}\nNow: {current[name]}"


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_the_options_are_kept(name, options):
    assert [option for option in options if not accepts(name, option)] == []


def test_the_default_of_buckets_is_kept():
    items = [np.ones(round(1.2**n) + n, np.float32) for n in range(40)]
    shapes = lambda **options: rs.pack(items, **options).plan.padded_shapes
    assert shapes(buckets=15) != shapes() == shapes(buckets=16) != shapes(buckets=17)


@pytest.mark.cpu_profile
def test_by_default_a_mapping_pads_warns_returns_like_for_like_and_is_silent(capfd):
    mapped = rs.map(jnp.mean, buckets=1)
    assert mapped.plan(ITEMS).padded_shapes == [(3,), (3,)]
    assert [type(one) for one in mapped(ITEMS)] == [np.ndarray] * 2
    assert [isinstance(one, jax.Array) for one in mapped(jax.device_put(ITEMS))] == [True] * 2
    assert isinstance(mapped(rs.pack(ITEMS)), rs.Batch)
    with pytest.warns(rs.FallbackWarning):
        rs.map(unmaskable, buckets=1)(ITEMS)
    assert capfd.readouterr().err == ""


def test_the_error_and_the_warning_keep_their_bases():
    assert issubclass(rs.RaggedError, ValueError) and issubclass(rs.FallbackWarning, UserWarning)


@pytest.mark.parametrize(
    ("later", "compatible"),
    [
        pytest.param(lambda a, b=1, *, c=2: 0, True, id="the same"),
        pytest.param(lambda a, b=1, new=0, *, newer=0, c=2, **more: 0, True, id="optional ones added"),
        pytest.param(lambda a, b=1: 0, False, id="removed"),
        pytest.param(lambda x, b=1, *, c=2: 0, False, id="renamed"),
        pytest.param(lambda a, new=0, b=1, *, c=2: 0, False, id="moved"),
        pytest.param(lambda a, *, b=1, c=2: 0, False, id="made keyword-only"),
        pytest.param(lambda a, b, *, c=2: 0, False, id="made required"),
        pytest.param(lambda a, b=1, *, c=3: 0, False, id="another default"),
        pytest.param(lambda a, b=1, *, c=2, new: 0, False, id="a required one added"),
    ],
)
def test_what_counts_as_compatible(later, compatible):
    assert is_compatible(parameters(lambda a, b=1, *, c=2: 0), parameters(later)) == compatible
