"""What an audit of the whole of `jaxdp train` finds, as it is or with an old leak planted in it.

python probes/command_audit.py --size=cpu --subject=table --planted
"""

import contextlib
import tempfile
from pathlib import Path

import planted_leaks
from absl import flags

from common import experiment
from jaxdp import main as jaxdp
from jaxdp.studies.audit_settings import COMMAND_TRIALS
from jaxdp.studies.command_audit import audit_command, built_in_subjects

EPSILON = 1
TRIALS = {"smoke": 8, "cpu": COMMAND_TRIALS, "paper": 1000}
LEAKS = {
    "table": ("the old hold-out", planted_leaks.old_hold_out),
    "text": ("the old vocabulary", planted_leaks.old_vocabulary),
}
SUBJECT = flags.DEFINE_enum(
    "subject", "table", list(LEAKS), "Which built-in data the command runs on."
)
PLANTED = flags.DEFINE_bool("planted", False, "Plant the old leak that bears on that data.")


def train(arguments: list[str]) -> int:
    return jaxdp(["train", f"--epsilon={EPSILON}", *arguments])


def main() -> None:
    leak, plant = LEAKS[SUBJECT.value] if PLANTED.value else ("nothing", contextlib.nullcontext)
    with tempfile.TemporaryDirectory() as folder, plant():
        subject = built_in_subjects(Path(folder), EPSILON)[SUBJECT.value]
        verdict = audit_command(
            train, [subject], Path(folder), TRIALS[experiment.SIZE.value], seed=0
        )
    print(verdict, flush=True)
    claim = {
        "stated_epsilon": verdict.epsilon,
        "delta": verdict.delta,
        "highest_possible_bound": verdict.reach,
    }
    rows = [
        {
            "planted": leak,
            "hostile_row": row,
            **claim,
            "lower_bound": bound,
            "refuted": bound > EPSILON,
        }
        for row, _, bound in verdict.findings
    ]
    name = f"audit_command_{SUBJECT.value}{'_planted' if PLANTED.value else ''}"
    experiment.write(name, rows, panels="planted", labels=["hostile_row"], bars="lower_bound")


if __name__ == "__main__":
    experiment.start(main)
