"""Reads the records of a file of text, of JSON or of a table."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from jaxdp.data.identity import fold
from jaxdp.data.limits import check_size
from jaxdp.data.lines import JSON_LINES, json_array, open_lines, read_objects, suffix_of
from jaxdp.data.options import DataOptions
from jaxdp.errors import InputError

# A text, a prompt and its response, or messages with a role and a content each.
Record: TypeAlias = str | tuple[str, str] | Sequence[Mapping[str, str]]

SUFFIXES = (".txt", *JSON_LINES)
_USUAL_FIELDS = (
    ("prompt", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("text",),
)
# Files with these often have the whole record as `text` too, which then comes first.
_OTHER_FIELDS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("messages",),
    ("conversations",),
)
_CONTEXTS = ("input", "context")  # which follow an instruction in its prompt
_ROLES = {"system": "system", "user": "user", "assistant": "assistant"}
_ROLES |= {"human": "user", "gpt": "assistant"}


def read_records(path: Path, options: DataOptions) -> list[Record]:
    """Reads the records of a text file.

    Args:
        path: a .txt, .jsonl or .json file, or with a `response_field`, any table.
        options: says what a record is, or which fields hold it.

    Returns:
        Each record's text, its prompt and its response, or its messages.

    Example:
        >>> _ = Path("notes.txt").write_text("one\\ntwo")
        >>> read_records(Path("notes.txt"), DataOptions())
        ['one', 'two']
    """
    if not path.is_file():
        raise InputError(f"{path} is not a text file that exists. Give a .txt or a .jsonl file.")
    if suffix_of(path) not in (*SUFFIXES, ".json") and options.response_field is None:
        raise InputError(
            f"{path} is not a text file. Give a .txt or a .jsonl file, or name the table's column "
            "to learn with --response_field, and any prompt with --prompt_field."
        )
    check_size(str(path), path.stat().st_size)
    plain = suffix_of(path) == ".txt"
    for name in ("prompt_field", "response_field") if plain else ("records",):
        if getattr(options, name) is not None:
            raise InputError(
                f"--{name}={getattr(options, name)} has no effect on a {path.suffix} file. Drop it."
            )
    if plain:
        with open_lines(path) as lines:
            records = list(_plain(map(str.strip, lines), options.records == "paragraphs"))
    else:
        records = list(_of_objects(objects_in(path, options), options))
    if not records:
        raise InputError(f"{path} holds no records. Give at least one line of text.")
    return records


def _plain(lines: Iterable[str], paragraphs: bool) -> Iterable[Record]:
    if paragraphs:
        return ("\n".join(group) for filled, group in itertools.groupby(lines, bool) if filled)
    return filter(None, lines)


def objects_in(path: Path, options: DataOptions) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object or row of a file, with its place for a message."""
    if suffix_of(path) in JSON_LINES:
        with open_lines(path) as lines:
            yield from ((f"{path}, line {n},", found) for n, found in read_objects(path, lines))
    elif suffix_of(path) == ".json":
        yield from ((f"{path}, record {n},", x) for n, x in enumerate(json_array(path), start=1))
    else:
        from jaxdp.data.tables.texts import objects_of  # pyarrow is slow to import

        yield from objects_of(path, options)


def _of_objects(
    objects: Iterable[tuple[str, dict[str, Any]]], options: DataOptions
) -> Iterator[Record]:
    fields, is_chat = None, False
    for place, found in objects:
        if fields is None:
            fields = _choose_fields(place, found, options)
            is_chat = len(fields) == 1 and isinstance(_value(found, fields[0]), list)
        if is_chat:
            yield _messages(place, _value(found, fields[0]))
        elif len(fields) == 1:
            yield _field(place, found, fields[0])
        else:
            prompt = prompt_of(place, found, fields[0], options.encoding)
            yield prompt, _field(place, found, fields[1])


def prompt_of(place: str, found: dict[str, Any], name: str, encoding: int) -> str:
    """An instruction is followed by its input, if it has one."""
    contexts = _CONTEXTS if fold(name) == "instruction" and encoding > 1 else ()
    parts = [_field(place, found, one) for one in contexts if _value(found, one) is not None]
    return "\n\n".join([_field(place, found, name), *filter(str.strip, parts)])


def messages_in(place: str, turns: Any) -> list[dict[str, str]]:
    """A turn has a role and a content, or as ShareGPT writes them, a `from` and a `value`."""
    if not (isinstance(turns, list) and turns and all(isinstance(one, dict) for one in turns)):
        raise InputError(
            f'{place} needs a list of messages, like [{{"role": "user", "content": "Hi"}}]. '
            "Fix or remove it."
        )
    messages = []
    for turn in turns:
        names = ("role", "content") if _value(turn, "from") is None else ("from", "value")
        role, content = (_field(place, turn, name) for name in names)
        if fold(role) not in _ROLES or _value(turn, "tool_calls"):
            raise InputError(
                f"{place} has a tool's call, or the role '{role[:40]}'. "
                "Use only the text of a system, a user and an assistant."
            )
        messages.append({"role": _ROLES[fold(role)], "content": content})
    return messages


def _messages(place: str, turns: Any) -> Record:
    messages = messages_in(place, turns)
    if not any(message["role"] == "assistant" for message in messages):
        raise InputError(f"{place} has no assistant's turn to learn. Add one, or remove it.")
    return messages


def _choose_fields(place: str, first: dict[str, Any], options: DataOptions) -> tuple[str, ...]:
    if options.response_field is not None:
        return (
            (options.response_field,)
            if options.prompt_field is None
            else (options.prompt_field, options.response_field)
        )
    usual, others = (
        [fields for fields in known if set(fields) <= set(map(fold, first))]
        for known in (_USUAL_FIELDS, _OTHER_FIELDS)
    )
    usual = usual or others
    if len(usual) != 1 or options.prompt_field is not None:
        raise InputError(
            f"{place} has the fields {', '.join(list(first)[:8])[:200]}, and which to "
            "learn is unclear. "
            "Name it with --response_field=NAME, and any prompt with --prompt_field=NAME; or for a "
            "table, --label=NAME."
        )
    return usual[0]


def _value(found: dict[str, Any], name: str) -> Any:
    """None unless exactly one field has this name, in any letter case."""
    values = [value for key, value in found.items() if fold(key) == fold(name)]
    return values[0] if len(values) == 1 else None


def _field(place: str, found: dict[str, Any], name: str) -> str:
    if not isinstance(value := _value(found, name), str):
        raise InputError(
            f"{place} needs one field '{name}' that holds text. Fix or remove that line."
        )
    try:
        value.encode()
    except UnicodeError as error:
        raise InputError(
            f"{place} holds half of a surrogate pair in '{name}'. Fix or remove that line."
        ) from error
    return value
