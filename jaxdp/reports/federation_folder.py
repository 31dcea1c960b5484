"""What `jaxdp federate` leaves on disk."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxdp.accounting.guarantee import round_up
from jaxdp.data.outline import Outline
from jaxdp.models.saved import FORMAT_VERSION
from jaxdp.reports import pages, run_folder
from jaxdp.reports.folders import publishing, write_json
from jaxdp.reports.statement import write_statement
from jaxdp.studies.federation import Trained


def write(
    folder: Path, given: dict[str, Any], outline: Outline, runs: Sequence[Trained], private: dict[str, Any]
) -> dict[str, Any]:
    """Fills a claimed folder. `given` names the data."""
    results = [_summarize(outline, run, given) for run in runs]
    leaks = {run.settings["protection"]: [found._asdict() for found in run.recoveries] for run in runs}
    run_folder.write_private(folder, private | {"words": leaks})

    def page(shows_leaks: bool) -> str:
        shown = {
            "runs": list(zip(runs, results, strict=True)),
            "outline": outline,
            "split": outline.metric.split,
            "data": Path(given["data"]).name,
        }
        return pages.render("federation.html", **shown, shows_leaks=shows_leaks, round_up=round_up)

    result = {"format_version": FORMAT_VERSION} | (results[0] if len(runs) == 1 else {"privacy": None, "runs": results})
    if result["privacy"] and runs[0].recoveries:
        pages.save(folder / "private", page(shows_leaks=True))
    with publishing(folder, sensitive=result["privacy"] is None) as outbox:
        if len(runs) == 1:
            run_folder.write_weights(outbox, runs[0].model, runs[0].params, outline)
            write_statement(outbox, runs[0].guarantee, runs[0].ledger, outline)
            result |= run_folder.describe(given["data"], outline, runs[0].model, results[0]["settings"])
        pages.save(outbox, page(shows_leaks=result["privacy"] is None))
        result |= run_folder.environment()
        write_json(outbox / "result.json", result, 2)
    return result


def _summarize(outline: Outline, run: Trained, given: dict[str, Any]) -> dict[str, Any]:
    return {
        **run_folder.metrics(outline, run.curve),
        "privacy": run.guarantee and dataclasses.asdict(run.guarantee),
        "traffic": run.traffic,
        "settings": given | run.settings,
    }
