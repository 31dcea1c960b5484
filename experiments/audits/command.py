"""What an audit of the whole of `jaxdp train` finds today, and with each of two old leaks planted in it.

python experiments/audits/command.py --size=cpu
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import planted_leaks

from jaxdp.cli import experiment
from jaxdp.cli.main import main as jaxdp
from jaxdp.reports.tables import Row
from jaxdp.studies.audit_settings import COMMAND_TRIALS
from jaxdp.studies.command_audit import audit_command, built_in_subjects

TRIALS = {"smoke": 8, "cpu": COMMAND_TRIALS, "paper": 1000}
# Each with the built-in data that it bears on.
VERSIONS: dict[str, tuple[Any, list[str]]] = {
    "the old hold-out": (planted_leaks.old_hold_out, ["table"]),
    "the old vocabulary": (planted_leaks.old_vocabulary, ["text"]),
    "nothing": (contextlib.nullcontext, ["table", "text"]),
}


def train(flags: list[str]) -> int:
    return jaxdp(["train", "--epsilon=1", *flags])


def audited(planted: str) -> Iterator[Row]:
    plant, names = VERSIONS[planted]
    with tempfile.TemporaryDirectory() as folder, plant():
        subjects = built_in_subjects(Path(folder), 1)
        trials = TRIALS[experiment.SIZE.value]
        verdict = audit_command(train, [subjects[name] for name in names], Path(folder), trials, seed=0)
    print(verdict, flush=True)
    for test, _, bound in verdict.findings:
        bounds = {"stated_epsilon": verdict.epsilon, "lower_bound": bound, "highest_possible_bound": verdict.reach}
        yield {"planted": planted, "hostile_row": test, **bounds, "refuted": bound > (verdict.epsilon or 0)}


def main() -> None:
    rows = [row for planted in list(VERSIONS)[: 1 if experiment.is_smoke() else None] for row in audited(planted)]
    experiment.write("audit_command", rows, panels="planted", labels=["hostile_row"], bars="lower_bound")


if __name__ == "__main__":
    experiment.start(main)
