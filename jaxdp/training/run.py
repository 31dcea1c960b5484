"""A whole training run: from settings and data to weights, accuracy and a guarantee."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdp.accounting.guarantee import Guarantee
from jaxdp.accounting.schedule import count_steps
from jaxdp.accounting.whole_run import WholeRun
from jaxdp.data.dataset import Dataset
from jaxdp.devices.hosts import on_every_host
from jaxdp.devices.mesh import shard_parameters
from jaxdp.errors import InputError
from jaxdp.models.features import OnFeatures
from jaxdp.models.model import Model
from jaxdp.models.pretrained.language_model import LanguageModel
from jaxdp.plan.adaptive import AdaptivePlan
from jaxdp.plan.ledger import of_whole_run
from jaxdp.plan.plan import ledger_of, resume, take_statistics
from jaxdp.sampling.batches import Batch, open_reader
from jaxdp.sampling.buckets import Buckets, equal_pieces
from jaxdp.sampling.clients import Clients, UserSource
from jaxdp.sampling.samplers import ShuffleSampler
from jaxdp.training import assembly, views
from jaxdp.training.census import spent_on_facts
from jaxdp.training.checkpoints import FORMAT_VERSION, Checkpoint, Checkpoints
from jaxdp.training.evaluation import fit_of_rows
from jaxdp.training.history import History
from jaxdp.training.loop import fit
from jaxdp.training.mechanisms import make_plan, make_shuffling
from jaxdp.training.optimizers import build_optimizer
from jaxdp.training.outcome import Outcome, Point, Progress
from jaxdp.training.pieces import (
    TooLargeError,
    fitting_rows,
    lengths_of_rows,
    memory_limit,
    rows_per_bucket_piece,
    rows_per_piece,
)
from jaxdp.training.settings import Settings
from jaxdp.training.step import State, Step, StepInfo, make_microbatch_step, make_ordinary_step, make_step, mean_loss
from jaxdp.training.stored_state import digest_of, named_arrays, refilled
from jaxdp.training.watcher import Watcher
from jaxdp.transforms.averaging import average_weights, averaged_weights
from jaxdp.transforms.keys import Key, Stream, host_generator, sampling_key, secured, stream_key


class Run:
    """A run whose settings have all been checked. `train` carries it out.

    Runs on the same frozen features can share one's `extracted`. A search gives each run the `whole` of its budget.
    """

    evaluations, steps_before, _began_in = 10, 0, FORMAT_VERSION

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        seed: Key | None = None,
        model: Model | None = None,
        extracted: Dataset | None = None,
        whole: WholeRun | None = None,
    ) -> None:
        self.dataset, self._extracted, self._given_seed = dataset, extracted, seed if isinstance(seed, int) else None
        self.seed = seed = secured(seed, settings.secure)
        self._generators: list[np.random.Generator] = []  # those that a checkpoint must hold
        self._size, count = dataset.exact_count, _planned_count(dataset, settings.batch_size)
        if settings.is_private and settings.private_evaluation is None:
            settings = dataclasses.replace(settings, private_evaluation=dataset.census is not None)
        settings = settings.with_usual_statistics(assembly.estimates_scale(dataset))
        self.settings = chosen = settings.resolve(count, dataset.is_text, bool(dataset.table))
        if chosen.noise_decay and dataset.validation_size is None:
            raise InputError(
                f"noise_decay={chosen.noise_decay} would follow the test rows' loss. Give validation_size=ROWS."
            )
        self.model = model or self.build()
        self.whole = whole or spent_on_facts(dataset, chosen.epsilon)
        epsilon, delta = chosen.epsilon and self.whole.epsilon_left(chosen.epsilon), self.whole.delta_left(chosen.delta)
        self.plan = make_plan(
            dataclasses.replace(chosen, epsilon=epsilon, delta=delta), count, seed, dataset.is_count_noisy
        )
        self._batch_size = int(chosen.batch_size or 0)
        self.steps = (
            self.plan.steps if self.plan else count_steps(self._size, self._batch_size, chosen.epochs, None, "shuffle")
        )
        model_key = jax.random.wrap_key_data(stream_key(seed, Stream.MODEL), impl="threefry2x32")
        # Zeros, since a model may set its first weights from its input.
        self.initial = self.wrapped(self.model).init(model_key, jnp.zeros_like(dataset.train.inputs[:1]))
        promised = self.plan.guarantee_after(self.steps) if self.plan and chosen.shuffles else None
        self.shuffling = make_shuffling(chosen, self.initial, self.steps, count, promised, seed)
        self._optimizer = self.optimizer()
        self._evaluated = self.wrapped(self.model), dataset.held_out

    def build(self) -> Model:
        return assembly.build_model(self.settings, self.dataset)

    def wrapped(self, model: Model) -> Model:
        """What is trained in the model's place."""
        return model

    def optimizer(self) -> optax.GradientTransformation:
        """What follows the mechanism."""
        return build_optimizer(self.settings, self.steps, self.plan)

    def released(self, state: State) -> Any:
        """The weights that are evaluated and kept."""
        return averaged_weights(*state) if self.settings.ema_decay else state[0]

    def fit(self, params: Any) -> np.ndarray:
        """`fit_of_rows`, for the held-out rows."""
        model, split = self._evaluated
        return fit_of_rows(model, params, split, self.dataset.num_classes)

    @property
    def extracted(self) -> Dataset | None:
        if self._extracted is None and isinstance(self.model, OnFeatures):
            self._extracted = assembly.extract(self.model, self.dataset)
        return self._extracted

    def train(
        self,
        report: Callable[[Progress], None] = lambda _: None,
        checkpoints: Checkpoints | None = None,
        resumed: Checkpoint | None = None,
    ) -> Outcome:
        """A run that is `resumed` must have the settings, data and key of the one that saved."""
        started, self.steps_before = time.perf_counter(), resumed.record["step"] if resumed else 0
        self._frozen_digest = digest_of(self.model.frozen) if checkpoints else None
        self._began_in = resumed.began_in if resumed else FORMAT_VERSION
        step, state, batches = self.start()
        # Evaluating a pretrained model ten times could take longer than training it.
        parts = 1 if self.settings.is_pretrained else self.evaluations
        stops = sorted({math.ceil(self.steps * part / parts) for part in range(1, parts + 1)})
        state, history = self._restored(state, resumed) if resumed else (state, History())
        if self.plan and self.settings.private_evaluation and not self.whole.evaluation_noise:
            self.whole = self.whole.with_evaluation(self.plan.guarantee_after(self.steps))
        watcher = Watcher(self, len(stops), history)
        if not resumed:
            watcher.evaluate(self.released(state))
        if checkpoints and not resumed:  # so that the key is kept before anything that depends on it is shown
            self._save(checkpoints, state, history)

        def observe(stop: int, bound: Guarantee | None, _: int, state: State, info: StepInfo) -> None:
            history.add(info)
            # A filter's budget can end between evaluations.
            if history.steps == stop or (self.plan and not self.plan.steps_left()):
                watcher.evaluate(self.released(state))
            if checkpoints and checkpoints.is_due(history.steps):
                self._save(checkpoints, state, history)
            report(Progress(history.steps, bound, history.curve[-1], info))

        for stop in (stop for stop in stops if stop >= self.steps_before):
            # Accounting takes a moment, so between evaluations show the next one's ε.
            watch = functools.partial(observe, stop, watcher.guarantee_after(stop))
            state = fit(step, state, itertools.islice(batches, stop - history.steps), [watch])
            state = self._adapt(state, history.noisy_curve or history.curve)
        curve, noise = watcher.public_curve(self.released(state))
        outcome = self._outcome(state, history, curve, time.perf_counter() - started)
        return dataclasses.replace(outcome, metric_noise=noise)

    def start(self) -> tuple[Step, State, Iterator[Iterable[Any]]]:
        """The arguments of `fit`."""
        (model, dataset), plan, chosen = self._prepare(), self.plan, self.settings
        data, loss = dataset.train, model.loss
        if chosen.users:
            clients = Clients(dataset.train, np.asarray(dataset.users))
            data, loss = UserSource(clients, int(chosen.rows_per_user or 0), self._random(Stream.HOST)), mean_loss(loss)  # type: ignore[assignment]
        prepare: Callable[[Iterable[Batch]], Iterator[Batch]] = iter
        if chosen.augment:
            augment = views.image_augmentation(chosen.augmentations, of_users=bool(chosen.users))
            loss = views.over_views(loss, augment, int(chosen.views or 0))
            prepare = functools.partial(views.keyed, random=self._random(Stream.VIEWS))
        averaging = [average_weights(chosen.ema_decay)] if chosen.ema_decay else []
        optimizer = optax.chain(
            *[plan.aggregate()] if plan else [], self.shuffling.transform, self._optimizer, *averaging
        )
        # A copy, since each step takes over its state's memory.
        state = shard_parameters(jax.tree.map(jnp.copy, (self.initial, optimizer.init(self.initial))))
        rows, prefetch = rows_per_piece(chosen, dataset.train.inputs.shape[1:]), dataset.is_streamed
        lengths = lengths_of_rows(model, dataset, chosen)
        if plan and not rows and lengths is not None:
            rows = rows_per_bucket_piece(self._batch_size)
        if plan and not rows:
            batches = ((*batch, *model.frozen) for batch in prepare(plan.batches(data, prefetch=prefetch)))
            return make_step(loss, optimizer, donate=True, two_passes=chosen.two_passes), state, batches
        if plan:
            step = make_microbatch_step(loss, optimizer, plan.accumulate, model.frozen, chosen.two_passes)
        else:
            step = make_ordinary_step(loss, optimizer, model.frozen)
        rows = min(rows or self._batch_size, plan.num_examples if plan else self._size)
        if limit := memory_limit(chosen):
            read, nobody = open_reader(data, self._size), np.zeros(0, int)

            def bytes_at(size: int) -> int:
                return step.peak_bytes(state, *prepare([read(nobody, size)]))

            try:
                rows = fitting_rows(bytes_at, rows, limit)
            except TooLargeError:
                if not (plan and chosen.scan_layers) or chosen.two_passes:
                    raise
                chosen = dataclasses.replace(chosen, two_passes=True)
                step = make_microbatch_step(loss, optimizer, plan.accumulate, model.frozen, two_passes=True)
                rows = fitting_rows(bytes_at, rows, limit)
            self.settings = dataclasses.replace(chosen, microbatch_size=rows, max_memory=None)
        if plan:
            return step, state, map(prepare, plan.microbatches(data, rows, prefetch=prefetch, lengths=lengths))
        return step, state, map(prepare, self._shuffled_batches(data, min(rows, self._batch_size), lengths))

    def _prepare(self) -> tuple[Model, Dataset]:
        """The model and the rows that steps take: for frozen features, the head and the features."""
        self._spend_statistics()
        if not (isinstance(self.model, OnFeatures) and (features := self.extracted)):
            return self.wrapped(self.model), self.dataset
        if self.settings.whiten:
            self.model = assembly.with_whitening(self.model, features, self.plan, self.seed)
            features, self._extracted = assembly.whiten_rows(self.model, features), None
        self._evaluated = (head := self.wrapped(self.model.head)), features.held_out
        return (self.wrapped(self.model), self.dataset) if self.settings.augment else (head, features)

    def _spend_statistics(self) -> None:
        """Each use of the plan's `statistics_share` has an equal part. Whitening takes what is left."""
        plan, estimates = self.plan, assembly.estimates_scale(self.dataset)
        # In format 1, noisy metrics had a part too. The other statistics must be drawn as they were then.
        had_metrics = self._began_in == 1 and bool(self.settings.private_evaluation)
        share = 1 / max(1, estimates + had_metrics + bool(self.settings.whiten))
        noise = take_statistics(plan, share) if plan and estimates else None
        self.model = assembly.with_scale(self.model, self.dataset, noise, self.seed)
        self._evaluated = self.wrapped(self.model), self.dataset.held_out
        if plan and had_metrics:
            take_statistics(plan, share).draw((2, 3 if self.model.scale else 2), 1)

    def _random(self, stream: Stream) -> np.random.Generator:
        self._generators.append(host_generator(self.seed, stream))
        return self._generators[-1]

    def _shuffled_batches(self, data: Any, rows: int, lengths: np.ndarray | None = None) -> Iterator[list[Batch]]:
        sampler = ShuffleSampler(self._size, self._batch_size, sampling_key(self.seed))
        open_rows = functools.partial(open_reader, num_examples=self._size)
        buckets = None if lengths is None else Buckets(data, lengths, rows, self._batch_size)
        read = buckets.reader(open_rows) if buckets else open_rows(data)
        for indices in map(sampler.indices, range(self.steps_before, self.steps)):
            yield [read(*piece) for piece in (buckets.pieces(indices) if buckets else equal_pieces(indices, rows))]

    def _adapt(self, state: State, curve: list[Point]) -> State:
        """Under `noise_decay`, cuts the noise once for each evaluation that was no better than those before it."""
        if not isinstance(self.plan, AdaptivePlan):
            return state
        losses = np.array([point.loss for point in curve])
        stalls = int((losses[1:] >= np.minimum.accumulate(losses)[:-1]).sum())
        return self.plan.adapt(
            state, noise_multiplier=self.plan.noise_multiplier * (self.settings.noise_decay or 1) ** stalls
        )

    def _save(self, checkpoints: Checkpoints, state: State, history: History) -> None:
        record: dict[str, Any] = {
            "settings": vars(self.settings),
            "curve": history.curve,
            "noisy_curve": history.noisy_curve,
            "plan": self.plan and self.plan.snapshot(),
        }
        record["frozen"] = self._frozen_digest
        record["generators"] = [random.bit_generator.state for random in self._generators]
        checkpoints.save(history.steps, record, named_arrays(state) | {"totals": history.totals()})

    def _restored(self, state: State, saved: Checkpoint) -> tuple[State, History]:
        if saved.record["frozen"] != self._frozen_digest:
            raise InputError("The pretrained weights have changed since the checkpoint. Restore them, or start anew.")
        if self.plan:
            resume(self.plan, saved.record["plan"])
        for random, position in zip(self._generators, saved.record["generators"], strict=True):
            random.bit_generator.state = position
        curves = ([Point(*point) for point in saved.record[name]] for name in ("curve", "noisy_curve"))
        return refilled(state, saved.arrays), History(next(curves), next(curves), saved.arrays["totals"])

    def _outcome(self, state: State, history: History, curve: list[Point], seconds: float) -> Outcome:
        (_, claim, block_sizes), guarantee, ledger, settings = self.shuffling, None, None, self.settings
        if self.plan:
            guarantee = self.whole.guarantee(self.plan.guarantee(state[1]))
            public = (*guarantee.not_covered, *self.dataset.not_covered(bool(self.whole.evaluation_noise)))
            guarantee = dataclasses.replace(guarantee, not_covered=public + settings.brought_in)
            ledger = of_whole_run(self.whole, ledger_of(self.plan))
        if stated := guarantee or claim:
            settings = dataclasses.replace(settings, delta=stated.delta)
        private = {"seed": self._given_seed, "seconds": seconds} | history.statistics() | self.dataset.exact_facts()
        model, params = self.wrapped(self.model), on_every_host(self.released(state))
        if isinstance(model, LanguageModel) and model.lora_rank:  # the export merges them in
            model = dataclasses.replace(model, weights=on_every_host(model.weights))
        return Outcome(
            settings, model, params, curve, guarantee, claim, block_sizes, private, ledger, exact_curve=history.curve
        )


def _planned_count(dataset: Dataset, batch_size: int | None) -> int:
    """A batch of about all the rows is no mistake, though a noisy count may fall short of it."""
    if dataset.is_count_noisy and batch_size and dataset.count < batch_size <= 2 * dataset.count:
        return batch_size
    return dataset.count
