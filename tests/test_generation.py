"""The example that samples text, and the benchmark's decoding."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from bench.accelerators import h100
from bench.stepping import decode_loops, decoding, gpt2
from bench.stepping.gpt2 import SMALL, Request
from tests.test_examples import run


@pytest.mark.hub
def test_sampled_sentences_are_the_loops_and_end_at_their_full_stops():
    prompts = "Scientists have found that", "My favourite meal is", "After three days of rain, the river"
    result = run("generate.py", *prompts, XLA_FLAGS="")  # The model is too large to run unoptimised.
    assert result.returncode == 0, result.stdout + result.stderr
    assert "All tokens equal the loop's." in result.stdout
    endings = re.findall(r"^ ?(\d+) tokens: .*\|(.*)$", result.stdout, re.MULTILINE)
    stopped = {int(count): text for count, text in endings if int(count) < 24}
    assert len(endings) == 3 and len(stopped) > 1
    assert all(text.endswith(".") for text in stopped.values())


def test_decoding_by_hand_gives_the_loops_tokens(monkeypatch):
    monkeypatch.setattr(decoding, "_PREFILL_ROWS", 2)
    rng = np.random.default_rng(0)
    weights = gpt2.draw(rng, SMALL)
    lengths_and_stops = [(3, 8), (6, 2), (3, 1), (6, 8), (3, 5), (3, 7), (6, 4)]
    items = [Request(rng.integers(100, size=n, dtype=np.int32), np.int32(stop)) for n, stop in lengths_and_stops]
    generate = jax.jit(partial(gpt2.generate, SMALL))
    expected = [generate(weights, item) for item in items]
    found = decoding.by_hand(SMALL, 4, weights, Mesh(np.array(jax.devices()[:2]), ("data",)))(items)
    np.testing.assert_array_equal(found, expected)
    assert len(np.unique(expected)) > 10


@pytest.mark.h100
def test_64_prompts_decode_in_one_loop_that_copies_no_cache():
    (loop,) = decode_loops.of_mapping(SMALL, 64)
    assert loop.items >= 64 and not loop.copies


@pytest.mark.h100
def test_vmap_of_the_whole_loop_is_seen_to_copy_its_caches():
    sharding = jax.sharding.SingleDeviceSharding(h100.mesh().devices.flat[0])
    args = gpt2.draw(np.random.default_rng(0), SMALL), Request(np.zeros((64, 9), np.int32), np.zeros(64, np.int32))
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    program = jax.jit(jax.vmap(partial(gpt2.generate, SMALL), in_axes=(None, 0)))
    (loop,) = decode_loops.find(h100.compiled(program.lower(*types)), SMALL)
    assert loop.items == 64 and loop.copies
