"""An `.npz` archive of x_train, y_train, x_test and y_test."""

import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from jaxdp.data.dataset import Dataset, Split, check_size
from jaxdp.errors import InputError

_NAMES = ("x_train", "y_train", "x_test", "y_test")


def load_npz(path: Path) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [_member(path, archive, name) for name in _NAMES]
            check_size(str(path), sum(member.file_size for member in members))
            arrays = [np.lib.format.read_array(archive.open(member), allow_pickle=False) for member in members]
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, tokenize.TokenError) as error:
        raise InputError(
            f"{path} is truncated, or is not an archive of numeric arrays ({error}). Save it again with numpy.savez."
        ) from error
    return Dataset.checked(str(path), Split(*arrays[:2]), Split(*arrays[2:]))


def _member(path: Path, archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    found = [member for member in archive.infolist() if member.filename.lower() == f"{name}.npy"]
    if len(found) != 1:
        held = ", ".join(filename.removesuffix(".npy") for filename in archive.namelist()[:8]) or "nothing"
        raise InputError(f"{path} needs one {name}, but holds {held}. Save it with the names {', '.join(_NAMES)}.")
    return found[0]
