"""How well GNQ and its rivals predict which members LiRA finds, and which gradient inversion
rebuilds.

python experiments/gnq/correlation.py --size=cpu --data=MNIST_FOLDER,FASHION_MNIST_FOLDER
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import trials
from matplotlib.figure import Figure
from trials import Trial, spearman

import jaxdp
from common import experiment
from common.learner import Trained
from common.results import over_seeds
from common.tables import Row
from jaxdp import attacks

INVERTED_BATCH = 8
# Batches for each seed, and steps for each.
INVERSIONS = {"smoke": (1, 5), "cpu": (5, 300), "paper": (50, 4000)}
Gallery = dict[str, tuple[np.ndarray, np.ndarray]]


def invert(
    trial: Trial, trained: Trained, rows: np.ndarray, random: np.random.Generator
) -> tuple[Any, np.ndarray]:
    """Attacks one batch's gradient at the final model. Also gives the GNQ of that very step."""
    images, labels = (column[rows] for column in trial.pool)
    gradient, scores = step_of(trial.model.loss, trained.params, (images, labels))
    guess, steps = random.random(images.shape), INVERSIONS[experiment.SIZE.value][1]
    rebuilt = attacks.invert_gradient(
        trial.model.loss, trained.params, gradient, guess, labels, steps=steps
    )
    return attacks.compare_images(images, rebuilt), scores


@jax.jit(static_argnums=0)
def step_of(loss: Any, params: Any, batch: Any) -> tuple[Any, jax.Array]:
    grads = jaxdp.per_example_grad(loss)(params, batch)
    return grads.mean(), jaxdp.gnq(grads)


def run(source: str, model: str, gallery: Gallery) -> Iterator[Row]:
    size = trials.SIZES[experiment.SIZE.value]
    if model == "cnn" and experiment.SIZE.value == "cpu":
        size = size._replace(pool=2000, epochs=30, shadows=32)
    trial = Trial(source, model, size)
    shadows, scorer = trial.shadows(size.shadows), trial.scorer()
    success = attacks.lira_success(*shadows)
    for members, random in trial.seeds():
        trained = scorer.tracking.train(members, random)
        batches = random.choice(
            np.flatnonzero(members), (INVERSIONS[experiment.SIZE.value][0], INVERTED_BATCH), False
        )
        found, of_step = zip(
            *(invert(trial, trained, rows, random) for rows in batches), strict=True
        )
        _, mse, ssim = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(-of_step[0])
        gallery.setdefault(
            f"{trial.name}, {model}", (trial.pool.inputs[batches[0][order]], found[0].images[order])
        )
        name = {"data": trial.name, "model": model}
        for score, values in (
            {"GNQ": scorer.scores(trained)} | trial.rival_scores(trained)
        ).items():
            top = np.argsort(-values[members])[: members.sum() // 10]
            yield name | {
                "score": score,
                "spearman_lira": spearman(values[members], success[members]),
                "lira_success_of_top_tenth": success[members][top].mean(),
                "spearman_ssim": spearman(values[batches.ravel()], ssim),
                "spearman_minus_mse": spearman(values[batches.ravel()], -mse),
            }
        yield name | {
            "score": "GNQ of the inverted step",
            "spearman_ssim": spearman(np.concatenate(of_step), ssim),
            "spearman_minus_mse": spearman(np.concatenate(of_step), -mse),
        }
        lira = attacks.lira(trial.fit(trained).log_odds, *shadows)
        yield name | {
            "test_accuracy": 100 * trial.fit(trained, trial.test).correct.mean(),
            **trials.attack_columns("lira", lira, members, ~members),
            "inversion_mse": mse.mean(),
            "inversion_ssim": ssim.mean(),
        }


def draw(gallery: Gallery) -> Figure:
    figure = Figure(figsize=(5, 0.5 + 1.5 * len(gallery)), layout="constrained")
    figure.suptitle(
        "Originals over reconstructions, from the step's highest GNQ to its lowest", fontsize=9
    )
    for axes, (name, pair) in zip(
        figure.subplots(len(gallery), squeeze=False)[:, 0], gallery.items(), strict=True
    ):
        axes.imshow(
            np.vstack([np.hstack(list(images)) for images in pair]), cmap="gray", vmin=0, vmax=1
        )
        axes.set_title(name, loc="left", fontsize=9, parse_math=False)
        axes.set_axis_off()
    return figure


def main() -> None:
    gallery: Gallery = {}
    models = ["mlp"] if experiment.is_smoke() else ["linear", "mlp", "cnn"]
    rows = [
        row
        for source in experiment.DATA.value
        for model in models
        for row in run(source, model, gallery)
    ]
    scores = over_seeds((row for row in rows if "score" in row), "data", "model", "score")
    targets = over_seeds((row for row in rows if "score" not in row), "data", "model")
    experiment.write(
        "gnq_correlation", scores, panels="data", labels=["model", "score"], bars="spearman_lira"
    )
    experiment.write("gnq_targets", targets, panels="data", labels=["model"], bars="auc_lira")
    draw(gallery).savefig(Path(experiment.OUT.value) / "gnq_inversions.png", dpi=120)


if __name__ == "__main__":
    experiment.start(main)
