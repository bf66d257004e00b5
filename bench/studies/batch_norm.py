"""A training step of a small ResNet with live batch statistics, on photos: `python -m bench.batch_norm`."""

import argparse
import functools
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import raggedshard as rs
from bench.harness.errors import BenchError
from bench.harness.measure import check, count_compiles, say
from bench.peers.training import TOLERANCE
from bench.workloads import sizes

_CLASSES, _DROPPED, _MOMENTUM, _EPSILON = 10, 0.1, 0.9, 1e-5
_TARGET = 4  # How many times as fast as padding to the batch maximum.
_OURS, _PADDED = "raggedshard", "batch maximum"

Example = tuple[np.ndarray, np.int32]


class Unit(eqx.Module):
    """A convolution and a batch norm."""

    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm

    def __init__(self, key: jax.Array, inputs: int, width: int, size: int, stride: int) -> None:
        self.conv = eqx.nn.Conv2d(inputs, width, size, stride, padding=size // 2, use_bias=False, key=key)
        self.norm = eqx.nn.BatchNorm(width, "batch", eps=_EPSILON, momentum=_MOMENTUM, mode="batch")


class SmallResNet(eqx.Module):
    """A stem that halves the image, and a residual block for each width. A wider block halves it again."""

    stem: Unit
    blocks: list[tuple[Unit, Unit, Unit | None]]
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array, widths: tuple[int, ...]) -> None:
        keys = iter(jax.random.split(key, 2 + 3 * len(widths)))
        self.stem, self.blocks = Unit(next(keys), 3, widths[0], 3, 2), []
        for inputs, width in itertools.pairwise((widths[0], *widths)):
            stride = 1 if inputs == width else 2
            shortcut = None if stride == 1 else Unit(next(keys), inputs, width, 1, stride)
            self.blocks.append(
                (Unit(next(keys), inputs, width, 3, stride), Unit(next(keys), width, width, 3, 1), shortcut)
            )
        self.head = eqx.nn.Linear(widths[-1], _CLASSES, key=next(keys))

    def __call__(self, x: jax.Array, state: eqx.nn.State, key: jax.Array) -> tuple[jax.Array, eqx.nn.State]:
        def apply(unit: Unit, x: jax.Array) -> jax.Array:
            nonlocal state
            y, state = unit.norm(unit.conv(x), state)
            return y

        x = jax.nn.relu(apply(self.stem, x))
        for first, second, shortcut in self.blocks:
            x = jax.nn.relu(apply(second, jax.nn.relu(apply(first, x))) + (apply(shortcut, x) if shortcut else x))
        return self.head(eqx.nn.Dropout(_DROPPED)(x.mean(axis=(1, 2)), key=key)), state


def loss_of_one(model: SmallResNet, example: Any, state: eqx.nn.State, key: jax.Array) -> tuple[jax.Array, Any]:
    logits, state = model(example[0], state, key)
    return -jax.nn.log_softmax(logits)[example[1]], state


