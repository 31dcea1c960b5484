"""Checkpoints on disk, with orbax. Each holds a whole run, and its secret key."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdp.errors import InputError

FORMAT_VERSION = 3


class Checkpoint(NamedTuple):
    record: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @property
    def began_in(self) -> int:
        """The format of the run's first checkpoint.

        A run of format 1 read its data exactly, and must go on so.
        """
        return self.record["job"]["began_in"]


class Checkpoints:
    """A checkpoint appears whole, by a rename, and an old one is removed only after that.

    Args:
        folder: has a folder for each checkpoint, named by its step.
        every: the steps between checkpoints.
        job: is stored in each.
        writes: whether this process is the one that writes. All of a job's processes read.
        saves_last: whether the last step is saved too.
    """

    def __init__(
        self,
        folder: Path,
        every: int | None,
        job: dict[str, Any],
        writes: bool = True,
        saves_last: bool = False,
    ) -> None:
        self.folder = folder
        self.every = every
        self.saves_last = saves_last
        self._job = job
        self._writes = writes

    def for_run(self, name: str) -> "Checkpoints":
        """For one of a study's many runs, which must not be trained again once it has ended."""
        return Checkpoints(self.folder / name, self.every, self._job, self._writes, saves_last=True)

    def is_due(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def save(self, step: int, record: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Does nothing if the step has been saved already."""
        from jaxdp.training.checkpoint_files import save_arrays

        if not self._writes or step in _steps(self.folder):
            return
        layouts = {name: (array.shape, array.dtype.name) for name, array in arrays.items()}
        whole = {
            "format_version": FORMAT_VERSION,
            "job": self._job,
            "step": step,
            "layouts": layouts,
        } | record
        content = json.dumps(whole, default=np.ndarray.tolist).encode()
        tree = {str(place): array for place, array in enumerate(arrays.values()) if array.size}
        tree |= {"record": np.frombuffer(content, np.uint8), "digest": _digest(content, arrays)}
        try:
            save_arrays(self.folder, step, tree)
        except OSError as error:
            steps = _steps(self.folder)
            last = (
                f"The one at step {steps[-1]:,} is whole, so free some space and --resume"
                if steps
                else "Free some space"
            )
            raise InputError(
                f"No checkpoint could be written to {self.folder} ({_cause(error)}). {last}."
            ) from error


def read_latest(folder: Path) -> Checkpoint | None:
    from jaxdp.training.checkpoint_files import read_arrays

    if not (steps := _steps(folder)):
        return None
    path = folder / str(steps[-1])
    try:
        tree = read_arrays(path)
        record = json.loads(content := tree["record"].tobytes())
        if (version := record["format_version"]) not in (1, 2, FORMAT_VERSION):
            raise InputError(
                f"{path} has format version {version!r}, and this jaxdp reads up to "
                f"{FORMAT_VERSION}. Upgrade it."
            )
        # Types that NumPy lacks, such as bfloat16, come back as raw bytes.
        arrays = {
            name: np.asarray(tree.get(str(place), np.empty(0, dtype))).view(dtype).reshape(shape)
            for place, (name, (shape, dtype)) in enumerate(record["layouts"].items())
        }
        if not np.array_equal(tree["digest"], _digest(content, arrays)):
            raise ValueError("its checksum differs")
    except (InputError, PermissionError):
        raise
    except Exception as error:
        before = f"to go on from step {steps[-2]:,}" if len(steps) > 1 else "to start again"
        raise InputError(
            f"The checkpoint {path} is damaged ({_cause(error)}). Remove that folder {before}."
        ) from error
    return Checkpoint(_upgraded(record) if version == 1 else record, arrays)


def _upgraded(record: dict[str, Any]) -> dict[str, Any]:
    return record | {"job": record["job"] | {"began_in": 1}, "noisy_curve": []}


def _steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def _digest(content: bytes, arrays: dict[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256(content)
    for array in arrays.values():
        digest.update(array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _cause(error: Exception) -> str:
    return (str(error).partition("\n")[0].partition(" [")[0] or type(error).__name__)[:300]
