"""Whether a loop kept to its plan."""

from typing import Any

import numpy as np

from jaxdp.errors import InputError
from jaxdp.plan import inbox, receipts
from jaxdp.plan.aggregate import AggregateState
from jaxdp.plan.journal import Draw, Journal

FOREIGN_STATE = "This state does not come from this plan's aggregate(). Pass its optimizer's state."


class LoopCheck:
    """One plan's journal, and its place in the inbox."""

    def __init__(self, key: int, in_order: bool) -> None:
        self._in_order, self._has_receipts = in_order, True
        self._open((key, inbox.new_serial(key)), Journal(in_order))

    def new_state(self) -> tuple[int, Any]:
        """A number that no other state of the run has, and the state's first receipt."""
        self._journal.states += 1
        return self._journal.states - 1, receipts.blank(
            self._address[1]
        ) if self._has_receipts else None

    def allow_for_undoing(self) -> None:
        """The step that is being traced may return the state that it took, and so undo its
        update.
        """
        if self._journal.undoable_from is None:
            self._journal.undoable_from = self._journal.issued - 1

    def issue(self, step: int, size: int, is_everyone: bool) -> Draw:
        with inbox.lock:
            inbox.keep(self._journal)
            return self._journal.issue(step, size, is_everyone)

    def mark(self, draw: Draw, marks: np.ndarray, is_last: bool) -> None:
        with inbox.lock:
            self._journal.mark(draw, marks, is_last)

    def stored(self) -> dict[str, Any]:
        inbox.deliver(wait=True)
        return {"serial": self._address[1], **self._journal.stored()}

    def restore(self, key: int, stored: dict[str, Any] | None, drawn: int, forgets: bool) -> None:
        """Unless it `forgets`, what this process has seen the run do since the snapshot still
        counts.
        """
        self._has_receipts = stored is not None
        stored = stored or {"serial": 0, "fault": None, "states": 1, "newest": []}
        journal = inbox.find(address := (key, stored["serial"]))
        if forgets or not (journal and journal.continues(stored, drawn)):
            journal = Journal.restored(self._in_order, stored, drawn)
        self._open(address, journal)

    def check(self, states: list[AggregateState], drawn: int, merges: int) -> None:
        """Raises unless each of the `drawn` batches, which made `merges` further microbatches, had
        at most one update.
        """
        inbox.deliver(wait=True)
        words = [
            row
            for state in states
            if state.receipt is not None
            for row in inbox.rows(state.receipt)
        ]
        if any(receipts.serial_of(row) != self._address[1] for row in words):
            raise InputError(FOREIGN_STATE)
        last = list(filter(None, map(receipts.read, words)))
        with inbox.lock:
            for receipt in last:
                self._journal.enter(receipt)
        _check_counts(states, drawn, merges)
        if fault := self._journal.verdict():
            raise InputError(f"No guarantee holds. {fault}")
        if not all(map(self._journal.knows, last)):
            raise InputError(
                "This state is older than the snapshot that was restored, so its noise may "
                "have been reused. "
                "Restore a snapshot with the state of its own step, and pass the newest state here."
            )
        _check_pace(states, drawn, self._in_order)

    def _open(self, address: inbox.Address, journal: Journal) -> None:
        self._address, self._journal = address, journal
        inbox.register(address, journal)


def _updates(states: list[AggregateState]) -> int:
    return sum(int(np.sum(found.release.noise.count)) for found in states)


def _check_counts(states: list[AggregateState], drawn: int, merges: int) -> None:
    if (updates := _updates(states)) > drawn:
        raise InputError(
            f"Noise was drawn {updates:,} times for {drawn:,} batches, so no guarantee holds. "
            "Take every batch from this plan, and make one update with each."
        )
    if sum(int(np.sum(found.merges)) for found in states) > merges:
        raise InputError(
            "One draw of noise covered more than one batch, so no guarantee holds. "
            "Accumulate only the "
            "microbatches of one step of plan.microbatches, starting from None each step."
        )


def _check_pace(states: list[AggregateState], drawn: int, in_order: bool) -> None:
    """For states that the journal never saw, since their step did not return them."""
    updates, noises = _updates(states), [found.release.noise for found in states]
    keys = np.concatenate(
        [np.reshape(noise.key, (-1, np.shape(noise.key)[-1])) for noise in noises]
    )
    # Prefetching or an early stop leaves some batches unused, but not all of them.
    if len(np.unique(keys, axis=0)) < len(keys) or (updates <= 1 and drawn > updates + 2):
        raise InputError(
            f"The same noise seems to have been reused: {updates:,} draws for {drawn:,} batches. "
            "Pass each update's new state to the next update, and the last one here."
        )
    if in_order and (len(keys) > 1 or drawn != updates):
        raise InputError(
            f"This plan ties each batch to its own step's noise, and {len(keys)} states made "
            f"{updates:,} updates "
            f"for {drawn:,} batches. Use one state, and make one update with each batch drawn."
        )
