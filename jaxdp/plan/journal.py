"""Matches each update that ran with a batch that the plan drew, and remembers the first that has
none.
"""

import collections
import dataclasses
import logging
from typing import Any

import numpy as np

from jaxdp.gradients.provenance import LENGTHS, MARKED_ARRAYS, SHARED_BATCH
from jaxdp.plan.receipts import Receipt

_REMEMBERED = 2**15
_REWOUND = (
    "The optimizer's state was rewound or copied, so the same noise was reused on another sum, "
    "at update {:,}. "
    "Go on from the newest state, even where the weights roll back, and restore a snapshot only "
    "with the state and "
    "the weights of its own step. To warm a step up on other data, use step.lower(...).compile()."
)
_UNDONE = (
    "The step can return its old optimizer state, and batch {:,} left no update in it, so its "
    "noise may have been "
    "reused. "
    "Keep the new state even where you keep the old weights, and make an update with every batch."
)
_REUSED = (
    "A batch was reused for more than one update, and charged for one. "
    "Make one update, of one model, with "
    "each batch as plan.batches yields it, and restore a snapshot only with the weights "
    "of its own step."
)
_OTHER_ROWS = (
    "The mask of update {:,} kept more rows than the plan drew for it. "
    "Pass the plan's own batch and mask, and no "
    "other rows or copies. For several views of an example, use jaxdp.over_views."
)
_OUT_OF_ORDER = (
    "This plan ties each batch to its own step's noise, and update {:,} took another's. "
    "Keep their order."
)
_FOLLOWS_BATCH = f"An array that the loss reads changes its shape with the batch's. {SHARED_BATCH}"


@dataclasses.dataclass(eq=False)
class Draw:
    step: int
    size: int
    is_everyone: bool
    marks: np.ndarray = dataclasses.field(
        default_factory=lambda: np.zeros((MARKED_ARRAYS, 2), np.uint32)
    )
    # The marks that are not 0, once every microbatch has been read.
    pairs: frozenset[tuple[int, ...]] = frozenset()
    is_claimed: bool = False  # by an update with its marks
    taken: int = 0  # the rows of an update that was charged to it by size alone


