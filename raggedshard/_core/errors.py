"""The library's error and warning."""

import sys
import warnings

import jax


class RaggedError(ValueError):
    """The base of raggedshard's errors. Its message names the item, the leaf and the fix.

    >>> rs.map(jnp.add)([1.0, 2.0], [3.0])
    Traceback (most recent call last):
    raggedshard.RaggedError: The mapped arguments differ in length...
    """

    __module__ = "raggedshard"


class FallbackWarning(UserWarning):
    """A function runs at exact shapes or as a jitted loop, or is traced very often. Results are still right.

    `rs.jit` also issues it for a change to an argument that will not reach the caller.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     _ = rs.map(lambda x: x * max(range(len(x))))([np.ones(3), np.ones(4)])
    >>> caught[0].category is rs.FallbackWarning
    True
    """

    __module__ = "raggedshard"


def warn(message: str) -> None:
    """Issue a `FallbackWarning` that points at the caller of this library, whose callables Equinox may wrap."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("raggedshard", "equinox"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FallbackWarning, stacklevel=level)


def hint_at_number_lists(shapes: object) -> str:
    """A sentence to add to a message, if an item of these shapes holds a Python list of numbers."""

    def is_numbers(node: object) -> bool:
        return type(node) is list and len(node) > 1 and all(shape == () for shape in node)

    if any(map(is_numbers, jax.tree.leaves(shapes, is_numbers))):
        return " A Python list of numbers is a pytree of scalars. For one array, pass it through np.asarray."
    return ""
