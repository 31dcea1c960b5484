"""A folder of images, with a subfolder for each class."""

import dataclasses
import os
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.form import Form
from jaxdp.data.identity import fold, hold_out, row_digests
from jaxdp.data.limits import OR_STREAM, check_size
from jaxdp.errors import InputError, require_count

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_LONGEST_SIDE = 1024


def holds_images(folder: Path) -> bool:
    return any(path.suffix.lower() in IMAGE_SUFFIXES for depth in ("*/*", "*/*/*") for path in folder.glob(depth))


def load_images(folder: Path, form: Form) -> Dataset:
    """`folder` holds the classes, or else `train` and perhaps `test`, which hold them."""
    parts = {path.name.lower(): path for path in _listed(folder) if path.is_dir()}
    parts = parts if "train" in parts and any(path.is_dir() for path in _listed(parts["train"])) else {}  # or a class
    test = next((parts[name] for name in ("test", "val", "valid", "validation") if name in parts), None)
    test = Path(os.path.expanduser(form.test_data)) if form.test_data else test
    roots = [parts.get("train", folder), *([test] if test else [])]
    if test and test.resolve() == roots[0].resolve():
        raise InputError(f"{test} holds the training images, and evaluation has no noise. Give other images.")
    classes = {fold(path.name): path.name for path in _listed(roots[0]) if path.is_dir()}
    if len(classes) < 2:
        raise InputError(f"{roots[0]} has fewer than two classes. Put each class's images in a folder of its own.")
    found, numbers = [find_images(root) for root in roots], {name: n for n, name in enumerate(classes)}
    paths = [path for images, _ in found for path in images]
    shape = _shape(paths, form.image_size)
    splits = [
        Split(
            read_images(images, shape, form.image_size), np.array([_class(root, x, numbers) for x in images], np.int32)
        )
        for root, (images, _) in zip(roots, found, strict=True)
    ]
    notes = tuple(note for _, skipped in found for note in skipped)
    notes += tuple(f"{path} is not used." for path in parts.values() if path not in roots)
    dataset = Dataset(splits[0], splits[-1], len(classes), classes=tuple(classes.values()), notes=notes)
    dataset = dataclasses.replace(dataset, form=form)
    return dataset if test else dataset.holding_out(hold_out(str(folder), row_digests(*splits[0]), True))


def find_images(folder: Path) -> tuple[list[Path], tuple[str, ...]]:
    """The images at any depth, in order of their names, and a note on other files."""

    def files(path: Path) -> list[Path]:
        return [file for part in _listed(path) for file in files(part)] if path.is_dir() else [path]

    found = files(folder)
    images, others = (
        [path for path in found if (path.suffix.lower() in IMAGE_SUFFIXES) == kept] for kept in (True, False)
    )
    if not images:
        raise InputError(f"{folder} holds no images. Use {', '.join(IMAGE_SUFFIXES)}.")
    return images, (f"Skipped {len(others):,} files that are not images, such as {others[0]}.",) if others else ()


def read_images(paths: list[Path], shape: tuple[int, ...], image_size: int | None) -> np.ndarray:
    """uint8 pixels. With an `image_size`, each image is cut to its middle square and scaled."""
    check_size("The data, as pixels,", len(paths) * int(np.prod(shape)), fix=OR_STREAM)
    pixels = np.empty((len(paths), *shape), np.uint8)
    for row, path in enumerate(paths):
        image = _open(path, decode=True)
        if image.mode.startswith("I"):  # 16 bits, which a conversion would clip
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:  # on white, as a viewer shows it
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if len(shape) == 2 else "RGB")
        image = ImageOps.fit(image, (image_size, image_size)) if image_size else image
        if image.size[::-1] != shape[:2]:
            raise InputError(
                f"{path} is {image.width}×{image.height}, and not {shape[1]}×{shape[0]} like the others. "
                "Train with image_size=PIXELS, which scales them all."
            )
        pixels[row] = np.asarray(image)
    return pixels


def _listed(folder: Path) -> list[Path]:
    shown = (path for path in folder.iterdir() if not path.name.startswith(".") and path.name.lower() not in _CLUTTER)
    return sorted(shown, key=lambda path: (fold(path.name), path.name))


def _class(root: Path, path: Path, numbers: dict[str, int]) -> int:
    name, *rest = path.relative_to(root).parts
    if not rest or fold(name) not in numbers:
        raise InputError(f"{path} is in the folder of no training class. Move it to one, or remove it.")
    return numbers[fold(name)]


def _shape(paths: list[Path], image_size: int | None) -> tuple[int, ...]:
    require_count(1, image_size=1 if image_size is None else image_size)
    sides = (image_size, image_size) if image_size else _open(paths[0], decode=True).size[::-1]
    if max(sides) > _LONGEST_SIDE:
        raise InputError(f"Images of {sides[1]}×{sides[0]} are too large. Give image_size={_LONGEST_SIDE} or less.")
    check_size("The data, as pixels,", len(paths) * sides[0] * sides[1])
    return sides if all(Image.getmodebase(_open(path).mode) == "L" for path in paths) else (*sides, 3)


def _open(path: Path, decode: bool = False) -> Image.Image:
    try:
        refusing_bombs = warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning)
        with refusing_bombs, Image.open(path, formats=_FORMATS) as image:
            return ImageOps.exif_transpose(image) if decode else image
    except PermissionError:
        raise
    except Exception as error:  # each decoder has its own kinds
        raise InputError(f"{path} is damaged, too large or no image ({error}). Replace or remove it.") from error
