"""The flags that say where a command runs."""

import contextlib
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from jaxdp.cli.definer import Definer
from jaxdp.errors import InputError, require_count

if TYPE_CHECKING:
    from jaxdp.data.dataset import Dataset

_SILENCE_SECONDS = 30  # after which a process counts as lost
PLACE = ("coordinator", "num_processes", "process_id")
_OWN = (
    "process_id",
    "coordinator",
    "out",
    "data",
    "test_data",
    "features",
    "compilation_cache",
    "json",
    "profile",
)


def define_host_flags(define: Definer) -> None:
    define.switch(
        "distributed", False, "Be one process of a job on Slurm, Open MPI, Kubernetes or Cloud TPU."
    )
    define.text(
        "coordinator", None, "Elsewhere, the HOST:PORT where process 0 listens for the others."
    )
    define.count("num_processes", None, "With --coordinator, how many processes the job has.")
    define.count(
        "process_id",
        None,
        "With --coordinator, this one's number, from 0. Process 0 writes the results.",
    )


def is_joined() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


@contextlib.contextmanager
def placed(values: flags.FlagValues) -> Iterator[None]:
    shape, cache = (getattr(values, name, None) for name in ("mesh", "compilation_cache"))
    several = any(getattr(values, name, None) is not None for name in PLACE) or getattr(
        values, "distributed", False
    )
    if shape is None and cache is None and not several:
        yield
        return
    import jax

    from jaxdp.devices.mesh import make_mesh

    if several:
        _join(values)
    if cache is not None:
        Path(cache).expanduser().mkdir(0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", os.path.expanduser(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    shape = "data" if shape is None and several else shape
    try:
        with contextlib.nullcontext() if shape is None else jax.set_mesh(make_mesh(shape)):
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not several or not any(
            word in str(error).lower() for word in ("gloo", "nccl", "coordination")
        ):
            raise
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"Another process was lost ({cause}). See its log, and start the job again."
        ) from error


def _join(values: flags.FlagValues) -> None:
    import jax

    address, count, number = place = [getattr(values, name) for name in PLACE]
    options: dict[str, Any] = {}
    if place != [None] * 3:
        if None in place:
            raise InputError(
                "--coordinator, --num_processes and --process_id go together. Give all three."
            )
        require_count(1, num_processes=count)
        if not 0 <= number < count:
            raise InputError(f"--process_id={number} is out of range. Use 0 to {count - 1}.")
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(
                f"--coordinator={address} is no address. Use HOST:PORT, such as 127.0.0.1:29500."
            )
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    try:
        jax.distributed.initialize(
            address, count, number, heartbeat_timeout_seconds=_SILENCE_SECONDS, **options
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"No job could be joined ({error}). "
            "Check or give --coordinator, --num_processes and --process_id."
        ) from error


def tell_devices() -> None:
    """A plain install runs on the CPU even beside a GPU, which would otherwise show only as
    slowness.
    """
    from jaxdp.devices.mesh import name_devices

    names = name_devices()
    hint = (
        " For a GPU or TPU, install jaxdp with its [cuda12], [cuda13] or [tpu] extra."
        if names == "cpu"
        else ""
    )
    print(f"Running on {names}.{hint}", file=sys.stderr)


def is_writer() -> bool:
    return not is_joined() or sys.modules["jax"].process_index() == 0


def require_same_job(values: flags.FlagValues, dataset: "Dataset") -> None:
    """A host with its rows in another order could put one example in a batch twice.

    Only a few rows are compared.
    """
    if not is_joined():
        return
    import numpy as np

    from jaxdp.devices.hosts import require_same

    shared = {
        name: value for name, value in sorted(values.flag_values_dict().items()) if name not in _OWN
    }
    require_same(
        str(shared),
        "The processes were given different flags. Give all the same, but for --process_id.",
    )
    rows = np.linspace(0, len(dataset.train.labels) - 1, 16).astype(int)
    seen = [(column.shape, zlib.crc32(column[rows].tobytes())) for column in dataset.train]
    require_same(
        str(seen), "The processes read different data. Give each all of it, in the same order."
    )
