"""How much of the gap between a score and LiRA's success is noise in the latter, from too few
shadow models.

python experiments/gnq/resolution.py --size=cpu --data=FASHION_MNIST_FOLDER
"""

from collections.abc import Iterator

import trials
from trials import Trial, spearman

import jaxdp
from common import experiment
from common.results import over_seeds
from common.tables import Row
from jaxdp import attacks


def run(trial: Trial) -> Iterator[Row]:
    usual, scorer = trial.size.shadows, trial.scorer()
    statistics, offered = trial.shadows(4 * usual)
    success = {
        n: attacks.lira_success(statistics[:n], offered[:n])
        for n in (3 * usual // 4, usual, 4 * usual)
    }
    rival = attacks.lira_success(statistics[-usual:], offered[-usual:])
    for members, random in trial.seeds():
        trained = scorer.tracking.train(members, random)
        tracked = jaxdp.tracked_gnq(trained.opt_state)
        scores = {
            "GNQ, sum": tracked.totals,
            "GNQ, log_sum": tracked.log_totals,
        } | trial.rival_scores(trained)
        for name, values in (
            scores | {f"LiRA's success under {usual} other shadows": rival}
        ).items():
            for count, risk in success.items():
                if values is not rival or count <= usual:
                    row = {"data": trial.name, "score": name, "shadows": count}
                    yield row | {"spearman_lira": spearman(values[members], risk[members])}


def main() -> None:
    size = trials.SIZES[experiment.SIZE.value]
    trial = Trial(experiment.DATA.value[-1], "mlp", size._replace(shadows=max(size.shadows, 16)))
    rows = over_seeds(run(trial), "data", "score", "shadows")
    experiment.write(
        "gnq_resolution", rows, panels="shadows", labels=["score"], bars="spearman_lira"
    )


if __name__ == "__main__":
    experiment.start(main)
