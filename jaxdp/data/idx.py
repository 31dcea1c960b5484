"""A folder of IDX files, as MNIST and its relatives are published."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.limits import OR_STREAM, check_size
from jaxdp.errors import InputError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def holds_idx(folder: Path) -> bool:
    return any(re.search(r"[-_.]idx\d", path.name, re.IGNORECASE) for path in folder.iterdir())


def load_idx(folder: Path) -> Dataset:
    train, test = (
        Split(_read(_find(folder, names, "images", 3)), _read(_find(folder, names, "labels", 1)))
        for names in (["train"], ["t10k", "test"])
    )
    return Dataset.checked(str(folder), train, test)


def _find(folder: Path, splits: list[str], part: str, rank: int) -> Path:
    pattern = re.compile(
        rf"([^.].*[-_])?({'|'.join(splits)})[-_]{part}[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE
    )
    found = sorted(
        path for path in folder.iterdir() if pattern.fullmatch(path.name) and path.is_file()
    )
    if not found:
        raise InputError(
            f"{folder} has no {splits[0]}-{part}-idx{rank}-ubyte[.gz]. "
            "Put all four IDX files there."
        )
    # A file beside its own archive is no ambiguity.
    if (
        len({re.sub(r"[-_.]|\.gz$", "", path.name.lower().removesuffix(".gz")) for path in found})
        > 1
    ):
        raise InputError(
            f"{folder} holds both {found[0].name} and {found[-1].name}. "
            "Keep one data set to a folder."
        )
    return found[0]


def _read(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            zeros, code, rank = struct.unpack(">HBB", file.read(4))
            if zeros or code not in _DTYPES or not 1 <= rank <= 4:
                raise InputError(
                    f"{path} is not an IDX file. If it is compressed, end its name in .gz."
                )
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            size = math.prod(shape) * np.dtype(_DTYPES[code]).itemsize
            check_size(str(path), size, fix=OR_STREAM)
            content = file.read(size + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Download it again.") from error
    if len(content) != size:
        fault = "truncated" if len(content) < size else "too long"
        raise InputError(
            f"{path} is {fault}: its header promises {size:,} bytes. Download it again."
        )
    return np.frombuffer(content, _DTYPES[code]).reshape(shape)
