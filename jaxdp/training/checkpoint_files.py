"""The orbax side of checkpoints. It is apart, since orbax is slow to import.

Orbax's manager names, commits and rotates them. We write each one's arrays ourselves, as one plain
file, because orbax writes in threads, which print tracebacks when the disk is full.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax import checkpoint as orbax

_FILE = "arrays.npz"
_KEPT = 2


class _Handler(orbax.CheckpointHandler):
    def save(self, directory: Any, args: "_Written") -> None:
        args.file.rename(Path(directory, _FILE))

    def restore(self, directory: Any, args: Any = None) -> dict[str, np.ndarray]:
        with np.load(Path(directory, _FILE)) as arrays:
            return dict(arrays)


@orbax.args.register_with_handler(_Handler, for_save=True, for_restore=True)
@dataclasses.dataclass
class _Written(orbax.args.CheckpointArgs):
    file: Path


def save_arrays(folder: Path, step: int, arrays: dict[str, np.ndarray]) -> None:
    """Also removes the oldest checkpoint, and any that a kill left half written."""
    options = orbax.CheckpointManagerOptions(
        max_to_keep=_KEPT,
        create=False,
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
        multiprocessing_options=_alone(),
    )
    folder.mkdir(0o700, exist_ok=True)
    try:
        np.savez(folder / _FILE, allow_pickle=False, **arrays)
        with orbax.CheckpointManager(folder.resolve(), options=options) as manager:
            manager.save(step, args=_Written(folder / _FILE))
    finally:
        (folder / _FILE).unlink(missing_ok=True)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    # The manager keeps the arrays one folder down. Older checkpoints were written without it.
    if (path / "default").is_dir():
        path = path / "default"
    if (path / _FILE).exists():
        return _Handler().restore(path)
    # Formats 1 and 2 are in orbax's own layout.
    handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=_alone())
    return orbax.Checkpointer(handler, multiprocessing_options=_alone()).restore(path.resolve())


def _alone() -> Any:
    """Each process reads or writes by itself, and waits for no other."""
    return orbax.options.MultiprocessingOptions(jax.process_index(), {jax.process_index()})
