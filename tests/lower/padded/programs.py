"""Random programs over ragged arrays. `python -m tests.lower.padded.programs FIRST LAST` checks a range of seeds.

With `packed` after those, it forces packing on. With `gpu` it does so with the accelerator's emitter.
With `loops` each program has a loop, and enough items to step through it together.
"""

import collections
import contextlib
import functools
import gc
import sys
import time
import warnings
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import raggedshard as rs
from raggedshard._lower.packed.nodes import ITEMS
from raggedshard._lower.padded import lanes
from raggedshard._trace.faults import without_faults
from tests.helpers import assert_same, mesh_of, packing, padded_items, profile, roomy_bucket, staged_traces
from tests.lower.padded import expressions
from tests.lower.padded.expressions import pick
from tests.lower.padded.looping import LOOPS, fuel_of, stepping_tiles


def along(fn):
    """Apply `fn(x, k)` with the chosen axis first."""
    return lambda x, axis, k: jnp.moveaxis(fn(jnp.moveaxis(x, axis, 0), k), 0, axis)


def only(x, axis, value, others):
    return [value if other == axis else others for other in range(x.ndim)]


def convolve(x, k):
    kernel = np.linspace(-1, 1.5, 2 + k % 3, dtype=x.dtype)[None, None]
    rows = x.reshape(x.shape[0], -1).T[:, None]
    out = lax.conv_general_dilated(rows, kernel, [1 + k % 2], "SAME", rhs_dilation=[1 + k // 4])
    return out[:, 0].T.reshape(out.shape[-1], *x.shape[1:])


def pool(x, axis, k):
    init, op = [(-jnp.inf, lax.max), (0.0, lax.add), (jnp.inf, lax.min)][k % 3]
    return lax.reduce_window(x, init, op, only(x, axis, 2 + k % 2, 1), only(x, axis, 1 + k // 3, 1), "SAME")


def attend(x, _):
    rows = x.reshape(x.shape[0], -1)
    return (jax.nn.softmax(rows @ rows.T / rows.shape[1]) @ rows).reshape(x.shape)


def scrambled(count, k, below):
    return (jnp.arange(count) * (k + 2) + k) % below


def one_nan(x):
    """`top_k` ranks a NaN by its sign, and under plain `jit` too that sign changes with the number of rows."""
    return jnp.where(jnp.isnan(x), np.nan, x)


def settle(x, axis, k):
    return lax.while_loop(
        lambda c: c[1] < 2 + k % 2, lambda c: (c[0] - c[0].mean(axis, keepdims=True) / 2, c[1] + 1), (x, 0)
    )[0]


# Each takes an array, an axis and a small integer. All are continuous, so rounding cannot flip a result.
OPERATIONS = {
    "tanh": lambda x, axis, k: jnp.tanh(x) + k / 9,
    "centre": lambda x, axis, k: x - x.mean(axis, keepdims=True),
    "standardise": lambda x, axis, k: x / (1 + x.std()),
    "extreme": lambda x, axis, k: x + [jnp.max, jnp.min][k % 2](x, axis, keepdims=True) / 2,
    "reduce": lambda x, axis, k: jax.nn.logsumexp(x, axis) if x.ndim > 1 else x[:, None] * x[None, :3],
    "softmax": lambda x, axis, k: jax.nn.softmax(x, axis) * 3,
    "cumulative": lambda x, axis, k: [lax.cumsum, lax.cummax, lax.cumlogsumexp][k % 3](x, axis, k > 2) / 3,
    "flip": lambda x, axis, k: jnp.flip(x, axis),
    "transpose": lambda x, axis, k: jnp.moveaxis(x, axis, -1),
    "roll": lambda x, axis, k: jnp.roll(x, k - 2, axis),
    "slice": along(lambda x, k: x[[np.s_[::2], np.s_[:4], np.s_[-3:], np.s_[::-2]][k % 4]]),
    "half": along(lambda x, k: x[x.shape[0] // 2 :]),
    "concatenate": along(lambda x, k: jnp.concatenate([x[k % 3 :], -x, x[:1]])),
    "pad": lambda x, axis, k: jnp.pad(x, only(x, axis, (k % 2, 1), (0, 0)), ["constant", "edge", "reflect"][k % 3]),
    "tile": lambda x, axis, k: jnp.tile(x, only(x, axis, 2, 1)),
    "repeat": lambda x, axis, k: jnp.repeat(x, 2, axis),
    "merge": lambda x, axis, k: x.reshape(-1, *x.shape[2:]),
    "reshape": lambda x, axis, k: x.reshape(x.shape[::-1]),
    "pairs": along(lambda x, k: jnp.concatenate([x, x[: x.shape[0] % 2]]).reshape(-1, 2, *x.shape[1:]).mean(1)),
    "sort": lambda x, axis, k: jnp.sort(x, axis, descending=k > 2),
    "top k": lambda x, axis, k: lax.top_k(one_nan(x), min(2, x.shape[-1]))[0],
    "gather": along(lambda x, k: x[scrambled(x.shape[0] + 1, k, x.shape[0] + 2) - 1]),
    "scatter": along(lambda x, k: x.at[scrambled(x.shape[0], k, x.shape[0] + 1)].add(x / 2)),
    "assign": along(lambda x, k: x.at[1:].set(x[:-1])),
    "dynamic slice": along(lambda x, k: lax.dynamic_slice_in_dim(x, jnp.int32(k), (x.shape[0] + 1) // 2)),
    "convolve": along(convolve),
    "pool": pool,
    "attend": along(attend),
    "scan": along(lambda x, k: lax.scan(lambda c, v: (jnp.tanh(c / 2 + v),) * 2, x[0], x, reverse=k > 2)[1]),
    "while": settle,
    "cond": lambda x, axis, k: lax.cond(jnp.asarray(x.size % 3) > 0, lambda: jnp.flip(x, axis), lambda: x - x.mean()),
    "branch": lambda x, axis, k: -x if x.shape[axis] % 2 == k % 2 else x + 1,
    "position": lambda x, axis, k: x + jnp.arange(x.size).reshape(x.shape) / x.size,
    "dropout": lambda x, axis, k: x * jax.random.bernoulli(jax.random.key(k), 0.7, x.shape),
    "gradient": lambda x, axis, k: jax.grad(lambda x: jnp.sin(jnp.cumsum(x, axis) - x.mean()).sum())(x) / 3,
    "remat": lambda x, axis, k: jax.checkpoint(lambda x: x * jnp.tanh(x.mean(axis, keepdims=True) + 1))(x),
}
# The last two are linear, but sums of 50,000 terms are too ill-conditioned in float32 to go on with.
LINEAR = [name for name in OPERATIONS if name not in ("attend", "sort", "gradient", "cumulative")]

BY_LEN = {
    "len half": along(lambda x, k: x[len(x) // 2 :]),
    "len centre": along(lambda x, k: x - x.sum(0) / len(x)),
    "len pairs": along(lambda x, k: jnp.concatenate([x, x[: len(x) % 2]]).reshape(-1, 2, *x.shape[1:]).mean(1)),
    "len gather": along(lambda x, k: x[scrambled(len(x) + 1, k, len(x) + 2) - 1]),
    "len rows": along(lambda x, k: (x.reshape(len(x), -1) + jnp.ones((len(x), 1), x.dtype)).reshape(x.shape)),
    "len last": along(lambda x, k: x - x[len(x) - 1] / 2),
    "len branch": along(lambda x, k: -x if len(x) > k + 1 else x + 1),
}
# It turns the places of NaN and infinity into values, or most programs that meet one would end with nothing else.
MEND = {"mend": lambda x, axis, k: jnp.nan_to_num(x, nan=0.5, posinf=2.0, neginf=-2.0)}
ON_ARRAYS = OPERATIONS | BY_LEN | MEND

# Each takes an array and a number made from sizes. It gives the next array, and results that show the number in full.
ON_NUMBERS = {
    "scale": lambda x, number: (x * number / (1 + abs(1.0 * number)), [jnp.ones((), x.dtype) * number]),
    "shift": lambda x, number: (x + number / (1 + abs(1.0 * number)), [jnp.asarray(number)]),
    "offset": lambda x, number: (x, [number - jnp.arange(2, dtype=np.int32)]),
    "if": lambda x, number: (x + 1 if number else -x, []),
}
CLASSES = ["arithmetic", "long", "len", "non-finite", "x64"]


class Program(NamedTuple):
    steps: list  # Each is a name, an axis, and a small integer or an expression.
    items: list
    room: int = 1  # How much larger the bucket is than the largest item.
    classes: tuple = ()
    devices: int = 2

    def run(self, item):
        x, results = item, []
        if jnp.issubdtype(x.dtype, np.integer):
            x, results = (x % 2001 - 1000) / 500, [x.sum(0), x.min(), x.cumsum(-1) // x.shape[0]]
        for name, axis, k in self.steps:
            if name in ON_NUMBERS:
                number = expressions.function_of(k)(x, item, x.shape[axis % x.ndim], item.shape[0])
                x, shown = ON_NUMBERS[name](x, number)
                results += shown
            elif name in LOOPS:
                x = along(functools.partial(LOOPS[name], fuel=fuel_of(item)))(x, axis % x.ndim, k)
            else:
                x = ON_ARRAYS[name](x, axis % x.ndim, k)
        return x, results

    def __str__(self):
        return f"{self.steps} on {self.items[0].dtype} {[item.shape for item in self.items]}, {self.classes}"


def draw_steps(rng, classes):
    def step(names):
        return pick(rng, list(names)), *rng.integers(6, size=2).tolist()

    steps = [step(LINEAR if "long" in classes else OPERATIONS) for _ in range(rng.integers(5, 9))]
    if "len" in classes:
        for place in rng.integers(len(steps), size=2):
            steps[place] = step(BY_LEN)
    if "non-finite" in classes and rng.random() < 0.6:
        steps.insert(rng.integers(1, 5), step(MEND))
    sizes = ["len(x)", "len(item)", "n"] if "len" in classes else ["n", "m", "m", "x.size"]
    for _ in range(rng.integers(1, 4) if "arithmetic" in classes else 0):
        name, axis, _ = step(ON_NUMBERS)
        is_condition = rng.random() < (0.8 if name == "if" else 0.1)
        source = (expressions.condition if is_condition else expressions.number)(rng, sizes, rng.integers(1, 4))
        steps.insert(rng.integers(len(steps) + 1), (name, axis, source))
    return steps


def draw_items(rng, classes):
    if "long" in classes:  # The square of the first length overflows int32.
        lengths = [rng.integers(46_341, 50_001), rng.integers(1291, 46_341), int(1290 ** rng.random())]
        axes = [rng.permutation(lengths), *[rng.permutation(3) + 1] * (rng.random() < 0.3)]
    else:
        axes = [rng.choice(np.arange(1, 10), 3, replace=False) for _ in range(rng.integers(1, 4))]
    fixed = [2] * (len(axes) < 3 and rng.random() < 0.5)
    shapes = [(*shape, *fixed) for shape in np.transpose(axes)]
    dtypes = [np.float64, np.float64, np.float32, *[np.int64] * ("non-finite" not in classes)]
    dtype = pick(rng, dtypes) if "x64" in classes else np.float32
    if dtype is np.int64:
        return [rng.integers(-(2**44), 2**44, shape) for shape in shapes]
    items = [rng.standard_normal(shape, dtype) for shape in shapes]
    if "non-finite" in classes:  # One item stays finite, which shows a leak from the others.
        for index in rng.permutation(3)[:2]:
            places = [pick(rng, [0, -1, rng.integers(items[index].size)]) for _ in range(rng.integers(1, 3))]
            items[index].flat[places] = rng.choice([np.nan, np.inf, -np.inf], len(places))
    return items


def draw(seed):
    rng = np.random.default_rng(seed)
    chosen = dict(zip(CLASSES, rng.random(len(CLASSES)) < [0.35, 0.12, 0.15, 0.2, 0.2]))
    chosen["arithmetic"] |= chosen["long"]
    classes = tuple(name for name in CLASSES if chosen[name])
    return Program(draw_steps(rng, classes), draw_items(rng, classes), 1 + seed % 3, classes)


def draw_with_loops(seed):
    """It is short and its items have two shapes, so that it compiles quickly."""
    rng = np.random.default_rng(seed)
    classes = tuple(name for name in ("non-finite", "x64") if rng.random() < 0.2)
    names = [pick(rng, list(LOOPS)), *[pick(rng, [*OPERATIONS, *LOOPS])] * (rng.random() < 0.4)]
    steps = [(str(name), *rng.integers(6, size=2).tolist()) for name in rng.permutation(names)]
    axes = [rng.choice(np.arange(1, 8), 2, replace=False) for _ in range(1 + (rng.random() < 0.25))]
    fixed = [2] * (rng.random() < 0.4)
    shapes = [(*shape, *fixed) for shape in np.transpose(axes)]
    dtype = np.float64 if "x64" in classes else np.float32
    items = [rng.standard_normal(shapes[index % 2], dtype) for index in range(rng.integers(4, 12))]
    for item in items[: 2 * ("non-finite" in classes)]:
        item.flat[rng.integers(item.size)] = rng.choice([np.nan, np.inf, -np.inf])
    return Program(steps, items, 1 + seed % 3, classes, 1 + (rng.random() < 0.3))


def differs(got, want, tolerance):
    """How they differ, or `None`. NaN and each infinity equal only themselves."""
    try:
        assert_same(got, want, tolerance)
    except AssertionError as error:
        return " ".join(str(error).split()) or f"{jax.tree.map(jax.typeof, (got, want))}"


def magnified(*results):
    """With a small final array scaled up to 1, since `differs` takes no scale below that."""
    scale = min(1, np.nanmax(np.abs(results[0][0]), initial=1e-30))
    return [(np.asarray(x) / scale, rest) for x, rest in results]


def errors_of(program):
    """The types of the errors that the loop raises, over all items."""
    found = set()
    for item in program.items:
        try:
            jax.eval_shape(program.run, item)
        except (ArithmeticError, TypeError, ValueError) as error:
            found.add(type(error))
    return tuple(found)


def plain_loop(program):
    """With one compile in all, or one for each shape where shapes repeat."""
    items = program.items
    if len({item.shape for item in items}) < len(items):
        return list(map(jax.jit(lambda item: program.run(item)), items))
    return jax.jit(lambda items: [program.run(item) for item in items])(items)


def compare(program):
    """Raise unless the mapping does what the loop does. Return what is worth counting, such as "padded"."""
    items = program.items
    mapped = rs.map(lambda x: program.run(x), buckets=roomy_bucket(items, program.room), mesh=mesh_of(program.devices))
    try:
        expected = plain_loop(program)
    except (ArithmeticError, TypeError, ValueError) as error:
        if "arithmetic" not in program.classes:
            raise
        try:
            mapped(items)
        except errors_of(program):
            return {"raised"}
        raise AssertionError(f"only the loop raises {error!r}") from error
    with warnings.catch_warnings(record=True, action="always", category=rs.FallbackWarning) as caught:
        got = mapped(items)
    fell_back = any(warning.category is rs.FallbackWarning for warning in caught)
    notes = {"padded"} if not fell_back and padded_items(mapped.plan(items), items) == len(items) else set()
    tolerance = 1e-4 if items[0].dtype == np.float32 else 1e-9
    for item, result, wanted in zip(items, got, expected, strict=True):
        if differs(result, wanted, tolerance) is None:
            continue
        alone = jax.jit(without_faults(program.run))(item)
        if difference := differs(result, alone, tolerance):
            # XLA may miscompile the loop itself, in a way that is not known yet.
            stepwise = program.run(jnp.asarray(item))
            if not differs(*magnified(stepwise, alone), 1e-2) or differs(result, stepwise, tolerance):
                raise AssertionError(f"for {item.shape}: {difference}")
            notes.add("stepwise")
    return notes


def check(program):
    with jax.enable_x64("x64" in program.classes), np.errstate(all="ignore"):
        try:
            return compare(program)
        except Exception as error:
            error.add_note(str(program))
            raise


def check_packed(program):
    """With packing forced on. It notes "one axis", and then "packed" if its own equations ran on packed rows."""
    with packing(), staged_traces() as traces:
        notes = check(program)
    staged = [one for one in traces if one is not None]
    if any(len(one.padded.trace.origin.witness) > 1 for one in staged) or not staged:
        return notes
    nodes = [
        node for one in staged for stage in one.stages if stage.domain not in (None, ITEMS) for node in stage.nodes
    ]
    packed = any(node.role in ("row", "segment") and node.eqn.primitive.name != "copy" for node in nodes)
    return notes | {"one axis", *["packed"] * packed}


def check_loops(program):
    """It notes "together" if items stepped together, and "narrowed" if their tile shrank as they finished."""
    long_body = lanes._LONG_BODY if program.room == 1 else 0  # Most narrow just once, which halves their compile.
    with (
        stepping_tiles() as tiles,
        mock.patch.object(lanes, "_LONG_BODY", long_body),
        mock.patch.object(lanes, "_rows", wraps=lanes._rows) as moves,
    ):
        notes = check(program)
    return notes | {*["together"] * (max(tiles, default=1) > 1), *["narrowed"] * moves.called}


def summary(counts, mode):
    ran = f"{counts['padded']} ran padded"
    if mode == "loops":
        ran += f", {counts['together']} stepped together, {counts['narrowed']} in a tile that narrows"
    elif mode:
        ran = f"{counts['packed']} of {counts['one axis']} with one ragged axis had a row or segment stage"
    classes = ", ".join(f"{name} {counts[name]} ({counts[name, 'padded']} padded)" for name in CLASSES)
    return (
        f"{counts['all']} programs, {counts['failed']} failed, {ran}, {counts['raised']} raised as the loop does, "
        f"{counts['stepwise']} equal only the loop without jit; {classes}"
    )


def main(seeds, mode):
    from tests import conftest

    conftest.host.staging = conftest.poisoned([np.nan])
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)
    counts, start = collections.Counter(), time.process_time()
    for seed in seeds:
        program = draw_with_loops(seed) if mode == "loops" else draw(seed)
        try:
            notes = {"": check, "packed": check_packed, "gpu": check_packed, "loops": check_loops}[mode](program)
        except Exception as error:
            notes = {"failed"}
            print(f"seed {seed}: {repr(error)[:400]}\n  {program}", flush=True)
        if "stepwise" in notes:
            print(f"seed {seed}: jit differs from JAX run one operation at a time, which is taken instead", flush=True)
        counts.update(["all", *notes, *program.classes, *[(name, note) for name in program.classes for note in notes]])
        if counts["all"] % 100 == 0:  # Live executables would exhaust the process's memory maps.
            jax.clear_caches()
            gc.collect()
    print(f"{(time.process_time() - start) / max(len(seeds), 1):.2f} s of processor time a program")
    print(summary(counts, mode))
    return counts["failed"] > 0


if __name__ == "__main__":
    with profile("gpu") if sys.argv[3:] == ["gpu"] else contextlib.nullcontext():
        sys.exit(main(range(int(sys.argv[1]), int(sys.argv[2])), "".join(sys.argv[3:])))
