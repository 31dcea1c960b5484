"""Private training at the price of ordinary training, on any JAX model."""

from jaxdp.exports import from_stub

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = from_stub(__name__, __file__)
