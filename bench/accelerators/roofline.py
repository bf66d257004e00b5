"""The time that a compiled program would take on an H100: for each kernel a launch, and its arithmetic or its traffic.

It is an estimate. It knows nothing of caches, or of how well a kernel suits its shapes.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from bench.accelerators import h100, hlo
from bench.accelerators.hlo import Instruction

_NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all"}
_NO_KERNEL |= {"partition-id", "replica-id", "add-dependency"}
_READ_ALL = {"tuple", "dot", "convolution", "sort", "reduce-window"}  # Even where they make as much as they take.
_MOVES = {*_NO_KERNEL, "broadcast", "reshape", "transpose", "copy", "iota", "slice", "dynamic-slice", "concatenate"}
_MOVES |= {"gather", "pad", "reverse", "dynamic-update-slice"}
_PICKS = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # With the operand that holds the update.
_FORWARD_PRODUCTS = 2  # Of attention, for each pair of a query and a key.
_BACKWARD_PRODUCTS = 5


class Kernel(NamedTuple):
    name: str
    runs: int
    arithmetic_s: float
    nbytes: float
    operations: float

    @property
    def seconds(self) -> float:
        return self.runs * (h100.LAUNCH_SECONDS + max(self.arithmetic_s, self.nbytes / h100.BYTES_A_SECOND))


class Counts(NamedTuple):
    kernels: float
    teraflops: float
    gigabytes: float
    waits: float  # For the host: once for each branch, and before each trip of a loop whose trips are data.
    milliseconds: float
    temporary_gigabytes: float


class Program:
    def __init__(self, compiled: jax.stages.Compiled) -> None:
        self.computations = hlo.parse(compiled.as_text() or "")
        self.temporary_bytes = getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)

    def counts(self, lengths: np.ndarray, trips: Sequence[int] = ()) -> Counts:
        """For items of these `lengths`, which fused attention reads. `trips` has those of loops that depend on data."""
        walk = _Walk(self.computations, lengths, iter(trips))
        kernels = [walk.kernel(one, runs) for one, runs in walk.launches("entry", 1)]
        return Counts(
            kernels=sum(kernel.runs for kernel in kernels),
            teraflops=sum(kernel.runs * kernel.operations for kernel in kernels) / 1e12,
            gigabytes=sum(kernel.runs * kernel.nbytes for kernel in kernels) / 1e9,
            waits=walk.waits,
            milliseconds=1e3 * sum(kernel.seconds for kernel in kernels),
            temporary_gigabytes=self.temporary_bytes / 1e9,
        )

    def bytes_sent(self, devices: int, trips: Sequence[int] = ()) -> dict[str, float]:
        """By one device, for each kind of collective. Each is taken to go round a ring of all the devices."""
        others = (devices - 1) / devices
        copies = {"all-gather": devices - 1, "reduce-scatter": others, "all-reduce": 2 * others}
        copies |= {"all-to-all": others, "collective-permute": 1}
        sent: dict[str, float] = collections.defaultdict(float)
        for launch, runs in _Walk(self.computations, np.zeros(0), iter(trips)).launches("entry", 1):
            for one in self.computations.get(launch.attribute(r"calls=%([\w.-]+)"), [launch]):
                kind = one.opcode.removesuffix("-start")
                if kind in copies:
                    sent[kind] += runs * copies[kind] * sum(operand.results[0].nbytes for operand in one.operands)
        return dict(sent)


@dataclasses.dataclass
class _Walk:
    computations: dict[str, list[Instruction]]
    lengths: np.ndarray
    trips: Iterator[int]
    waits: int = 0

    def launches(self, computation: str, runs: int) -> Iterator[tuple[Instruction, int]]:
        """Each instruction that is a kernel, and how often it runs."""
        for one in self.computations[computation]:
            if one.opcode == "while":
                yield from self.launches(one.attribute(r"body=%([\w.-]+)"), runs * self._trips(one, runs))
            elif one.opcode == "conditional":  # The last branch is the one that does something.
                self.waits += runs
                yield from self.launches(one.attribute(r"branch_computations=.*?%([\w.-]+)\}"), runs)
            elif one.opcode in ("call", "async-start"):
                yield from self.launches(one.attribute(r"(?:to_apply|calls)=%([\w.-]+)"), runs)
            elif (
                one.opcode not in _NO_KERNEL
                and not one.opcode.endswith("-done")
                and "AllocateBuffer" not in one.attributes
            ):
                yield one, runs

    def _trips(self, loop: Instruction, runs: int) -> int:
        if known := loop.numbers(r'"known_trip_count":\{"n":"(\d+)'):
            return known[0]
        trips = next(self.trips, None)
        if trips is None:
            raise ValueError(f"The trips of {loop.name} depend on the data, and were not given.")
        self.waits += runs * (trips + 1)
        return trips

    def kernel(self, one: Instruction, runs: int) -> Kernel:
        if one.opcode == "custom-call":
            operands = [operand.results[0] for operand in one.operands]
            results = [result for result in one.results if result.itemsize > 1 or len(result.dims) > 1]  # No scratch.
            operations = self._of_library(one)
            rate = h100.TENSOR_RATES[int(operands[0].itemsize)] if operations else 1
            return Kernel(one.name, runs, operations / rate, sum(x.nbytes for x in (*operands, *results)), operations)
        if one.opcode == "fusion":
            body = self.computations[one.attribute(r"calls=%([\w.-]+)")]
        else:
            operands = [operand._replace(opcode="parameter", operands=[]) for operand in one.operands]
            body = [*operands, one._replace(operands=operands)]
        work = list(map(_arithmetic, body))
        seconds = sum(operations / rate for operations, rate in work)
        return Kernel(one.name, runs, seconds, _traffic(body), sum(operations for operations, _ in work))

    def _of_library(self, call: Instruction) -> float:
        target = call.attribute(r'custom_call_target="(.*?)"')
        if "cublas" in target:
            return _product(call, r'"lhs_contracting_dimensions":\[(.*?)\]')
        if target.startswith("__cudnn$conv"):
            return _convolution(call, target)
        if target.startswith("__cudnn$fmha"):
            lengths = self.lengths.astype(np.float64)
            pairs = lengths * (lengths + 1) / 2 if "CAUSAL" in call.attributes else lengths**2
            products = _BACKWARD_PRODUCTS if "Backward" in target else _FORWARD_PRODUCTS
            return 2 * products * float(pairs.sum()) * math.prod(call.operands[0].results[0].dims[2:])
        return 0


def _product(one: Instruction, contracted: str) -> float:
    left = one.operands[0].results[0]
    return 2.0 * one.results[0].size * math.prod(left.dims[axis] for axis in one.numbers(contracted))


def _convolution(one: Instruction, target: str) -> float:
    """Each direction multiplies every weight by every place of the forward result."""
    first, second = (operand.results[0] for operand in one.operands[:2])
    weights = one.results[0] if "BackwardFilter" in target else second
    forward = {"__cudnn$convBackwardFilter": second, "__cudnn$convBackwardInput": first}.get(target, one.results[0])
    features = forward.dims[one.attribute(r"dim_labels=\w+->(\w+)").index("f")]
    return 2.0 * weights.size * forward.size / features


def _arithmetic(one: Instruction) -> tuple[float, float]:
    """Its operations, and how many of those run in a second."""
    if one.opcode in _MOVES or not one.results:
        return 0, 1
    if one.opcode in ("dot", "convolution"):
        operations = _product(one, r"lhs_contracting_dims=\{(.*?)\}") if one.opcode == "dot" else _convolution(one, "")
        return operations, h100.TENSOR_RATES[int(one.operands[0].results[0].itemsize)]
    if one.opcode == "scatter":
        return one.operands[-1].results[0].size, h100.PLAIN_RATE
    largest = max(array.size for instruction in (one, *one.operands) for array in instruction.results)
    if one.opcode == "reduce-window":
        return one.results[0].size * math.prod(one.numbers(r"window=\{size=([\dx]+)")), h100.PLAIN_RATE
    return largest * (math.log2(largest + 1) ** 2 / 2 if one.opcode == "sort" else 1), h100.PLAIN_RATE


def _traffic(body: Sequence[Instruction]) -> float:
    """Of one kernel. What it only picks from is read in part, and what it updates stays where it is."""
    readers: dict[str, list[Instruction]] = {one.name: [] for one in body}
    for one in body:
        for operand in one.operands:
            readers[operand.name].append(one)

    @functools.cache
    def elements_read(name: str, size: int) -> float:
        """Of a value that has that many. Without readers, it is a result."""
        total = 0.0 if readers[name] else size
        for reader in readers[name]:
            is_first = reader.operands[0].name == name
            made = reader.results[0].size
            if is_first and reader.opcode in _UPDATES:
                total += reader.operands[-1].results[0].size if reader.opcode == "scatter" else 0
            elif (is_first and reader.opcode in _PICKS) or (made == size and reader.opcode not in _READ_ALL):
                total += elements_read(reader.name, made)
            else:
                total += size
        return min(total, size)

    def written(one: Instruction) -> float:
        if one.opcode in ("tuple", "bitcast"):
            return sum(map(written, one.operands))
        if one.opcode in _UPDATES:
            return one.operands[_UPDATES[one.opcode]].results[0].nbytes
        return sum(result.nbytes for result in one.results)

    parameters = [one for one in body if one.opcode == "parameter" and one.results]
    return sum(elements_read(one.name, one.results[0].size) * one.results[0].itemsize for one in parameters) + written(
        body[-1]
    )
