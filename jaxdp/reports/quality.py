"""A trained model's figures beside a constant's: in result.json, in words, and as a page."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdp.data.outline import Outline
from jaxdp.reports import pages
from jaxdp.tasks.quality import Quality
from jaxdp.training.outcome import Outcome

_TITLES = {
    "auc": "AUC",
    "average_precision": "average precision",
    "log_loss": "log loss",
    "calibration_error": "calibration error",
}
_DEVIATIONS = 2  # of a figure's noise, in its stated margin


class Comparison(NamedTuple):
    title: str
    figure: str  # with its margin, if it has noise
    baseline: str


def quality_fields(outline: Outline, quality: Quality | None) -> dict[str, Any]:
    if quality is None:
        return {}
    split = outline.metric.split

    def named(figures: dict[str, Any]) -> dict[str, Any]:
        return {f"{split}_{name}" if name in _TITLES else name: x for name, x in figures.items()}

    return named(quality.figures) | {
        f"{split}_recall": dict(zip(_class_names(outline), quality.recall, strict=True)),
        "figure_noise": named(quality.noise),
    }


def comparisons(quality: Quality) -> list[Comparison]:
    """A constant is the model that ignores its input, and states each class's share of the rows."""
    baselines = quality.figures | {"baseline_auc": 0.5, "baseline_calibration_error": 0}
    found = []
    for name, title in _TITLES.items():
        if (figure := quality.figures[name]) is not None:
            margin = f" ± {_DEVIATIONS * quality.noise[name]:.3f}" if name in quality.noise else ""
            found.append(
                Comparison(title, f"{figure:.3f}{margin}", f"{baselines[f'baseline_{name}']:.3f}")
            )
    return found


def verdict(outline: Outline, outcome: Outcome) -> str | None:
    """Says so, if the model is no better than a constant."""
    accuracy, noise, quality = (
        outcome.curve[-1].accuracy,
        outcome.metric_noise or 0,
        outcome.quality,
    )
    if quality is None:
        if outline.metric.key == "r2" and accuracy <= _DEVIATIONS * noise:
            return "The model is not measurably better than always predicting the mean."
        return None
    baseline = max(quality.shares)
    noise = np.hypot(noise, quality.noise.get("baseline_accuracy", 0))
    # Half a point, or a tenth of the constant's errors, is within what another split would change.
    if accuracy > baseline + _DEVIATIONS * noise + min(0.005, (1 - baseline) / 10):
        return None
    commonest = _class_names(outline)[int(np.argmax(quality.shares))]
    words = f"The accuracy is no better than that of always answering '{commonest}'"
    auc = quality.figures["auc"]
    if auc is None:
        return f"{words}."
    if auc > 0.6 + _DEVIATIONS * quality.noise.get("auc", 0):
        return (
            f"{words}. The model does rank the rows, so use its probabilities, and not its answers."
        )
    return f"{words}, and the model ranks the rows little better than chance."


def write_report(folder: Path, title: str, outline: Outline, outcome: Outcome) -> None:
    quality = outcome.quality
    page = pages.render(
        "training.html",
        title=title,
        outline=outline,
        outcome=outcome,
        margin=_DEVIATIONS * (outcome.metric_noise or 0),
        verdict=verdict(outline, outcome),
        comparisons=comparisons(quality) if quality else [],
        classes=_class_names(outline) if quality else [],
    )
    pages.save(folder, page)


def _class_names(outline: Outline) -> list[str]:
    return list(outline.classes or map(str, range(outline.num_classes)))
