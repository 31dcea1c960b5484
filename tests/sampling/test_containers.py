"""A plan draws rows from whatever holds them."""

import collections
import types

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import jaxdp

X = np.arange(40 * 60, dtype=np.float32).reshape(40, 60)
COLUMNS = {"a": X[:, 0], "b": X[:, 1]}


def batches(data, size=None):
    plan = jaxdp.Plan(num_examples=40, batch_size=8, steps=3, noise_multiplier=1, max_norm=1, key=0)
    if size:
        return [list(step) for step in plan.microbatches(data, size)]
    return list(plan.batches(data))


@pytest.mark.parametrize(
    ("data", "arrays"),
    [
        # Its columns are numbered too, so frame[i] would give a column.
        (pd.DataFrame(X), dict(enumerate(X.T))),
        (pd.DataFrame(COLUMNS, index=np.arange(40)[::-1]), COLUMNS),
        (pd.Series(X[:, 0], index=np.arange(40) + 100), X[:, 0]),
        ((pd.DataFrame(COLUMNS), pd.Series(X[:, 2])), (COLUMNS, X[:, 2])),
        (pa.table(COLUMNS), COLUMNS),
        (pa.table({"row": list(X)}), {"row": X}),
        (pa.chunked_array([X[:9, 0], X[9:, 0]]), X[:, 0]),
        (sparse.csr_matrix(X), X),
        ((sparse.coo_array(X), X[:, 0]), (X, X[:, 0])),
        (collections.UserDict(COLUMNS), COLUMNS),
        (types.MappingProxyType(COLUMNS), COLUMNS),
        ([collections.UserDict(a=a, b=b) for a, b in X[:, :2]], COLUMNS),
    ],
    ids=range(12),
)
def test_a_container_gives_the_batches_that_its_arrays_do(data, arrays):
    for size in None, 4:
        jax.tree.map(np.testing.assert_array_equal, batches(data, size), batches(arrays, size))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame({"ward": ["north"] * 40}), "column 'ward' holds more than numbers"),
        (pa.table({"row": [[1]] * 39 + [[1, 2]]}), "lists of several lengths"),
        (pd.DataFrame(X[:, :2], columns=["a", "a"]), "two columns of one name"),
        (pd.DataFrame(X.T), "has 60 rows, not 40"),
    ],
)
def test_a_table_that_gives_no_arrays_is_refused(data, message):
    with pytest.raises(jaxdp.InputError, match=message):
        batches(data)


def test_a_hugging_face_data_set_gives_its_rows():
    datasets = pytest.importorskip("datasets", reason="needs Hugging Face's datasets")
    columns = COLUMNS | {"row": X}
    for data in (one := datasets.Dataset.from_dict(columns)), one.with_format("numpy"):
        jax.tree.map(np.testing.assert_array_equal, batches(data), batches(columns))
