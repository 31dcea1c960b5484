"""Reads a compiled XLA program's text into instructions."""

import dataclasses
import json
import math
import re
from typing import Any, NamedTuple

_OPENING = re.compile(r"^(?P<entry>ENTRY )?%(?P<name>\S+) \(")
_ASSIGNMENT = re.compile(
    r"^\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z][a-z0-9-]*)\((?P<tail>.*)$"
)
_ARRAY = re.compile(r"(pred|[a-z]+(\d+)\w*)\[([0-9,]*)\]")


class Array(NamedTuple):
    dtype: str
    bits: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.bits // 8


@dataclasses.dataclass(eq=False)
class Instruction:
    opcode: str
    results: list[Array]
    operands: list["Instruction"]
    attributes: str
    # A fusion's, a loop's condition and then its body, or the branches.
    bodies: list[list["Instruction"]]
    users: list["Instruction"] = dataclasses.field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(array.size for array in self.results)

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    def text(self, key: str) -> str:
        """An attribute's value, without its quotes or braces. It is empty if there is none."""
        found = re.search(rf'\b{key}=(?:"([^"]*)"|\{{([^}}]*)\}}|([\w.-]+))', self.attributes)
        return "".join(found.groups("")) if found else ""

    def config(self) -> dict[str, Any]:
        _, _, text = self.attributes.partition("backend_config=")
        return json.JSONDecoder().raw_decode(text)[0] if text.startswith('{"') else {}


def parse(text: str) -> list[Instruction]:
    """The entry computation, in order. XLA prints each computation before those that call it."""
    computations: dict[str, list[Instruction]] = {}
    named: dict[str, Instruction] = {}
    entry: list[Instruction] = []
    for line in text.splitlines():
        if opening := _OPENING.match(line):
            current = computations[opening["name"]] = entry if opening["entry"] else []
        elif assignment := _ASSIGNMENT.match(line):
            inside, _, attributes = assignment["tail"].partition(")")
            operands = [named[name] for name in re.findall(r"%([\w.-]+)", inside)]
            bodies = [
                computations[name]
                for name in re.findall(r"%([\w.-]+)", attributes)
                if name in computations
            ]
            made = Instruction(
                assignment["opcode"], _arrays(assignment["type"]), operands, attributes, bodies
            )
            for operand in operands:
                operand.users.append(made)
            named[assignment["name"]] = made
            current.append(made)
    return entry


def _arrays(written: str) -> list[Array]:
    return [
        Array(dtype, int(bits or 8), tuple(map(int, filter(None, lengths.split(",")))))
        for dtype, bits, lengths in _ARRAY.findall(written)
    ]
