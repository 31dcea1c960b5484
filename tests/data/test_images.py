import numpy as np
import pytest
from PIL import Image

from jaxdp.data.options import DataOptions
from jaxdp.data.sources import load
from jaxdp.errors import InputError
from jaxdp.training.census import NoisyCensus

PIXELS = np.random.default_rng(0).integers(256, size=(30, 6, 8), dtype=np.uint8)


def write_images(folder, names=("cat", "Dog"), convert=Image.fromarray):
    for index, pixels in enumerate(PIXELS):
        (place := folder / names[index // 15]).mkdir(parents=True, exist_ok=True)
        convert(pixels).save(place / f"{index:02}.PNG")
    return str(folder)


def test_both_splits_load_with_their_classes_and_other_files_are_named(tmp_path):
    write_images(tmp_path / "Train")
    write_images(
        tmp_path / "test",
        ("CAT", "dog"),
        lambda pixels: Image.fromarray(pixels.astype(np.uint16) * 257),
    )
    for name in ".DS_Store", "Thumbs.db", "notes.txt":
        (tmp_path / "Train/cat" / name).touch()
    dataset = load(str(tmp_path))
    for inputs, labels in dataset.train, dataset.held_out:
        np.testing.assert_array_equal(inputs, PIXELS)
        np.testing.assert_array_equal(labels, np.arange(30) // 15)
    assert (dataset.classes, dataset.notes[0][:15]) == (("cat", "Dog"), "Skipped 1 files")


def test_an_odd_image_gets_the_common_size_and_a_damaged_one_is_named(tmp_path):
    folder = write_images(tmp_path)
    Image.new("RGB", (20, 10), (9, 8, 7)).save(tmp_path / "cat/wide.png")
    dataset = load(folder)
    assert dataset.train.inputs.shape[1:] == (6, 8, 3)
    assert "1 images are cut and scaled to 8×6" in dataset.notes[0]
    dataset = load(folder, DataOptions(image_size=4))
    images = np.concatenate([dataset.train.inputs, dataset.held_out.inputs])
    assert (images.shape, (images == (9, 8, 7)).all(axis=(1, 2, 3)).sum()) == ((31, 4, 4, 3), 1)
    (tmp_path / "cat/wide.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"wide\.png is damaged"):
        load(folder)


def test_a_class_may_be_named_train_and_a_clear_background_is_white(tmp_path):
    def drawn(pixels):
        return Image.fromarray(np.dstack([0 * pixels, 255 - pixels]))

    dataset = load(write_images(tmp_path, ("bus", "train"), drawn))
    np.testing.assert_array_equal(dataset.train.inputs, PIXELS[dataset.source_rows])


@pytest.mark.parametrize(("odd", "sides"), [(3, (5, 7)), (600, (64, 64))])
def test_photos_of_several_sizes_are_scaled_by_a_noisy_vote(tmp_path, odd, sides):
    for index in range(600):
        (place := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        size = (8 + index % 20, 8 + index // 20) if index < odd else (7, 5)
        Image.new("L", size, index % 256).save(place / f"{index}.png")
    for census in None, NoisyCensus(3, None, 0):
        pixels = load(tmp_path, census=census).train.inputs
        assert pixels.shape[1:] == sides
        assert not np.ptp(pixels, axis=(1, 2)).any()


def test_a_few_photos_of_several_sizes_need_a_size_in_a_private_run(tmp_path):
    folder = write_images(tmp_path)
    Image.new("L", (20, 10)).save(tmp_path / "cat/wide.png")
    options = DataOptions(classes="cat,Dog", colour=False)
    with pytest.raises(InputError, match="--image_size=64"):
        load(folder, options, census=NoisyCensus(3, None, 0))
