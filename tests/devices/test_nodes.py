"""Meshes over several GPU nodes, each of which JAX calls a slice."""

import dataclasses

import jax
import pytest

import jaxdp
from jaxdp.devices import mesh


@dataclasses.dataclass(frozen=True)
class Card:
    id: int
    slice_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100 80GB HBM3"


@pytest.fixture(autouse=True)
def two_nodes_of_four(monkeypatch):
    cards = [Card(number, number % 2) for number in range(8)]
    monkeypatch.setattr(jax, "devices", lambda: cards)
    monkeypatch.setattr(jax, "device_count", lambda: 8)


@pytest.mark.parametrize("shape", ["data", "fsdp", "data=4,fsdp=2", "data=2,fsdp"])
def test_a_mesh_takes_each_card_of_both_nodes_once(shape):
    assert sorted(card.id for card in jaxdp.make_mesh(shape).devices.flat) == list(range(8))


@pytest.mark.parametrize("shape", ["data,fsdp=4", "fsdp=2,data=4"])
def test_parameters_are_split_within_a_node_where_they_fit(shape):
    assert all(
        len({card.slice_index for card in row}) == 1 for row in jaxdp.make_mesh(shape).devices
    )


def test_the_devices_are_named_with_their_number():
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((8,), ("data",))):
        assert mesh.name_devices() == "8 × NVIDIA H100 80GB HBM3"
