import shlex
from typing import NamedTuple

import pytest

import jaxshield as js
from jaxshield.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def course(tmp_path, monkeypatch):
    """The network of three teachers, saved as course.bif in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    states, nodes = ["yes", "no"], []
    for x, p in {"A": 0.3, "B": 0.7, "C": 0.6}.items():
        nodes += [
            js.Node(f"I_{x}", states, table=[p, 1 - p]),
            js.Node(f"W_{x}", states, [f"I_{x}"], [[0.75, 0.25], [0.1, 0.9]]),
            js.Node(f"T_{x}", states, [f"W_{x}"], [[0.1, 0.9], [0.01, 0.99]]),
        ]
    js.save(net := js.Network(nodes), "course.bif")
    return net


@pytest.fixture
def command(course, capsys):
    """Runs a command line in this process."""

    def run(line):
        try:
            code = main(shlex.split(line))
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def succeed(command):
    """Runs a command line that must succeed, and gives its output."""

    def run(line):
        code, out, err = command(line)
        assert code == 0, err
        return out

    return run


@pytest.fixture
def fail(command):
    """Runs a command line that must fail with one line and no output, and gives that line."""

    def run(line, expected=1):
        code, out, err = command(line)
        assert (code, out, err.count("\n")) == (expected, "", 1), err
        return err

    return run
