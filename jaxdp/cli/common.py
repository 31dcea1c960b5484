"""Flags that mean the same in every command."""

from absl import flags

from jaxdp.accounting.guarantee import SAMPLINGS


def define_shared_flags(values: flags.FlagValues) -> None:
    delta = "δ, under 1/N. Default: 1e-5, or 1/(10N) from 100,000 examples up."
    flags.DEFINE_float("delta", None, delta, flag_values=values)
    sampling = "How batches are drawn; each way has its own accounting. Default: poisson."
    flags.DEFINE_enum("sampling", None, list(SAMPLINGS), sampling, flag_values=values)
    flags.DEFINE_bool("json", False, "Print only the result, as JSON.", flag_values=values)
