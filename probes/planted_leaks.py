"""Leaks of earlier releases, put back into the real command for as long as a `with` lasts."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from jaxdp.data import DataOptions, Dataset
from jaxdp.data.identity import hold_out
from jaxdp.data.text import load_text


@contextlib.contextmanager
def old_hold_out() -> Iterator[None]:
    """A hash of the row and its label, with no key, holds it out.

    The number of training rows is then exact.
    """

    def by_hash(dataset: Dataset, source: str, *_: Any) -> Dataset:
        return dataset.holding_out(hold_out(source, dataset.digests(), keep_together=False))

    with (
        mock.patch.object(Dataset, "holding_out_share", by_hash),
        mock.patch.object(Dataset, "count", Dataset.exact_count),
    ):
        yield


@contextlib.contextmanager
def old_vocabulary() -> Iterator[None]:
    """The words are those of the held-out rows."""

    def as_if_public(
        path: Path,
        test: Path | None,
        options: DataOptions,
        vocabulary: Any,
        users: Any,
        census: Any,
        words: Any,
    ) -> Any:
        # Only the reader is told so. The run still noises its metrics, and states that ε covers
        # those rows.
        with mock.patch.object(census, "holds_out_public_rows", True):
            return load_text(path, test, options, vocabulary, users, census, words)

    with mock.patch("jaxdp.data.sources.load_text", as_if_public):
        yield
