"""Drops the most exposed examples, trains again, and attacks both models."""

from absl import flags

from jaxdp.cli import score
from jaxdp.cli.common import Definer, from_flags
from jaxdp.studies.settings import Defence


def define_flags(define: Definer) -> None:
    score.define_flags(define)
    define.title = "The defence"
    define.number("fraction", Defence.fraction, "The share of the training examples to drop.")
    define.count("rounds", Defence.rounds, "Drop that share in this many parts, training again after each.")
    define.switch("balance_classes", Defence.balance_classes, "Drop the same share of every class.")
    shadows = "Shadow models for LiRA and RMIA; each repeats the whole defence. 0 leaves only the loss threshold."
    define.count("num_shadows", Defence.num_shadows, shadows)


def run(values: flags.FlagValues) -> None:
    score.run(values, from_flags(Defence, values))
