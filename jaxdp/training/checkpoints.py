"""Checkpoints on disk, with orbax. Each holds a whole run, and its secret key."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdp.errors import InputError

FORMAT_VERSION = 2
_KEPT = 2


class Checkpoint(NamedTuple):
    record: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @property
    def began_in(self) -> int:
        """The format of the run's first checkpoint. A run of format 1 read its data exactly, and must go on so."""
        return self.record["job"]["began_in"]


class Checkpoints:
    """A checkpoint appears whole, by a rename, and an old one is removed only after that.

    `job` is stored in each. Every process of a job reads, and only one `writes`.
    """

    def __init__(self, folder: Path, every: int | None, job: dict[str, Any], writes: bool = True) -> None:
        self.folder, self.every, self._job, self._writes = folder, every, job, writes

    def is_due(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def save(self, step: int, record: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        if not self._writes:
            return
        layouts = {name: (array.shape, array.dtype.name) for name, array in arrays.items()}
        whole = {"format_version": FORMAT_VERSION, "job": self._job, "step": step, "layouts": layouts} | record
        content = json.dumps(whole, default=np.ndarray.tolist).encode()
        tree = {str(place): array for place, array in enumerate(arrays.values()) if array.size}
        tree |= {"record": np.frombuffer(content, np.uint8), "digest": _digest(content, arrays)}
        try:
            self.folder.mkdir(0o700, exist_ok=True)
            _checkpointer().save((self.folder / str(step)).resolve(), tree)
        except Exception as error:  # tensorstore's are of many kinds
            steps = _steps(self.folder)
            last = (
                f"The one at step {steps[-1]:,} is whole, so free some space and --resume"
                if steps
                else "Free some space"
            )
            raise InputError(f"No checkpoint could be written to {self.folder} ({_cause(error)}). {last}.") from error
        finally:
            self._tidy()

    def _tidy(self) -> None:
        for step in _steps(self.folder)[:-_KEPT]:
            (self.folder / str(step)).rename(self.folder / f"{step}.old")  # so that half of one is never taken up
        for path in self.folder.glob("*.*"):
            shutil.rmtree(path, ignore_errors=True)


def read_latest(folder: Path) -> Checkpoint | None:
    if not (steps := _steps(folder)):
        return None
    path = folder / str(steps[-1])
    try:
        tree = _checkpointer().restore(path.resolve())
        record = json.loads(content := tree["record"].tobytes())
        if (version := record["format_version"]) not in (1, FORMAT_VERSION):
            raise InputError(
                f"{path} has format version {version!r}, and this jaxdp reads up to {FORMAT_VERSION}. Upgrade it."
            )
        layouts = enumerate(record["layouts"].items())
        arrays = {name: np.asarray(tree.get(str(n), []), dtype).reshape(shape) for n, (name, (shape, dtype)) in layouts}
        if not np.array_equal(tree["digest"], _digest(content, arrays)):
            raise ValueError("its checksum differs")
    except (InputError, PermissionError):
        raise
    except Exception as error:
        before = f"to go on from step {steps[-2]:,}" if len(steps) > 1 else "to start again"
        raise InputError(f"The checkpoint {path} is damaged ({_cause(error)}). Remove that folder {before}.") from error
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


def _checkpointer() -> Any:
    import jax
    from orbax import checkpoint  # slow to import

    alone = checkpoint.options.MultiprocessingOptions(jax.process_index(), {jax.process_index()})
    handler = checkpoint.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return checkpoint.Checkpointer(handler, multiprocessing_options=alone)
