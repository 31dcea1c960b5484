"""`jaxdp audit --command`: which flags go on to the command under audit, and on what data it
runs.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags
from tqdm import tqdm

import jaxdp
from jaxdp.cli.common import from_flags, new_folder, settings_from
from jaxdp.data.options import DataOptions
from jaxdp.errors import InputError
from jaxdp.studies.audit_settings import COMMAND_TRIALS, OneRun, Trials

if TYPE_CHECKING:
    from jaxdp.studies.verdict import Verdict

_OWN = {"command", "trials", "confidence", "seed", "out", "json", "data", "test_data"}
_ON_BUILT_IN_DATA = {"epsilon", "delta", "secure"}
_USUAL_EPSILON = 1.0


def run(values: flags.FlagValues) -> tuple["Verdict", dict[str, Any]]:
    given, is_own_data = _passed_on(values), bool(values["data"].present)
    settings, folder = settings_from(values), new_folder(values)
    trials = values.trials if values["trials"].present else COMMAND_TRIALS

    from jaxdp.reports import audit_folder, folders
    from jaxdp.studies.command_audit import Subject, audit_command, built_in_subjects
    from jaxdp.studies.verdict import Audited

    def command(arguments: list[str]) -> int:
        return jaxdp.main([values.command, *given, *arguments])

    layout = "{l_bar}{bar}| [{elapsed}<{remaining}]"
    with folders.claimed(folder):
        with (
            tempfile.TemporaryDirectory(dir=folder / "private") as name,
            tqdm(total=1.001, bar_format=layout, file=sys.stderr, delay=5, mininterval=5) as bar,
        ):
            if is_own_data:
                subjects = [
                    Subject(Path(values.data), [], from_flags(DataOptions, values), values.users)
                ]
            else:
                subjects = list(
                    built_in_subjects(Path(name), settings["epsilon"] or _USUAL_EPSILON).values()
                )
            verdict = audit_command(
                command, subjects, Path(name), trials, values.confidence, values.seed, bar.update
            )
        used = {"command": f"jaxdp {values.command}", "flags": " ".join(given), "trials": trials}
        used |= {"data": values.data, "test_data": values.test_data} if is_own_data else {}
        # Many runs on the user's rows are far past any one run's ε.
        return verdict, audit_folder.write(
            folder, Audited(verdict, None, None, {"settings": used}), values.seed, is_own_data
        )


def _passed_on(values: flags.FlagValues) -> list[str]:
    names = [name for name in values if values[name].present and name not in _OWN]
    of_other_audits = {
        field.name for kind in (Trials, OneRun) for field in dataclasses.fields(kind)
    }
    for name in [*names, "test_data"] if values.test_data else names:
        if name in of_other_audits or name == "compilation_cache":
            raise InputError(f"--{name} has no effect with --command. Drop one of them.")
        if not values["data"].present and name not in _ON_BUILT_IN_DATA:
            raise InputError(
                f"--{name} is for your own data, since the built-in data has its flags. "
                "Add --data=FILE."
            )
    given = [_as_written(values[name]) for name in names]
    if values.epsilon is None and values.noise_multiplier is None:
        given.append(f"--epsilon={_USUAL_EPSILON}")
    return given


def _as_written(flag: flags.Flag) -> str:
    value = ",".join(map(str, flag.value)) if isinstance(flag.value, tuple) else flag.value
    return f"--{flag.name}={value}"
