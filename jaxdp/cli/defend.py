"""Drops the most exposed examples, trains again, and attacks both models."""

from absl import flags

from jaxdp.cli import score
from jaxdp.cli.definer import Definer
from jaxdp.studies.settings import Defence

FIRST_FLAGS = (*score.FIRST_FLAGS, "fraction", "num_shadows")


def define_flags(define: Definer) -> None:
    score.define_flags(define)
    define.groups(Defence)


def run(values: flags.FlagValues) -> None:
    score.run(values, defends=True)
