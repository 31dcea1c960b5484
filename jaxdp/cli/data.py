"""The flags that name the data, and what a user is told of how it was read."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from jaxdp.cli import devices
from jaxdp.cli.common import from_flags
from jaxdp.cli.definer import Definer
from jaxdp.data.options import DataOptions
from jaxdp.errors import InputError
from jaxdp.options import fields_by_flag

if TYPE_CHECKING:
    from jaxdp.data.census import Census, UnlearntError
    from jaxdp.data.dataset import Dataset
    from jaxdp.training.settings import Settings


def define_data_flags(define: Definer, has_groups: bool = False) -> None:
    define.title = "The data"
    kinds = (
        "a .csv, .tsv, .xlsx, .parquet, .json, .jsonl, .txt or .npz file, "
        "or a folder of images, IDX or .npy files"
    )
    define.text("data", "digits", f"digits, tfds:NAME, {kinds}.")
    define.count(
        "validation_size",
        None,
        "Evaluate on this many held-out training rows or users, not the test split.",
    )
    unread = set() if has_groups else {"group"}
    define.groups(DataOptions, only=fields_by_flag(DataOptions).keys() - unread)


def open_data(
    values: flags.FlagValues,
    settings: "Settings",
    census: "Census | None" = None,
    streams: bool = False,
    is_old_run: bool = False,
    text_model: str = "gpt",
) -> "Dataset":
    """A run that publishes under a guarantee gives its `census`.

    An old run is one that began in format 1 or 2, and is now resumed.
    """
    from jaxdp.data.census import UnlearntError
    from jaxdp.training.reading import read_with

    options = from_flags(DataOptions, values)
    if is_old_run:
        options = dataclasses.replace(options, encoding=1)
    try:
        dataset = read_with(values.data, settings, options, census, text_model)
    except UnlearntError as error:
        raise _with_draft(error, Path(values.out)) from error
    dataset = dataset if streams else dataset.in_memory()
    return (
        dataset
        if values.validation_size is None
        else dataset.with_validation(values.validation_size)
    )


def _with_draft(error: "UnlearntError", folder: Path) -> InputError:
    from jaxdp.reports import folders

    path = folder / "private" / "schema.json"
    if not devices.is_writer() or folders.has_checkpoints(folder):
        return error
    if not path.exists():  # or it is the one that the user has corrected
        with folders.claimed(folder):
            folders.write_json(path, error.draft, 1)
    return InputError(
        f"{error.cause}{error.advice} A schema from its exact cells is in {path}. "
        f"Check that all it says is public, and then give --schema={path}."
    )


def tell_how_read(dataset: "Dataset") -> None:
    """On standard error, once the settings are known to be sound. None of it has noise."""
    notes, count = list(dataset.notes), len(dataset.train.labels)
    truncated, emptied = dataset.truncation().values() or (0, 0)
    if truncated:
        length = dataset.options.max_length
        lost = f" Of those, {emptied:,} keep none of their response." if emptied else ""
        notes.append(
            f"{truncated:,} of {count:,} training records are truncated to "
            f"--max_length={length}.{lost}"
        )
    if (
        dataset.users is None
        and not dataset.is_streamed
        and (copies := count - len(set(dataset.digests().tolist())))
    ):
        notes.append(
            f"{copies:,} training rows are exact duplicates of others, and ε is for one row. "
            "If they are one person's, give --drop_duplicates."
        )
    for note in notes:
        print(f"Not private: {note}", file=sys.stderr)
