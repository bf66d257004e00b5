"""Read the text of a compiled program."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)((?:, .*)?)$")
_ARRAY = re.compile(r"\b(pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")


class Array(NamedTuple):
    dims: tuple[int, ...]
    itemsize: float

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> float:
        return self.size * self.itemsize


class Instruction(NamedTuple):
    name: str
    results: list[Array]
    opcode: str
    operands: list["Instruction"]
    attributes: str

    def attribute(self, pattern: str) -> str:
        """The pattern's first group, or nothing."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def numbers(self, pattern: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", self.attribute(pattern))]


def parse(text: str) -> dict[str, list[Instruction]]:
    """By name, each computation's instructions, of which the last gives its result. The first to run is "entry"."""
    computations = {}
    current: dict[str, Instruction] = {}
    title = ""
    for line in text.splitlines():
        if head := _COMPUTATION.match(line):
            title = "entry" if head[1] else head[2]
            current = {}
        elif found := _INSTRUCTION.match(line):
            name, types, opcode, arguments, attributes = found.groups()
            operands = [current[operand] for operand in re.findall(r"%([\w.-]+)", arguments)]
            attributes = f", number={arguments}{attributes}" if opcode == "parameter" else attributes
            current[name] = Instruction(name, _arrays(types), opcode, operands, attributes)
        elif line == "}":
            computations[title] = list(current.values())
    return computations


def _arrays(types: str) -> list[Array]:
    found = _ARRAY.findall(types)
    return [Array(tuple(map(int, re.findall(r"\d+", dims))), int(bits or 8) / 8) for _, bits, dims in found]
