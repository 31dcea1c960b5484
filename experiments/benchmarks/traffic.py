"""What a compiled step sends between devices."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?^\}", re.DOTALL | re.MULTILINE)
_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-done)?\("
)
_ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")


class Exchange(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    num_bytes: int  # over all turns of the loops around it. A loop of unknown length counts once.


def exchanges(compiled: jax.stages.Compiled) -> list[Exchange]:
    """Each array that a collective gives to a device."""
    matches = list(_COMPUTATION.finditer(compiled.as_text() or ""))
    bodies = {match[2]: match[0].splitlines()[1:] for match in matches}

    def within(name: str, turns: int) -> Iterator[Exchange]:
        for line in bodies[name]:
            for results, kind in _COLLECTIVE.findall(line):
                for bits, sizes in _ARRAY.findall(results):
                    shape = tuple(int(size) for size in sizes.split(",") if size)
                    yield Exchange(kind, shape, turns * math.prod(shape) * int(bits or 8) // 8)
            length = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for callee in bodies.keys() & re.findall(r"%([\w.-]+)", line):
                yield from within(callee, turns * int(length[1] if length else 1))

    return [found for match in matches if match[1] for found in within(match[2], 1)]
