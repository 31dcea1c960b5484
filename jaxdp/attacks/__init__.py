"""Attacks on any JAX model: arrays or callables in, statistics out."""

from jaxdp.attacks.inversion import compare_images, invert_gradient
from jaxdp.attacks.membership import lira, lira_success, log_odds, loss_threshold, rmia
from jaxdp.attacks.metrics import roc

__all__ = ["compare_images", "invert_gradient", "lira", "lira_success", "log_odds", "loss_threshold", "rmia", "roc"]
