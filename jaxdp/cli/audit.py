"""Attacks a mechanism or a whole command, and sets the measured ε beside the stated one."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from jaxdp.cli import command_audit
from jaxdp.cli.common import define_run_flags, from_flags, new_folder, settings_from
from jaxdp.cli.data import define_data_flags, open_data, tell_how_read
from jaxdp.cli.definer import Definer
from jaxdp.cli.devices import tell_devices
from jaxdp.cli.progress import ProgressBar
from jaxdp.data.options import DataOptions
from jaxdp.errors import InputError
from jaxdp.studies.audit_settings import OneRun, Trials
from jaxdp.training.config import GROUPS

if TYPE_CHECKING:
    from jaxdp.studies.verdict import Verdict

REFUTED = 1  # the exit status; bad input has 2
_ALWAYS = {"epsilon", "delta", "max_norm", "confidence", "seed", "out", "json"}
_BUILT_IN = {
    "mechanism",
    "noise_multiplier",
    "clip_rule",
    "clip_quantile",
    "buffers",
    "block_size",
    "padded_blocks",
}


def define_flags(define: Definer) -> None:
    define.title = "The audit"
    define.number(
        "confidence", 0.95, "A true claim is refuted with probability at most 1 minus this."
    )
    whole = (
        "Run this command on files with a hostile row and without, and attack only the files "
        "that it publishes."
    )
    define.choice("command", None, ["train"], f"{whole} Default data: a small table and text.")
    define.groups(Trials, OneRun, canaries=None)
    define_data_flags(define)
    define.groups(*GROUPS)
    define_run_flags(define)
    for name in "epsilon", "max_norm":
        define.values[name].help += " In trials: 1."
    define.values["users"].help += " It is for --command."


def run(values: flags.FlagValues) -> int:
    verdict, result = command_audit.run(values) if values.command else _audit_mechanism(values)
    print(f"Wrote {values.out}", file=sys.stderr)
    print(
        json.dumps(result)
        if values.json
        else f"{verdict}\nReport: {Path(values.out) / 'report.html'}"
    )
    return REFUTED if verdict.refuted else 0


def _audit_mechanism(values: flags.FlagValues) -> tuple["Verdict", dict[str, Any]]:
    if values["data"].present and values.canaries is None:
        values["canaries"].value = "gradient"
    _refuse_idle_flags(values)
    # A claim that none of our own mechanisms can make.
    pure = bool(values.transform) and values.delta == 0
    if pure:
        values["delta"].unparse()
    settings, folder = settings_from(values), new_folder(values)

    from jaxdp.data.sources import is_public
    from jaxdp.reports import audit_folder, folders
    from jaxdp.studies.mechanism_audit import audit_mechanism
    from jaxdp.studies.run_audit import RunAudit

    if values.canaries:
        dataset = open_data(values, settings)
        study = RunAudit(
            settings, dataset, from_flags(OneRun, values), values.confidence, values.seed
        )
        tell_devices()
        tell_how_read(dataset)
    with folders.claimed(folder):
        if values.canaries:
            with ProgressBar(study.job.steps, dataset) as bar:
                audited = study.run(bar.show)
            audited.details["settings"] |= {"data": values.data} | dataclasses.asdict(
                from_flags(DataOptions, values)
            )
        else:
            audited = audit_mechanism(
                settings, from_flags(Trials, values), values.confidence, values.seed, pure=pure
            )
        # The user's own data is read, and evaluated on, with no noise.
        sensitive = bool(values.canaries) and (study.reads_real_rows or not is_public(values.data))
        return audited.verdict, audit_folder.write(folder, audited, values.seed, sensitive)


def _refuse_idle_flags(values: flags.FlagValues) -> None:
    if values.users is not None:
        raise InputError("--users is for an audit of a whole command. Add --command=train.")
    of_trials = {field.name for field in dataclasses.fields(Trials)}
    for name in (name for name in values if values[name].present and name not in _ALWAYS):
        if values.canaries and name in of_trials:
            raise InputError(
                f"--{name} has no effect with --canaries, which trains once. Drop one of them."
            )
        if not values.canaries and name not in of_trials | _BUILT_IN:
            raise InputError(
                f"--{name} is for an audit of a training run. "
                "Add --canaries=gradient or --canaries=input."
            )
        if values.transform and name in _BUILT_IN:
            raise InputError(
                f"--{name} has no effect on your own --transform. "
                "Drop it, and give the claim as --epsilon."
            )
    if values.transform and values.epsilon is None:
        raise InputError(
            "--transform needs a claim to test. "
            "Give --epsilon, and --delta and --max_norm if they differ."
        )