def masked_loss(model: SmallResNet, batch: Any, state: eqx.nn.State, key: jax.Array) -> tuple[jax.Array, Any]:
    """The same loss, statistics and random bits, by hand, on zero-padded images with their channels last."""
    images, sides, labels = batch

    def apply(unit: Unit, x: jax.Array, sides: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        nonlocal state
        conv, norm, layout = unit.conv, unit.norm, ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(
            x, conv.weight.transpose(2, 3, 1, 0), conv.stride, conv.padding, dimension_numbers=layout
        )
        sides = (sides - 1) // conv.stride[0] + 1
        rows, columns = (jnp.arange(x.shape[1 + axis]) < sides[:, axis, None] for axis in range(2))
        real = (rows[:, :, None] & columns[:, None, :])[..., None]
        weights = real / (len(x) * sides.prod(axis=1))[:, None, None, None]  # Each image counts alike.
        mean = (weights * x).sum(axis=(0, 1, 2))
        variance = (weights * (x - mean) ** 2).sum(axis=(0, 1, 2))
        assert norm.batch_state_index and norm.batch_counter and norm.weight is not None and norm.bias is not None
        running = state.get(norm.batch_state_index)
        running = jax.tree.map(lambda old, new: _MOMENTUM * old + (1 - _MOMENTUM) * new, running, (mean, variance))
        state = state.set(norm.batch_state_index, running)
        state = state.set(norm.batch_counter, state.get(norm.batch_counter) + 1)
        return (x - mean) * (norm.weight * lax.rsqrt(variance + _EPSILON)) + norm.bias, real, sides

    def activated(x: jax.Array, real: jax.Array, sides: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(real, jax.nn.relu(x), 0), sides

    x, sides = activated(*apply(model.stem, images, sides))
    for first, second, shortcut in model.blocks:
        y, real, after = apply(second, *activated(*apply(first, x, sides)))
        x, sides = activated(y + (apply(shortcut, x, sides)[0] if shortcut else x), real, after)

    def finish(features: jax.Array, label: jax.Array, index: jax.Array) -> jax.Array:
        dropped = eqx.nn.Dropout(_DROPPED)(features, key=jax.random.fold_in(key, index))
        return -jax.nn.log_softmax(model.head(dropped))[label]

    features = x.sum(axis=(1, 2)) / sides.prod(axis=1, keepdims=True)
    return jax.vmap(finish)(features, labels, jnp.arange(len(x))).mean(), state


def contenders(devices: int, batches: list[list[Example]]) -> dict[str, Callable[..., Any]]:
    """Each takes a model, its state and a batch's number. It sends that batch from the host, and takes a step."""
    optimiser, key = optax.sgd(0.1), jax.random.key(0)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("data",))
    ours = rs.value_and_grad(loss_of_one, in_axes=(None, 0, None), has_aux=True, axis_name="batch", out_axes=None)
    examples = [example for batch in batches for example in batch]
    loader = rs.Loader(
        examples, batch_size=len(batches[0]), shapes=[x.shape for x, _ in examples], mesh=mesh, prefetch=0
    )
    packed = itertools.chain.from_iterable(itertools.repeat(loader))

    def stepping(gradient: Callable[..., Any]) -> Callable[..., Any]:
        @eqx.filter_jit
        def step(model: SmallResNet, state: eqx.nn.State, batch: Any) -> Any:
            forward, grads = gradient(model, batch, state)
            return forward, grads, eqx.apply_updates(model, optimiser.update(grads, optimiser.init(grads))[0])

        return step

    def padded(number: int) -> Any:
        sides = np.array([image.shape[1:] for image, _ in batches[number]], np.int32)
        images = np.zeros((len(sides), *sides.max(axis=0), 3), np.float32)
        for row, (image, _) in zip(images, batches[number]):
            row[: image.shape[1], : image.shape[2]] = image.transpose(1, 2, 0)
        labels = np.array([label for _, label in batches[number]])
        return jax.device_put((images, sides, labels), NamedSharding(mesh, PartitionSpec("data")))

    our_step = stepping(lambda model, batch, state: ours(model, batch, state, rs.PerItem(key)))
    their_step = stepping(functools.partial(eqx.filter_value_and_grad(masked_loss, has_aux=True), key=key))
    return {
        _PADDED: lambda model, state, number: their_step(model, state, padded(number)),
        _OURS: lambda model, state, _: our_step(model, state, next(packed)),
    }


def run(options: argparse.Namespace) -> None:
    jax.config.update("jax_num_cpu_devices", options.devices)
    count, size, shrink, widths = (1, 8, 40, (4,)) if options.quick else (options.batches, 64, 4, (16, 32, 64))
    rng = np.random.default_rng(0)
    sides = np.maximum(sizes.imagenet(rng, count * size) // shrink, 4).reshape(count, -1, 2)
    batches = [
        [(rng.standard_normal((3, *one), np.float32), np.int32(rng.integers(_CLASSES))) for one in row] for row in sides
    ]
    model, state = eqx.nn.make_with_state(SmallResNet)(jax.random.key(0), widths)
    steps = contenders(options.devices, batches)
    seconds: dict[str, list[list[float]]] = {name: [[] for _ in batches] for name in steps}
    compiles = dict.fromkeys(steps, 0)
    for repeat, number in itertools.product(range(1 + options.repeats), range(count)):
        answers = {}
        for name in list(steps)[:: -1 if repeat % 2 else 1]:
            with count_compiles() as seen:
                start = time.perf_counter()
                answers[name] = jax.block_until_ready(steps[name](model, state, number))
                seconds[name][number].append(time.perf_counter() - start)
            compiles[name] += len(seen)
            say(f"pass {repeat + 1}, batch {number + 1}, {name}: {seconds[name][number][-1]:.2f} s")
        arrays = {name: tuple(map(jax.tree.leaves, jax.device_get(found[:2]))) for name, found in answers.items()}
        check(_OURS, arrays[_OURS], arrays[_PADDED], TOLERANCE)
    real = sides.prod(axis=2).sum() / (sides.max(axis=1).prod(axis=1).sum() * sides.shape[1])
    print(f"{count} batches of {size}, JAX {jax.__version__}, {options.devices} devices, {os.cpu_count()} cores")
    print(f"Padded to each batch's maximum, {real:.0%} of the pixels are real.\n")
    print(f"{'contender':15}{'first pass s':>14}{'warm step s':>13}{'compiles':>10}")
    warm = {name: statistics.mean(statistics.median(one[1:]) for one in found) for name, found in seconds.items()}
    for name, found in seconds.items():
        print(f"{name:15}{sum(one[0] for one in found):14.1f}{warm[name]:13.3f}{compiles[name]:10}")
    ratio = warm[_PADDED] / warm[_OURS]
    print(f"\nWarm, {ratio:.2f} times as fast; the target of {_TARGET} is {'met' if ratio >= _TARGET else 'missed'}.")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.batch_norm", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--devices", type=int, default=2, choices=[1, 2, 4, 8], help="virtual CPU devices (default: 2)")
    add("--batches", type=int, default=4, metavar="N", help="distinct batches of 64 photos (default: 4)")
    add("--repeats", type=int, default=2, metavar="N", help="warm passes over them (default: 2)")
    add("--quick", action="store_true", help="a smoke test: one block, on a few thumbnails")
    options = parser.parse_args(arguments)
    if min(options.batches, options.repeats) < 1:
        parser.error("--batches and --repeats must be at least 1")
    return options


if __name__ == "__main__":
    try:
        run(parse(sys.argv[1:]))
    except BenchError as error:
        sys.exit(f"error: {error}")
