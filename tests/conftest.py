import dataclasses

import pytest

from jaxdp.gradients import chunking, routes


@pytest.fixture(params=["factored", "chunked", "formed"])
def forced_route(request, monkeypatch):
    """Sends every leaf that has factors down one route, in chunks of a few examples."""
    choose, route = routes.choose, routes.Route(request.param)
    monkeypatch.setattr(routes, "choose", lambda *args: [dataclasses.replace(c, route=route) for c in choose(*args)])
    monkeypatch.setattr(chunking, "_CPU_ELEMENTS", 400)
    return request.param
