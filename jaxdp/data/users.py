"""Reads text records together with the users that they belong to."""

import dataclasses
import itertools
from pathlib import Path

from jaxdp.data.identity import digests, fold, names_a_person, note_on_users
from jaxdp.data.lines import JSON_LINES, open_lines, read_objects, suffix_of
from jaxdp.data.options import DataOptions
from jaxdp.data.records import Record, objects_in, read_records
from jaxdp.errors import InputError


def notes_on_fields(path: Path) -> tuple[str, ...]:
    """Points out a field of a .jsonl file that seems to name the records' users."""
    if suffix_of(path) not in JSON_LINES:
        return ()
    with open_lines(path) as lines:
        objects = (found for _, found in read_objects(path, lines))
        first = next(objects)
        name = next(filter(names_a_person, first), None)
        values = (
            [fold(str(found[name])) for found in itertools.chain([first], objects) if name in found]
            if name
            else []
        )
    return (
        note_on_users(name, digests(value.encode(errors="replace") for value in values))
        if name
        else ()
    )


def names_users(path: Path, options: DataOptions, users: str) -> bool:
    """Whether any of a file's records has a user, as `read_owned_records` would find it."""
    if not path.is_file():
        return False
    if suffix_of(path) == ".txt":
        with open_lines(path) as lines:
            return users.casefold() == "speaker" and any(
                line.strip().endswith(":") for line in lines
            )
    return any(fold(users) in map(fold, found) for _, found in objects_in(path, options))


def read_owned_records(
    path: Path, options: DataOptions, users: str
) -> tuple[list[Record], list[str]]:
    """`users` is a field or a column, or `speaker` for a play."""
    if suffix_of(path) != ".txt":
        records = read_records(path, options)
        names = read_records(path, DataOptions(response_field=users))
    elif users.casefold() == "speaker":
        records, names = _speeches(path, options)
    else:
        raise InputError(
            f"--users={users} names a field, and a .txt file has none. "
            "For a play, use --users=speaker."
        )
    folded = [fold(str(name)) for name in names]
    if not all(folded):
        raise InputError(
            f"{path}, record {folded.index('') + 1}, has an empty user. Give each record's user."
        )
    return records, folded


def _speeches(path: Path, options: DataOptions) -> tuple[list[Record], list[Record]]:
    records: list[Record] = []
    names: list[Record] = []
    for speech in read_records(path, dataclasses.replace(options, records="paragraphs")):
        name, *lines = str(speech).split("\n")
        if not name.endswith(":"):
            raise InputError(
                f"{path} has a paragraph that starts '{name[:40]}'. "
                "Start each with a line like 'NAME:'."
            )
        spoken = ["\n".join(lines)] if lines and options.records == "paragraphs" else lines
        records += spoken
        names += [name[:-1]] * len(spoken)
    if not records:
        raise InputError(
            f"{path} holds speakers and no speech. Put each one's lines under the name."
        )
    return records, names