class Journal:
    """Guarantee: `verdict` is None only if the updates seen had distinct noise, and distinct draws
    that fit their rows.

    An update that repeats an earlier one bit for bit releases nothing new, and is not counted.
    """

    def __init__(self, in_order: bool) -> None:
        self.fault: str | None = None
        self.issued, self.states, self._in_order = 0, 0, in_order
        # The newest draw when a step that can undo was traced.
        self.undoable_from: int | None = None
        self._used: tuple[int, ...] = ()  # the first and the last step that an update took
        self._unused: dict[int, Draw] = {}
        self._by_size: dict[int, dict[int, Draw]] = collections.defaultdict(dict)
        self._by_mark: dict[tuple[int, ...], list[Draw]] = {}
        self._newest: dict[int, Receipt] = {}  # of each stream
        self._digests: dict[tuple[int, int], int] = {}
        self._lengths, self._last_pairs = dict[int, int](), frozenset[tuple[int, ...]]()
        # How many more draws than updates may have had the rows of the one before.
        self._spare_repeats = 0
        self._restored: list[Receipt] = []
        self._marks_kept, self._digests_kept = collections.deque[Any](), collections.deque[Any]()

    def issue(self, step: int, size: int, is_everyone: bool) -> Draw:
        """A step that a restored plan draws again is the same draw, and stays used."""
        draw = Draw(step, size, is_everyone)
        if step >= self.issued:
            self._unused[step] = self._by_size[size][step] = draw
            self.issued = step + 1
        return draw

    def mark(self, draw: Draw, marks: np.ndarray, is_last: bool) -> None:
        """Notes the marks of one of the draw's microbatches."""
        draw.marks += marks
        if is_last and self._unused.get(draw.step) is draw:
            draw.pairs = _pairs(draw.marks.ravel().tolist())
            self._spare_repeats += (
                not draw.pairs or bool(draw.pairs & self._last_pairs) or draw.is_everyone
            )
            self._last_pairs = draw.pairs
            for pair in draw.pairs:
                _remember(
                    self._by_mark,
                    self._marks_kept,
                    pair,
                    _trimmed([*self._by_mark.get(pair, ()), draw]),
                )

    def enter(self, receipt: Receipt) -> None:
        known = self._digests.get((receipt.stream, receipt.position))
        last = self._newest.get(receipt.stream)
        if known not in (None, receipt.digest):
            self._refuse(_REWOUND.format(receipt.position))
        elif known is None and (last is None or receipt.position > last.position):
            self._check_shared(receipt)
            self._charge(receipt, last or Receipt._make([0] * len(receipt)))
            self._accept(receipt)

    def verdict(self) -> str | None:
        """The first fault.

        An update that was undone leaves only a gap, which a later one may still fill.
        """
        if self.fault or self.undoable_from is None or not self._used:
            return self.fault
        first, last = min(self.undoable_from, self._used[0]), self._used[-1]
        return next(
            (_UNDONE.format(step + 1) for step in self._unused if first <= step <= last), None
        )

    def knows(self, receipt: Receipt) -> bool:
        return self._digests.get((receipt.stream, receipt.position)) == receipt.digest

    def stored(self) -> dict[str, Any]:
        newest = [[*receipt[:-1], list(receipt.marks)] for receipt in self._newest.values()]
        return {"fault": self.verdict(), "states": self.states, "newest": newest}

    def continues(self, stored: dict[str, Any], drawn: int) -> bool:
        """Whether this is the journal that was stored, as it is now."""
        return self.issued >= max(drawn, 1) and all(
            self.knows(Receipt(*words)) for words in stored["newest"]
        )

    @classmethod
    def restored(cls, in_order: bool, stored: dict[str, Any], drawn: int) -> "Journal":
        journal = cls(in_order)
        journal.fault, journal.states, journal.issued = stored["fault"], stored["states"], drawn
        for words in stored["newest"]:
            journal._accept(Receipt(*words))
        # The last draw is forgotten.
        journal._restored, journal._spare_repeats = list(journal._newest.values()), 1
        return journal

    def _accept(self, receipt: Receipt) -> None:
        self._newest[receipt.stream] = receipt
        _remember(
            self._digests, self._digests_kept, (receipt.stream, receipt.position), receipt.digest
        )

    def _check_shared(self, receipt: Receipt) -> None:
        shapes, length = divmod(receipt.shared_shapes, LENGTHS)
        if receipt.shared_batches:
            self._refuse(SHARED_BATCH)
        elif self._lengths.setdefault(shapes, length) != length:
            self._refuse(_FOLLOWS_BATCH)

    def _charge(self, receipt: Receipt, last: Receipt) -> None:
        """Uses up a draw for each update since `last`."""
        updates, own = receipt.updates - last.updates, self._named_by(receipt)
        if updates < 1:
            return self._refuse(_REWOUND.format(receipt.position))
        if own and self._in_order and own.step != receipt.position - 1:
            return self._refuse(_OUT_OF_ORDER.format(receipt.position))
        self._spare_repeats -= receipt.repeats - last.repeats
        if updates > len(self._unused) or (own and own.is_claimed) or self._spare_repeats < 0:
            return self._refuse(_REUSED)
        # In one call, a state older than the snapshot passes it unseen, and ends too far on for its
        # updates.
        if (
            updates > 1
            and last in self._restored
            and own
            and own.step - updates > min(self._unused)
        ):
            return self._refuse(_REWOUND.format(last.position))
        rows = (receipt.total_rows - last.total_rows) % 2**32
        draws = self._stretch(updates, rows) if updates > 1 else self._fitting(rows, own)
        if not draws:
            return self._refuse(_OTHER_ROWS.format(receipt.position))
        for draw in draws:
            del self._unused[draw.step], self._by_size[draw.size][draw.step]
        if own:
            own.is_claimed = True
        steps = [*self._used, *(draw.step for draw in [*draws, own] if draw)]
        self._used = min(steps), max(steps)
        return None

    def _named_by(self, receipt: Receipt) -> Draw | None:
        """The draw whose arrays the update took, unless they were changed on the way or are too
        plain to tell.
        """
        pairs = _pairs(receipt.marks)
        named = [_trimmed(self._by_mark[pair])[0] for pair in pairs if pair in self._by_mark]
        if (due := self._unused.get(receipt.position - 1)) and due.pairs & pairs:
            named.insert(0, due)
        return max(
            named, key=lambda draw: (len(draw.pairs & pairs), not draw.is_claimed), default=None
        )

    def _fitting(self, rows: int, own: Draw | None) -> list[Draw]:
        """A loop may mask out more rows, so a larger draw will do.

        The smallest leaves the most for later updates.
        """
        if own and rows > own.size:
            return []
        if own and own.step in self._unused:
            return [own]
        # An earlier update took this draw for want of its own.
        rows = min(rows, own.taken) if own else rows
        sizes = (size for size, draws in self._by_size.items() if draws and size > rows)
        size = rows if self._by_size.get(rows) else min(sizes, default=None)
        if size is None:
            return []
        draw = next(iter(self._by_size[size].values()))
        draw.taken = rows
        return [draw]

    def _stretch(self, updates: int, rows: int) -> list[Draw]:
        """Successive draws for updates that ran in one call: the first that hold just their rows,
        or else more.
        """
        draws = list(self._unused.values())
        totals = np.cumsum([0, *(draw.size for draw in draws)])
        spare = totals[updates:] - totals[:-updates] - rows
        starts = [*np.flatnonzero(spare == 0)[:1], *np.flatnonzero(spare > 0)[:1]]
        return draws[starts[0] : starts[0] + updates] if starts else []

    def _refuse(self, fault: str) -> None:
        if self.fault is None:
            self.fault = fault
            logging.getLogger(__name__).warning("This run will have no guarantee. %s", fault)


def _pairs(words: Any) -> frozenset[tuple[int, ...]]:
    return frozenset(zip(words[::2], words[1::2], strict=True)) - {(0, 0)}


def _trimmed(draws: list[Draw]) -> list[Draw]:
    """Of draws that share a mark, the first that is unclaimed comes first."""
    while len(draws) > 1 and draws[0].is_claimed:
        del draws[0]
    return draws


def _remember(table: dict[Any, Any], order: collections.deque[Any], key: Any, value: Any) -> None:
    """A long run keeps only its latest entries."""
    if key not in table:
        order.append(key)
    table[key] = value
    if len(order) > _REMEMBERED:
        del table[order.popleft()]
