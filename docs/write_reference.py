"""Writes reference/api.md from the docstrings, and reference/flags.md from the flags.

The tests fail if either is out of date.

python docs/write_reference.py
"""

import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from absl import flags

import jaxdp
from jaxdp.cli.main import COMMANDS, flags_of
from jaxdp.training.step import StepInfo

_MADE = "`python docs/write_reference.py` writes this page."
_API_INTRO = f"""# API

These names are the public interface. Every other module of jaxdp is internal, and may change.

The examples assume `import jax, jax.numpy as jnp, numpy as np, optax, jaxdp`. {_MADE}"""
_FLAGS_INTRO = f"""# Flags

Write a flag as `--name=value`. Turn a switch on with `--name`, and off with `--noname`. \
[Models](models.md) has the defaults that depend on the model. {_MADE}"""


def public_names() -> dict[ModuleType, dict[str, Any]]:
    """The functions and classes of `jaxdp`, and then those of each public subpackage."""
    subpackages = [getattr(jaxdp, name) for name in dir(jaxdp)]
    return {
        package: {
            f"{package.__name__}.{name}": getattr(package, name)
            for name in package.__all__
            if not inspect.ismodule(getattr(package, name))
        }
        for package in (jaxdp, *filter(inspect.ismodule, subpackages))
    }


def api_page() -> str:
    parts = [_API_INTRO]
    listed: list[Any] = []
    for package, named in public_names().items():
        links = [f"[`{name.split('.')[-1]}`](#{name.replace('.', '').lower()})" for name in named]
        parts += [f"## The package {package.__name__}", _prose(package), " · ".join(links)]
        for name, one in named.items():
            parts += _entry(name, one)
        listed += named.values()

    returned = [
        inspect.signature(one).return_annotation for one in listed if inspect.isfunction(one)
    ]
    results = {kind for kind in (*returned, StepInfo) if _is_ours(kind) and kind not in listed}
    parts += ["## Results", "The functions above return these. They are not imported by name."]
    for kind in sorted(results, key=lambda kind: (kind.__name__, kind.__module__)):
        parts += _entry(kind.__name__, kind, is_result=True)
    return "\n\n".join(filter(None, parts)) + "\n"


def flags_page() -> str:
    """A table for each group of flags. A flag that several commands share has one row."""
    commands_of: dict[tuple[str, str], list[str]] = {}
    group_of: dict[tuple[str, str], str] = {}
    for command in COMMANDS:
        defined = flags_of(command)
        for name, title in defined.titles.items():
            row = name, _flag_text(defined.values[name])
            commands_of.setdefault(row, []).append(command)
            group_of.setdefault(row, title or f"jaxdp {command}")
    lines = [_FLAGS_INTRO]
    for title in dict.fromkeys(group_of.values()):
        lines += ["", f"## {title}", "", "| flag | commands | what it does |", "|---|---|---|"]
        for (name, text), commands in commands_of.items():
            if group_of[name, text] == title:
                lines.append(f"| `--{name}` | {', '.join(commands)} | {text} |")
    return "\n".join(lines) + "\n"


def _flag_text(flag: flags.Flag) -> str:
    text = re.sub(r"^<.*?>: ", "", flag.help).split(";\n")[0].rstrip(".") + "."
    if choices := getattr(flag.parser, "enum_values", None):
        text += f" One of: {', '.join(choices)}."
    if flag.default:
        text += f" Default: {flag.default}."
    return text


def _is_ours(kind: Any) -> bool:
    return inspect.isclass(kind) and kind.__module__.startswith("jaxdp.")


def _entry(name: str, one: Any, is_result: bool = False) -> Iterator[str]:
    yield f"### {name}"
    if not inspect.isclass(one):
        yield f"`{one.__name__}{_signature(one)}`"
        yield _prose(one)
        return
    fields = _public_fields(one)
    # Results, errors and gradients are never built by hand.
    if not (is_result or fields or issubclass(one, Exception | jaxdp.PerExampleGrads)):
        yield f"`{one.__name__}{_signature(one)}`"
    yield _prose(one)
    if fields:
        yield f"Fields: {', '.join(f'`{field}`' for field in fields)}."
    members = [member for owner in filter(_is_ours, one.__mro__) for member in vars(owner)]
    for member in dict.fromkeys(members):
        if member.startswith("_") or member in fields:
            continue
        found = getattr(one, member)
        if isinstance(found, property | functools.cached_property):
            yield f"**`.{member}`** {_prose(found)}".strip()
        elif inspect.isroutine(found) and callable(found):
            yield f"**`.{member}{_signature(found)}`** {_prose(found)}".strip()


def _public_fields(kind: Any) -> list[str]:
    names = getattr(kind, "_fields", ())
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "init_with_output"):  # flax gives every module these two
        names = [name for name in names if name not in ("parent", "name")]
    return [name for name in names if not name.startswith("_")]


def _signature(one: Any) -> str:
    given = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(one).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<function .*? at 0x\w+>", "...", str(inspect.Signature(given)))


def _prose(one: Any) -> str:
    """A docstring as Markdown, with a list for its arguments and a block for its example."""
    text = inspect.getdoc(one) or ""
    if text.startswith(f"{getattr(one, '__name__', '')}("):  # dataclasses made this one up
        return ""
    parts = []
    for part in text.split("\n\n"):
        title, _, body = part.partition("\n")
        if title in ("Args:", "Attributes:"):
            items = [
                " ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(body))
            ]
            parts.append("\n".join(re.sub(r"^([\w, *]+):", r"- `\1`:", item) for item in items))
        elif title == "Example:":
            parts.append(f"```pycon\n{textwrap.dedent(body)}\n```")
        else:
            parts.append(" ".join(part.split()))
    return "\n\n".join(parts)


PAGES = {"reference/api.md": api_page, "reference/flags.md": flags_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (Path(__file__).parent / file).write_text(page(), encoding="utf-8")
