"""What an attacker reads in a run's folder, and the attack that best tells two sets of such folders
apart.
"""

import collections
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from safetensors import safe_open

from jaxdp.studies.hostile_rows import MARK

View: TypeAlias = dict[str, float]  # each clue by its name. One that a folder lacks is 0.

OWN_TEXT = "the row's own text"
_MOST_WEIGHTS = 4096


class Attack(NamedTuple):
    clue: str
    sign: int  # 1 if the clue is larger with the row

    def scores(self, views: Sequence[View]) -> np.ndarray:
        return self.sign * np.array([view.get(self.clue, 0.0) for view in views])


def read_view(folder: Path) -> View:
    """Of every file outside `private/`: its size, and its fields, its words or its weights."""
    view: View = collections.defaultdict(float)
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name.startswith("private/") or not path.is_file():
            continue
        content = path.read_bytes()
        view[OWN_TEXT] += (name.encode(errors="replace") + content).lower().count(MARK.encode())
        for clue, value in [("its size", len(content)), *_clues(path)]:
            view[f"{name}: {clue}"] += float(np.clip(np.nan_to_num(value, nan=1e30), -1e30, 1e30))
    return dict(view)


def _clues(path: Path) -> Iterator[tuple[str, float]]:
    if path.suffix == ".json":
        yield from _fields("", json.loads(path.read_bytes()))
    elif path.suffix in (".md", ".txt", ".html", ".csv"):
        yield from (
            (f"the word {word}", 1) for word in re.findall(r"[\w.]+", path.read_text("utf-8"))
        )
    elif path.suffix == ".safetensors":
        with safe_open(path, "flax") as file:
            yield from _arrays({name: np.asarray(file.get_tensor(name)) for name in file.keys()})  # noqa: SIM118
    elif path.suffix == ".npz":
        with np.load(path) as archive:
            yield from _arrays(dict(archive))


def _fields(name: str, content: Any) -> Iterator[tuple[str, float]]:
    if isinstance(content, dict):
        for key, value in content.items():
            yield from _fields(f"{name}.{key}".lstrip("."), value)
    elif isinstance(content, list):
        yield f"the length of {name}", len(content)
        for place, value in enumerate(content):
            # A word's place in a list can be noisy where its presence is not.
            yield from _fields(name if isinstance(value, str) else f"{name}.{place}", value)
    elif isinstance(content, int | float):
        yield name, float(content)
    else:
        yield f"{name} = {content}", 1


def _arrays(arrays: dict[str, np.ndarray]) -> Iterator[tuple[str, float]]:
    for name, array in arrays.items():
        yield f"the shape of {name} = {array.shape}", 1
        if array.size and array.dtype.kind not in "US":
            values = array.astype(np.float64).ravel()
            yield f"the largest value of {name}", np.abs(values).max()
            for place in range(0, len(values), -(-len(values) * len(arrays) // _MOST_WEIGHTS)):
                yield f"{name}[{place}]", values[place]


def choose_attack(inside: Sequence[View], outside: Sequence[View]) -> Attack:
    """The clue that differs most for its spread, unless the row's own text ever shows."""
    if sum(view.get(OWN_TEXT, 0) for view in inside) > sum(
        view.get(OWN_TEXT, 0) for view in outside
    ):
        return Attack(OWN_TEXT, 1)
    clues = list(dict.fromkeys(clue for view in (*inside, *outside) for clue in view))
    first, second = (
        np.array([[view.get(clue, 0.0) for clue in clues] for view in side])
        for side in (inside, outside)
    )
    gaps = first.mean(axis=0) - second.mean(axis=0)
    # A clue with no noise has no spread. Of several such, the one with the shortest name is the
    # plainest.
    spreads = np.sqrt(first.var(axis=0) + second.var(axis=0)) + 1e-6 * np.abs(gaps) + 1e-300
    best = np.lexsort(([len(clue) for clue in clues], -np.round(np.abs(gaps) / spreads, 3)))[0]
    return Attack(clues[best], 1 if gaps[best] >= 0 else -1)
