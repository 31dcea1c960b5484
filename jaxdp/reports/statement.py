"""A run's privacy statement, and its ledger, from which anyone can work the statement out again."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from jaxdp.accounting import generators
from jaxdp.accounting.guarantee import EVALUATION, SEEDED, Guarantee, round_up
from jaxdp.accounting.tails import FirstNoise
from jaxdp.accounting.trade_off import TradeOff
from jaxdp.data.outline import Outline
from jaxdp.errors import InputError
from jaxdp.models.saved import FORMAT_VERSION, read_result, read_weights
from jaxdp.plan.ledger import ACCOUNTED, Ledger, Recomputed, of_first_noise, recompute
from jaxdp.reports import pages

_FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)


def write_statement(
    folder: Path, guarantee: Guarantee | None, ledger: Ledger | None, outline: Outline
) -> None:
    facts: dict[str, Any] = {}
    if guarantee:
        assert ledger, "a guarantee is published only with its ledger"
        content = json.dumps(
            {"format_version": FORMAT_VERSION, "unit": guarantee.unit} | ledger, indent=1
        )
        (folder / "ledger.json").write_text(content + "\n", encoding="utf-8")
        charged, curve = recompute(json.loads(content))
        _check_charged(outline, guarantee, charged)
        facts = {
            "attacks": [
                (f"{100 * fpr:g}", round_up(100 * float(curve.best_tpr(fpr)), 3))
                for fpr in _FALSE_POSITIVE_RATES
            ],
            "accuracy": round_up(100 * curve.best_accuracy(), 3),
            "is_seeded": SEEDED in guarantee.not_covered,
            "evaluation": EVALUATION,
            "has_target": ledger.get("epsilon") is not None,
        }
    text = pages.render(
        "statement.md", guarantee=guarantee, outline=outline, round_up=round_up, **facts
    )
    (folder / "privacy.md").write_text(text, encoding="utf-8")


def _check_charged(outline: Outline, stated: Guarantee, charged: Guarantee) -> None:
    """The last check before anything leaves `private/`.

    A failure is a fault in jaxdp, and not in its input.
    """
    unpaid = {
        "its ε and δ": stated.epsilon < charged.epsilon * (1 - 1e-6)
        or stated.delta < charged.delta * (1 - 1e-6),
        "the noisy facts": outline.has_noisy_facts and charged.facts is None,
        "the exact facts": not set(outline.treated_as_public) <= set(stated.not_covered),
        "the metrics": charged.evaluation_noise is None and EVALUATION not in stated.not_covered,
    }
    if any(unpaid.values()):
        raise AssertionError(
            f"The ledger does not account for {' or '.join(x for x in unpaid if unpaid[x])}."
        )


def verify(source: str) -> tuple[Recomputed, dict[str, tuple[Any, Any]]]:
    """The guarantee by the run's ledger, and each field where result.json states another, as
    (stated, recomputed).
    """
    result = read_result("verify", source)
    stated = result.get("privacy")
    if stated is None:
        raise InputError(
            f"--verify={source} states no guarantee, so there is none to check. Name a private run."
        )
    ledger = read_result("verify", source, "ledger.json")
    try:
        found, curve = recompute(ledger)
        again = json.loads(json.dumps(dataclasses.asdict(found)))
        stated = dict.fromkeys(("facts", "evaluation_noise")) | stated  # which format 1 lacks
        differences = {
            name: (stated[name], again[name]) for name in ACCOUNTED if stated[name] != again[name]
        }
        # Another release of an accountant may differ in the last digits, and a larger ε than the
        # ledger's is true.
        if stated["epsilon"] >= found.epsilon * (1 - 1e-3) and math.isfinite(found.epsilon):
            differences.pop("epsilon", None)
            differences.pop("accountant", None)
        if (
            stated["facts"]
            and found.facts
            and np.allclose(stated["facts"], found.facts, rtol=1e-3, atol=0)
        ):
            differences.pop("facts", None)
        if (
            EVALUATION not in stated["not_covered"]
            and ledger["format_version"] > 1
            and not found.evaluation_noise
        ):
            differences["not_covered"] = stated["not_covered"], [*stated["not_covered"], EVALUATION]
        if "unit" in ledger and stated["unit"] != ledger["unit"]:
            differences["unit"] = stated["unit"], ledger["unit"]
        words = {name: value for name, value in stated.items() if name not in ACCOUNTED}
        found = dataclasses.replace(found, **words)
        if ledger["format_version"] == 1:
            return _with_cut_tails(found, ledger, result["settings"], source), differences
        return Recomputed(found, curve), differences
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, ArithmeticError, IndexError, AttributeError) as error:
        raise InputError(
            f"--verify={source} has a damaged ledger or result ({error!r}). Copy the run again."
        ) from error


def _with_cut_tails(
    ideal: Guarantee, ledger: Ledger, settings: dict[str, Any], source: str
) -> Recomputed:
    """Format 1 stated the δ of ideal noise.

    This is the δ of its own, where the folder shows how much was drawn.
    """
    secure = bool(settings.get("secure"))
    has_weights = Path(source, "weights.safetensors").expanduser().exists()
    found = dataclasses.replace(ideal, not_covered=tuple(ideal.not_covered))
    found = generators.named(found, secure, SEEDED in found.not_covered, generators.OF_FORMAT_1)
    left_out = tuple(dict.fromkeys(found.not_covered))
    # A GAN's noise was on its discriminator, which the folder lacks.
    if ledger["kind"] in ("plan", "filter") and settings["model"] != "gan" and has_weights:
        # One more is for a clip norm's votes.
        weights = 1 + sum(array.size for array in read_weights("verify", source).values())
        delta = recompute(of_first_noise(FirstNoise(secure, weights), ledger)).guarantee.delta
        found = dataclasses.replace(found, delta=delta, not_covered=left_out)
    else:
        found = dataclasses.replace(
            found, not_covered=(*left_out, "the ends of the noise's range, which add to δ")
        )
    return Recomputed(found, TradeOff(found.epsilon, found.delta))
