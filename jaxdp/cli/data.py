"""The flags that name the data, and what a user is told of how it was read."""

import functools
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from jaxdp.cli import devices
from jaxdp.cli.common import Definer, from_flags
from jaxdp.data.form import DECIMALS, DEFAULT_LENGTH, RECORDS, Form
from jaxdp.errors import InputError
from jaxdp.tasks import TASKS

if TYPE_CHECKING:
    from jaxdp.data.census import Census, UnlearntError
    from jaxdp.data.dataset import Dataset


def define_data_flags(define: Definer) -> None:
    define.title = "The data"
    kinds = "a .csv, .tsv, .parquet, .jsonl, .txt or .npz file, or a folder of images, IDX or .npy files"
    define.text("data", "digits", f"digits, tfds:NAME, {kinds}.")
    define.text("test_data", None, "A table, text or images to evaluate on. Default: a part of --data.")
    define.count("validation_size", None, "Evaluate on this many held-out training rows or users, not the test split.")
    define.switch("drop_duplicates", False, "Train on one of each set of exact copies, so that ε covers them all.")
    define.text("label", None, "A table's column to predict: its name, or its number from 0. Default: the last.")
    define.choice("task", None, list(TASKS), "What the label is. Default: classification, unless it is many numbers.")
    define.text("schema", None, "A JSON file of public facts on a table's columns: types, bounds and categories.")
    define.text("classes", None, "The public classes of a table or of images, with commas. Default: the common ones.")
    define.count("num_classes", None, "The public number of classes, or tokens, of arrays. Default: as most rows show.")
    define_layout_flags(define)
    define.switch("colour", None, "Whether images have colour; or --nocolour. Default: if many of them do.")
    define.count("image_size", None, "Cut and scale each image of a folder to a square of this many pixels.")
    define.count("max_length", None, f"The tokens kept of each text record. Default: {DEFAULT_LENGTH}.")
    define.choice("records", None, list(RECORDS), "What one record, the unit of privacy, is in a .txt. Default: lines.")
    define.text("prompt_field", None, "With --response_field, the .jsonl field that is given and not learnt.")
    define.text("response_field", None, "The .jsonl field to learn. Default: text, response, completion or answer.")
    define.text("vocabulary", None, "For lstm, a file of public text or words. Default: the data's common words.")


def define_layout_flags(define: Definer) -> None:
    define.switch("header", None, "Whether a table has a row of names; or --noheader. Default: as its cells show.")
    define.choice("decimal", None, list(DECIMALS), "A table's decimal mark. Default: as its cells show.")


def open_data(
    values: flags.FlagValues, text_model: str = "gpt", streams: bool = False, census: "Census | None" = None
) -> "Dataset":
    """A run that publishes under a guarantee gives its `census`, which a public data set does not need."""
    from jaxdp.data.census import UnlearntError
    from jaxdp.data.load import is_public, load
    from jaxdp.models.catalog import spec_of, tokenizer_for
    from jaxdp.models.tokenizer import words_in

    if getattr(values, "features", None) and values.mechanism != "none":
        _check_other_data(values.features, values.data)
    model, users = values.model or text_model, getattr(values, "users", None)
    vocabulary, words = functools.partial(tokenizer_for, model), words_in if spec_of(model).reads_words else None
    try:
        dataset = load(
            values.data, from_flags(Form, values), vocabulary, users, None if is_public(values.data) else census, words
        )
    except UnlearntError as error:
        raise _with_draft(error, Path(values.out)) from error
    dataset = dataset if streams else dataset.in_memory()
    return dataset if values.validation_size is None else dataset.with_validation(values.validation_size)


def _with_draft(error: "UnlearntError", folder: Path) -> InputError:
    from jaxdp.reports import folders

    path = folder / "private" / "schema.json"
    if not devices.is_writer() or folders.has_checkpoints(folder):
        return error
    if not path.exists():  # or it is the one that the user has corrected
        with folders.claimed(folder):
            folders.write_json(path, error.draft, 1)
    return InputError(
        f"{error.cause} A schema from its exact cells is in {path}. "
        f"Check that all it says is public, and then give schema={path}."
    )


def _check_other_data(source: str, data: str) -> None:
    """The frozen layers are published with the head, and its ε does not cover what they learnt."""
    from jaxdp.models.saved import read_result

    trained_on = str(read_result("features", source).get("settings", {}).get("data"))
    if len({os.path.realpath(os.path.expanduser(name)) for name in (trained_on, data)}) == 1:
        raise InputError(f"features={source} was trained on data={data}, so no ε would hold. Train it on public data.")


def tell_how_read(dataset: "Dataset") -> None:
    """On standard error, once the settings are known to be sound. None of it has noise."""
    notes, count = list(dataset.notes), len(dataset.train.labels)
    truncated, emptied = dataset.truncation().values() or (0, 0)
    if truncated:
        length = dataset.form.max_length
        lost = f" Of those, {emptied:,} keep none of their response." if emptied else ""
        notes.append(f"{truncated:,} of {count:,} training records are truncated to --max_length={length}.{lost}")
    if dataset.users is None and not dataset.is_streamed and (copies := count - len(set(dataset.digests().tolist()))):
        notes.append(
            f"{copies:,} training rows are exact duplicates of others, and ε is for one row. "
            "If they are one person's, give --drop_duplicates."
        )
    for note in notes:
        print(f"Not private: {note}", file=sys.stderr)
