"""What a model learns to predict. Each task owns its loss, its metrics and its predictions."""

from jaxdp.exports import from_stub

__getattr__, __dir__, __all__ = from_stub(__name__, __file__)
