"""Mapping a function changes nothing for other code, on any thread."""

import builtins
import copy
import inspect
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from math import sqrt
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.extend import source_info_util

import raggedshard as rs
from tests.helpers import randoms

ITEMS = randoms((4,), (5,), (9,))

BEFORE_AND_AFTER = """
import pickle, sys
import jax, jax.extend.core, jax.numpy as jnp, numpy as np

modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "jax" and "._" not in name]
(n,) = jax.export.symbolic_shape("n")


def public():
    named = ((module, name, value) for module in modules for name, value in vars(module).items())
    return {(module.__name__, name): value for module, name, value in named if callable(value) and name[0] != "_"}


def pickles(value):
    try:
        return pickle.loads(pickle.dumps(value)) is value
    except Exception:
        return False


before, methods = public(), dir(n)
pickled = [value for value in before.values() if pickles(value)]
import raggedshard as rs

rs.map(lambda x: x / len(x), fallback="error").plan([np.ones(3), np.ones(4)])
after = public()
assert not [name for name, value in before.items() if after[name] is not value]
assert not [value for value in pickled if not pickles(value)]
(m,) = jax.export.symbolic_shape("m")
assert type(m) is type(n) and dir(m) == methods and not isinstance(m, int) and not hasattr(m, "__float__")
assert str(pickle.loads(pickle.dumps(m + 1))) == "m + 1"
"""


def test_jax_s_public_names_and_its_own_sizes_stay_as_they_were():
    subprocess.run([sys.executable, "-c", BEFORE_AND_AFTER], check=True, cwd=Path(__file__).parents[2])


def bystander():
    assert math == sys.modules["math"] and inspect.ismodule(math) and math.sqrt is sys.modules["math"].sqrt == sqrt
    assert type({1}) is set and type is builtins.type and sqrt(4) == 2 and math.pi > 3
    for function in (math.sqrt, set, type):
        assert pickle.loads(pickle.dumps(function)) is function
    assert pickle.loads(pickle.dumps(sqrt)) is math.sqrt
    assert pickle.loads(pickle.dumps(len)) is copy.deepcopy(len) is builtins.len
    assert {builtins.len: 1}[len] == len([0]) and (len.__name__, repr(len)) == ("len", repr(builtins.len))
    assert type("Holder", (), {"measure": len})().measure("ab") == 2
    (n,) = jax.export.symbolic_shape("n")
    with pytest.raises(TypeError):
        jax.eval_shape(lambda x: len(x), jax.ShapeDtypeStruct((n,), jnp.float32))


@pytest.mark.parametrize(
    "use", [lambda x: len(x), lambda x: math.sqrt(x.size) + sqrt(x.size), lambda x: len(set(x.shape))]
)
def test_another_thread_sees_python_s_own_functions_during_a_trace(use):
    looks = []

    def fn(x):
        result = x * use(x)
        assert pickle.loads(pickle.dumps(math.sqrt)) is sys.modules["math"].sqrt
        with ThreadPoolExecutor(1) as pool:
            looks.append(pool.submit(bystander))
        return result

    names = set(globals())
    rs.map(fn).plan(ITEMS)
    assert looks and not any(look.result() for look in looks) and set(globals()) == names


def test_a_wrapper_is_not_taken_for_the_user_s_line():
    rs.map(jnp.sin).plan(ITEMS)
    (eqn,) = jax.make_jaxpr(lambda x: jnp.split(x, 2))(ITEMS[0]).eqns
    assert Path(__file__).name in source_info_util.summarize(eqn.source_info)
