"""A short, seeded run of the random programs."""

import itertools

import numpy as np
import pytest

from tests.helpers import floats, randoms
from tests.lower.padded.programs import (
    CLASSES,
    Program,
    check,
    check_loops,
    check_packed,
    differs,
    draw,
    draw_with_loops,
)

pytestmark = pytest.mark.slow


def first_programs(count, wanted):
    return itertools.islice(filter(wanted, map(draw, itertools.count())), count)


def test_random_programs_match_the_loop():
    assert sum("padded" in check(program) for program in first_programs(10, lambda one: not one.classes)) >= 9


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_of_program_matches_the_loop(name):
    for program in first_programs(3, lambda one: one.classes[-1:] == (name,)):
        check(program)


def test_random_programs_match_the_loop_when_packed():
    assert any(["packed" in check_packed(draw(seed)) for seed in range(8)])


def test_random_loops_match_the_loop():
    assert {"together", "narrowed"} <= set().union(*(check_loops(draw_with_loops(seed)) for seed in range(4)))


def test_a_mask_that_a_tile_shares_hides_a_nan_as_in_the_loop():
    """The program decodes an infinite item, and then multiplies by a boolean dropout mask."""
    assert "together" in check_loops(draw_with_loops(195))


def test_a_program_with_many_dynamic_slices_compiles():
    steps = [("tanh", 4, 4), ("attend", 3, 4), ("pairs", 2, 3), ("concatenate", 4, 1), ("reduce", 4, 1)]
    assert "padded" in check(Program(steps, randoms((2, 6), (9, 8), (8, 4)), room=2))


@pytest.mark.parametrize("source", ["1 / (n - 3)", "7 % (n - 3)", "n * m * 1000"])
def test_the_mapping_raises_where_the_loop_does(source):
    assert check(Program([("scale", 0, source)], randoms(2, 3, 2000), classes=("arithmetic",))) == {"raised"}


@pytest.mark.parametrize("wrong", [floats(0, np.inf), floats(np.nan, -np.inf), np.array([np.nan, np.inf])])
def test_a_dtype_a_nan_and_the_sign_of_an_infinity_all_count(wrong):
    right = floats(np.nan, np.inf)
    assert differs(wrong, right, 1e-4) and not differs(right.copy(), right, 1e-4)
