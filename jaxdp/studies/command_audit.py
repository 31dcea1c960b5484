"""Audits a whole command, files in and files out, by running it many times with a hostile row and
without.
"""

import contextlib
import dataclasses
import io
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from jaxdp.accounting.guarantee import EVALUATION
from jaxdp.attacks.bounds import best_threshold, epsilon_lower_bound
from jaxdp.data.options import DataOptions
from jaxdp.errors import InputError, require_count, require_share
from jaxdp.studies.arguments import seeded
from jaxdp.studies.hostile_rows import HostileRow, hostile_rows
from jaxdp.studies.public_files import View, choose_attack, read_view
from jaxdp.studies.verdict import Finding, Verdict

_CHOOSING_SHARE, _LEAST_TRIALS = 0.25, 8
_REFUSED = 2  # the exit status


class Subject(NamedTuple):
    """A data set, and the flags that the command gets beside --data, --test_data, --out and
    --seed.
    """

    data: Path
    flags: Sequence[str]
    options: DataOptions = DataOptions()
    users: str | None = None


def built_in_subjects(folder: Path, epsilon: float) -> dict[str, Subject]:
    """Just large enough to learn their facts at this ε.

    One full batch is one plan, whatever the noisy count.
    """
    random, rows = np.random.default_rng(0), math.ceil(500 / min(epsilon, 1))
    doses = random.normal(5, 1, 3 * rows)
    lines = [
        f"{random.integers(20, 80)},{dose:.3f},{'yes' if dose > 5 else 'no'}" for dose in doses
    ]
    (folder / "table.csv").write_text("\n".join(["age,dose,sick", *lines, ""]), "utf-8")
    for name, count, length in ("text.txt", rows, 2), ("test.txt", 20, 3):
        lines = [" ".join(random.choice(["red", "green", "blue"], length)) for _ in range(count)]
        (folder / name).write_text("\n".join([*lines, ""]), "utf-8")
    table = ["--label=sick", "--epochs=1", f"--batch_size={int(3.4 * rows)}"]
    text = ["--model=lstm", "--max_length=2", "--epochs=1", f"--batch_size={int(1.4 * rows)}"]
    return {
        "table": Subject(folder / "table.csv", table, DataOptions(label="sick")),
        "text": Subject(folder / "text.txt", text, DataOptions(test_data=str(folder / "test.txt"))),
    }


def audit_command(
    command: Callable[[list[str]], int],
    subjects: Sequence[Subject],
    scratch: Path,
    trials: int,
    confidence: float = 0.95,
    seed: int | None = None,
    report: Callable[[float], None] = lambda _: None,
) -> Verdict:
    """Tests the ε that the command's own result.json states.

    `report` hears of each share of the work that is done.

    Guarantee: a true claim is refuted with probability at most 1 − confidence. Each attack and its
    threshold are chosen on other runs than those that score it. The tests of one subject share
    their runs without a hostile row, which a union bound allows.
    """
    require_count(_LEAST_TRIALS, trials=trials)
    require_share(confidence=confidence)
    choosing, tests, notes = math.ceil(_CHOOSING_SHARE * trials), [], []
    with tempfile.TemporaryDirectory(dir=scratch) as name, _compiling_once(Path(name) / "compiled"):
        runs = _Runs(command, Path(name), None if seed is None else seeded(seed))
        counts = [len(runs.lay_out(subject)) for subject in subjects]
        share = 1 / (trials * (sum(counts) + len(counts)))
        for subject, count in zip(subjects, counts, strict=True):
            runs.lay_out(subject)
            if (outside := runs.views(trials, choosing, lambda: report(share))) is None:
                raise InputError(f"The command refuses the data as it is. {runs.last_words}")
            for place in range(count):
                row = runs.lay_out(subject)[place]
                row.add()
                if inside := runs.views(trials, choosing, lambda: report(share)):
                    tests.append((row, inside, outside))
                else:
                    notes.append(
                        f"The command refuses {row.name}, and publishes nothing, so "
                        "that is not tested."
                    )
    if not tests:
        raise InputError(
            f"The command refuses every hostile row, so there is nothing to test. {runs.last_words}"
        )
    epsilon, delta = (max(claim[part] for claim in runs.claims) for part in ("epsilon", "delta"))
    each, findings = 1 - (1 - confidence) / len(tests), []
    for row, inside, outside in tests:
        clue, bound = attack(inside, outside, choosing, delta, each)
        findings.append(Finding(row.name, row.looks_for, bound))
        if bound > epsilon:
            notes.append(f"The runs with {row.name} are told apart by {clue}.")
    perfect = np.ones(trials - choosing)
    reach = epsilon_lower_bound(perfect, -perfect, delta=delta, confidence=each, threshold=0)
    unit = runs.claims[0]["unit"]
    return Verdict(
        epsilon,
        delta,
        confidence,
        "add_or_remove",
        tuple(findings),
        reach,
        "trials",
        tuple(notes),
        unit,
    )


