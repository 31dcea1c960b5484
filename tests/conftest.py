import dataclasses
import os

import jax
import pytest

from jaxdp.gradients import chunking, routes

# The tests spend their time compiling. Unoptimised machine code takes half as long to make, and so
# does the older code generator that jax 0.10 still has. Set XLA_FLAGS, even to nothing, for the real one.
OLDER_GENERATOR = "--xla_cpu_use_fusion_emitters=false" * jax.__version__.startswith("0.10.")
os.environ.setdefault("XLA_FLAGS", f"--xla_backend_optimization_level=0 {OLDER_GENERATOR}")


@pytest.fixture(params=["factored", "chunked", "formed"])
def forced_route(request, monkeypatch):
    """Sends every leaf that has factors down one route, in chunks of a few examples."""
    choose, route = routes.choose, routes.Route(request.param)
    monkeypatch.setattr(routes, "choose", lambda *args: [dataclasses.replace(c, route=route) for c in choose(*args)])
    monkeypatch.setattr(chunking, "_CPU_ELEMENTS", 400)
    return request.param
