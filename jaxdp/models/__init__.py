"""The built-in models, and the parts that they are made of."""

from jaxdp.exports import from_stub

__getattr__, __dir__, __all__ = from_stub(__name__, __file__)
