"""`python -m bench.sharded`: deep models with sharded weights, against FSDP written by hand."""

import argparse
import dataclasses
import functools
import itertools
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from bench.accelerators import h100
from bench.accelerators.by_hand import InTiles, WithOffsets
from bench.accelerators.roofline import Program
from bench.harness import measure, processes
from bench.harness.errors import BenchError
from bench.large_models.contenders import Contender, Fsdp, Ours, Texts
from bench.large_models.decoder import OPTIMISER, Decoder
from bench.peers.contenders import OURS
from bench.workloads import sizes

PEER = "by hand"
MOST_TEMPORARY = 0.3  # Of the model's bytes.
LEAST_SPEED = 0.9
MOST_FOR_DEPTH = 1.5
MOST_GIGABYTES = 80
MOST_OVER_PEER = 1.25

_DEVICES = 8
_TOLERANCE = 1e-3
_TINY = Decoder(depth=1, width=16, heads=2, hidden=32, vocabulary=64)
_NARROW = Decoder(depth=4, width=64, heads=2, hidden=176, vocabulary=256)
_DEEP = Decoder(depth=24, width=512, heads=8, hidden=1376, vocabulary=512)
_SMALL = Decoder(depth=6, width=384, heads=12, hidden=1024, vocabulary=2048)
_LARGE = Decoder(32, width=4096, heads=32, hidden=11_008, vocabulary=32_000, dtype="bfloat16", checkpointed=True)
_ROWS = 8192  # On each H100.
_TEXTS = 32


def _verdict(met: bool, target: float) -> str:
    return f"the target of {target} is {'met' if met else 'missed'}"


def _texts(decoder: Decoder, lengths: np.ndarray, seed: int = 0) -> list[np.ndarray]:
    """Each has a token more than its length, which is only a target."""
    rng = np.random.default_rng(seed)
    return [rng.integers(decoder.vocabulary, size=length + 1, dtype=np.int32) for length in lengths.ravel()]


def _short_texts(decoder: Decoder) -> list[np.ndarray]:
    return _texts(decoder, np.random.default_rng(0).integers(4, 13, 2 * jax.device_count()))


def _contenders(decoder: Decoder, batches: Sequence[Texts]) -> dict[str, Contender]:
    mesh = Mesh(np.array(jax.devices()), ("data",))
    return {OURS: Ours(decoder, mesh), PEER: Fsdp(decoder, mesh, InTiles, batches)}


def _model_bytes(decoder: Decoder) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(decoder.weight_types()))


def memory(quick: bool) -> Iterator[str]:
    """By the compiler's account, of the programs whose answers are compared."""
    yield f"Temporary memory of a gradient on each of {jax.device_count()} devices, over the model's bytes:"
    forms = [(True, True)] if quick else itertools.product((False, True), repeat=2)
    for scanned, checkpointed in forms:
        decoder = dataclasses.replace(_TINY if quick else _DEEP, scanned=scanned, checkpointed=checkpointed)
        weights = decoder.draw_weights()
        texts = _short_texts(decoder)
        shares = {}
        answers = {}
        for name, contender in _contenders(decoder, [texts]).items():
            program = contender.jit(contender.loss if quick else contender.gradient)
            arguments = contender.place(weights), contender.pack(texts)
            analysis = program.lower(*arguments).compile().memory_analysis()
            shares[name] = analysis.temp_size_in_bytes / _model_bytes(decoder)
            answers[name] = jax.block_until_ready(program(*arguments))
        measure.check(OURS, answers[OURS], answers[PEER], _TOLERANCE)
        verdict = _verdict(shares[OURS] <= MOST_TEMPORARY, MOST_TEMPORARY)
        yield f"  {decoder.form}: {shares[OURS]:.3f}, and {shares[PEER]:.3f} {PEER}; {verdict}"


def _stepper(contender: Contender, weights: object) -> measure.Runner:
    """From texts on the host to new weights. Every step starts from the same ones, so all do the same work."""
    types = jax.eval_shape(OPTIMISER.init, weights)
    start = contender.place((weights, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), types)))
    step = contender.jit(contender.step)

    def run(texts: Texts) -> object:
        _, state, loss = jax.block_until_ready(step(*start, contender.pack(texts)))
        return loss, optax.tree.get(state, "mu")

    return run


def speed(quick: bool) -> Iterator[str]:
    count = (2 if quick else 32) * jax.device_count()
    yield f"A step with Adam on {count} sentences and {jax.device_count()} devices:"
    rng = np.random.default_rng(0)
    for scanned in [False] if quick else [False, True]:
        decoder = dataclasses.replace(_TINY if quick else _SMALL, scanned=scanned)
        weights = decoder.draw_weights()
        batches = [_texts(decoder, sizes.sentences(rng, count), seed) for seed in range(1 if quick else 3)]
        runners = {name: _stepper(contender, weights) for name, contender in _contenders(decoder, batches).items()}
        results = measure.warm(runners, runners[PEER], batches, 1 if quick else 5, _TOLERANCE)
        ours, peer = (np.array(results[name].seconds) / len(batches) for name in (OURS, PEER))
        ratios = peer / ours
        times = f"{np.median(ours):.3f} s, and {np.median(peer):.3f} s {PEER}"
        spread = f"{np.median(ratios):.2f} of its speed ({ratios.min():.2f} to {ratios.max():.2f})"
        yield f"  {decoder.form}: {times}: {spread}; {_verdict(statistics.median(ratios) >= LEAST_SPEED, LEAST_SPEED)}"


