"""Reads users' files into data sets, in memory or streamed from disk."""

from jaxdp.exports import from_stub

__getattr__, __dir__, __all__ = from_stub(__name__, __file__)
