"""Attacks on any JAX model: arrays or callables in, statistics out."""

from jaxdp.attacks.bounds import epsilon_lower_bound
from jaxdp.attacks.federated import infer_property, recover_words
from jaxdp.attacks.inversion import compare_images, invert_gradient
from jaxdp.attacks.language import exposure, extract, loss_against_reference
from jaxdp.attacks.membership import lira, lira_success, log_odds, loss_threshold, rmia
from jaxdp.attacks.metrics import roc
from jaxdp.attacks.one_run import guess_canaries, one_run_gaussian_estimate, one_run_lower_bound

__all__ = [
    "compare_images",
    "epsilon_lower_bound",
    "exposure",
    "extract",
    "guess_canaries",
    "infer_property",
    "invert_gradient",
    "lira",
    "lira_success",
    "log_odds",
    "loss_against_reference",
    "loss_threshold",
    "one_run_gaussian_estimate",
    "one_run_lower_bound",
    "recover_words",
    "rmia",
    "roc",
]
