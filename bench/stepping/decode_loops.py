"""Finds the decoding in a program compiled for a GPU, and what its step does with the caches."""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

import raggedshard as rs
from bench.accelerators import h100, hlo
from bench.accelerators.hlo import Instruction
from bench.stepping import decoding, gpt2

_WRITE_NOTHING = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_CONTROL = {"while", "conditional", "call", "async-start"}
_IN_PLACE = {"dynamic-update-slice", "scatter"}

Computations = dict[str, list[Instruction]]


class DecodeLoop(NamedTuple):
    items: int  # That take a step together.
    copies: list[str]  # The kernels of a step that write as much as a whole cache, other than in place.


def of_mapping(size: gpt2.Size, count: int) -> list[DecodeLoop]:
    """In our program for that many prompts on one H100."""
    rng = np.random.default_rng(0)
    items = decoding.requests(rng, count, size, stopping=True)
    weights = jax.eval_shape(lambda: gpt2.draw(rng, size))
    mapped = rs.map(partial(gpt2.generate, size), in_axes=(None, 0), mesh=h100.mesh(), fallback="error")
    return find(h100.compiled(mapped.lower(weights, items)), size)


def find(compiled: jax.stages.Compiled, size: gpt2.Size) -> list[DecodeLoop]:
    """A loop decodes if it scores the vocabulary, and no loop inside it does."""
    computations = hlo.parse(compiled.as_text() or "")

    def within(computation: str) -> list[DecodeLoop]:
        found = []
        for one in computations[computation]:
            inner = [loop for name in _called(one, computations) for loop in within(name)]
            found += inner or _as_decode_loop(one, computations, size)
        return found

    return within("entry")


def _as_decode_loop(loop: Instruction, computations: Computations, size: gpt2.Size) -> list[DecodeLoop]:
    if loop.opcode != "while":
        return []
    kernels = list(_kernels(loop, computations))
    arrays = [array for kernel in kernels for array in kernel.results]
    scores = [array.size for array in arrays if size.vocabulary in array.dims and size.width not in array.dims]
    if not scores:
        return []
    items = max(scores) // size.vocabulary
    least = items * size.new * size.width  # A cache has the prompt's rows too.

    def is_cache(array: hlo.Array) -> bool:
        return array.size > least and array.itemsize > 1 and size.vocabulary not in array.dims  # Scratch is in bytes.

    copies = [kernel.name for kernel in kernels if any(map(is_cache, _written(kernel, computations)))]
    return [DecodeLoop(items, copies)]


def _called(one: Instruction, computations: Computations) -> list[str]:
    names = re.findall(r"%([\w.-]+)", one.attributes) if one.opcode in _CONTROL else []
    return [name for name in names if name in computations]


def _kernels(one: Instruction, computations: Computations) -> Iterator[Instruction]:
    if one.opcode not in _CONTROL | _WRITE_NOTHING:
        yield one
    for name in _called(one, computations):
        for inner in computations[name]:
            yield from _kernels(inner, computations)


def _written(one: Instruction, computations: Computations) -> list[hlo.Array]:
    """What a kernel writes. Of an array that it updates where it lies, that is only the update."""
    if one.opcode == "fusion":
        return _written(computations[one.attribute(r"calls=%([\w.-]+)")][-1], computations)
    if one.opcode in ("tuple", "bitcast"):
        return [array for operand in one.operands for array in _written(operand, computations)]
    if one.opcode in _IN_PLACE and _is_given(one.operands[0]):
        return [array for operand in one.operands[1:] for array in operand.results]
    return one.results


def _is_given(one: Instruction) -> bool:
    """Whether the array was there before the kernel."""
    if one.opcode == "bitcast":
        return _is_given(one.operands[0])
    return one.opcode in _WRITE_NOTHING
