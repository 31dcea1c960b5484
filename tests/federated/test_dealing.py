import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, NeighboringRelation, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant

from jaxdp.accounting import dealing
from jaxdp.accounting.skellam import Grid
from jaxdp.data.dataset import Dataset, Split
from jaxdp.federated.settings import Federation
from jaxdp.sampling.clients import deal
from jaxdp.studies.clients import make_census, make_clients


@pytest.mark.parametrize("dirichlet", [None, 0.1, 1e-4])
def test_no_row_changes_where_another_is_dealt(dirichlet):
    labels = np.random.default_rng(0).integers(3, size=500)
    before = deal(labels, 4, 20, dirichlet, np.random.default_rng(1))
    for label in -1, 0, 3:
        after = deal(np.append(labels, label), 4, 20, dirichlet, np.random.default_rng(1))
        np.testing.assert_array_equal(after[:-1], before)
        assert 0 <= after[-1] < 20


@pytest.mark.parametrize(("dirichlet", "least", "most"), [(None, 0.1, 0.2), (0.1, 0.55, 0.8)])
def test_dealt_clients_are_as_skewed_as_asked(dirichlet, least, most):
    labels = np.arange(20_000) % 10
    users = deal(labels, 10, 100, dirichlet, np.random.default_rng(0))
    assert (
        least
        < sum(np.bincount(labels[users == user], minlength=1).max() for user in range(100)) / 20_000
        < most
    )


def test_a_client_that_is_dealt_nothing_holds_a_blank():
    census, split = (
        make_census(Federation(), False, 0),
        Split(np.ones((400, 2), np.float32), np.ones(400, np.int32)),
    )
    census.open(400, 0)
    clients = make_clients(Dataset(split, split, 2, census=census), 300, None, 0).clients
    held = [
        clients.read([clients.rows(n)], clients.rows(n).shape)[0].labels.tolist()
        for n in range(len(clients))
    ]
    assert (len(held), sum(labels.count(1) for labels in held)) == (300, 400)
    assert all(labels == [-1] or set(labels) == {1} for labels in held)
    assert [-1] in held


def test_the_bound_covers_replacing_a_client_under_poisson_sampling():
    worst = PLDAccountant(NeighboringRelation.REPLACE_ONE, 1e-3)
    epsilon = worst.compose(PoissonSampledDpEvent(0.25, GaussianDpEvent(5)), 40).get_epsilon(1e-5)
    assert epsilon <= dealing.account(5, 0.25, 40, 1e-5, in_turns=False).epsilon < 1.35 * epsilon


def test_a_fine_grid_of_dealt_clients_is_a_gaussian_with_twice_the_shift():
    orders = np.array([2, 10])
    np.testing.assert_allclose(
        Grid(100, 1e4, 3, 10, True).divergences(orders), orders * (2 / 3) ** 2 / 2, rtol=1e-3
    )
