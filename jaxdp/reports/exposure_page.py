"""The report of `jaxdp score` and `jaxdp defend`, for a reader who has not seen the paper."""

import math
from typing import Any

import numpy as np

from jaxdp.data.dataset import Dataset
from jaxdp.reports import examples, pages
from jaxdp.reports.exposure_charts import roc_chart, spread_chart
from jaxdp.studies.exposure import Attack, Exposure

_SHOWN, _MOST_CLASSES = 16, 20


def render(name: str, dataset: Dataset, exposure: Exposure) -> str:
    scores = exposure.before.scores.astype(float)
    tracked = exposure.before.tracked
    kind = examples.kind_of(dataset)
    typical = float(np.median(scores[scores > 0])) if scores.any() else 1.0
    order = np.argsort(-scores, kind="stable")
    order = order[tracked.counts[order] > 0]
    shown, tenth = min(_SHOWN, math.ceil(len(order) / 2)), order[: math.ceil(len(order) / 10)]
    classes = _classes(dataset, exposure, tenth) if dataset.task.label_kind == "class" else []
    groups = {f"Class {row['label']}": row["scores"] for row in classes} or {"All rows": scores}
    panels = {
        stage: _select(exposure, stage, members)
        for stage, members in (("before", "all"), ("after", "kept"))
    }

    def card(row: int) -> dict[str, Any]:
        return {
            "index": dataset.row_numbers()[row],
            "content": examples.show(dataset, kind, row),
            "multiple": scores[row] / typical,
            "label": None if dataset.is_text else dataset.class_name(dataset.train.labels[row]),
            "predicted": None
            if dataset.is_text
            else dataset.class_name(exposure.before.train.predicted[row]),
            "dropped": exposure.dropped_in[row] > 0,
        }

    return pages.render(
        "exposure.html",
        name=name,
        dataset=dataset,
        exposure=exposure,
        size=len(scores),
        num_dropped=int((exposure.dropped_in > 0).sum()),
        num_unseen=int((tracked.counts == 0).sum()),
        num_limited=int((tracked.limited > 0.01 * tracked.totals).sum()),
        top_share=scores[tenth].sum() / scores.sum() if scores.any() else 0,
        kind=kind,
        columns=examples.column_names(dataset) if kind == "row" else [],
        most=[card(row) for row in order[:shown]],
        least=[card(row) for row in order[shown:][::-1][:shown]],
        classes=classes,
        num_classes=len(np.unique(dataset.train.labels)),
        spread=spread_chart(groups, typical),
        curves={
            stage: roc_chart(found, exposure.num_non_members)
            for stage, found in panels.items()
            if found
        },
        strongest={
            f"{stage}_{members}": max(
                _select(exposure, stage, members), key=_strength, default=None
            )
            for stage, members in (("before", "all"), ("before", "kept"), ("after", "kept"))
        },
    )


def _select(exposure: Exposure, stage: str, members: str) -> list[Attack]:
    return [
        attack for attack in exposure.attacks if (attack.model, attack.members) == (stage, members)
    ]


def _strength(attack: Attack) -> float:
    return attack.roc.tpr_at(0.01).value


def _classes(dataset: Dataset, exposure: Exposure, top: np.ndarray) -> list[dict[str, Any]]:
    """A row for each of the classes that have the largest share of their examples in `top`."""
    labels = dataset.train.labels
    sizes, at_top = (
        np.bincount(part, minlength=dataset.num_classes) for part in (labels, labels[top])
    )
    present = np.flatnonzero(sizes)
    rows = []
    for label in present[np.argsort(-at_top[present] / sizes[present], kind="stable")][
        :_MOST_CLASSES
    ]:
        inside, tested = labels == label, dataset.held_out.labels == label
        before, after = (
            model.held_out.correct[tested].mean() if tested.any() else None
            for model in (exposure.before, exposure.final)
        )
        rows.append(
            {
                "label": dataset.class_name(label),
                "size": sizes[label],
                "scores": exposure.before.scores[inside],
                "at_top": at_top[label] / sizes[label],
                "dropped": (exposure.dropped_in[inside] > 0).mean(),
                "before": before,
                "after": after,
            }
        )
    return rows
