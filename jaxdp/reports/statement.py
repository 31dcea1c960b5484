"""A run's privacy statement, and its ledger, from which anyone can work the statement out again."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from jaxdp.accounting.guarantee import EVALUATION, SEEDED, Guarantee, round_up
from jaxdp.data.dataset import Dataset
from jaxdp.errors import InputError
from jaxdp.models.saved import FORMAT_VERSION, read_result
from jaxdp.plan.ledger import ACCOUNTED, Ledger, Recomputed, recompute
from jaxdp.reports import pages

_FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)


def write_statement(
    folder: Path, guarantee: Guarantee | None, ledger: Ledger | None, dataset: Dataset, secure: bool = False
) -> None:
    facts: dict[str, Any] = {}
    if guarantee and ledger:
        content = json.dumps({"format_version": FORMAT_VERSION} | ledger, indent=1)
        (folder / "ledger.json").write_text(content + "\n", encoding="utf-8")
        curve = recompute(ledger).curve
        facts = {
            "attacks": [
                (f"{100 * fpr:g}", round_up(100 * float(curve.best_tpr(fpr)), 3)) for fpr in _FALSE_POSITIVE_RATES
            ],
            "accuracy": round_up(100 * curve.best_accuracy(), 3),
            "is_seeded": SEEDED in guarantee.not_covered,
            "evaluation": EVALUATION,
        }
    text = pages.render("statement.md", guarantee=guarantee, dataset=dataset, secure=secure, round_up=round_up, **facts)
    (folder / "privacy.md").write_text(text, encoding="utf-8")


def verify(source: str) -> tuple[Recomputed, dict[str, tuple[Any, Any]]]:
    """The guarantee by the run's ledger, and each field where result.json states another, as (stated, recomputed)."""
    stated = read_result("verify", source).get("privacy")
    if stated is None:
        raise InputError(f"verify={source} states no guarantee, so there is none to check. Name a private run.")
    ledger = read_result("verify", source, "ledger.json")
    try:
        found, curve = recompute(ledger)
        again = json.loads(json.dumps(dataclasses.asdict(found)))
        differences = {name: (stated[name], again[name]) for name in ACCOUNTED if stated[name] != again[name]}
        # Another release of an accountant may differ in the last digits, and a larger ε than the ledger's is true.
        if stated["epsilon"] >= found.epsilon * (1 - 1e-3) and math.isfinite(found.epsilon):
            differences.pop("epsilon", None)
            differences.pop("accountant", None)
        words = {name: value for name, value in stated.items() if name not in ACCOUNTED}
        return Recomputed(dataclasses.replace(found, **words), curve), differences
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, ArithmeticError, IndexError, AttributeError) as error:
        raise InputError(f"verify={source} has a damaged ledger or result ({error!r}). Copy the run again.") from error
