"""Draws a plan's batches, and counts each one before it is handed over."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from jaxdp.devices.hosts import require_same
from jaxdp.errors import InputError
from jaxdp.plan.aggregate import Owner
from jaxdp.plan.budgets import Budget
from jaxdp.plan.journal import Draw
from jaxdp.plan.loop_check import LoopCheck
from jaxdp.plan.snapshots import VERSION, checksums_1
from jaxdp.plan.spec import Spec, checksum
from jaxdp.sampling.batches import Batch, Marks, open_data
from jaxdp.sampling.buckets import Buckets, cut_batch
from jaxdp.sampling.containers import as_pytree
from jaxdp.sampling.prefetch import ReadAhead, Request


@dataclasses.dataclass
class Spending:
    """What a plan has used so far. A snapshot holds these fields, under these names."""

    sampling_key: tuple[int, ...]
    seeded: bool
    secure: bool
    drawn: int = 0
    merges: int = 0  # the microbatches beyond each step's first
    statistics_left: float = 1.0  # of the share that was set aside
    restored_version: int = VERSION  # the format that the run began in


@dataclasses.dataclass(frozen=True)
class Draws:
    spec: Spec
    budget: Budget
    spending: Spending
    loop_check: LoopCheck

    def owner(self) -> Owner:
        earlier = tuple(checksums_1(self.spec).values())
        return Owner(self.spec.checksum(), checksum(str(self.spending.sampling_key)), earlier)

    def steps_left(self) -> int:
        return self.budget.steps_left(self.spending.drawn)

    def batches(self, data: Any, prefetch: bool) -> Iterator[Batch]:
        read, length = self._open(data, prefetch, None)
        guess = functools.partial(self._next_request, length)
        return (
            self._marked(draw, read(request, guess), is_last=True)
            for request, draw in self._remaining(length)
        )

    def microbatches(
        self, data: Any, size: int, prefetch: bool, lengths: Any, even: bool
    ) -> Iterator[Iterator[Batch]]:
        data = as_pytree(data)
        buckets = (
            None if lengths is None else Buckets(data, lengths, size, self.spec.design.batch_size)
        )
        read, length = self._open(data, prefetch, buckets)
        cut = functools.partial(cut_batch, size=size, buckets=buckets, even=even)

        def following(requests: list[Request], place: int) -> Request | None:
            if place + 1 < len(requests):
                return requests[place + 1]
            whole = self._next_request(length)
            return whole and cut(whole[0])[0]

        def of_step(requests: list[Request], draw: Draw) -> Iterator[Batch]:
            self.spending.merges += len(requests) - 1
            return (
                self._marked(
                    draw,
                    read(request, functools.partial(following, requests, place)),
                    request is requests[-1],
                )
                for place, request in enumerate(requests)
            )

        return (of_step(cut(indices), draw) for (indices, _), draw in self._remaining(length))

    def _open(self, data: Any, prefetch: bool, buckets: Buckets | None) -> tuple[ReadAhead, int]:
        """A reader, and the data's true length."""
        expected = None if self.spec.noisy_count else self.spec.design.num_examples
        read, length = open_data(data, expected, marked=True)
        require_same(
            f"{self.owner()} {length}",
            "The processes made different plans, which could draw an example twice. "
            "Give all one key and one design.",
        )
        if buckets:
            read = buckets.reader(lambda cut: open_data(cut, length, marked=True)[0])
        return ReadAhead(read, prefetch), length

    def _next_request(self, length: int) -> Request | None:
        """The next step's examples, and the rows to pad them to. This charges nothing."""
        if not self.steps_left():
            return None
        drawn = self.spending.drawn
        sampler = dataclasses.replace(
            self.budget.sampler(drawn, self.spending.sampling_key), length=length
        )
        indices = sampler.indices(drawn)
        return indices, sampler.padded_size(len(indices))

    def _marked(self, draw: Draw, read: tuple[Any, Any, Marks], is_last: bool) -> Batch:
        batch, mask, marks = read
        self.loop_check.mark(draw, marks.words, is_last)
        return batch, mask

    def _remaining(self, length: int) -> Iterator[tuple[Request, Draw]]:
        if not self.steps_left():
            raise InputError(
                f"The budget is spent: all {self.spending.drawn:,} batches were drawn. "
                "Plan a longer run."
            )

        def each_step() -> Iterator[tuple[Request, Draw]]:
            while request := self._next_request(length):
                step, size = self.spending.drawn, len(request[0])
                self.spending.drawn += 1
                yield request, self.loop_check.issue(step, size, is_everyone=size == length)

        return each_step()
