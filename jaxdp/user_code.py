"""Runs the code that a flag names as FILE.py:NAME."""

import contextlib
import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxdp.errors import InputError


def names_code(source: str | None) -> bool:
    return ".py:" in str(source).lower() or str(source).lower().endswith(".py")


def file_of(setting: str, source: str) -> Path:
    path = Path(os.path.expanduser(source.rpartition(":")[0]))
    if not path.is_file():
        raise InputError(f"--{setting}={source} names no file. Write it as FILE.py:NAME.")
    return path


def read_name(setting: str, source: str, fix: str) -> Any:
    """The file may import its neighbours, as a script can."""
    path = file_of(setting, source)
    sys.path.append(str(path.resolve().parent))
    with told_in_one_line(setting, source, fix):
        return runpy.run_path(str(path))[source.rpartition(":")[2]]


@contextlib.contextmanager
def told_in_one_line(setting: str, source: str, fix: str) -> Iterator[None]:
    """A fault in the user's code is bad input, and gets no traceback."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames, file = traceback.extract_tb(error.__traceback__), str(file_of(setting, source))
        place = "".join(
            [f" at line {frame.lineno}" for frame in frames if frame.filename == file][-1:]
        )
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"--{setting}={source} failed{place} with {type(error).__name__}: {cause}. {fix}"
        ) from error
