"""Random Python expressions over sizes, as source text."""

import functools
import math

import numpy as np

CONSTANTS = ["1", "2", "3", "7", "12", "1000", "(-5)", "0.1", "0.5", "0.6", "2.5", "(-1.5)", "1e-3"]
# `{a}` and `{b}` are expressions, `{n}` and `{m}` sizes, `{c}` a comparison, and `{d}` is seldom zero.
# `{f}` is mostly a float.
FORMS = [
    *["{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} / {d}", "{a} // {d}", "{a} % {d}"] * 2,
    *["{n} ** 2", "{n} ** 3", "{d} ** -1", "abs({f}) ** 0.5", "{n} ** -1.5", "2 ** ({n} % 40)", "2 ** -({n} % 9)"],
    *["0.999 ** {n}", "(-1) ** {n}", "np.sqrt(abs({f}))", "np.sqrt({n})", "np.log(1 + abs({f}))", "np.log({n})"],
    *["math.floor({f})", "math.ceil({f})", "math.trunc({f})", "round({f})", "round({n} / 2)", "np.floor({f})"],
    *["-{a}", "abs({f})", "min({a}, {b})", "max({a}, {b})", "{a} * {c}", "{a} + {c}", "{a} if {c} else {b}"],
    # These pass int32 on the way, from sizes of 46,341 or less.
    *["{n} * {m} * ({n} + {m} + 1) / 12", "{n} * {m} * {n} % 1009", "{n} * ({m} + 1) // 2", "{n} * {m} * 99991 // {d}"],
]
COMPARISONS = ["<", "<=", "==", "!=", ">", ">="]


@functools.lru_cache(64)
def function_of(source):
    """The expression as a function of the current array, the item, and a length of each."""
    return eval(f"lambda x, item, n, m: {source}", {"np": np, "math": math})


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


class _Parts:
    """Draws each part of a form when `format_map` asks for it."""

    def __init__(self, rng, sizes, depth):
        self.rng, self.sizes, self.depth = rng, sizes, depth

    def __getitem__(self, name):
        rng, sizes, depth = self.rng, self.sizes, self.depth
        if name in "nm":
            return pick(rng, sizes)
        if name == "c":
            return condition(rng, sizes, depth)
        if name in "bd" and rng.random() < 0.4:
            return pick(rng, CONSTANTS)
        if name == "d" and rng.random() < 0.5:
            return pick(rng, sizes)
        part = number(rng, sizes, depth)
        return f"{part} {pick(rng, ['* 0.3', '/ 2', '- 4.5'])}" if name == "f" and rng.random() < 0.9 else part


def number(rng, sizes, depth):
    """An expression at most `depth` deep, whose leaves are constants and the expressions in `sizes`."""
    if depth <= 0:
        return pick(rng, sizes)
    return f"({pick(rng, FORMS).format_map(_Parts(rng, sizes, depth - 1 - (rng.random() < 0.25)))})"


def condition(rng, sizes, depth):
    form = pick(rng, ["{a} ? {b}", "{a} ? {b}", "{a} % 3 ? 1"]).replace("?", pick(rng, COMPARISONS))
    return f"({form.format_map(_Parts(rng, sizes, depth))})"
