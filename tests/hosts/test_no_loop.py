"""Several processes cannot take the last resort."""

import jax
import numpy as np
import pytest

import raggedshard as rs

pytestmark = pytest.mark.slow


def on_each_ordered_print():
    try:
        rs.map(lambda x: jax.debug.print("{}", x.sum(), ordered=True))([np.ones(2)])
    except rs.RaggedError as error:
        return str(error)


def test_every_process_is_told_the_cause_and_the_way_out(cluster):
    for message in cluster["ordered_print"]:
        assert "ordered effects" in message and "own devices" in message
