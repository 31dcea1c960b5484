"""How many steps a run takes, for its sampler and its number of epochs."""

import math

from jaxdp.errors import InputError, require_count, require_positive


def count_steps(num_examples: int, batch_size: int, epochs: float | None, steps: int | None, sampling: str) -> int:
    """`steps`, or else the whole number of steps nearest to `epochs`. Exactly one must be given."""
    require_count(1, num_examples=num_examples, batch_size=batch_size)
    if batch_size > num_examples:
        raise InputError(
            f"batch_size={batch_size} exceeds the {num_examples:,} training examples. Use at most {num_examples}."
        )
    if steps is not None and epochs is None:
        require_count(1, steps=steps)
        return int(steps)
    if epochs is None or steps is not None:
        raise InputError("The run's length is unclear. Give either epochs or steps, and not both.")
    require_positive(epochs=epochs)
    per_epoch = num_examples / batch_size
    return max(1, round(epochs * (math.ceil(per_epoch) if sampling == "shuffle" else per_epoch)))