def attack(
    inside: Sequence[View], outside: Sequence[View], choosing: int, delta: float, confidence: float
) -> tuple[str, float]:
    """The clue that the first runs choose, and the lower bound on ε that it gives on the others."""
    chosen = choose_attack(inside[:choosing], outside[:choosing])
    first, second = chosen.scores(inside), chosen.scores(outside)
    threshold = best_threshold(
        np.sort(first[:choosing]), np.sort(second[:choosing]), delta, (1 - confidence) / 2
    )
    scored = first[choosing:], second[choosing:]
    return chosen.clue, epsilon_lower_bound(
        *scored, delta=delta, confidence=confidence, threshold=threshold
    )


class _Runs:
    """Runs the command on a copy of the data.

    Its path is always the same, since a run publishes that.
    """

    def __init__(
        self, command: Callable[[list[str]], int], scratch: Path, seeds: np.random.Generator | None
    ) -> None:
        self._command, self._scratch, self._seeds = command, scratch, seeds
        self._flags: list[str] = []
        self.claims: list[dict[str, Any]] = []
        self.last_words = ""

    def lay_out(self, subject: Subject) -> list[HostileRow]:
        """Copies the data afresh, and gives the rows that can be added to that copy."""
        shutil.rmtree(self._scratch / "files", ignore_errors=True)
        data = _copy(subject.data, self._scratch / "files" / "data")
        test = subject.options.test_data and str(
            _copy(Path(subject.options.test_data), self._scratch / "files" / "test")
        )
        self._flags = [*subject.flags, f"--data={data}"]
        if test:
            self._flags.append(f"--test_data={test}")
        return hostile_rows(
            data, dataclasses.replace(subject.options, test_data=test), subject.users
        )

    def views(self, trials: int, choosing: int, done: Callable[[], None]) -> list[View] | None:
        """None if all the runs that choose an attack are refused.

        Otherwise a refusal is an empty folder.
        """
        views: list[View] = []
        while len(views) < trials:
            views.append(self._run())
            done()
            if len(views) == choosing and not any(views):
                return None
        return views

    def _run(self) -> View:
        out, said = self._scratch / "run", io.StringIO()
        shutil.rmtree(out, ignore_errors=True)
        seed = [] if self._seeds is None else [f"--seed={self._seeds.integers(2**63)}"]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(said):
            status = self._command([*self._flags, *seed, f"--out={out}"])
        if status not in (0, _REFUSED):  # the command caught it
            raise KeyboardInterrupt
        if status:
            self.last_words = said.getvalue().strip().rpartition("\n")[2]
        else:
            self.claims.append(_claim_of(out))
        return read_view(out)


def _claim_of(folder: Path) -> dict[str, Any]:
    claim = json.loads((folder / "result.json").read_bytes())["privacy"]
    if (
        claim is None
        or claim["neighbouring"] != "add_or_remove"
        or EVALUATION in claim["not_covered"]
    ):
        raise InputError(
            "With these flags, no ε covers adding a row to the files. "
            "Audit a private mechanism, with Poisson sampling and private evaluation."
        )
    return claim


def _copy(source: Path, folder: Path) -> Path:
    """One that can be written to, whatever the source's modes."""
    source = source.expanduser()
    if not source.exists():
        raise InputError(
            f"{source} is no file or folder to add a row to. Give your own data, or drop --data."
        )
    target = folder / source.resolve().name if source.is_dir() else folder / source.name
    for file in (
        [path for path in source.rglob("*") if path.is_file()] if source.is_dir() else [source]
    ):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    return target


@contextlib.contextmanager
def _compiling_once(folder: Path) -> Iterator[None]:
    """Each run traces its step anew, so only JAX's cache on disk can see that it is the same
    step.
    """
    wanted = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in wanted}

    def use(options: dict[str, Any]) -> None:
        for name, value in options.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    use(wanted)
    try:
        yield
    finally:
        use(before)
