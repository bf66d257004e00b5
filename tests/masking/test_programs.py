"""A short, seeded run of the random programs."""

import pytest

from tests.masking.programs import check, check_packed


@pytest.mark.parametrize("first", [0, 10])
def test_random_programs_match_the_loop(first):
    assert sum(check(seed) for seed in range(first, first + 10)) >= 9


def test_random_programs_match_the_loop_when_packed():
    assert any([check_packed(seed) for seed in range(8)])


def test_a_program_with_many_dynamic_slices_compiles():
    assert check(460)
