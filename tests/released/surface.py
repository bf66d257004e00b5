"""The library's public names and arguments as plain data, and what counts as breaking them."""

import inspect
import operator

import jax
import jax.numpy as jnp
import numpy as np

import raggedshard as rs

PROTOCOLS = {"__array__", "__bool__", "__call__", "__eq__", "__hash__", "__iter__", "__len__", "_repr_html_"}
# JAX calls these hooks, and only the library builds these classes. Their arguments are of private types.
JAX_HOOKS = {"tree_flatten_with_keys", "tree_unflatten"}
NO_PUBLIC_CONSTRUCTOR = {"Batch", "Plan", "ShardedArray"}

ITEMS = [np.ones(2, np.float32), np.ones(3, np.float32)]
INSTANCES = {
    "Batch": lambda: rs.pack(ITEMS),
    "Buckets": lambda: rs.Buckets([(3,)]),
    "Loader": lambda: rs.Loader(ITEMS, batch_size=2),
    "Padded": lambda: rs.Padded(np.ones(3), (2,)),
    "PerItem": lambda: rs.PerItem(jax.random.key(0)),
    "Plan": lambda: rs.plan([(2,)], devices=1),
    "Ragged": lambda: rs.Ragged(np.ones(5), np.array([0, 2, 5])),
    "ShardedArray": lambda: rs.shard(np.ones(3)),
    "map()": lambda: rs.map(jnp.sum),
}

OPTION_DEFAULTS = {
    "padding": "auto",
    "pattern": None,
    "buckets": 16,
    "cost": None,
    "mesh": None,
    "data_axis": None,
    "out": None,
    "fallback": "warn",
    "max_bytes": 2**28,
    "progress": False,
}


def _zeros(key, shape):
    return jnp.zeros(shape)


CALLS_WITH_OPTIONS = {
    "Loader": lambda **options: rs.Loader(ITEMS, batch_size=2, **options),
    "fill": lambda **options: rs.fill(_zeros, {"a": (2,)}, key=jax.random.key(0), **options),
    "map": lambda **options: rs.map(jnp.sum, **options),
    "pack": lambda **options: rs.pack(ITEMS, **options),
    "pack_tree": lambda **options: rs.pack_tree(ITEMS, **options),
    "tree_map": lambda **options: rs.tree_map(jnp.sum, ITEMS, **options),
    "value_and_grad": lambda **options: rs.value_and_grad(jnp.dot, **options),
}


def accepts(name, option):
    try:
        CALLS_WITH_OPTIONS[name](**{option: OPTION_DEFAULTS[option]})
    except TypeError as error:
        if repr(option) not in str(error):
            raise
        return False
    return True


def parameters(fn):
    """In order, `[name, kind]` for a parameter with no default, and `[name, kind, repr(default)]` for the rest."""
    return [
        [one.name, one.kind.name, *([] if one.default is one.empty else [repr(one.default)])]
        for one in inspect.signature(fn).parameters.values()
    ]


def _members(instance):
    for name in dir(instance):
        is_protocol = name in PROTOCOLS and getattr(type(instance), name) not in (None, getattr(object, name, None))
        if is_protocol or not (name.startswith("_") or name in JAX_HOOKS):
            is_of_jax = isinstance(instance, jax.Array) and isinstance(getattr(type(instance), name), property)
            value = None if is_of_jax else getattr(instance, name)  # Some raise, as `.flat` does.
            # Python calls a protocol's method, so only its presence matters.
            yield name, parameters(value) if callable(value) and (name == "__call__" or not is_protocol) else None


def surface():
    """For each public name, its parameters, or `None` if users do not call it."""
    names = list(rs.__all__)
    names += [f"{module}.{name}" for module in ("parallel", "progress") for name in getattr(rs, module).__all__]
    found = {}
    for name in names:
        value = operator.attrgetter(name)(rs)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        found[name] = parameters(value) if callable(value) and not (is_error or name in NO_PUBLIC_CONSTRUCTOR) else None
    for owner, make in INSTANCES.items():
        found |= {f"{owner}.{name}": value for name, value in _members(make())}
    found["value_and_grad()"] = parameters(rs.value_and_grad(lambda params, item: params * item).__call__)
    return found


def is_compatible(released, current):
    """Whether `current` is `released` with nothing changed, and only optional parameters added."""
    names = {name for name, *_ in released}
    added = [one for one in current if one[0] not in names]
    by_position = [one for one in released if "POSITIONAL" in one[1]]
    return (
        [one for one in current if one[0] in names] == released
        and current[: len(by_position)] == by_position
        and all(default or kind.startswith("VAR_") for _, kind, *default in added)
    )
