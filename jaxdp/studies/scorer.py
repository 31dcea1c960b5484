"""A learner whose runs also score their examples, and so can defend them."""

import dataclasses
from typing import Any

import numpy as np
import optax

from jaxdp.disclosure.tracking import track_gnq, tracked_gnq
from jaxdp.disclosure.uniqueness import check_batch_size
from jaxdp.gradients.per_example import count_rows
from jaxdp.studies.defence import Defended, defend
from jaxdp.studies.settings import AGGREGATIONS, Defence, Scoring
from jaxdp.training.learner import Learner, Report, Trained


class Scorer:
    """Arguments and results have an entry for each row of the learner's pool."""

    def __init__(self, learner: Learner, scoring: Scoring) -> None:
        check_batch_size(learner.batch_size)
        tracker = track_gnq(scoring.ridge, count_rows(learner.pool, "the pool"))
        self.plain, self._field = learner, AGGREGATIONS[scoring.aggregation]
        self.tracking = dataclasses.replace(learner, optimizer=lambda n: optax.chain(tracker, learner.optimizer(n)))

    def scores(self, trained: Trained) -> np.ndarray:
        return np.asarray(getattr(tracked_gnq(trained.opt_state), self._field))

    def defend(
        self,
        members: np.ndarray,
        labels: np.ndarray,
        defence: Defence,
        random: np.random.Generator,
        report: Report = lambda _: None,
        score_last: bool = False,
    ) -> Defended:
        """Applies the defence to `members`. The models are `Trained`, and non-members count as never dropped."""

        def spread(values: np.ndarray) -> np.ndarray:
            everyone = np.zeros(len(members), values.dtype)
            everyone[members] = values
            return everyone

        def train(kept: np.ndarray) -> tuple[Any, np.ndarray]:
            trained = self.tracking.train(spread(kept), random, report=report)
            return trained, self.scores(trained)[members]

        found = defend(
            train,
            int(members.sum()),
            fraction=defence.fraction,
            rounds=defence.rounds,
            labels=labels[members] if defence.balance_classes else None,
            retrain=None if score_last else lambda kept: self.plain.train(spread(kept), random, report=report),
        )
        return found._replace(dropped_in=spread(found.dropped_in), scores=spread(found.scores))
