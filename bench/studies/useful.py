"""`python -m bench.useful`: the share of a call's products that is useful, counted from its program."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

import raggedshard as rs
from bench.harness.errors import BenchError
from bench.workloads.catalogue import WORKLOADS
from raggedshard._run.program.executable import Executable


def _own_work(eqn: Any) -> float:
    if eqn.primitive.name != "dot_general":
        return 0.0
    summed = [eqn.invars[0].aval.shape[axis] for axis in eqn.params["dimension_numbers"][0][0]]
    return 2.0 * math.prod([*eqn.outvars[0].aval.shape, *summed])


def _fixed_work(jaxpr: Any) -> float:
    """With every loop's body counted once."""
    return sum(_own_work(eqn) + sum(map(_fixed_work, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)


def product_work(fn: Callable[[Any], Any], item: Any) -> float:
    """Of a function without loops, on one item."""
    return _fixed_work(jax.make_jaxpr(fn)(item).jaxpr)


def _follow(closed: Any, args: Sequence[Any], work: list[float]) -> list[Any]:
    """Add to the last of `work`, stepping through loops. Floats are not computed, and `None` stands for them."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        name, params, operands = eqn.primitive.name, eqn.params, read(eqn.invars)
        results = [None] * len(eqn.outvars)
        work[-1] += _own_work(eqn)
        counts = not any(jnp.issubdtype(var.aval.dtype, np.inexact) for var in eqn.outvars)
        if name == "shard_map":
            for device in range(params["mesh"].size):
                work.append(0.0)
                own = [
                    x[device : device + 1] if any(s) and x is not None else x
                    for x, s in zip(operands, params["in_specs"])
                ]
                _follow(params["jaxpr"], own, work)
        elif name == "while":
            middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            results = operands[end:]
            while _follow(params["cond_jaxpr"], [*operands[:middle], *results], work)[0]:
                results = _follow(params["body_jaxpr"], [*operands[middle:end], *results], work)
        elif name in ("jit", "custom_jvp_call", "closed_call", "eval_jaxpr"):
            results = _follow(params.get("jaxpr") or params["call_jaxpr"], operands, work)
        elif name == "sharding_constraint":
            results = operands
        elif any(map(_fixed_work, jaxprs_in_params(params))):
            raise BenchError(f"the products inside `{name}` would not be counted")
        elif counts and name != "psum" and all(x is not None for x in operands):
            found = eqn.primitive.bind(*operands, **{k: None if "sharding" in k else v for k, v in params.items()})
            results = list(found) if eqn.primitive.multiple_results else [found]
        values.update(zip(eqn.outvars, results))
    return read(jaxpr.outvars)


def emitted_work(call: Callable[[], Any]) -> list[float]:
    """By device, the work of the products that a call of one launch runs."""
    with mock.patch.object(Executable, "compile", autospec=True, side_effect=InterruptedError) as compile_:
        try:
            call()
        except InterruptedError:
            pass
    executable, (lengths, *arguments) = compile_.call_args.args
    closed = executable._program(lengths)[0].trace(*arguments).jaxpr
    known = [np.asarray(x) if x.dtype == np.int32 else None for x in jax.tree.leaves(arguments)]
    _follow(closed, known, work := [0.0])
    return work[1:]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.useful", description=__doc__)
    parser.add_argument("--batches", type=int, default=3, metavar="N", help="for each workload (default: 3)")
    batches = parser.parse_args().batches
    jax.config.update("jax_num_cpu_devices", 2)
    for name in ("sentences", "graphs"):
        workload = WORKLOADS[name]
        sizes = workload.draw_sizes(0, batches, workload.batch_size, None)
        model = workload.model(0, np.concatenate(sizes))
        mapped, known = rs.map(model), {}
        for number, own in enumerate(sizes):
            items = workload.items(0, number, own)
            for size, item in zip(map(tuple, own), items):
                known[size] = known.get(size) or product_work(lambda item, model=model: model(item), item)
            true = sum(known[size] for size in map(tuple, own))
            run = sum(emitted_work(lambda items=items, mapped=mapped: mapped(items)))
            efficiency = mapped.plan(items).efficiency
            print(f"{name}, batch {number}: {true / run:.3f} useful; the plan's efficiency is {efficiency:.3f}")


if __name__ == "__main__":
    main()
