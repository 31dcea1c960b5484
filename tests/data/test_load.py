import struct
import sys

import numpy as np
import pytest

from jaxdp.data import limits
from jaxdp.data.sources import load
from jaxdp.errors import InputError
from tests.data.files import ARRAYS, IDX_NAMES, IMAGES, LABELS, write_idx, write_npz


def assert_is_the_sample(dataset):
    for found, expected in zip((*dataset.train, *dataset.held_out), ARRAYS.values(), strict=True):
        np.testing.assert_array_equal(found, expected, strict=expected.ndim > 1)
    assert (dataset.num_classes, dataset.is_text) == (3, False)


def test_digits_is_split_the_same_way_every_time():
    first, second = load("digits"), load("digits")
    assert (first.train.inputs.shape, first.held_out.inputs.shape) == ((1437, 8, 8), (360, 8, 8))
    np.testing.assert_array_equal(first.held_out.inputs, second.held_out.inputs)


def test_validation_rows_come_out_of_the_training_split(tmp_path):
    dataset = load(write_npz(tmp_path)).with_validation(8)
    rows = [
        image.tobytes() for split in (dataset.train, dataset.held_out) for image in split.inputs
    ]
    assert sorted(rows) == sorted(image.tobytes() for image in ARRAYS["x_train"])
    assert (len(dataset.held_out.labels), dataset.held_out_name) == (8, "validation")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name,
        lambda name: name + ".gz",
        lambda name: name.replace("-idx", ".idx"),
        lambda name: (name + ".gz").upper(),
        lambda name: "emnist-digits-" + name.replace("t10k", "test"),
    ],
)
def test_idx_files_load_under_their_usual_names(tmp_path, rename):
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"a macOS resource fork")
    assert_is_the_sample(load(write_idx(tmp_path, rename)))


def test_idx_files_may_lie_beside_their_archives_but_not_beside_another_set(tmp_path):
    write_idx(tmp_path)
    assert_is_the_sample(load(write_idx(tmp_path, lambda name: name + ".gz")))
    with pytest.raises(InputError, match="one data set to a folder"):
        load(write_idx(tmp_path, lambda name: "letters-" + name))


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_an_idx_file_cut_anywhere_is_named(tmp_path, suffix):
    folder, path = (
        write_idx(tmp_path, lambda name: name + suffix),
        tmp_path / (IDX_NAMES[0] + suffix),
    )
    content = path.read_bytes()
    for length in (0, 3, 10, 20, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=rf"{IDX_NAMES[0]}.* truncated.*again"):
            load(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no train-images"),
        (b"<html>Not found</html>", "not an IDX file"),
        (struct.pack(">4B3I", 0, 0, 8, 3, 2**31, 999, 999), "past the limit"),
    ],
)
def test_a_missing_foreign_or_huge_idx_file_is_named(tmp_path, content, message):
    folder, path = write_idx(tmp_path), tmp_path / IDX_NAMES[0]
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"x_train": None, "X_train": ARRAYS["x_train"], "notes": np.array("extra")},
        {"y_train": LABELS[:48, None].astype(float)},
        {"y_train": np.eye(3)[LABELS[:48]], "y_test": np.eye(3, dtype=bool)[LABELS[48:]]},
        {"x_train": np.asfortranarray(ARRAYS["x_train"]), "y_test": LABELS[48:].astype(">i8")},
    ],
)
def test_npz_files_as_people_save_them_load_alike(tmp_path, changes):
    assert_is_the_sample(load(write_npz(tmp_path, **changes)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "needs one y_test"),
        ({"y_train": LABELS[:5]}, "48 inputs and 5 labels"),
        ({"y_train": LABELS[:48] - 0.5}, "-0.5 in row 0"),
        ({"y_train": LABELS[:48] * 10.0**9}, "in row 1"),
        ({"y_train": LABELS[:48].astype(str)}, "Encode them as numbers"),
        ({"y_train": LABELS[:48].astype(object)}, "not an archive of numeric arrays"),
        ({"y_train": np.ones((48, 3))}, "one class per row"),
        ({"x_train": np.where(np.arange(48)[:, None] == 7, np.nan, 1.0)}, "not finite in row 7"),
        ({"x_test": IMAGES[48:, :8]}, "both splits the same way"),
        ({"x_test": IMAGES[48:] / 255}, "only one split is uint8"),
        ({"x_test": IMAGES[:0], "y_test": LABELS[:0]}, "at least one example"),
    ],
)
def test_a_bad_npz_file_is_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load(write_npz(tmp_path, **changes))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_file_is_an_error_or_loads_unchanged(tmp_path, save):
    path, random = tmp_path / "data.npz", np.random.default_rng(0)
    save(path, **ARRAYS)
    content, refused = path.read_bytes(), 0
    for place in [
        *range(150),
        *range(len(content) - 250, len(content)),
        *random.integers(len(content), size=50),
    ]:
        for damaged in (
            content[:place],
            content[:place] + bytes([content[place] ^ 0x5B]) + content[place + 1 :],
        ):
            path.write_bytes(damaged)
            try:
                assert_is_the_sample(load(str(path)))
            except InputError:
                refused += 1
    assert refused > 450


def test_an_npz_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 1000)
    with pytest.raises(InputError, match="past the limit"):
        load(write_npz(tmp_path))


def test_tfds_loads_through_the_real_library(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    # Its look-up of a data set's published metadata is the one step that would use the network.
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    class JaxdpStripes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Tensor(shape=(16, 16), dtype=np.uint8),
                "label": tfds.features.ClassLabel(num_classes=3),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
                disable_shuffling=True,
            )

        def _split_generators(self, _):
            return {
                "train": self._generate_examples(range(48)),
                "test": self._generate_examples(range(48, 60)),
            }

        def _generate_examples(self, rows):
            return ((row, {"image": IMAGES[row], "label": int(LABELS[row])}) for row in rows)

    assert_is_the_sample(load("tfds:jaxdp_stripes"))
    monkeypatch.setattr("jaxdp.data.tfds.MOST_HELD_BYTES", 1000)
    streamed = load("tfds:jaxdp_stripes")
    assert (streamed.is_streamed, streamed.num_classes) == (True, 3)
    np.testing.assert_array_equal(streamed.train.inputs[[7, 2]], IMAGES[[7, 2]])
    assert_is_the_sample(streamed.in_memory())
    with pytest.raises(InputError, match=r"tfds:no_such_set could not be loaded.*Check the name"):
        load("tfds:no_such_set")


def test_a_tfds_set_that_needs_tensorflow_to_be_prepared_says_how_to_get_it(monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.setattr(tfds, "data_source", lambda _: __import__("tensorflow"))
    with pytest.raises(InputError, match=r"not prepared yet.*pip install tensorflow"):
        load("tfds:mnist")


def test_tfds_without_the_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match=r"\[tfds\] extra"):
        load("tfds:mnist")
