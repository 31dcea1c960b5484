import tracemalloc

import numpy as np
import pytest

import jaxdp
from jaxdp.data.sources import load
from jaxdp.errors import InputError
from tests.data.files import ARRAYS


def write_npy(folder, **changes):
    for name, array in (ARRAYS | changes).items():
        np.save(folder / f"{name}.npy", array)
    return str(folder)


@pytest.mark.parametrize(
    "save", [lambda y: y, lambda y: np.eye(3)[y], lambda y: y[:, None].astype(">f8")]
)
def test_labels_in_any_usual_form_stream_as_they_load(tmp_path, save):
    data = load(write_npy(tmp_path, y_train=save(ARRAYS["y_train"])))
    assert (data.is_streamed, data.num_classes) == (True, 3)
    np.testing.assert_array_equal(data.train.labels[[20, 3]], ARRAYS["y_train"][[20, 3]])
    streamed, held = data.with_validation(5), data.in_memory().with_validation(5)
    for found, expected in zip(
        (*streamed.train, *streamed.held_out), (*held.train, *held.held_out), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "needs one y_train.npy"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: np.save(path, np.array([{}] * 9)), "not a numeric array"),
        (lambda path: np.save(path, ARRAYS["y_train"][:-1]), "one label each"),
        (
            lambda path: np.save(path, np.append(ARRAYS["y_train"][:-1], -1)),
            f"-1 in row {len(ARRAYS['y_train']) - 1}",
        ),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, damage, message):
    folder = write_npy(tmp_path)
    damage(tmp_path / "y_train.npy")
    with pytest.raises(InputError, match=message):
        load(folder)


def test_rows_stay_on_disk(tmp_path):
    rows, labels = np.zeros((20_000, 2000), np.uint8), np.arange(20_000) % 3
    folder = write_npy(tmp_path, x_train=rows, y_train=labels, x_test=rows[:3], y_test=labels[:3])
    plan = jaxdp.Plan(
        num_examples=len(rows), batch_size=100, steps=5, noise_multiplier=1, max_norm=1
    )
    tracemalloc.start()
    seen = sum(int(mask.sum()) for _, mask in plan.batches(load(folder).train, prefetch=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 300 < seen < 700
    assert peak < rows.nbytes / 10


@pytest.mark.parametrize("size", [None, 8])
def test_prefetching_changes_no_batch_and_draws_none_early(size):
    def drawn(prefetch):
        plan = jaxdp.Plan(
            num_examples=99, batch_size=20, steps=4, noise_multiplier=1, max_norm=1, key=0
        )
        data = np.arange(99)
        steps = (
            plan.microbatches(data, size, prefetch=prefetch)
            if size
            else zip(plan.batches(data, prefetch=prefetch))
        )
        return [
            ([np.asarray(rows)[mask].tolist() for rows, mask in pieces], plan.steps_left())
            for pieces in steps
        ]

    assert drawn(True) == drawn(False)
    assert [left for _, left in drawn(True)] == [3, 2, 1, 0]
