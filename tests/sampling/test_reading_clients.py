import numpy as np
import pytest

from jaxdp.sampling.clients import Clients

VALUES = np.arange(60).reshape(10, 2, 3)


@pytest.mark.parametrize(
    "column",
    [
        VALUES,
        VALUES[:, 0, 0].astype(np.uint8),
        VALUES % 7 > 2,
        np.asfortranarray(VALUES),
        VALUES[::-1],
        VALUES[:, :0],
    ],
)
def test_groups_are_padded_with_their_own_first_row_in_any_layout(column):
    batch, mask = Clients(column, np.arange(10) % 2).read([np.array([4, 2]), np.array([9])], (2, 3))
    np.testing.assert_array_equal(batch, column[[[4, 2, 4], [9, 9, 9]]], strict=True)
    assert mask.tolist() == [[True, True, False], [True, False, False]]
