"""What may be published of a data set.

It holds no row, so whatever takes only this cannot leak one.
"""

import dataclasses

from jaxdp.data.options import DataOptions
from jaxdp.data.scales import Scale
from jaxdp.data.tables.schema import Schema
from jaxdp.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class Metric:
    """What the held-out rows measure. It prints as, say, "test accuracy"."""

    split: str
    task: Task

    @property
    def key(self) -> str:
        return self.task.metric

    def __str__(self) -> str:
        return f"{self.split} {self.task.metric_name}"

    @property
    def title(self) -> str:
        return str(self)[0].upper() + str(self)[1:]

    def show(self, value: float, digits: int = 1) -> str:
        return self.task.show(value, digits)


@dataclasses.dataclass(frozen=True)
class Outline:
    """Each field was declared by the user, drawn with charged noise, or is named in
    `treated_as_public`.
    """

    count: int  # of the training examples or users
    unit: str
    is_count_noisy: bool
    has_noisy_facts: bool
    num_classes: int
    classes: tuple[str, ...] | None
    input_shape: tuple[int, ...]
    input_dtype: str
    schema: Schema | None
    options: DataOptions
    metric: Metric
    validation_size: int | None
    is_split_off: bool
    treated_as_public: tuple[str, ...]
    words: tuple[str, ...] | None = None  # for a model of words, each token's
    record_form: str | None = None  # for a language model: "text", "pairs" or "messages"
    input_scales: tuple[Scale | None, ...] | None = None
