"""Runs a command in this process."""

import json
from pathlib import Path

from jaxdp.cli.main import main

# Shuffled epochs are accounted in closed form, which saves seconds.
QUICK = ["--sampling=shuffle", "--noise_multiplier=0.5", "--epochs=8"]


def result_of(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def exact_of(folder):
    return json.loads(Path(folder, "private/training.json").read_text())


def error_of(capsys, *arguments):
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert not out
    (line,) = err.splitlines()
    return line


def stop_before_the_last_rename(monkeypatch, command):
    """For a command that writes to the folder r."""
    replace = Path.replace

    def stopping(path, target):
        if Path(target) == Path("r/result.json"):
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", stopping)
        assert main(command) == 130
