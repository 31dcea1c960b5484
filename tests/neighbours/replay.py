"""Gives a data set's neighbour the noisy answers that the data set itself got, and checks what it
asks.

If each question is the same, moves by no more than its stated norm, and all else follows from the
answers, then the reader is as private as its census. That needs one reading of each neighbour, and
no statistics.
"""

import contextlib
import itertools
import math
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from jaxdp.training.census import NoisyCensus
from jaxdp.transforms import host_noise

_REAL = {
    question: getattr(NoisyCensus, question) for question in ("open", "tally", "select", "coins")
}
_ON_GRID = host_noise.on_grid
_SLACK = 1 + 1e-9


class LeakError(AssertionError):
    pass


def require(condition, leak):
    if not condition:
        raise LeakError(leak)


class Asked(NamedTuple):
    question: str
    exact: Any
    terms: tuple  # all the other arguments, which no row may change
    answer: Any
    state: dict


class _InOrder:
    """With it a unit's first row speaks for the unit, in both data sets."""

    permutation = staticmethod(np.arange)


def _arguments(question, exact, *terms, **named):
    terms = (*terms, *named.values())
    return exact, (*terms, 1)[:2] if question in ("tally", "select") else terms


def _really_ask(census, question, exact, terms):
    """Unseen by the test of a whole command, which listens to the other releases."""
    with mock.patch.object(host_noise, "on_grid", _ON_GRID):
        return _REAL[question](census, exact, *terms)


@contextlib.contextmanager
def _answering(answer):
    def method(question):
        def ask(census, *arguments, **named):
            census.random = _InOrder
            return answer(census, question, *_arguments(question, *arguments, **named))

        return ask

    with mock.patch.multiple(NoisyCensus, **{question: method(question) for question in _REAL}):
        yield


@contextlib.contextmanager
def recording():
    """Gives a list, which gets each question that any census is asked."""
    tape, busy = [], []

    def answer(census, question, exact, terms):
        busy.append(question)
        try:
            found = _really_ask(census, question, exact, terms)
        finally:
            busy.pop()
        if not busy:  # a selection makes a tally of its own
            tape.append(Asked(question, exact, terms, found, dict(vars(census))))
        return found

    with _answering(answer):
        yield tape
    shares = [asked.terms[0] for asked in tape if asked.question in ("tally", "select")]
    require(sum(shares) <= _SLACK, f"the shares {shares} are more than the budget")
    require([asked.question for asked in tape].count("open") == 1, "the units are not counted once")


@contextlib.contextmanager
def replaying(tape, place, held_out_by):
    """`place` units come before the new one.

    The toss of coins numbered `held_out_by`, from 0, holds it out.

    After a wrong question the real census answers, since a file that is refused in the end
    publishes nothing.
    """
    left, tosses, leaks = list(tape), itertools.count(), []

    def answer(census, question, exact, terms):
        nonlocal place
        try:
            require(left and not leaks, f"one more question, {question}")
            _check(asked := left.pop(0), question, exact, terms)
        except LeakError as leak:
            leaks.append(leak)
            return _really_ask(census, question, exact, terms)
        vars(census).update(asked.state)
        if question != "coins":
            return asked.answer
        before, after = np.split(asked.answer, [place])
        place = int((~before).sum())
        return np.array([*before, *[next(tosses) == held_out_by] * (exact - asked.exact), *after])

    with _answering(answer):
        yield
    if leaks:
        raise leaks[0]
    require(not left, "fewer questions")


def _check(asked, question, exact, terms):
    require(
        (question, terms) == (asked.question, asked.terms),
        f"{question}{terms}, in place of {asked.terms}",
    )
    if question == "tally":
        _check_tally(asked.exact, exact, terms[1])
    elif question == "select":
        _check_names(asked.exact, exact, terms[1])
    else:
        require(
            exact - asked.exact in (0, 1),
            f"{question} has {exact} units, in place of {asked.exact}",
        )


def _check_tally(before, after, norm):
    require(np.shape(before) == np.shape(after), "a tally of another shape")
    change = np.linalg.norm(np.ravel(np.subtract(after, before, dtype=float)))
    require(change <= norm * _SLACK, f"a tally moves by {change:.3g}, past its norm of {norm:.3g}")


def _check_names(before, after, most):
    names = [*{*before, *after}]
    _check_tally(*([weights.get(name, 0) for name in names] for weights in (before, after)), 1)
    require(set(before) <= set(after), "a name is lost")
    own = [after[name] for name in after if name not in before]
    is_within = len(own) <= most and all(weight * math.sqrt(len(own)) <= _SLACK for weight in own)
    require(is_within, "names of its own weigh more than the threshold allows for")
