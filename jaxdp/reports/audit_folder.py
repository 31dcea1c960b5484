"""What `jaxdp audit` leaves on disk."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxdp.accounting.blogs import WHY_NOT_PRIVATE
from jaxdp.accounting.guarantee import round_down, round_up
from jaxdp.models.saved import FORMAT_VERSION
from jaxdp.reports import pages, run_folder
from jaxdp.reports.folders import publishing, write_json
from jaxdp.studies.verdict import Audited


def write(
    folder: Path, audited: Audited, seed: int | None, sensitive: bool = False
) -> dict[str, Any]:
    """Fills a claimed folder. An audit is `sensitive` if its figures come from real rows."""
    verdict, guarantee, claim, details = audited
    run_folder.write_private(folder, {"seed": seed})
    page = pages.render(
        "audit.html",
        verdict=verdict,
        guarantee=guarantee,
        why_not=WHY_NOT_PRIVATE if claim else None,
        settings=details["settings"],
        scale=max(verdict.epsilon or 0, verdict.epsilon_lower_bound, 1e-9),
        round_up=round_up,
        round_down=round_down,
    )
    result = {
        "format_version": FORMAT_VERSION,
        "refuted": verdict.refuted,
        "epsilon_lower_bound": verdict.epsilon_lower_bound,
        "highest_possible_bound": verdict.reach,
        "privacy": dataclasses.asdict(guarantee) if guarantee and not verdict.refuted else None,
        "claimed_epsilon": verdict.epsilon if verdict.refuted or not guarantee else None,
        "delta": verdict.delta,
        "confidence": verdict.confidence,
        "neighbouring": verdict.neighbouring,
        "findings": [finding._asdict() for finding in verdict.findings],
        "notes": verdict.notes,
        **details,
        **run_folder.environment(),
    }
    with publishing(folder, sensitive=sensitive) as outbox:
        pages.save(outbox, page)
        write_json(outbox / "result.json", result, 2)
    return result
