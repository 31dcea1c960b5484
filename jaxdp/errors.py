"""The one error that bad input raises, and the checks that every layer shares."""

import contextvars
import math
import numbers

# The flags of the command that is running, if one is.
FLAGS = contextvars.ContextVar("flags", default=frozenset[str]())


class InputError(ValueError):
    """A setting or a file that cannot be used. The message names the cause and the fix.

    Example:
        >>> try:
        ...     jaxdp.clip_and_sum(max_norm=-1)
        ... except jaxdp.InputError as error:
        ...     print(error)
        max_norm=-1.0 is out of range. Use a finite number above 0.
    """


def spelt(name: str) -> str:
    """A setting's name as the user wrote it: `--name` in a command, and `name` in Python."""
    return f"--{name}" if name in FLAGS.get() else name


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise InputError(f"{spelt(name)}={value} is out of range. Use a finite number above 0.")


def require_non_negative(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise InputError(
                f"{spelt(name)}={value} is out of range. Use a finite number, 0 or more."
            )


def require_share(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < 1:
            raise InputError(
                f"{spelt(name)}={value} is out of range. Use a fraction between 0 and 1."
            )


def require_count(minimum: int, /, **values: float) -> None:
    for name, value in values.items():
        if not (isinstance(value, numbers.Real) and value >= minimum and value % 1 == 0):
            raise InputError(
                f"{spelt(name)}={value} is out of range. Use a whole number, {minimum} or more."
            )
