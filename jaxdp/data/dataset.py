"""A labelled data set, checked once so that nothing after it has to."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdp.data.census import Census, hold_out_by_coins, number_units
from jaxdp.data.disk import DiskColumn, select
from jaxdp.data.identity import row_digests
from jaxdp.data.options import DataOptions
from jaxdp.data.outline import Metric, Outline
from jaxdp.data.scales import Scale
from jaxdp.data.tables.schema import Schema
from jaxdp.errors import InputError
from jaxdp.tasks.classification import CLASSIFICATION
from jaxdp.tasks.next_token import NEXT_TOKEN
from jaxdp.tasks.task import Task

ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test")
MOST_CLASSES = 2**18
_PROBED_ROWS, _VALUES_AT_ONCE = 16, 2**20


class Split(NamedTuple):
    """Some rows of a data set.

    Attributes:
        inputs: uint8 pixels, other numbers, or tokens, with a row for each example.
        labels: a class or a number for each row, or for text, a token for each input token.

    Example:
        >>> inputs, labels = Split(np.zeros((4, 2)), np.arange(4))
        >>> labels.tolist()
        [0, 1, 2, 3]
    """

    inputs: np.ndarray
    labels: np.ndarray


class Text(NamedTuple):
    """For a data set read from text: how to read its tokens, and which training records were
    cut.
    """

    decode: Callable[[Sequence[int]], str]
    truncated: np.ndarray
    has_words: bool = False  # whether each token is a word of a vocabulary that the run must keep
    form: str | None = None  # for a language model, that of every record, as in `Outline`


class Table(NamedTuple):
    """For a data set read from a table, whose inputs are positions among bins.

    `lengths` has their number for each input, and `heights` the size of its features.
    """

    schema: Schema
    lengths: tuple[int, ...]
    heights: tuple[float, ...]
    # The inputs as they were written, by the row's number in the file.
    cells: Callable[[int], list[str]]
    hides_names: bool = False  # whether its columns' names might be a private row


class Groups(NamedTuple):
    """The groups that get results of their own, and each row's number among them."""

    names: tuple[str, ...]
    train: np.ndarray
    held_out: np.ndarray


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Training rows and held-out rows.

    `load` reads one from files, and `checked` makes one from arrays.

    Attributes:
        train, held_out: the rows to train on, and those to evaluate on.
        num_classes: how many classes or tokens there are.
        users: each training row's user, if the rows have any.
        classes: the classes' names, if they have any.
        task: what the labels are for.

    Example:
        >>> rows = Split(np.zeros((10, 2)), np.arange(10) % 3)
        >>> dataset = Dataset.checked("mine", rows, rows).with_validation(4)
        >>> dataset.num_classes, len(dataset.train.labels)
        (3, 6)
    """

    train: Split
    held_out: Split
    num_classes: int
    held_out_name: str = "test"
    # Where the training rows were, if some have been left out.
    source_rows: np.ndarray | None = None
    text: Text | None = None
    users: np.ndarray | None = None  # each training row's
    validation_size: int | None = None
    table: Table | None = None
    classes: tuple[str, ...] | None = None  # their names, if they have any
    options: DataOptions = dataclasses.field(default_factory=DataOptions)
    notes: tuple[str, ...] = ()  # on how it was read. They may quote rows.
    is_split_off: bool = False  # whether the held-out rows come from the training file
    # A digest of each training row, where its inputs do not hold all of it.
    contents: np.ndarray | None = None
    census: Census | None = None  # the source of its facts, if they are not exact
    # The share of the census's units that was meant to be kept for training.
    training_share: float = 1
    held_out_users: np.ndarray | None = None
    task: Task = CLASSIFICATION
    # A regression's centre and spread, if they are known beforehand.
    label_scale: tuple[float, float] | None = None
    # For arrays that came in raw units, what was applied to each column, or to all of them.
    input_scales: tuple[Scale | None, ...] | None = None
    groups: Groups | None = None

    @property
    def is_regression(self) -> bool:
        return self.task.label_kind == "number"

    @property
    def known_scale(self) -> tuple[float, float] | None:
        """A regression's `label_scale`, or else the one that its public bounds give."""
        if bounds := self.table and self.table.schema.target.bounds:
            return (bounds[0] + bounds[1]) / 2, (bounds[1] - bounds[0]) / 4
        return self.label_scale

    @property
    def needs_label_scale(self) -> bool:
        return self.is_regression and self.known_scale is None

    @property
    def is_text(self) -> bool:
        return self.task.label_kind == "tokens"

    @property
    def has_floats(self) -> bool:
        """Whether its inputs are other numbers than pixels of 8 bits or tokens."""
        return not (self.is_text or self.text) and self.train.inputs.dtype != np.uint8

    @classmethod
    def checked(cls, source: str, train: Split, test: Split) -> "Dataset":
        """Returns a data set of these arrays, or refuses them. `source` names them in errors."""
        train, test = _check(f"{source}: the training", train), _check(f"{source}: the test", test)
        if (train.inputs.shape[1:], train.labels.ndim) != (test.inputs.shape[1:], test.labels.ndim):
            raise InputError(
                f"{source}: training examples have shape {train.inputs.shape[1:]} "
                "and test examples "
                f"{test.inputs.shape[1:]}, or their labels differ in kind. "
                "Save both splits the same way."
            )
        if (train.inputs.dtype == np.uint8) != (test.inputs.dtype == np.uint8):
            raise InputError(
                f"{source}: only one split is uint8, which is divided by 255. "
                "Save both as one type."
            )
        has_tokens = train.labels.ndim == 2  # which is how a file of arrays says so
        indexed = [*train, *test] if has_tokens else [train.labels, test.labels]
        num_classes = max(2, 1 + max(int(array.max()) for array in indexed))
        return cls(train, test, num_classes, task=NEXT_TOKEN if has_tokens else CLASSIFICATION)

    @classmethod
    def streamed(
        cls, source: str, train: Split, test: Split, num_classes: int | None = None
    ) -> "Dataset":
        """The training rows stay on disk, where `train` reads them.

        Without `num_classes`, all labels are read once.
        """
        name = f"{source}: the training"
        _check_lengths(name, train)
        probe = cls.checked(source, Split(*(column[:_PROBED_ROWS] for column in train)), test)
        count = len(train.labels)
        one_hot = train.labels.ndim == 2 and train.labels.shape[1] > 1 and not probe.is_text

        def labels(rows: np.ndarray) -> np.ndarray:
            found = train.labels[rows]
            if one_hot and not _is_one_hot(found):
                raise InputError(f"{name} labels are one-hot only in part. Give one class per row.")
            return (
                found.argmax(axis=1)
                if one_hot
                else _indices(f"{name} labels", found, -100 * probe.is_text, rows)
            )

        def inputs(rows: np.ndarray) -> np.ndarray:
            return (
                _indices(f"{name} tokens", train.inputs[rows], 0, rows)
                if probe.is_text
                else train.inputs[rows]
            )

        readers, step = (inputs, labels), max(1, _VALUES_AT_ONCE // train.labels[0].size)
        if num_classes is None:
            parts = (np.arange(start, min(start + step, count)) for start in range(0, count, step))
            num_classes = 1 + max(
                int(read(rows).max())
                for rows in parts
                for read in (readers if probe.is_text else [labels])
            )
        columns: list[Any] = [
            DiskColumn(read, (count, *like.shape[1:]), like.dtype)
            for read, like in zip(readers, probe.train, strict=True)
        ]
        return cls(
            Split(*columns), probe.held_out, max(num_classes, probe.num_classes), task=probe.task
        )

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.train.inputs, DiskColumn)

    def in_memory(self) -> "Dataset":
        if not self.is_streamed:
            return self
        inputs, labels = map(np.asarray, self.train)  # reading checks the labels and tokens
        inputs = inputs if self.is_text else as_inputs("The training inputs", inputs)
        return dataclasses.replace(self, train=Split(inputs, labels))

    def row_numbers(self) -> np.ndarray:
        """Each training row's number in the user's data."""
        return np.arange(len(self.train.labels)) if self.source_rows is None else self.source_rows

    def units(self) -> np.ndarray:
        """What the guarantee hides of each training row, numbered from 0: its user, its copies, or
        itself.
        """
        if self.users is not None:
            return number_units(self.users)
        return (
            number_units(self.digests())
            if self.options.drop_duplicates
            else np.arange(len(self.train.labels))
        )

    @property
    def exact_count(self) -> int:
        """Of the training rows, or of their users."""
        return len(self.train.labels) if self.users is None else len(np.unique(self.users))

    @property
    def is_count_noisy(self) -> bool:
        return self.census is not None and not self.census.is_count_public

    @property
    def count(self) -> int:
        """The count that settings may follow, and that may be published."""
        if self.census is None or self.census.is_count_public:
            return self.exact_count
        return max(1, round(self.census.count * self.training_share))

    def count_for(self, batch_size: int) -> int:
        """`count`, for a plan.

        A batch of about all the rows is no mistake, though a noisy count may fall short of it.
        """
        return (
            batch_size
            if self.is_count_noisy and self.count < batch_size <= 2 * self.count
            else self.count
        )

    def with_validation(self, size: int) -> "Dataset":
        """Holds out `size` training rows, or whole users, in place of the test split.

        Under a census, coins pick about that many. Otherwise they are always the same ones.
        """
        count, kind = self.count, "examples" if self.users is None else "users"
        if not 0 < size < count:
            raise InputError(
                f"--validation_size={size} does not fit {count:,} training {kind}. "
                f"Use 1 to {count - 1}."
            )
        if self.census:
            split = self.holding_out_share(f"With --validation_size={size}, the data", size / count)
        elif self.users is None:
            unseen, kept = np.split(np.random.default_rng(0).permutation(count), [size])
            split = self._split(kept, unseen)
        else:  # the first by name, so that one more user in the data is one more to train on
            split = self.holding_out(np.unique(self.users, return_inverse=True)[1] < size)
        return dataclasses.replace(split, held_out_name="validation", validation_size=size)

    def holding_out(self, unseen: np.ndarray) -> "Dataset":
        return self._split(np.flatnonzero(~unseen), np.flatnonzero(unseen))

    def holding_out_share(
        self, source: str, share: float, units: np.ndarray | None = None
    ) -> "Dataset":
        """By the census's coins."""
        assert self.census
        unseen = hold_out_by_coins(
            source, self.census, self.units() if units is None else units, share
        )
        return dataclasses.replace(
            self.holding_out(unseen), training_share=self.training_share * (1 - share)
        )

    def digests(self) -> np.ndarray:
        """Of each training row. Only copies share one."""
        return row_digests(*self.in_memory().train) if self.contents is None else self.contents

    def without_duplicates(self) -> "Dataset":
        """In both splits, since noisy evaluation takes each held-out row as a unit too."""
        kept, shown = (
            np.sort(np.unique(x, return_index=True)[1])
            for x in (self.digests(), row_digests(*self.held_out))
        )
        return dataclasses.replace(
            self._keeping(kept), held_out=Split(*(column[shown] for column in self.held_out))
        )

    def public_facts(self) -> tuple[str, ...]:
        """What was read from the data without noise, beside the number of rows or users."""
        if self.census:
            return ()
        if self.text and self.text.has_words and self.options.vocabulary is None:
            return ("the vocabulary, which comes from the held-out rows",)
        if self.table:
            columns = "the columns' names, types and notation"
            if self.table.schema.encoding > 1:
                columns = "the columns' names, types, scales and notation"
            labels = () if self.is_regression else ("the set of labels",)
            return columns, *labels, *(("the groups' names",) if self.groups else ())
        classes = "the set of labels" if self.classes else "the number of classes"
        inputs = "shape and scales" if self.options.scale_inputs and self.has_floats else "shape"
        return (f"{classes} and the inputs' {inputs}",)

    def not_covered(self, has_noisy_metrics: bool) -> tuple[str, ...]:
        """What a run's guarantee leaves out because of how this was read."""
        lacks_users = has_noisy_metrics and self.users is not None and self.held_out_users is None
        if lacks_users:
            return *self.public_facts(), "a person's other test rows, since those name no users"
        return self.public_facts()

    def exact_facts(self) -> dict[str, Any]:
        """For `private/`."""
        facts: dict[str, Any] = {
            "num_training_rows": len(self.train.labels),
            "num_held_out_rows": len(self.held_out.labels),
        }
        if self.table and self.table.hides_names and self.table.schema.has_header:
            facts["columns"] = [field.name for field in self.table.schema.fields]
        return facts | self.truncation()

    def outline(self) -> Outline:
        unit = "examples" if self.users is None else "users"
        schema = self.table and (
            self.table.schema.by_position() if self.table.hides_names else self.table.schema
        )
        public_count = () if self.is_count_noisy else (f"the number of training {unit}",)
        words = None
        if self.text and self.text.has_words:
            words = tuple(self.text.decode([token]) for token in range(self.num_classes))
        return Outline(
            count=self.count,
            unit=unit,
            is_count_noisy=self.is_count_noisy,
            has_noisy_facts=self.census is not None,
            num_classes=self.num_classes,
            classes=self.classes,
            input_shape=self.train.inputs.shape[1:],
            input_dtype=self.train.inputs.dtype.name,
            schema=schema,
            options=self.options,
            metric=self.metric,
            validation_size=self.validation_size,
            is_split_off=self.is_split_off,
            treated_as_public=public_count + self.public_facts(),
            words=words,
            record_form=self.text and self.text.form,
            input_scales=self.input_scales,
        )

    def fingerprint(self) -> str:
        """Of all that a run reads. It is not private."""
        # The rest of a schema shows in the rows.
        bounds = self.table and self.table.schema.target.bounds
        digest = hashlib.sha256(
            repr(
                (self.num_classes, self.classes, bounds, self.table and self.table.lengths)
            ).encode()
        )
        if self.is_count_noisy:
            digest.update(str(self.count).encode())
        for column in (*self.train, *self.held_out, *([] if self.users is None else [self.users])):
            digest.update(repr((column.shape, column.dtype.str)).encode())
            step = max(1, _VALUES_AT_ONCE // column[:1].size)
            for start in range(0, len(column), step):
                digest.update(column[start : start + step].tobytes())
        return digest.hexdigest()

    @property
    def metric(self) -> Metric:
        return Metric(self.held_out_name, self.task)

    def class_name(self, label: Any) -> str:
        return self.classes[label] if self.classes else f"{label:.6g}"

    def _split(self, kept: np.ndarray, unseen: np.ndarray) -> "Dataset":
        held_out = Split(*(np.asarray(select(column, unseen)) for column in self.train))
        users = None if self.users is None else self.users[unseen]
        groups = self.groups and self.groups._replace(held_out=self.groups.train[unseen])
        whole = dataclasses.replace(
            self, held_out=held_out, held_out_users=users, groups=groups, is_split_off=True
        )
        return whole._keeping(kept)

    def _keeping(self, kept: np.ndarray) -> "Dataset":
        return dataclasses.replace(
            self,
            train=Split(*(select(column, kept) for column in self.train)),
            source_rows=self.row_numbers()[kept],
            text=self.text and self.text._replace(truncated=self.text.truncated[kept]),
            users=None if self.users is None else self.users[kept],
            contents=None if self.contents is None else self.contents[kept],
            groups=self.groups and self.groups._replace(train=self.groups.train[kept]),
        )

    def truncation(self) -> dict[str, int]:
        """Counts over the training records. They have no noise, so they are not private."""
        if self.text is None:
            return {}
        emptied = (self.train.labels < 0).all(axis=1) if self.is_text else np.zeros(0)
        return {
            "truncated_records": int(self.text.truncated.sum()),
            "records_cut_to_their_prompt": int(emptied.sum()),
        }


def _check_lengths(name: str, split: Split) -> None:
    inputs, labels = split
    for part, array in zip(("inputs", "labels"), split, strict=True):
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} {part} are of type {array.dtype}. Encode them as numbers.")
        if array.ndim == 0 or 0 in array.shape:
            raise InputError(
                f"{name} {part} have shape {array.shape}. Give at least one example, one per row."
            )
    if len(inputs) != len(labels):
        raise InputError(
            f"{name} split has {len(inputs):,} inputs and {len(labels):,} labels. "
            "Give one label each."
        )


