"""What a command's parser would refuse is refused in Python too."""

import dataclasses

import numpy as np
import pytest

from jaxdp import InputError, models
from jaxdp.data import DataOptions, Dataset, Split, load
from jaxdp.studies import OneRun
from jaxdp.training import Settings, prepare, read_data

ROWS = Split(np.zeros((20, 3), np.float32), np.arange(20) % 2)
DATASET = Dataset(ROWS, ROWS, 2)
PLAIN = Settings(mechanism="none")


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (Settings, {"optimizer": "adamw"}, "optimizer=adamw is unknown. Use one of: sgd, adam"),
        (Settings, {"schedule": "cosine"}, "schedule=cosine is unknown"),
        (Settings, {"dtype": "float16"}, "dtype=float16 is unknown"),
        (Settings, {"whiten": "no"}, "Give True or False"),
        (Settings, {"epochs": "1"}, "Give a number"),
        (Settings, {"batch_size": 2.5}, "Give a whole number"),
        (Settings, {"label": "y"}, "goes in DataOptions"),
        (DataOptions, {"classes": ["n", "y"]}, "Give a string"),
        (DataOptions, {"decimal": "dot"}, "Use one of: point, comma"),
        (OneRun, {"canaries": "inputs"}, "Use one of: gradient, input"),
    ],
)
def test_a_setting_of_the_wrong_type_or_an_unknown_choice_is_refused(kind, values, message):
    with pytest.raises(InputError, match=message):
        kind(**values)


@pytest.mark.parametrize(
    ("settings", "dataset", "message"),
    [
        ({"epochs": 1}, DATASET, "takes a Settings and a Dataset"),
        (PLAIN, ROWS, "takes a Settings and a Dataset"),
        (PLAIN | {"users": "who"}, DATASET, "Only one .* has users"),
        (PLAIN, dataclasses.replace(DATASET, users=np.arange(20) // 2), "Only one .* has users"),
        (PLAIN, Dataset(Split(ROWS.inputs, ROWS.labels + 5), ROWS, 2), "a label of 6"),
    ],
)
def test_prepare_refuses_arguments_that_do_not_fit(settings, dataset, message):
    with pytest.raises(InputError, match=message):
        prepare(settings, dataset)


@pytest.mark.parametrize("values", [{"task": "regression"}, {"dtype": "int8"}])
def test_a_models_task_and_type_are_checked(values):
    with pytest.raises(InputError, match=f"{next(iter(values))}="):
        models.build("mlp", (3,), 2, **values)


def test_a_path_reads_as_its_string_does_and_text_names_its_reader(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=ROWS[0], y_train=ROWS[1], x_test=ROWS[0], y_test=ROWS[1])
    for dataset in load(tmp_path / "a.npz"), read_data(tmp_path / "a.npz", PLAIN):
        np.testing.assert_array_equal(dataset.train.labels, ROWS.labels)
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    with pytest.raises(InputError, match=r"jaxdp\.training\.read_data"):
        load(tmp_path / "a.txt")
