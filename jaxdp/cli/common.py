"""Flags that mean the same in every command."""

import functools

from absl import flags

from jaxdp.accounting.guarantee import SAMPLINGS


class Definer:
    """absl's `DEFINE_` functions, bound to one command's flags."""

    def __init__(self, values: flags.FlagValues) -> None:
        self.text = functools.partial(flags.DEFINE_string, flag_values=values)
        self.choice = functools.partial(flags.DEFINE_enum, flag_values=values)
        self.number = functools.partial(flags.DEFINE_float, flag_values=values)
        self.count = functools.partial(flags.DEFINE_integer, flag_values=values)
        self.switch = functools.partial(flags.DEFINE_bool, flag_values=values)


def define_shared_flags(define: Definer) -> None:
    define.number("delta", None, "δ, under 1/N. Default: 1e-5, or 1/(10N) from 100,000 examples up.")
    sampling = "How batches are drawn; each way has its own accounting. Default: poisson."
    define.choice("sampling", None, list(SAMPLINGS), sampling)
    define.switch("json", False, "Print only the result, as JSON.")
