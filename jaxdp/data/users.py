"""Reads text records together with the users that they belong to."""

import dataclasses
import unicodedata
from pathlib import Path

from jaxdp.data.records import Record, read_records
from jaxdp.data.text_format import TextFormat
from jaxdp.errors import InputError


def fold_user(name: str) -> str:
    """One spelling for a name, whatever its case, spaces or way of writing an accent. Two would be two users."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def read_owned_records(path: Path, form: TextFormat, users: str) -> tuple[list[Record], list[str]]:
    """`users` is a field of a .jsonl file, or `speaker` for a play."""
    if path.suffix.lower() != ".txt":
        records, names = read_records(path, form), read_records(path, TextFormat(response_field=users))
    elif users.casefold() == "speaker":
        records, names = _speeches(path, form)
    else:
        raise InputError(f"users={users} names a field, and a .txt file has none. For a play, use users=speaker.")
    folded = [fold_user(str(name)) for name in names]
    if not all(folded):
        raise InputError(f"{path}, record {folded.index('') + 1}, has an empty user. Give each record's user.")
    return records, folded


def _speeches(path: Path, form: TextFormat) -> tuple[list[Record], list[Record]]:
    records: list[Record] = []
    names: list[Record] = []
    for speech in read_records(path, dataclasses.replace(form, records="paragraphs")):
        name, *lines = str(speech).split("\n")
        if not name.endswith(":"):
            raise InputError(f"{path} has a paragraph that starts '{name[:40]}'. Start each with a line like 'NAME:'.")
        spoken = ["\n".join(lines)] if lines and form.records == "paragraphs" else lines
        records += spoken
        names += [name[:-1]] * len(spoken)
    if not records:
        raise InputError(f"{path} holds speakers and no speech. Put each one's lines under the name.")
    return records, names
