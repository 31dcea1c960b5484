"""Streams a run's metrics to TensorBoard."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxdp.data.dataset import Dataset
from jaxdp.errors import InputError
from jaxdp.training.outcome import Progress


def writer_class() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs tensorboardX. Install jaxdp with its [tensorboard] extra.") from error
    return SummaryWriter


@contextlib.contextmanager
def streaming(folder: Path, dataset: Dataset, done: int) -> Iterator[Callable[[Progress], None]]:
    """What has no noise goes under `private/`. A resumed run replaces the events after its `done` steps."""
    options = {"purge_step": done + 1 if done else None, "flush_secs": 5}
    with (
        writer_class()(str(folder / "tensorboard"), **options) as public,
        writer_class()(str(folder / "private" / "tensorboard"), **options) as private,
    ):
        last: Progress | None = None

        def log_training() -> None:
            if last and (count := int(last.info.examples) - int(last.info.nonfinite)):
                private.add_scalar("train/loss", float(last.info.loss) / count, last.step)

        def log(progress: Progress) -> None:
            nonlocal last
            if (point := progress.latest).step >= done and not (last and last.latest is point):
                public.add_scalar(f"{dataset.held_out_name}/{dataset.metric_key}", point.accuracy, point.step)
                public.add_scalar(f"{dataset.held_out_name}/loss", point.loss, point.step)
                if point.epsilon is not None and (promised := progress.guarantee):
                    name = f"privacy/epsilon_at_delta_{promised.delta:g}_per_{promised.unit}_{promised.neighbouring}"
                    public.add_scalar(name, point.epsilon, point.step)
            log_training()  # a step late, so that the device is not waited for
            last = progress

        yield log
        log_training()