def _first_call(decoder: Decoder, training: bool, name: str) -> tuple[float, object]:
    """Its seconds and its answer. We are called eagerly, on the list."""
    texts = _short_texts(decoder)
    contender = _contenders(decoder, [texts])[name]
    weights = contender.place(decoder.draw_weights())
    call = contender.gradient if training else contender.loss
    jax.clear_caches()
    start = time.perf_counter()
    answer = call(weights, texts) if name == OURS else jax.jit(call)(weights, contender.pack(texts))
    jax.block_until_ready(answer)
    return time.perf_counter() - start, answer


def depth(quick: bool) -> Iterator[str]:
    warnings.filterwarnings("ignore", ".* is made anew for every call")  # So that each is a first call.
    depths = (2, 3) if quick else (4, 40)
    yield f"The first call for {depths[1]} scanned layers, over that for {depths[0]}:"
    if not quick:
        _first_call(_TINY, True, OURS)  # What a process does only once would bring the ratio nearer to 1.
    for training in [False] if quick else [False, True]:
        decoders = [dataclasses.replace(_TINY if quick else _NARROW, depth=layers) for layers in depths]
        expected = {decoder: _first_call(decoder, training, PEER)[1] for decoder in decoders}
        times: dict[Decoder, list[float]] = {decoder: [] for decoder in decoders}
        for decoder in decoders * (1 if quick else 3):
            seconds, answer = _first_call(decoder, training, OURS)
            measure.check(OURS, answer, expected[decoder], _TOLERANCE)
            times[decoder].append(seconds)
        shallow, deep = map(statistics.median, times.values())
        verdict = _verdict(deep / shallow <= MOST_FOR_DEPTH, MOST_FOR_DEPTH)
        mode = "training" if training else "forward"
        yield f"  {mode}: {deep:.1f} s over {shallow:.1f} s, {deep / shallow:.2f}; {verdict}"


def _filling_lengths(count: int, total: int) -> np.ndarray:
    """Of reviews, stretched until they add up to `total`."""
    ends = sizes.imdb(np.random.default_rng(0), count).cumsum()
    return np.diff(ends * total // ends[-1], prepend=0)


def _estimate(contender: Contender, texts: Texts) -> tuple[float, str]:
    """The gigabytes on a device, and a line about them."""
    types = contender.decoder.weight_types()
    arguments = *contender.place((types, jax.eval_shape(OPTIMISER.init, types))), contender.pack(texts)
    compiled = h100.compiled(contender.donating_step().lower(*arguments))
    analysis: Any = compiled.memory_analysis()
    parts = {
        "arguments": analysis.argument_size_in_bytes,
        "further outputs": analysis.output_size_in_bytes - analysis.alias_size_in_bytes,
        "temporaries": analysis.temp_size_in_bytes,
    }
    sent = Program(compiled).bytes_sent(contender.mesh.size)

    def spelled(amounts: dict[str, float]) -> str:
        each = ", ".join(f"{name} {nbytes / 1e9:.1f}" for name, nbytes in amounts.items())
        return f"{sum(amounts.values()) / 1e9:.1f} GB ({each})"

    return sum(parts.values()) / 1e9, f"holds {spelled(parts)}, and sends {spelled(sent)}"


def on_h100s(quick: bool) -> Iterator[str]:
    jax.config.update("jax_platforms", "cpu")
    try:
        mesh = h100.mesh(_DEVICES)
    except Exception as error:
        raise BenchError(f'XLA cannot compile for an H100 ({error}). Run: pip install "jax[cuda13]"') from error
    decoder = dataclasses.replace(_NARROW, dtype="bfloat16", checkpointed=True) if quick else _LARGE
    texts = _texts(decoder, _filling_lengths(_DEVICES * _TEXTS, _DEVICES * _ROWS))
    size = f"{_model_bytes(decoder) / 4e9:.2f} billion weights"
    yield f"Estimates for each of {_DEVICES} H100s, in a step with Adam for {size}, on {_DEVICES * _ROWS:,} tokens:"
    with h100.answering_for_hardware():
        peer, line = _estimate(Fsdp(decoder, mesh, WithOffsets, [texts]), texts)
    yield f"  {PEER} {line}"
    ours, line = _estimate(Ours(decoder, mesh), texts)
    yield f"  {OURS} {line}; {_verdict(ours <= MOST_GIGABYTES, MOST_GIGABYTES)}"
    verdict = _verdict(ours / peer <= MOST_OVER_PEER, MOST_OVER_PEER)
    yield f"  Our memory over the peer's: {ours / peer:.2f}; {verdict}"


PARTS: dict[str, Callable[[bool], Iterator[str]]] = {"memory": memory, "speed": speed, "depth": depth, "h100": on_h100s}


def _run(part: str, devices: int, quick: bool) -> str:
    """In a process of its own, since the number of devices also sets the number of threads."""
    jax.config.update("jax_num_cpu_devices", _DEVICES if part == "memory" else devices)
    return "\n".join(PARTS[part](quick))


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sharded", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--part",
        nargs="+",
        choices=PARTS,
        default=list(PARTS)[:-1],
        help="default: all but h100, which needs jax[cuda13]",
    )
    add("--devices", type=int, choices=(2, 4, 8), default=2, help="for the timed parts (default: 2)")
    add("--quick", action="store_true", help="a smoke test, with tiny models")
    options = parser.parse_args(arguments)
    if options.quick:  # Its time goes into compiling.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes")
    processes.preload("bench.studies.sharded")
    run = functools.partial(_run, devices=options.devices, quick=options.quick)
    try:
        with ProcessPoolExecutor(len(PARTS) if options.quick else 1, processes.CONTEXT, max_tasks_per_child=1) as pool:
            for report in pool.map(run, options.part):
                print(report, flush=True)
    except BenchError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
