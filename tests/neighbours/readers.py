"""Reads a data set and its neighbours as `jaxdp train` does, and requires that they differ by one
unit alone.
"""

import collections
import itertools
import math

import numpy as np

from jaxdp.cli.common import settings_from
from jaxdp.cli.data import open_data
from jaxdp.cli.main import parse
from jaxdp.errors import InputError
from jaxdp.training.census import NoisyCensus
from tests.neighbours.cases import MARK
from tests.neighbours.replay import LeakError, recording, replaying, require

EPSILON = 16  # so that a few hundred rows can settle their facts. The check does not depend on it.


def read(case, folder, rows, test_rows):
    flags = [
        *case.write(folder / "rows", rows, test_rows),
        *case.flags.split(),
        f"--out={folder / 'run'}",
    ]
    values = parse(["train", *flags])
    dataset = open_data(values, settings_from(values), NoisyCensus(EPSILON, None, 0), streams=True)
    splits = (dataset.train, dataset.users), (dataset.held_out, dataset.held_out_users)
    # Test rows that name no users are each a unit, as the statement says.
    return (dataset.outline(), dataset.table and dataset.table.lengths), [
        _units(*split) for split in splits
    ]


def _units(split, users):
    """Each unit as its encoded rows, in no order."""
    inputs, labels = map(np.asarray, split)
    rows = collections.defaultdict(list)
    for user, x, y in zip(
        range(len(labels)) if users is None else users, inputs, labels, strict=True
    ):
        rows[user].append(x.tobytes() + y.tobytes())
    return collections.Counter(tuple(sorted(own)) for own in rows.values())


def check(case, folder, enough=math.inf, seed=0):
    """Adds hostile rows one at a time, first and last, until `enough` files were accepted.

    Gives how many were.
    """
    random, accepted = np.random.default_rng(seed), 0
    with recording() as tape:
        facts, units = read(case, folder, case.rows, case.test_rows)
    for number in random.permutation(len(case.hostile)):
        if accepted >= enough:
            break
        row = case.hostile[number]
        for is_first, is_test in itertools.product(
            [True, False], [False, True][: 1 + bool(case.test_rows)]
        ):
            files, unit = [case.rows, case.test_rows], case.unit(random, row)
            if is_test and case.of_a_new_user and not case.has_test_users:
                unit = unit[:1]
            files[is_test] = unit + files[is_test] if is_first else files[is_test] + unit
            try:
                with replaying(tape, case.place(row, is_first), held_out_by=random.integers(3)):
                    found = read(case, folder, *files)
                _compare(facts, units, *found)
                accepted += 1
            except InputError:
                continue
            except LeakError as error:
                where = (
                    f"{'first' if is_first else 'last'} in the "
                    f"{'test' if is_test else 'training'} rows"
                )
                raise LeakError(f"{error}, with {row!r:.300} {where}") from error
    return accepted


def _compare(facts, units, new_facts, new_units):
    require(MARK not in repr(new_facts).lower(), "its text is published")
    changed = {name: new for name, new in vars(new_facts[0]).items() if new != vars(facts[0])[name]}
    require(facts == new_facts, f"the facts change to {changed}")
    require(
        not any(old - new for old, new in zip(units, new_units, strict=True)),
        "other rows are read otherwise",
    )
    added = sum((new - old).total() for old, new in zip(units, new_units, strict=True))
    require(added <= 1, f"it makes {added} units")
