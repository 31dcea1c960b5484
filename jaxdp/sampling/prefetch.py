"""Reads the likely next batch in the background.

A guess draws nothing, so the ledger does not run ahead.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from jaxdp.sampling.batches import Reader

Request: TypeAlias = tuple[np.ndarray, int]  # the arguments of a reader


class ReadAhead:
    """One thread makes every read, so a source is never read twice at once."""

    def __init__(self, read: Reader, enabled: bool) -> None:
        self._read, self._thread = read, ThreadPoolExecutor(1) if enabled else None
        self._started: dict[tuple[bytes, int], Future[Any]] = {}

    def __call__(self, request: Request, guess_next: Callable[[], Request | None]) -> Any:
        if self._thread is None:
            return self._read(*request)
        batch = self._started.get(_name(request)) or self._thread.submit(self._read, *request)
        guess = guess_next()
        self._started = {_name(guess): self._thread.submit(self._read, *guess)} if guess else {}
        return batch.result()


def _name(request: Request) -> tuple[bytes, int]:
    return request[0].tobytes(), request[1]
