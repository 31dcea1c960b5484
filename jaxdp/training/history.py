"""What a run has seen so far, and its state as named arrays for a checkpoint."""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np

from jaxdp.devices.hosts import on_every_host
from jaxdp.errors import InputError
from jaxdp.training.outcome import Point
from jaxdp.training.step import State, StepInfo


@dataclasses.dataclass
class History:
    curve: list[Point] = dataclasses.field(default_factory=list)
    _totals: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, len(StepInfo._fields))))
    _recent: list[StepInfo] = dataclasses.field(default_factory=list)  # left on the device, so that no step waits

    @property
    def steps(self) -> int:
        return len(self._totals) + len(self._recent)

    def add(self, info: StepInfo) -> None:
        self._recent.append(info)

    def totals(self) -> np.ndarray:
        """A row of `StepInfo` for each step."""
        self._totals, self._recent = np.vstack([self._totals, *jax.device_get(self._recent)]), []
        return self._totals

    def statistics(self) -> dict[str, Any]:
        loss, examples, nonfinite = self.totals().T
        counts = examples - nonfinite
        return {
            "train_loss": [total / count if count else None for total, count in zip(loss, counts, strict=True)],
            "batch_sizes": examples.astype(int).tolist(),
            "nonfinite_gradients": int(nonfinite.sum()),
        }


def named_arrays(state: State) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(on_every_host(state))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf) for path, leaf in leaves}


def digest_of(tree: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.asarray(on_every_host(leaf)).tobytes())
    return digest.hexdigest()


def refilled(state: State, arrays: dict[str, np.ndarray]) -> State:
    """A state like `state`, on the same devices, with the values that `named_arrays` gave."""

    def refill(path: Any, like: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if name not in arrays or (arrays[name].shape, arrays[name].dtype) != (like.shape, like.dtype):
            raise InputError(f"The checkpoint does not fit this model or optimizer, at {name}. Restore the old one.")
        if like.is_fully_addressable:
            return jax.device_put(arrays[name], like.sharding if like.committed else None, may_alias=False)
        return jax.make_array_from_callback(like.shape, like.sharding, arrays[name].__getitem__)

    return jax.tree.map_with_path(refill, state)
