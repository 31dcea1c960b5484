import pytest

import jaxdp
from tests.brute_force import assert_matches_brute_force
from tests.gradients.zoo import ZOO


@pytest.mark.parametrize("name", ZOO)
def test_every_route_matches_brute_force(name, forced_route):
    assert_matches_brute_force(*ZOO[name]()[:3])


@pytest.mark.parametrize("name", ZOO)
def test_only_the_named_leaves_fall_back_to_dense(name):
    case = ZOO[name]()
    rows = jaxdp.explain(case.loss, case.params, case.batch).rows
    assert [row.leaf for row in rows if row.route == "dense"] == [
        r.leaf for r in rows if r.leaf.endswith(case.dense)
    ]
