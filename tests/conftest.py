import dataclasses
import os

import jax
import pytest

from jaxdp.gradients import chunking, routes

# The tests spend their time compiling, and XLA's older code generator takes half as long. Later
# versions have only the new one, which CI's second run covers.
if jax.__version__.startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.fixture(params=["factored", "chunked", "formed"])
def forced_route(request, monkeypatch):
    """Sends every leaf that has factors down one route, in chunks of a few examples."""
    choose, route = routes.choose, routes.Route(request.param)
    monkeypatch.setattr(routes, "choose", lambda *args: [dataclasses.replace(c, route=route) for c in choose(*args)])
    monkeypatch.setattr(chunking, "_CPU_ELEMENTS", 400)
    return request.param
