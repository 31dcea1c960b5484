"""Writes api.md from the docstrings, and flags.md from the flags. The tests fail if either is out of date.

python docs/write_reference.py
"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxdp
from jaxdp.cli.main import COMMANDS, parse
from jaxdp.models.model import Model
from jaxdp.models.tokenizer import Tokenizer
from jaxdp.training.step import StepInfo

_MADE = "`python docs/write_reference.py` writes this page."


def api_page() -> str:
    named = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (jaxdp, jaxdp.attacks)
        for name in module.__all__
    }
    del named["jaxdp.attacks"]
    results = [inspect.signature(one).return_annotation for one in named.values() if inspect.isfunction(one)]
    kinds = {
        kind.__name__: kind for kind in (*results, StepInfo, Tokenizer) if _is_ours(kind) and kind not in named.values()
    }
    parts = ["# API", f"These names are the public interface, and submodules are internal. {_MADE}"]
    parts += ["The examples assume `import jax, jax.numpy as jnp, numpy as np, optax, jaxdp`."]
    parts += [" · ".join(f"[`{name.removeprefix('jaxdp.')}`](#{name.replace('.', '').lower()})" for name in named)]
    parts += [part for name, one in named.items() for part in _entry("##", name, one)]
    parts += ["## Results", "What the functions above return. They are not imported by name."]
    parts += [part for name in sorted(kinds) for part in _entry("###", name, kinds[name], is_result=True)]
    return "\n\n".join(filter(None, parts)) + "\n"


def flags_page() -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for command in COMMANDS:
        values = parse([command])
        for flag in map(values.__getitem__, values):
            choices = getattr(flag.parser, "enum_values", None)
            text = re.sub(r"^<.*?>: ", "", flag.help).split(";\n")[0].rstrip(".") + "."
            text += f" One of: {', '.join(choices)}." if choices else ""
            text += f" Default: {flag.default}." if flag.default else ""
            rows.setdefault((flag.name, text), []).append(command)
    lines = [f"| `--{name}` | {', '.join(commands)} | {text} |" for (name, text), commands in sorted(rows.items())]
    return "\n".join(["# Flags", "", _MADE, "", "| flag | commands | does |", "|---|---|---|", *lines]) + "\n"


def _is_ours(kind: Any) -> bool:
    return inspect.isclass(kind) and kind.__module__.startswith("jaxdp.")


def _entry(level: str, name: str, one: Any, is_result: bool = False) -> Iterator[str]:
    yield f"{level} {name}"
    if not inspect.isclass(one):
        yield from (f"`{one.__name__}{_signature(one)}`", _prose(one))
        return
    fields = [x.name for x in dataclasses.fields(one)] if dataclasses.is_dataclass(one) else getattr(one, "_fields", ())
    # A model's fields describe its insides, and gradients are never built by hand.
    fields = [x for x in fields if x[0] != "_" and (not issubclass(one, Model) or x in ("tokenizer", "lora_rank"))]
    if not (is_result or fields or issubclass(one, Exception | jaxdp.PerExampleGrads)):
        yield f"`{one.__name__}{_signature(one)}`"
    yield _prose(one)
    yield f"Fields: {', '.join(f'`{field}`' for field in fields)}." * bool(fields)
    owners = [one, Model] if issubclass(one, Model) else [one]
    for member in dict.fromkeys(
        key for owner in owners for key in vars(owner) if key[0] != "_" and key not in (*fields, "variables")
    ):
        found = getattr(one, member)
        if isinstance(found, property) or inspect.isroutine(found):
            yield f"**`.{member}{_signature(found) if callable(found) else ''}`** {_prose(found)}".strip()


def _signature(one: Any) -> str:
    given = [x.replace(annotation=x.empty) for x in inspect.signature(one).parameters.values() if x.name != "self"]
    return re.sub(r"<function .*? at 0x\w+>", "...", str(inspect.Signature(given)))


def _prose(one: Any) -> str:
    """A docstring as Markdown, with a list for its arguments and a block for its example."""
    text, parts = inspect.getdoc(one) or "", []
    for part in [] if text.startswith(f"{getattr(one, '__name__', '')}(") else text.split("\n\n"):
        title, _, body = part.partition("\n")
        if title in ("Args:", "Attributes:"):
            items = re.split(r"\n(?=\S)", textwrap.dedent(body))
            parts.append("\n".join(re.sub(r"^([\w, ]+):", r"- `\1`:", " ".join(item.split())) for item in items))
        else:
            parts.append(f"```pycon\n{textwrap.dedent(body)}\n```" if title == "Example:" else " ".join(part.split()))
    return "\n\n".join(parts)


PAGES = {"api.md": api_page, "flags.md": flags_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (Path(__file__).parent / file).write_text(page(), encoding="utf-8")
