"""The names that `--mechanism` takes."""

from typing import TYPE_CHECKING

from jaxdp.registry import Registry

if TYPE_CHECKING:
    from jaxdp.mechanisms.mechanism import Mechanism

MECHANISMS: Registry[type["Mechanism"]] = Registry(
    "mechanism",
    {
        "dpsgd": "jaxdp.mechanisms.dpsgd:DPSGD",
        "dpftrl": "jaxdp.mechanisms.dpftrl:DPFTRL",
        "none": "jaxdp.mechanisms.mechanism:Mechanism",
        "blogs": "jaxdp.mechanisms.blogs:BloGS",
        "blogs_gaussian": "jaxdp.mechanisms.blogs:BloGSWithNoise",
    },
)
