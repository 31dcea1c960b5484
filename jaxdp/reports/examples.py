"""Training examples in a form that a person can look at: pictures, rows or text."""

import base64
import io

import numpy as np
from matplotlib import image

from jaxdp.data.dataset import Dataset

MOST_COLUMNS, _MOST_TOKENS, _MOST_PIXELS, _MOST_LETTERS = 16, 400, 128, 60


def kind_of(dataset: Dataset) -> str:
    """One of "text", "tokens" (whose vocabulary is unknown), "picture" and "row"."""
    inputs, labels = dataset.train
    if dataset.text:
        return "text"
    if dataset.is_text:
        tokens = inputs[labels >= 0]
        bytes_of_text = (tokens < 256) & ((tokens >= ord(" ")) | np.isin(tokens, list(b"\t\n\r")))
        return "text" if bytes_of_text.all() else "tokens"
    shape = inputs.shape[1:]
    return (
        "picture"
        if len(shape) > 1 and min(shape[:2]) >= 4 and shape[2:] in ((), (1,), (3,))
        else "row"
    )


def column_names(dataset: Dataset) -> list[str]:
    if dataset.table:
        return [field.name[:_MOST_LETTERS] for field in dataset.table.schema.inputs]
    return [f"Value {index}" for index in range(dataset.train.inputs[0].size)]


def show(dataset: Dataset, kind: str, row: int) -> str | list[str]:
    """A picture's data URI, a row's first values, or the text."""
    inputs, labels = (column[row] for column in dataset.train)
    if kind == "picture":
        return _picture(inputs)
    if dataset.table:
        return [
            cell[:_MOST_LETTERS]
            for cell in dataset.table.cells(dataset.row_numbers()[row])[:MOST_COLUMNS]
        ]
    if kind == "row":
        return [f"{value:.6g}" for value in inputs.ravel()[:MOST_COLUMNS]]
    if dataset.text and not dataset.is_text:
        cut = dataset.text.truncated[row] or len(inputs) > _MOST_TOKENS
        return dataset.text.decode(inputs[:_MOST_TOKENS].tolist()) + (" …" if cut else "")
    if dataset.text:
        # The prompt as well as the response, which ends with the last label.
        end = np.flatnonzero(labels >= 0).max(initial=-1)
        tokens = (
            [*inputs[1 : end + 1].tolist(), int(labels[end])] if end >= 0 else inputs[1:].tolist()
        )
        cut = dataset.text.truncated[row] or len(tokens) > _MOST_TOKENS
        return dataset.text.decode(tokens[:_MOST_TOKENS]) + (" …" if cut else "")
    tokens = inputs[labels >= 0].tolist()
    shown = tokens[:_MOST_TOKENS]
    text = bytes(shown).decode(errors="replace") if kind == "text" else " ".join(map(str, shown))
    return f"{text} …" if len(shown) < len(tokens) else text


def data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _picture(pixels: np.ndarray) -> str:
    stride = -(-max(pixels.shape[:2]) // _MOST_PIXELS)
    pixels = pixels[::stride, ::stride] / (255.0 if pixels.dtype == np.uint8 else 1.0)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    low, high = min(pixels.min(), 0), max(pixels.max(), 1)
    file = io.BytesIO()
    image.imsave(file, (pixels - low) / (high - low), vmin=0, vmax=1, cmap="gray", format="png")
    return data_uri("image/png", file.getvalue())
