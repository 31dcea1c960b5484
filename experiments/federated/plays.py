"""Shakespeare's speakers as users."""

import functools
import tempfile
from pathlib import Path

from jaxdp.cli import experiment
from jaxdp.data.dataset import Dataset
from jaxdp.data.form import Form
from jaxdp.data.load import load
from jaxdp.errors import InputError
from jaxdp.models import catalog


def speakers() -> Dataset:
    if experiment.is_smoke():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "play.txt"
            path.write_text("".join(f"S{n}:\nw{n % 9} and w{n % 7}\n\n" for n in range(40)))
            return _load(str(path))
    if experiment.SHAKESPEARE.value is None:
        raise InputError("This experiment needs Tiny Shakespeare. Give --shakespeare=FILE, from karpathy/char-rnn.")
    return _load(experiment.SHAKESPEARE.value)


def _load(path: str) -> Dataset:
    return load(path, Form(max_length=10), functools.partial(catalog.tokenizer_for, "lstm"), "speaker")
