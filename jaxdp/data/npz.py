"""An `.npz` archive of x_train, y_train, x_test and y_test."""

import contextlib
import dataclasses
import zipfile
from pathlib import Path

import numpy as np

from jaxdp.data.dataset import ARRAY_NAMES, Dataset, Split
from jaxdp.data.identity import fold, names_a_person, note_on_users
from jaxdp.data.limits import OR_STREAM, check_size
from jaxdp.errors import InputError


def load_npz(path: Path, users: str | None = None) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            stems = (Path(name).stem.lower() for name in archive.namelist())
            owners = [users.lower()] if users is not None else [*filter(names_a_person, stems)][:1]
            members = [_member(path, archive, name) for name in (*ARRAY_NAMES, *owners)]
            check_size(str(path), sum(member.file_size for member in members), fix=OR_STREAM)
            arrays = [_read(archive, member) for member in members[:4]]
            # A name that only looks like users must not spoil the file.
            with contextlib.suppress(ValueError) if users is None else contextlib.nullcontext():
                arrays += [_read(archive, member) for member in members[4:]]
    except (InputError, PermissionError):
        raise
    # Zipfile, zlib and numpy's header parser raise a dozen kinds between them.
    except Exception as error:
        raise InputError(
            f"{path} is truncated, or is not an archive of numeric arrays ({error}). "
            "Save it again with numpy.savez."
        ) from error
    dataset = Dataset.checked(str(path), Split(*arrays[:2]), Split(*arrays[2:4]))
    if users is None:
        return (
            dataclasses.replace(dataset, notes=note_on_users(owners[0], arrays[4]))
            if arrays[4:]
            else dataset
        )
    return dataclasses.replace(dataset, users=_users(path, arrays[4], len(arrays[0])))


def _users(path: Path, users: np.ndarray, count: int) -> np.ndarray:
    if users.shape not in ((count,), (count, 1)) or (
        users.dtype.kind == "f" and np.isnan(users).any()
    ):
        raise InputError(
            f"{path} has users of shape {users.shape}, or NaN. "
            f"Give {count:,}: one per training row."
        )
    if users.dtype.kind not in "US":
        return users.ravel()
    names, places = np.unique(users.ravel(), return_inverse=True)
    names = (
        np.strings.decode(names, "utf-8", "surrogateescape") if users.dtype.kind == "S" else names
    )
    return np.array([fold(name) for name in names.tolist()])[places]


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
        if file.read(1):  # reaching the end is also what verifies the checksum
            raise ValueError(f"{member.filename} is longer than its header says")
    return array


def _member(path: Path, archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    found = [member for member in archive.infolist() if member.filename.lower() == f"{name}.npy"]
    if len(found) != 1:
        held = (
            ", ".join(filename.removesuffix(".npy") for filename in archive.namelist()[:8])
            or "nothing"
        )
        wanted = ", ".join(dict.fromkeys((*ARRAY_NAMES, name)))
        raise InputError(
            f"{path} needs one {name}, but holds {held}. Save it with the names {wanted}."
        )
    return found[0]
