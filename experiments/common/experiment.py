"""The flags that experiment scripts share, and how they start and end."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from common.results import save
from common.tables import Row
from jaxdp import InputError

_SIZES = "smoke: seconds, in part; cpu: two cores; paper: an accelerator."
SIZE = flags.DEFINE_enum("size", "smoke", ["smoke", "cpu", "paper"], _SIZES)
DATA = flags.DEFINE_list("data", "digits", "Image data sets, as for `jaxdp train`.")
SHAKESPEARE = flags.DEFINE_string(
    "shakespeare", None, "Tiny Shakespeare's input.txt, for the scripts on text."
)
OUT = flags.DEFINE_string("out", "runs/experiments", "The folder for the results.")


def is_smoke() -> bool:
    return SIZE.value == "smoke"


def write(name: str, rows: Sequence[Row], **chart: Any) -> None:
    print(save(Path(OUT.value) / name, rows, **chart), flush=True)


def start(main: Callable[[], None]) -> None:
    try:
        app.run(lambda _: main())
    except InputError as error:
        sys.exit(str(error))
