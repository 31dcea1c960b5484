"""One example's guarantee, where secret coins deal each example to a made-up client.

Adding an example changes what one client holds, and nothing else. So it is at worst the replacement
of that client, which moves a sum by twice the clip norm.
"""

import dataclasses

from jaxdp.accounting import budget
from jaxdp.accounting.guarantee import Guarantee


def account(
    noise_multiplier: float, sampling_rate: float, steps: int, delta: float, in_turns: bool
) -> Guarantee:
    """For clients `in_turns`, the steps are one client's turns, at a rate of 1.

    The bound for fixed-size batches holds under Poisson sampling too. It needs only that the client
    is drawn at that rate, and that its two updates and its absence lie within twice the clip norm
    (Balle, Barthe and Gaboardi 2018).
    """
    return of_one_example(
        budget.account(noise_multiplier, sampling_rate, steps, delta, "fixed"), in_turns
    )


def of_one_example(replacing_a_client: Guarantee, in_turns: bool) -> Guarantee:
    sampling = "dealt_turns" if in_turns else "dealt_poisson"
    return dataclasses.replace(
        replacing_a_client, sampling=sampling, unit="example", neighbouring="add_or_remove"
    )
