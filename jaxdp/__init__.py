"""Private training at the price of ordinary training, on any JAX model.

Names load on first use, so that the gradient engine and the transforms need only jax and optax,
and the command line's help needs neither.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_EXPORTS = {
    "AdaptivePlan": "plan.adaptive",
    "Clipping": "transforms.clipping",
    "Guarantee": "accounting.guarantee",
    "InputError": "errors",
    "PerExampleGrads": "gradients.per_example",
    "Plan": "plan.plan",
    "TradeOff": "accounting.trade_off",
    "add_gaussian_noise": "transforms.noise",
    "as_per_example": "gradients.per_example",
    "audit": "studies.transform_audit",
    "average_weights": "transforms.averaging",
    "averaged_weights": "transforms.averaging",
    "block_shuffle": "transforms.shuffle",
    "blogs_block_sizes": "accounting.blogs",
    "blogs_claimed_epsilon": "accounting.blogs",
    "calibrate_noise": "accounting.budget",
    "calibrate_noise_to_risk": "accounting.budget",
    "central_limit_mu": "accounting.rules",
    "clip_and_sum": "transforms.aggregate",
    "clip_each_tensor": "transforms.shuffle",
    "closed_form_noise": "accounting.rules",
    "corrected_adam": "transforms.adam",
    "defend": "studies.defence",
    "disclosed_bits": "disclosure.bits",
    "dp_aggregate": "transforms.aggregate",
    "epsilon": "accounting.budget",
    "explain": "gradients.explanation",
    "federate": "federated.rounds",
    "federate_asynchronously": "federated.asynchronous",
    "fit": "training.loop",
    "gnq": "disclosure.uniqueness",
    "gnq_details": "disclosure.uniqueness",
    "load_language_model": "models.pretrained.load",
    "make_mesh": "devices.mesh",
    "make_step": "training.step",
    "mean_over_examples": "transforms.aggregate",
    "over_views": "training.views",
    "per_example_grad": "gradients.differentiate",
    "per_example_value_and_grad": "gradients.differentiate",
    "scatter": "models.scattering",
    "score_checkpoints": "studies.checkpoints",
    "shard_parameters": "devices.mesh",
    "split_nnx": "gradients.adapters",
    "track_gnq": "disclosure.tracking",
    "tracked_gnq": "disclosure.tracking",
    "trade_off": "accounting.budget",
    "train_shadows": "studies.shadows",
    "tune": "plan.search",
    "with_keys": "training.views",
}
__all__ = sorted([*_EXPORTS, "attacks"])

if TYPE_CHECKING:
    from jaxdp import attacks as attacks
    from jaxdp.accounting.blogs import blogs_block_sizes as blogs_block_sizes
    from jaxdp.accounting.blogs import blogs_claimed_epsilon as blogs_claimed_epsilon
    from jaxdp.accounting.budget import calibrate_noise as calibrate_noise
    from jaxdp.accounting.budget import calibrate_noise_to_risk as calibrate_noise_to_risk
    from jaxdp.accounting.budget import epsilon as epsilon
    from jaxdp.accounting.budget import trade_off as trade_off
    from jaxdp.accounting.guarantee import Guarantee as Guarantee
    from jaxdp.accounting.rules import central_limit_mu as central_limit_mu
    from jaxdp.accounting.rules import closed_form_noise as closed_form_noise
    from jaxdp.accounting.trade_off import TradeOff as TradeOff
    from jaxdp.devices.mesh import make_mesh as make_mesh
    from jaxdp.devices.mesh import shard_parameters as shard_parameters
    from jaxdp.disclosure.bits import disclosed_bits as disclosed_bits
    from jaxdp.disclosure.tracking import track_gnq as track_gnq
    from jaxdp.disclosure.tracking import tracked_gnq as tracked_gnq
    from jaxdp.disclosure.uniqueness import gnq as gnq
    from jaxdp.disclosure.uniqueness import gnq_details as gnq_details
    from jaxdp.errors import InputError as InputError
    from jaxdp.federated.asynchronous import federate_asynchronously as federate_asynchronously
    from jaxdp.federated.rounds import federate as federate
    from jaxdp.gradients.adapters import split_nnx as split_nnx
    from jaxdp.gradients.differentiate import per_example_grad as per_example_grad
    from jaxdp.gradients.differentiate import per_example_value_and_grad as per_example_value_and_grad
    from jaxdp.gradients.explanation import explain as explain
    from jaxdp.gradients.per_example import PerExampleGrads as PerExampleGrads
    from jaxdp.gradients.per_example import as_per_example as as_per_example
    from jaxdp.models.pretrained.load import load_language_model as load_language_model
    from jaxdp.models.scattering import scatter as scatter
    from jaxdp.plan.adaptive import AdaptivePlan as AdaptivePlan
    from jaxdp.plan.plan import Plan as Plan
    from jaxdp.plan.search import tune as tune
    from jaxdp.studies.checkpoints import score_checkpoints as score_checkpoints
    from jaxdp.studies.defence import defend as defend
    from jaxdp.studies.shadows import train_shadows as train_shadows
    from jaxdp.studies.transform_audit import audit as audit
    from jaxdp.training.loop import fit as fit
    from jaxdp.training.step import make_step as make_step
    from jaxdp.training.views import over_views as over_views
    from jaxdp.training.views import with_keys as with_keys
    from jaxdp.transforms.adam import corrected_adam as corrected_adam
    from jaxdp.transforms.aggregate import clip_and_sum as clip_and_sum
    from jaxdp.transforms.aggregate import dp_aggregate as dp_aggregate
    from jaxdp.transforms.aggregate import mean_over_examples as mean_over_examples
    from jaxdp.transforms.averaging import average_weights as average_weights
    from jaxdp.transforms.averaging import averaged_weights as averaged_weights
    from jaxdp.transforms.clipping import Clipping as Clipping
    from jaxdp.transforms.noise import add_gaussian_noise as add_gaussian_noise
    from jaxdp.transforms.shuffle import block_shuffle as block_shuffle
    from jaxdp.transforms.shuffle import clip_each_tensor as clip_each_tensor


def __getattr__(name: str) -> Any:
    if name == "attacks":
        return importlib.import_module("jaxdp.attacks")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'jaxdp' has no attribute '{name}'")
    globals()[name] = getattr(importlib.import_module(f"jaxdp.{_EXPORTS[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