def _is_one_hot(labels: np.ndarray) -> bool:
    return bool(_one_hot_rows(labels).all())


def _one_hot_rows(labels: np.ndarray) -> np.ndarray:
    return np.isin(labels, (0, 1)).all(axis=1) & (labels.sum(axis=1) == 1)


def _check(name: str, split: Split) -> Split:
    _check_lengths(name, split)
    inputs, labels = split
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    # Otherwise one row would turn classes into tokens.
    elif labels.ndim == 2 and _one_hot_rows(labels).mean() > 0.5:
        raise InputError(f"{name} labels are one-hot only in part. Give one class per row.")
    if labels.ndim == 1:
        return Split(as_inputs(f"{name} inputs", inputs), _indices(f"{name} labels", labels, 0))
    if labels.ndim == 2 and labels.shape == inputs.shape:
        return Split(
            _indices(f"{name} tokens", inputs, 0), _indices(f"{name} labels", labels, -100)
        )
    raise InputError(
        f"{name} labels have shape {labels.shape}. Give one class per row, or one per input token."
    )


def as_inputs(name: str, inputs: np.ndarray) -> np.ndarray:
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    if inputs.dtype == np.uint8:
        return np.ascontiguousarray(inputs)
    with np.errstate(over="ignore"):
        inputs = np.ascontiguousarray(inputs, np.float32)
    finite = np.isfinite(inputs).reshape(len(inputs), -1).all(axis=1)
    if not finite.all():
        raise InputError(
            f"{name} are not finite in row {finite.argmin()}. Fill in or drop the missing values."
        )
    return inputs


def _indices(
    name: str, values: np.ndarray, least: int, rows: np.ndarray | None = None
) -> np.ndarray:
    wide = values.astype(np.float64)
    valid = (wide >= least) & (wide < MOST_CLASSES) & (np.floor(wide) == wide)
    if not valid.all():
        place = np.unravel_index(valid.argmin(), valid.shape)
        row = place[0] if rows is None else rows[place[0]]
        raise InputError(
            f"{name} hold {values[place]} in row {row}. Number them from 0, below {MOST_CLASSES:,}."
        )
    return values.astype(np.int32)
