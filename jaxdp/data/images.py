"""A folder of images, with a subfolder for each class."""

import collections
import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxdp.data import classes
from jaxdp.data.census import Census, number_units, speakers
from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.identity import HELD_OUT_SHARE, digests, fold, hold_out, row_digests
from jaxdp.data.limits import OR_STREAM, check_size
from jaxdp.data.options import DataOptions
from jaxdp.errors import InputError, require_count

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_LONGEST_SIDE, _USUAL_SIDES = 1024, (64, 64)
_COLOUR_SHARE, _COLOUR_PRECISION = 0.2, 40
_SIDES_SHARE, _MOST_ODD = 0.2, 0.2  # of the budget, and of the images


def holds_images(folder: Path) -> bool:
    return any(
        path.suffix.lower() in IMAGE_SUFFIXES
        for depth in ("*/*", "*/*/*")
        for path in folder.glob(depth)
    )


def load_images(folder: Path, options: DataOptions, census: Census | None = None) -> Dataset:
    """`folder` holds the classes, or else `train` and perhaps `test`, which hold them."""
    parts = {path.name.lower(): path for path in _listed(folder) if path.is_dir()}
    # A folder named train may also be a class.
    parts = (
        parts if "train" in parts and any(path.is_dir() for path in _listed(parts["train"])) else {}
    )
    test = next(
        (parts[name] for name in ("test", "val", "valid", "validation") if name in parts), None
    )
    test = Path(os.path.expanduser(options.test_data)) if options.test_data else test
    roots = [parts.get("train", folder), *([test] if test else [])]
    if test and test.resolve() == roots[0].resolve():
        raise InputError(f"{test} holds the training images. Give other images.")
    names = tuple(
        {fold(path.name): path.name for path in _listed(roots[0]) if path.is_dir()}.values()
    )
    if len(names) < 2:
        raise InputError(
            f"{roots[0]} has fewer than two classes. "
            "Put each class's images in a folder of its own."
        )
    found = [find_images(root) for root in roots]
    paths = [path for images, _ in found for path in images]
    folders = [
        [_folder_of(root, path) for path in images]
        for root, (images, _) in zip(roots, found, strict=True)
    ]
    sides, colour = _given_sides(options.image_size), options.colour
    # Each image's own, in the order of `paths`, which starts with the training images.
    sizes = [] if sides else [_sides_of(path) for path in paths]
    names = names if options.classes is None else classes.declared_classes(options.classes)
    notes = tuple(note for _, skipped in found for note in skipped)
    notes += tuple(f"{path} is not used." for path in parts.values() if path not in roots)
    if census:
        units = _units(found[0][0], folders[0], options)
        census.open(
            int(units.max()) + 1,
            classes.PRECISION if options.classes is None else _COLOUR_PRECISION,
        )
        voters, left = speakers(census, units), 1 - _COLOUR_SHARE
        if colour is None:
            colour = _vote_on_colour(folder, [found[0][0][row] for row in voters], census)
        if sides is None and options.encoding > 1:
            sides = _vote_on_sides([sizes[row] for row in voters], census)
            left -= _SIDES_SHARE
        if options.classes is None:
            names = _noisy_classes(folder, [folders[0][row] for row in voters], census, left)
            rare = int(np.isin([*map(fold, folders[0])], [*map(fold, names)], invert=True).sum())
            notes += classes.note_on_rare(
                rare, names, "If those labels are public, list all with --classes."
            )
    sides = sides or (_only_sides(sizes) if census else _common_sides(sizes[: len(found[0][0])]))
    if odd := sum(size != sides for size in sizes):
        notes += (
            f"{odd:,} images are cut and scaled to {sides[1]}×{sides[0]}. "
            "--image_size=PIXELS chooses another size.",
        )
    shape = (*sides, 3) if (any(map(_is_colour, paths)) if colour is None else colour) else sides
    is_open = census is not None and options.classes is None
    splits = [
        Split(read_images(images, shape), _labels(images, own, names, is_open))
        for (images, _), own in zip(found, folders, strict=True)
    ]
    dataset = Dataset(
        splits[0],
        splits[-1],
        len(names),
        classes=names,
        options=options,
        notes=notes,
        census=census,
    )
    if test:
        return dataset
    if census:
        return dataset.holding_out_share(str(folder), HELD_OUT_SHARE, units)
    return dataset.holding_out(hold_out(str(folder), row_digests(*splits[0]), True))


def _units(paths: list[Path], folders: list[str], options: DataOptions) -> np.ndarray:
    """Copies are told by their files, since how those become pixels is not settled yet."""
    if not options.drop_duplicates:
        return np.arange(len(paths))
    contents = (
        os.fsencode(name) + b"/" + x.read_bytes() for x, name in zip(paths, folders, strict=True)
    )
    return number_units(digests(contents))


def _vote_on_colour(folder: Path, paths: list[Path], census: Census) -> bool:
    if census.count < 8 * census.stddev(_COLOUR_SHARE):
        raise InputError(
            f"{folder} has too few images to learn privately whether they have colour. "
            "Give --colour or --nocolour, and the classes as --classes=cat,dog."
        )
    return bool(census.tally(np.array(sum(map(_is_colour, paths))), _COLOUR_SHARE).is_clear)


def _noisy_classes(
    folder: Path, folders: list[str], census: Census, share: float
) -> tuple[str, ...]:
    if names := classes.find_classes(census, folders, fold, share).classes:
        return names
    raise InputError(
        f"{folder} has too few images to learn its classes privately. "
        "List them, as --classes=cat,dog."
    )


