"""The command as a process: what it imports, pipes and signals."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jaxshield.cli import answers

ROOT = Path(__file__).parents[2]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes and signals")


def start(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, "PYTHONPATH": str(ROOT), **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def script_named_jaxshield(folder, text):
    (folder / "jaxshield").write_text(text)
    return start("-X", "importtime", str(folder / "jaxshield")).communicate()


def test_help_loads_neither_jax_nor_numpy(tmp_path):
    text = "from jaxshield.cli import main; main(['query', '--help'])"
    out, imports = script_named_jaxshield(tmp_path, text)
    assert b"NAME=STATE" in out and b" argparse\n" in imports
    assert not re.search(rb" (jax|numpy)\n", imports)


def test_another_script_of_the_commands_name_gets_the_public_names(tmp_path):
    text = "import jaxshield as js; print(js.Node.__name__, js.plot.__name__, js.learn.search)"
    assert script_named_jaxshield(tmp_path, text)[0].startswith(b"Node plot <function search")


def test_a_query_on_a_csv_file_does_not_load_pandas(course):
    Path("cases.csv").write_text("W_A\nyes\nno\n")
    process = start("-X", "importtime", "-m", "jaxshield", "query", "course.bif", "cases.csv")
    out, imports = process.communicate()
    assert out.startswith(b"I_A=yes,") and b" numpy\n" in imports and b" pandas\n" not in imports


def test_bars_on_a_terminal_without_unicode(course):
    process = start("-m", "jaxshield", "query", "course.bif", "-n", "I_A", PYTHONIOENCODING="ascii")
    assert process.communicate()[0].splitlines()[0] == b"I_A  yes  0.3000  #########"


@posix
def test_rows_from_a_pipe_to_one_that_closes_early(course):
    with start("-m", "jaxshield", "query", "course.bif", "/dev/stdin") as process:
        process.stdin.write(b"W_A\n" + b"yes\n" * 5000)
        process.stdin.close()
        assert process.stdout.readline().startswith(b"I_A=yes,")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_quietly_and_leaves_no_file(command, monkeypatch, number):
    def interrupted(file, *_):
        file.write(b"half")
        signal.raise_signal(number)

    monkeypatch.setattr(answers, "write_csv", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    try:
        assert command("query course.bif -o out.csv") == (128 + number, "", "")
    finally:
        signal.signal(signal.SIGINT, before)
    assert os.listdir() == ["course.bif"]


@posix
def test_a_named_pipe_is_written_to_and_not_replaced(succeed):
    os.mkfifo("pipe.csv")
    with open(os.open("pipe.csv", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        succeed("query course.bif -n I_A -o pipe.csv")
        assert pipe.read().startswith(b"I_A=yes,I_A=no") and Path("pipe.csv").is_fifo()
