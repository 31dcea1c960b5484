"""Reads the rows that a finished run is applied to. They need no labels."""

import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdp.data.dataset import as_inputs
from jaxdp.data.identity import fold
from jaxdp.data.idx import holds_idx
from jaxdp.data.images import IMAGE_SUFFIXES, find_images, read_images
from jaxdp.data.limits import check_size
from jaxdp.data.lines import suffix_of
from jaxdp.data.npy import holds_npy
from jaxdp.data.options import DataOptions
from jaxdp.data.records import messages_in, objects_in, prompt_of, read_records
from jaxdp.data.sources import load
from jaxdp.errors import InputError

_PROMPT_FIELDS = ("prompt", "question", "instruction", "text", "messages", "conversations")


class NewRows(NamedTuple):
    inputs: np.ndarray
    files: list[str] | None = None
    notes: tuple[str, ...] = ()


def read_inputs(data: str, shape: tuple[int, ...], are_pixels: bool) -> NewRows:
    """An array, images, or the test split of a data set."""
    path = Path(os.path.expanduser(data))
    is_array = path.suffix.lower() in (".npy", ".npz")
    if path.suffix.lower() in IMAGE_SUFFIXES or (
        path.is_dir() and not holds_npy(path) and not holds_idx(path)
    ):
        if not are_pixels or len(shape) < 2 or shape[2:] not in ((), (3,)):
            raise InputError(
                f"The run was not trained on 8-bit pictures like --data={data}. "
                "Give arrays like its own."
            )
        paths, notes = find_images(path)
        return NewRows(read_images(paths, shape), list(map(str, paths)), notes)
    inputs = (
        as_inputs(f"{path}: the inputs", _read_array(path))
        if is_array
        else load(data).held_out.inputs
    )
    check_like(f"--data={data}", inputs, shape, are_pixels)
    return NewRows(inputs)


def check_like(source: str, inputs: np.ndarray, shape: tuple[int, ...], are_pixels: bool) -> None:
    if inputs.shape[1:] != shape or (inputs.dtype == np.uint8) != are_pixels:
        raise InputError(
            f"{source} has {inputs.dtype} rows of shape {inputs.shape[1:]}, and the run took "
            f"{'uint8' if are_pixels else 'float'} rows of shape {shape}. Give them the same way."
        )


def read_prompts(data: str, options: DataOptions) -> list[Any]:
    """A prompt ends in a line break, as it did in training. Other text is simply continued.

    A conversation is cut before any last turn of the assistant's.
    """
    path = Path(os.path.expanduser(data))
    if suffix_of(path) == ".txt" or not path.is_file():
        return list(map(str, read_records(path, DataOptions(records=options.records))))
    named = options.response_field and (options.prompt_field or options.response_field)
    objects = list(objects_in(path, DataOptions(response_field=named)))
    if not objects:
        raise InputError(f"{path} holds no records. Give at least one line of text.")
    first = {fold(key): key for key in objects[0][1]}
    wanted = [named] if named else _PROMPT_FIELDS
    name = next((name for name in wanted if fold(name) in first), wanted[0])
    if isinstance(objects[0][1].get(key := first.get(fold(name), name)), list):
        chats = (messages_in(place, found.get(key)) for place, found in objects)
        return [chat[:-1] if chat[-1]["role"] == "assistant" else chat for chat in chats]
    ending = "" if name == (options.response_field or "text") else "\n"  # after a prompt
    return [prompt_of(place, found, name, options.encoding) + ending for place, found in objects]


def _read_array(path: Path) -> np.ndarray:
    check_size(str(path), path.stat().st_size)
    try:
        found = np.load(path, allow_pickle=False)
        if not isinstance(found, np.ndarray):
            with found:
                names = [
                    name for name in found.files if name.lower() in ("x", "x_test")
                ] or found.files
                if len(names) != 1:
                    raise InputError(
                        f"{path} holds {len(names)} arrays that could be the inputs. "
                        "Save them as x."
                    )
                check_size(
                    str(path), sum(member.file_size for member in zipfile.ZipFile(path).infolist())
                )
                found = found[names[0]]
        if found.dtype.kind not in "biuf" or not found.ndim or not found.size:
            raise ValueError(f"it holds {found.dtype} of shape {found.shape}")
    except (InputError, PermissionError):
        raise
    # Zipfile, zlib and numpy's header parser raise a dozen kinds between them.
    except Exception as error:
        raise InputError(
            f"{path} is truncated, or holds no rows of numbers ({error}). Save it again."
        ) from error
    return found
