"""What `jaxdp score` and `jaxdp defend` leave on disk.

All of it is as sensitive as the training data.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from jaxdp.data.dataset import Dataset
from jaxdp.models.saved import FORMAT_VERSION
from jaxdp.reports import pages, run_folder
from jaxdp.reports.exposure_page import render
from jaxdp.reports.folders import publishing, write_json
from jaxdp.reports.sheets import write_csv
from jaxdp.reports.statement import write_statement
from jaxdp.studies.exposure import Exposure, Scored


def write(
    folder: Path, data: str, dataset: Dataset, exposure: Exposure, seed: int | None
) -> dict[str, Any]:
    """Fills a claimed folder."""
    run_folder.write_private(folder, {"seed": seed} | dataset.truncation())
    with publishing(folder, sensitive=True) as outbox:
        run_folder.write_weights(
            outbox, exposure.final.model, exposure.final.params, dataset.outline()
        )
        write_statement(outbox, None, None, dataset.outline())
        with (outbox / "scores.csv").open("w", newline="", encoding="utf-8") as file:
            write_csv(file, _columns(dataset, exposure))
        pages.save(outbox, render(Path(data).name, dataset, exposure))
        result = _summarize(data, dataset, exposure)
        write_json(outbox / "result.json", result, 2)
    return result


def _columns(dataset: Dataset, exposure: Exposure) -> dict[str, Any]:
    before, tracked = exposure.before, exposure.before.tracked
    labels = (
        {}
        if dataset.is_text
        else {"label": dataset.train.labels, "predicted": before.train.predicted}
    )
    columns = {
        "index": dataset.row_numbers(),
        "gnq": before.scores,
        "rank": stats.rankdata(-before.scores, "ordinal").astype(int),
        **{
            name: np.array(dataset.classes, object)[x] if dataset.classes else x
            for name, x in labels.items()
        },
        "loss": before.train.loss,
        "visits": tracked.counts,
        "limited_share": tracked.limited / np.maximum(tracked.totals, np.finfo(np.float32).tiny),
    }
    if dataset.users is not None:
        columns["user_number"] = dataset.users
    if exposure.after:
        columns["dropped_in_round"] = exposure.dropped_in
        columns["gnq_after"] = np.where(
            exposure.dropped_in > 0, "", exposure.after.scores.astype(str)
        )
    return {name: columns[name][np.argsort(columns["index"])] for name in columns}


def _summarize(data: str, dataset: Dataset, exposure: Exposure) -> dict[str, Any]:
    def quality(scored: Scored, prefix: str) -> dict[str, float]:
        fit, name = scored.held_out, prefix + dataset.held_out_name
        loss = float((fit.loss * fit.labelled).sum() / max(fit.labelled.sum(), 1))
        return {f"{name}_{dataset.metric.key}": scored.accuracy} | dataset.task.figures(name, loss)

    result: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        **quality(exposure.final, ""),
        "privacy": None,
    }
    if exposure.after:
        result |= quality(exposure.before, "undefended_") | {
            "num_dropped": int((exposure.dropped_in > 0).sum())
        }
    result["attacks"] = [
        {
            "attack": attack.name,
            "model": attack.model,
            "members": attack.members,
            "num_members": attack.num_members,
            "num_non_members": exposure.num_non_members,
            "auc": attack.roc.auc._asdict(),
            "tpr_at_1_percent_fpr": attack.roc.tpr_at(0.01)._asdict(),
            "tpr_at_0.1_percent_fpr": attack.roc.tpr_at(0.001)._asdict(),
        }
        for attack in exposure.attacks
    ]
    result |= run_folder.describe(
        data, dataset.outline(), exposure.final.model, dict(exposure.settings)
    )
    result["settings"] |= dataclasses.asdict(exposure.scoring)
    result["settings"] |= dataclasses.asdict(exposure.defence) if exposure.defence else {}
    return result
