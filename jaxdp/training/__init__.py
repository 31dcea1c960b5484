"""One step, one loop, and the run that `jaxdp train` makes of them."""

from jaxdp.exports import from_stub

__getattr__, __dir__, __all__ = from_stub(__name__, __file__)
