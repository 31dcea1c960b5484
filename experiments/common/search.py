"""Finds a setting's best value. What it learns of the data is not charged to any ε."""

import functools
from collections.abc import Callable, Sequence


def walk_to_least(
    loss_at: Callable[[float], float], values: Sequence[float], start: float
) -> tuple[float, float]:
    """Walks along `values` until one is no worse than its neighbours, and gives it with its
    loss.
    """
    loss_at, place = functools.cache(loss_at), values.index(start)
    while (
        best := min([values[place], *values[max(place - 1, 0) : place + 2]], key=loss_at)
    ) != values[place]:
        place = values.index(best)
    return best, loss_at(best)
