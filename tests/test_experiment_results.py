import pytest

from common.results import over_seeds


def test_seeds_merge_into_a_t_interval():
    (row,) = over_seeds([{"name": "a", "value": value} for value in (1, 2, 3, 4, 5)], "name")
    assert (row["value"]["mean"], row["value"]["radius"]) == pytest.approx(
        (3, 2.776 * 0.7071), rel=1e-3
    )