def find_images(folder: Path) -> tuple[list[Path], tuple[str, ...]]:
    """The images at any depth, in order of their names, and a note on other files."""

    def files(path: Path) -> list[Path]:
        return [file for part in _listed(path) for file in files(part)] if path.is_dir() else [path]

    found = files(folder)
    images, others = (
        [path for path in found if (path.suffix.lower() in IMAGE_SUFFIXES) == kept]
        for kept in (True, False)
    )
    if not images:
        raise InputError(f"{folder} holds no images. Use {', '.join(IMAGE_SUFFIXES)}.")
    return images, (
        f"Skipped {len(others):,} files that are not images, such as {others[0]}.",
    ) if others else ()


def read_images(paths: list[Path], shape: tuple[int, ...]) -> np.ndarray:
    """uint8 pixels. An image of another size is cut around its middle, and scaled."""
    check_size("The data, as pixels,", len(paths) * int(np.prod(shape)), fix=OR_STREAM)
    pixels = np.empty((len(paths), *shape), np.uint8)
    for row, path in enumerate(paths):
        with _opened(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith(("I", "F")):  # a conversion would clip these
            image = Image.fromarray(_as_bytes(path, np.asarray(image)))
        if image.has_transparency_data:  # on white, as a viewer shows it
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("L" if len(shape) == 2 else "RGB")
        pixels[row] = np.asarray(ImageOps.fit(image, (shape[1], shape[0])))
    return pixels


def _as_bytes(path: Path, values: np.ndarray) -> np.ndarray:
    """No file says what range its wide pixels have, so each image's own largest value tells."""
    largest, is_16_bit = values.max(), values.dtype.itemsize == 2
    if np.isfinite(values).all() and values.min() >= 0:
        if values.dtype.kind == "f" and largest <= 1:
            return np.round(255 * values).astype(np.uint8)
        if largest <= (0 if is_16_bit else 255):
            return np.round(values).astype(np.uint8)
        if 2**12 <= largest < 2**16 and values.dtype.kind != "f":
            return (values >> 8).astype(np.uint8)
    raise InputError(
        f"{path} has pixels from {values.min():g} to {largest:g}, and which value is white is "
        "unclear. Save it with 8 bits, with all 16, or as floats from 0 to 1."
    )


def _listed(folder: Path) -> list[Path]:
    shown = (
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.name.lower() not in _CLUTTER
    )
    return sorted(shown, key=lambda path: (fold(path.name), path.name))


def _folder_of(root: Path, path: Path) -> str:
    name, *rest = path.relative_to(root).parts
    if not rest:
        raise InputError(
            f"{path} is in the folder of no training class. Move it to one, or remove it."
        )
    return name


def _labels(
    paths: list[Path], folders: list[str], names: tuple[str, ...], is_open: bool
) -> np.ndarray:
    """If the classes are open, an image outside them is "other", or else blank."""
    numbers = {fold(name): number for number, name in enumerate(names)}
    unknown = numbers.get(classes.OTHER, -1) if is_open else -1
    labels = np.array([numbers.get(fold(name), unknown) for name in folders], np.int32)
    if not is_open and labels.min() < 0:
        raise InputError(
            f"{paths[labels.argmin()]} is in the folder of no training class. "
            "Move it to one, or remove it."
        )
    return labels


def _given_sides(image_size: int | None) -> tuple[int, int] | None:
    if image_size is None:
        return None
    require_count(1, image_size=image_size)
    if image_size > _LONGEST_SIDE:
        raise InputError(f"--image_size={image_size} is too large. Give {_LONGEST_SIDE} or less.")
    return image_size, image_size


def _common_sides(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    [(sides, count)] = collections.Counter(sizes).most_common(1)
    is_usable = count >= (1 - _MOST_ODD) * len(sizes) and max(sides) <= _LONGEST_SIDE
    return sides if is_usable else _USUAL_SIDES


def _vote_on_sides(sizes: list[tuple[int, int]], census: Census) -> tuple[int, int] | None:
    """As `_common_sides`, from noisy counts. It is None if the images are too few to tell."""
    counts = collections.Counter(f"{height} {width}" for height, width in sizes)
    odd = census.tally(np.array(len(sizes) - max(counts.values())), _SIDES_SHARE / 2)
    if odd.is_clear and odd.counts > _MOST_ODD * census.count:
        return _USUAL_SIDES
    for size in census.select(counts, _SIDES_SHARE / 2)[:1]:
        height, width = map(int, size.split())
        return (height, width) if max(height, width) <= _LONGEST_SIDE else _USUAL_SIDES
    return None


def _only_sides(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    """Every image must have the first one's, so that no single image decides them."""
    sides = sizes[0]
    if max(sides) > _LONGEST_SIDE or any(size != sides for size in sizes):
        raise InputError(
            "The images are large or of several sizes, and too few to choose a size privately. "
            f"Give --image_size={_USUAL_SIDES[0]}, or another size."
        )
    return sides


def _sides_of(path: Path) -> tuple[int, int]:
    """The height and the width, as a viewer shows the image."""
    with _opened(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        is_turned = orientation in (5, 6, 7, 8) and image.format != "TIFF"  # Pillow turns a TIFF
        return (image.width, image.height) if is_turned else (image.height, image.width)


def _is_colour(path: Path) -> bool:
    with _opened(path) as image:
        return Image.getmodebase(image.mode) != "L"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        refusing_bombs = warnings.catch_warnings(
            action="error", category=Image.DecompressionBombWarning
        )
        with refusing_bombs, Image.open(path, formats=_FORMATS) as image:
            yield image
    except PermissionError:
        raise
    except Exception as error:  # each decoder has its own kinds
        raise InputError(
            f"{path} is damaged, too large or no image ({error}). Replace or remove it."
        ) from error
