"""Which rows are the same, or one person's, and which are held out."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from jaxdp.errors import InputError

_PERSON = re.compile(
    r"(user|person|patient|customer|client|subject|participant|member|student|employee|account|author|owner|speaker)s?"
    r"[ _-]?(id|name|no|number)?s?|e-?mail|u?id"
)
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


def fold(name: str) -> str:
    """One spelling for a name, whatever its case, spaces or way of writing an accent."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def digests(contents: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents), "<u8")


def row_digests(inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return digests(row.tobytes() + label.tobytes() for row, label in zip(inputs, labels, strict=True))


def hold_out(source: str, owners: np.ndarray, keep_together: bool) -> np.ndarray:
    """Marks about a fifth of the rows by their digests, so that no row's side depends on another's content.

    Unless they are kept together, rows with one digest are spread over both sides.
    """
    if not keep_together:
        order = np.argsort(owners, kind="stable")
        ordered, owners = owners[order], owners.copy()
        owners[order] += (np.arange(len(order)) - np.searchsorted(ordered, ordered)).astype(np.uint64) * _GOLDEN_STEP
    unseen = owners < 2**64 // 5
    if unseen.all() or not unseen.any():
        raise InputError(f"{source} has too few rows or users to hold some out. Give more, or give test_data=FILE.")
    return unseen


def names_a_person(name: str) -> bool:
    return bool(_PERSON.fullmatch(fold(name)))


def note_on_users(name: str, values: np.ndarray) -> tuple[str, ...]:
    """For a column that `names_a_person`."""
    most = np.unique(values, return_counts=True)[1].max(initial=0)
    note = f"Up to {most:,} rows share one '{name}', and ε is for one row. To cover them, train with --users={name}."
    return (note,) * int(most > 1)
