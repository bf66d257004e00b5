"""`--compile-only`: our programs and the peers', compiled for an H100 and counted."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import raggedshard as rs
from bench.accelerators import batch_max, by_hand, h100, transformer
from bench.accelerators.roofline import Counts, Program
from bench.accelerators.transformer import TextWorkload, Weights
from bench.harness.measure import say
from bench.peers.contenders import OURS
from bench.workloads.catalogue import Workload
from bench.workloads.weights import flatten, in_dtype

BATCHES = 30  # Over which the figures are averaged, and to which the peers are fitted.
STREAM = 200  # Batches in which our programs are counted.
_QUICK_BATCHES = 3

Items = Sequence[np.ndarray]


class Estimate(NamedTuple):
    contender: str
    counts: Counts  # For an average batch.
    plain_compiles: float  # The time to trace, lower and compile its first program, over that for one item.
    programs: int
    useful: float | None = None  # The plans' efficiency.


def _compiled(lower: Callable[[], jax.stages.Lowered]) -> tuple[Program, float]:
    """With the processor time that it took, from nothing."""
    jax.clear_caches()
    start = time.process_time()
    compiled = h100.compiled(lower())
    seconds = time.process_time() - start
    return Program(compiled), seconds


def _mean(counts: Iterable[Counts]) -> Counts:
    return Counts(*np.mean(list(counts), axis=0).tolist())


def _lengths(items: Items, training: bool) -> np.ndarray:
    return np.array([len(item) - training for item in items])


def _on_device(tree: Any) -> Any:
    sharding = jax.sharding.SingleDeviceSharding(h100.mesh().devices.flat[0])
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def _plain_seconds(fn: Callable[..., Any], *args: Any) -> float:
    """The compiler loads itself on another program first."""
    _compiled(lambda: jax.jit(lambda x: jnp.tanh(x @ x).sum()).lower(_on_device(np.eye(64, dtype=np.float32))))
    return _compiled(lambda: jax.jit(fn).lower(*_on_device(args)))[1]


def mapping(training: bool, mesh: jax.sharding.Mesh) -> Any:
    if training:
        return rs.value_and_grad(transformer.loss, mesh=mesh, fallback="error")
    return rs.map(transformer.embed, in_axes=(None, 0), mesh=mesh, fallback="error")


def _ours(
    mapped: Any, weights: Any, stream: Sequence[Items], plain: float, count: Callable[[Program, Items, rs.Plan], Counts]
) -> Estimate:
    first, seconds = _compiled(lambda: mapped.lower(weights, stream[0]))
    programs: dict[str, Program | None] = {}
    counts = []
    useful = []
    for number, items in enumerate(stream):
        lowered = mapped.lower(weights, items)
        text = lowered.as_text()
        programs.setdefault(text, None if number else first)
        if number < BATCHES:
            program = programs[text] = programs[text] or Program(h100.compiled(lowered))
            plan = mapped.plan(weights, items)
            counts.append(count(program, items, plan))
            useful.append(plan.efficiency)
    return Estimate(OURS, _mean(counts), seconds / plain, len(programs), float(np.mean(useful)))


def of_text(workload: TextWorkload, dtype: str, seed: int, *, small: bool) -> Iterator[Estimate]:
    """Ours, and then the peers'."""
    training = workload.training
    weights = transformer.weight_types(dtype, small=small)
    stream = workload.batches(_QUICK_BATCHES if small else STREAM, seed)
    batches = stream[:BATCHES]
    middling = sorted(batches[0], key=len)[len(batches[0]) // 2]
    plain = _plain_seconds(jax.value_and_grad(transformer.loss) if training else transformer.embed, weights, middling)
    say(f"  {OURS}")

    def count(program: Program, items: Items, plan: rs.Plan) -> Counts:
        return program.counts(_lengths(items, training), [part.packs for part in plan._parts])

    yield _ours(mapping(training, h100.mesh()), weights, stream, plain, count)
    for name, kind in by_hand.peers(dtype).items():
        say(f"  {name}")
        peer = kind(batches, training)
        with h100.answering_for_hardware():
            program, seconds = _compiled(
                functools.partial(peer.program.lower, *_on_device((weights, peer.pack(batches[0])[0])))
            )
        yield Estimate(name, _mean(program.counts(_lengths(items, training)) for items in batches), seconds / plain, 1)
    if dtype != "float32":  # There the scores of attention would not fit.
        yield _padded_to_the_longest(weights, batches, training, plain)


def _padded_to_the_longest(weights: Weights, batches: Sequence[Items], training: bool, plain: float) -> Estimate:
    """It compiles for each longest item, so the batch in which that is the median stands for all."""
    say("  batch-max")
    padded = sorted((batch_max.pad(items, training) for items in batches), key=lambda batch: batch.tokens.size)
    middling = padded[len(padded) // 2]
    with h100.answering_for_hardware():
        program, seconds = _compiled(
            lambda: jax.jit(batch_max.program(training)).lower(*_on_device((weights, middling)))
        )
    shapes = {batch.tokens.shape for batch in padded}
    return Estimate("batch-max", program.counts(middling.lengths), seconds / plain, len(shapes))


def of_model(workload: Workload, dtype: str, seed: int, *, small: bool) -> Estimate:
    """Ours alone, on one call. The peers for these models take several launches."""
    workload = workload.miniature() if small else workload
    (sizes,) = workload.draw_sizes(seed, 1, workload.batch_size, None)
    model, items = in_dtype(jnp.dtype(dtype), (workload.model(0, sizes), workload.items(0, 0, sizes)))
    weights, rebuild = flatten(model)

    def apply(weights: list[jax.Array], item: Any) -> jax.Array:
        return rebuild(weights)(item)

    def count(program: Program, _: Items, plan: rs.Plan) -> Counts:
        (part,) = plan._parts
        members = np.bincount(part.cell, minlength=len(part.cells))
        return program.counts(np.zeros(0), [math.ceil(own / cell.tile) for own, cell in zip(members, part.cells)])

    mapped = rs.map(apply, in_axes=(None, 0), mesh=h100.mesh(), fallback="error")
    return _ours(mapped, weights, [items], _plain_seconds(apply, weights, items[0]), count)
