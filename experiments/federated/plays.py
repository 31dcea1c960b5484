"""Shakespeare's speakers as users."""

import tempfile
from pathlib import Path

from common import experiment
from jaxdp import InputError
from jaxdp.data import DataOptions, Dataset
from jaxdp.training import Settings, read_data


def speakers() -> Dataset:
    if experiment.is_smoke():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "play.txt"
            path.write_text("".join(f"S{n}:\nw{n % 9} and w{n % 7}\n\n" for n in range(40)))
            return _load(str(path))
    if experiment.SHAKESPEARE.value is None:
        raise InputError(
            "This experiment needs Tiny Shakespeare. "
            "Give --shakespeare=FILE, from karpathy/char-rnn."
        )
    return _load(experiment.SHAKESPEARE.value)


def _load(path: str) -> Dataset:
    return read_data(
        path, Settings(model="lstm", mechanism="none", users="speaker"), DataOptions(max_length=10)
    )
