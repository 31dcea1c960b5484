"""Whatever trains in order to measure or choose: exposure, audits, searches and federated
comparisons.
"""

from jaxdp.exports import from_stub

__getattr__, __dir__, __all__ = from_stub(__name__, __file__)
