"""The names that `--protection` takes."""

from typing import TYPE_CHECKING

from jaxdp.registry import Registry

if TYPE_CHECKING:
    from jaxdp.federated.protections.protection import Protection

PROTECTIONS: Registry[type["Protection"]] = Registry(
    "protection",
    {
        "none": "jaxdp.federated.protections.protection:Protection",
        "secure_aggregation": "jaxdp.federated.protections.masked:SecureAggregation",
        "central": "jaxdp.federated.protections.central:Central",
        "distributed": "jaxdp.federated.protections.distributed:Distributed",
        "local_example": "jaxdp.federated.protections.local_example:LocalExample",
        "local_user": "jaxdp.federated.protections.local_user:LocalUser",
    },
)
