"""Our time and the peers' on a real device, from host to host."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bench.accelerators import by_hand, estimates, transformer
from bench.harness.errors import BenchError, NotApplicable
from bench.harness.measure import Runner, check, count_compiles, say
from bench.peers import contenders
from bench.peers.contenders import LOOP, OURS, Contender
from bench.workloads import catalogue
from bench.workloads.catalogue import Workload
from bench.workloads.weights import in_dtype, replicate

_CHECKED = 2  # Items that the loop runs, for a compile each.
_BFLOAT16_TOLERANCE = 0.1  # It has 8 bits, and the contenders round in different places.
_FLOAT32_TOLERANCE = 0.02  # A GPU multiplies it in TF32.
_QUICK_ITEMS = 6

_PHOTOS = replace(catalogue.RESNET, make_item=lambda rng, size: rng.standard_normal((3, *size), dtype=np.float32))
OTHER_WORKLOADS = {
    "resnet": (Workload(_PHOTOS, 64), ("powers-of-two", "batch-max")),
    "graphs": (Workload(catalogue.GRAPHS, 4096), ("joined", "batch-max")),
}


class Contest(NamedTuple):
    batches: list[list[Any]]  # Each has fresh sizes.
    makers: dict[str, Callable[[], Runner]]  # Ours, and then the likely best first, since time may run out.
    loop: Runner
    training: bool = False


def _on_host(answer: Any) -> Any:
    """PyTorch's tensors too."""
    return jax.tree.map(lambda x: np.asarray(x.float().cpu() if hasattr(x, "cpu") else x, np.float32), answer)


def _other_contest(name: str, dtype: str, count: int, devices: int, quick: bool) -> Contest:
    workload, peers = OTHER_WORKLOADS[name]
    workload = workload.miniature() if quick else workload
    table = np.array(workload.domain.quick_sizes) if quick else None
    sizes = workload.draw_sizes(0, count, _QUICK_ITEMS if quick else workload.batch_size, table)
    model = in_dtype(jnp.dtype(dtype), workload.model(0, np.concatenate(sizes)))
    batches = [in_dtype(jnp.dtype(dtype), workload.items(0, number, own)) for number, own in enumerate(sizes)]
    makers = {
        who: functools.partial(contenders.make, Contender(who, devices), workload, model) for who in (OURS, *peers)
    }
    return Contest(batches, dict(makers), contenders.make(LOOP, workload, model))


def _text_contest(name: str, dtype: str, count: int, devices: int, quick: bool) -> Contest:
    workload = transformer.WORKLOADS[name]
    training = workload.training
    batches = (workload._replace(batch_size=_QUICK_ITEMS) if quick else workload).batches(count)
    weights = transformer.draw_weights(transformer.weight_types(dtype, small=quick))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("data",))

    def ours() -> Runner:
        run = functools.partial(estimates.mapping(training, mesh), replicate(weights, mesh))
        return (lambda items: jax.block_until_ready(run(items))) if training else run

    def packed(kind: type[by_hand.ByHand]) -> Runner:
        if kind is by_hand.WithOffsets and jax.default_backend() != "gpu":
            raise NotApplicable("it needs a GPU")
        return functools.partial(kind(batches, training), weights)

    def torch_varlen() -> Runner:
        if not find_spec("torch"):
            raise NotApplicable("PyTorch is not installed")
        longest = max(len(item) for items in batches for item in items)
        return import_module("bench.accelerators.torch_varlen").on_gpu(weights, longest, training)

    def loop(items: Sequence[np.ndarray]) -> Any:
        one = jax.jit(jax.value_and_grad(transformer.loss) if training else transformer.embed)
        results = [one(weights, item) for item in items]
        return jax.tree.map(lambda *each: sum(each) / len(items), *results) if training else results

    peers = {who: functools.partial(packed, kind) for who, kind in by_hand.peers(dtype).items()}
    return Contest(batches, {OURS: ours, **peers, "torch-varlen": torch_varlen}, loop, training)


def contest(name: str, dtype: str, count: int, devices: int, quick: bool) -> Contest:
    """Of `count` batches."""
    return (_other_contest if name in OTHER_WORKLOADS else _text_contest)(name, dtype, count, devices, quick)


def _timed(run: Runner, items: list[Any]) -> tuple[Any, float, int]:
    with count_compiles() as compiles:
        start = time.perf_counter()
        answer = run(items)
        return answer, time.perf_counter() - start, len(compiles)


def measure(contest: Contest, dtype: str, has_time: Callable[[], bool]) -> list[dict[str, Any]]:
    """A row for each contender. Ours is checked against the loop on a few items, and the peers against ours on all.

    Each runs every batch once, which compiles what it needs. Then they take turns, batch by batch.
    """
    tolerance = _FLOAT32_TOLERANCE if dtype == "float32" else _BFLOAT16_TOLERANCE
    first, *later = contest.batches
    rows: dict[str, dict[str, Any]] = {who: {"contender": who, "note": "out of time"} for who in contest.makers}
    runners = {}
    expected = None
    for who, make in contest.makers.items():
        if not has_time():
            break
        say(f"  {who}")
        try:
            run = make()
            answer, seconds, compiles = _timed(run, first)
            compiles += sum(_timed(run, items)[2] for items in later)
            if who == OURS:
                expected = _on_host(answer)
                ours = _on_host(run(first[:_CHECKED])) if contest.training else expected[:_CHECKED]
                error = check(who, ours, _on_host(contest.loop(first[:_CHECKED])), tolerance)
            else:
                error = check(f"{who}, against {OURS}", _on_host(answer), expected, tolerance)
        except NotApplicable as reason:
            rows[who]["note"] = str(reason)
            continue
        except BenchError as wrong:  # The other workloads still run, since a GPU's time is scarce.
            rows[who] |= {"note": str(wrong), "wrong": True}
            continue
        runners[who] = run
        rows[who] |= {"note": "", "first_call_s": seconds, "compiles": compiles, "error": error, "seconds": []}
    for number, items in enumerate(contest.batches):
        for who in list(runners)[:: -1 if number % 2 else 1]:
            _, seconds, compiles = _timed(runners[who], items)
            rows[who]["compiles"] += compiles
            rows[who]["seconds"] += [] if compiles else [seconds]
    warm = {who: statistics.median(row["seconds"]) for who, row in rows.items() if row.get("seconds")}
    for who, seconds in warm.items():
        rows[who] |= {"warm_s": seconds, "time_over_ours": seconds / warm.get(OURS, np.nan)}
    return list(rows.values())
