"""Runs a command on a data set and on its neighbours, with every noisy release held fixed.

The public files must then be the same, byte for byte. What went into the releases must differ by no
more than the ledger paid for.
"""

import contextlib
import json
import shutil
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.cli.main import main
from jaxdp.federated import encoding
from jaxdp.transforms import host_noise, noise, release
from tests.neighbours.readers import EPSILON
from tests.neighbours.replay import LeakError, recording, replaying, require

_SLACK = 1.001  # for sums in float32


class Release(NamedTuple):
    values: np.ndarray
    stddev: float


class Ran(NamedTuple):
    files: dict[str, bytes]
    on_host: list[Release]  # with their noise, which the seed fixes
    on_device: list[Release]


def public_files(folder):
    """Those that another account can read."""
    if not folder.stat().st_mode & 0o077:
        return {}
    if folder.is_file():
        return {folder.name: folder.read_bytes()}
    return {
        f"{folder.name}/{name}": x
        for path in folder.iterdir()
        for name, x in public_files(path).items()
    }


def _pattern(size):
    return np.sin(np.arange(size, dtype=np.float32))


@contextlib.contextmanager
def _fixed_releases(earlier):
    """The host's releases get the `earlier` ones' answers, if there are any.

    The others get a fixed pattern.
    """
    on_host, on_device, on_grid = [], [], host_noise.on_grid

    def release_on_host(noisy, stddev):
        on_host.append(Release(np.array(noisy, float), stddev))
        require(earlier is None or len(on_host) <= len(earlier), "one more release")
        return on_grid(*(earlier or on_host)[len(on_host) - 1])

    def release_on_device(tree, normals, stddev, state):
        flat = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])
        jax.debug.callback(
            lambda x, y: on_device.append(Release(np.array(x, float), float(y))), flat, stddev
        )
        return jax.tree.map(lambda leaf: stddev * _pattern(leaf.size).reshape(leaf.shape), tree)

    with (
        mock.patch.object(host_noise, "on_grid", release_on_host),
        mock.patch.object(noise, "add_noise", release_on_device),
        mock.patch.object(release, "add_noise", release_on_device),
        mock.patch.object(encoding.Noised, "decode", lambda _, total: _pattern(len(total))),
    ):
        yield on_host, on_device
        jax.effects_barrier()


def _run(command, case, folder, files, earlier=None):
    out = folder / "run"
    shutil.rmtree(out, ignore_errors=True)
    flags = [
        *case.write(folder / "rows", *files),
        *case.flags.split(),
        f"--epsilon={EPSILON}",
        "--seed=0",
    ]
    with _fixed_releases(earlier) as releases:
        status = main([*command.split(), *flags, f"--out={out}"])
    assert status == 0
    return Ran(public_files(out), *releases)


def check(command, case, folder, rows, checks_sums=True):
    """Adds each of the hostile `rows` last: to train on, and then to evaluate on.

    `checks_sums` needs steps that take the same rows in both runs, and one release a step.
    """
    random = np.random.default_rng(0)
    with recording() as tape:
        first = _run(command, case, folder, (case.rows, case.test_rows))
    assert {"run/result.json", "run/ledger.json", "run/privacy.md"} < set(first.files)
    for row in rows:
        for is_held_out in False, True:
            files, unit = [case.rows, case.test_rows], case.unit(random, row)
            is_test = is_held_out and case.test_rows is not None
            files[is_test] = files[is_test] + (
                unit if case.has_test_users or not is_test else unit[:1]
            )
            try:
                with replaying(
                    tape, case.place(row, is_first=False), held_out_by=0 if is_held_out else None
                ):
                    second = _run(command, case, folder, files, first.on_host)
                _compare(first, second, checks_sums)
            except LeakError as error:
                raise LeakError(
                    f"{error}, with {row!r:.300} {'held out' if is_held_out else 'trained on'}"
                ) from error


def _compare(first, second, checks_sums):
    changed = [
        name
        for name in {*first.files, *second.files}
        if first.files.get(name) != second.files.get(name)
    ]
    require(not changed, f"the files {sorted(changed)} differ")
    charged = json.loads(first.files["run/result.json"])["privacy"]
    # A unit is trained on or held out, so it is in the statistics or in the metrics.
    least = min(filter(None, (charged["evaluation_noise"], charged["statistics_noise"])))
    on_host = np.linalg.norm(_moves(first.on_host, second.on_host))
    require(
        on_host * least <= _SLACK,
        f"statistics and metrics move by {on_host * least:.3g} times what was charged",
    )
    if checks_sums:
        # A row that is dealt to a client can turn that client's update round.
        allowed = 2 if charged["sampling"].startswith("dealt") else 1
        on_device = (
            max(_moves(first.on_device, second.on_device)) * charged["noise_multiplier"] / allowed
        )
        require(
            on_device <= _SLACK, f"a step's sum moves by {on_device:.3g} times what was charged"
        )


def _moves(first, second):
    """In standard deviations of each release's noise."""
    require(
        [one.stddev for one in first] == [one.stddev for one in second],
        "the releases have other noise",
    )
    return [
        np.linalg.norm(one.values - other.values) / one.stddev
        for one, other in zip(first, second, strict=True)
    ]
