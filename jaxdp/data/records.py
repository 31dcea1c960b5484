"""Reads the lines and the records of a .txt or a JSON Lines file."""

import contextlib
import gzip
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from jaxdp.data.identity import fold
from jaxdp.data.limits import check_size
from jaxdp.data.options import DataOptions
from jaxdp.errors import InputError

Record: TypeAlias = str | tuple[str, str]  # a text, or a prompt and its response

JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".txt", *JSON_LINES)
MOST_CHARACTERS, MOST_UNPACKED = 2**20, 2 * 2**30
_USUAL_FIELDS = (
    ("prompt", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("text",),
)


def suffix_of(path: Path) -> str:
    """In lower case, and before any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(path: Path, options: DataOptions) -> list[Record]:
    """Reads the records of a text file.

    Args:
        path: a .txt or a .jsonl file.
        options: says what a record is, or which fields hold it.

    Returns:
        Each record's text, or its prompt and its response.

    Example:
        >>> _ = Path("notes.txt").write_text("one\\ntwo")
        >>> read_records(Path("notes.txt"), DataOptions())
        ['one', 'two']
    """
    if suffix_of(path) not in SUFFIXES or not path.is_file():
        raise InputError(f"{path} is not a text file that exists. Give a .txt or a .jsonl file.")
    check_size(str(path), path.stat().st_size)
    plain = suffix_of(path) == ".txt"
    for name in ("prompt_field", "response_field") if plain else ("records",):
        if getattr(options, name) is not None:
            raise InputError(
                f"--{name}={getattr(options, name)} has no effect on a {path.suffix} file. Drop it."
            )
    with open_lines(path) as lines:
        records = list(
            _plain(map(str.strip, lines), options.records == "paragraphs")
            if plain
            else _json(path, lines, options)
        )
    if not records:
        raise InputError(f"{path} holds no records. Give at least one line of text.")
    return records


@contextlib.contextmanager
def open_lines(path: Path) -> Iterator[Iterator[str]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield _lines(path, iter(lambda: file.readline(MOST_CHARACTERS + 1), ""))
    except UnicodeError as error:
        raise InputError(
            f"{path} is not valid UTF-8 text ({error.__class__.__name__}). Save it as UTF-8."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is no whole gzip file ({error}). Compress it again.") from error


def _lines(path: Path, lines: Iterable[str]) -> Iterator[str]:
    size = 0
    for number, line in enumerate(lines, start=1):
        size += len(line)
        if size > MOST_UNPACKED and path.suffix.lower() == ".gz":
            raise InputError(f"{path} unpacks to over {MOST_UNPACKED // 2**30} GiB. Use a subset.")
        if len(line) > MOST_CHARACTERS:
            raise InputError(
                f"{path}, line {number}, has over {MOST_CHARACTERS:,} characters. "
                "Split it into records."
            )
        if "\0" in line:
            raise InputError(
                f"{path}, line {number}, holds a NUL, as UTF-16 and binary files do. "
                "Save it as UTF-8."
            )
        # Files that were joined have a byte-order mark on later lines too.
        yield line.lstrip("\ufeff")


def _plain(lines: Iterable[str], paragraphs: bool) -> Iterable[Record]:
    if paragraphs:
        return ("\n".join(group) for filled, group in itertools.groupby(lines, bool) if filled)
    return filter(None, lines)


def read_objects(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number, and its object."""
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line:
            continue
        place = f"{path}, line {number},"
        try:
            # A number stays as it was written.
            found = json.loads(line, parse_int=str, parse_float=str)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{place} is not JSON ({error}). Write one whole object on each line."
            ) from error
        if not isinstance(found, dict):
            raise InputError(
                f'{place} is not an object. Write one on each line, such as {{"text": "..."}}.'
            )
        yield number, found


def _json(path: Path, lines: Iterable[str], options: DataOptions) -> Iterator[Record]:
    fields = None
    for number, found in read_objects(path, lines):
        place = f"{path}, line {number},"
        fields = fields or _choose_fields(place, found, options)
        texts = [_field(place, found, name) for name in fields]
        yield texts[0] if len(texts) == 1 else (texts[0], texts[1])


def _choose_fields(place: str, first: dict[str, Any], options: DataOptions) -> tuple[str, ...]:
    if options.response_field is not None:
        return (
            (options.response_field,)
            if options.prompt_field is None
            else (options.prompt_field, options.response_field)
        )
    usual = [fields for fields in _USUAL_FIELDS if set(fields) <= set(map(fold, first))]
    if len(usual) != 1 or options.prompt_field is not None:
        raise InputError(
            f"{place} has the fields {', '.join(list(first)[:8])[:200]}, and which to "
            "learn is unclear. "
            "Name it with --response_field=NAME, and any prompt with --prompt_field=NAME; or for a "
            "table, --label=NAME."
        )
    return usual[0]


def _field(place: str, found: dict[str, Any], name: str) -> str:
    values = [value for key, value in found.items() if fold(key) == fold(name)]
    if len(values) != 1 or not isinstance(values[0], str):
        raise InputError(
            f"{place} needs one field '{name}' that holds text. Fix or remove that line."
        )
    try:
        values[0].encode()
    except UnicodeError as error:
        raise InputError(
            f"{place} holds half of a surrogate pair in '{name}'. Fix or remove that line."
        ) from error
    return values[0]
