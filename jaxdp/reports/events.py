"""Streams a run's metrics to TensorBoard."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxdp.accounting.guarantee import Guarantee
from jaxdp.data.outline import Metric
from jaxdp.errors import InputError
from jaxdp.training.outcome import Point, Progress


def writer_class() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise InputError(
            "--tensorboard needs tensorboardX. Install jaxdp with its [tensorboard] extra."
        ) from error
    return SummaryWriter


@contextlib.contextmanager
def streaming(folder: Path, metric: Metric, done: int) -> Iterator[Callable[[Progress], None]]:
    """For the owner, under `private/`. A resumed run replaces the events after its `done` steps."""
    options = {"purge_step": done + 1 if done else None, "flush_secs": 5}
    with writer_class()(str(folder / "private" / "tensorboard"), **options) as writer:
        last: Progress | None = None

        def log_training() -> None:
            if last and (count := int(last.info.examples) - int(last.info.nonfinite)):
                writer.add_scalar("train/loss", float(last.info.loss) / count, last.step)

        def log(progress: Progress) -> None:
            nonlocal last
            if progress.latest.step >= done and not (last and last.latest is progress.latest):
                _add_point(writer, metric, progress.latest, progress.guarantee)
            log_training()  # a step late, so that the device is not waited for
            last = progress

        yield log
        log_training()


def write_events(
    folder: Path, metric: Metric, curve: Sequence[Point], guarantee: Guarantee | None
) -> None:
    """The curve that a finished run publishes."""
    with writer_class()(str(folder / "tensorboard")) as writer:
        for point in curve:
            _add_point(writer, metric, point, guarantee)


def _add_point(writer: Any, metric: Metric, point: Point, guarantee: Guarantee | None) -> None:
    writer.add_scalar(f"{metric.split}/{metric.key}", point.accuracy, point.step)
    writer.add_scalar(f"{metric.split}/loss", point.loss, point.step)
    if point.epsilon is not None and guarantee:
        name = (
            f"privacy/epsilon_at_delta_{guarantee.delta:g}"
            f"_per_{guarantee.unit}_{guarantee.neighbouring}"
        )
        writer.add_scalar(name, point.epsilon, point.step)
