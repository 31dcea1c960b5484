"""Runs `jaxdp train` in this process, as a user would run it."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jaxdp


def train(data: str, epsilon: float, *flags: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the run's published figures, and its exact ones."""
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        command = ["train", f"--data={data}", f"--epsilon={epsilon}", f"--out={out}", *flags]
        if status := jaxdp.main(command):
            sys.exit(status)
        published, exact = (Path(out, name) for name in ("result.json", "private/training.json"))
        return json.loads(published.read_bytes()), json.loads(exact.read_bytes())
