"""No command writes over one of its inputs, or over a file of another kind."""

import os
from pathlib import Path

import pytest

import jaxshield as js

RULE = "--at-least-one T_A,T_B=yes"


@pytest.fixture
def refuse(fail, course):
    """Runs a command line that must fail and leave every file as it was."""
    for name in "course.json", "other.bif", "other.json", "other.json.gz":
        js.save(course, name)
    others = {"data.csv": "T_A,T_B\nyes,no\nno,no\n", "case.evid": "0", "book.xlsx": "PK"}
    others |= {"answers.json": '{"marginals": {}}', "page.xml": "<html/>", "old.png": "PNG"}
    for name, text in others.items():
        Path(name).write_text(text)
    Path("sub").mkdir()

    def contents():
        return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}

    def run(line):
        before, error = contents(), fail(line)
        assert contents() == before
        return error

    return run


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "source", "alias"),
    [
        ("convert course.bif {}", "course.bif", "alias.dne"),
        (f"shield course.bif {RULE} -o {{}}", "course.bif", "alias.bif"),
        ("fit course.bif data.csv -o {}", "course.bif", "alias.net"),
        ("fit course.bif data.csv -o {}", "data.csv", "alias.net"),
        ("fit course.bif data.csv -o new.bif --plot {}", "data.csv", "alias.png"),
        ("learn data.csv -o {}", "data.csv", "alias.json"),
        ("learn data.csv --plot {}", "data.csv", "alias.svg"),
        ("plot course.bif -o {}", "course.bif", "alias.png"),
        ("query course.json -o {}", "course.json", "alias.json"),
        ("query course.bif data.csv -o {}", "data.csv", "alias.csv"),
        ("query course.bif case.evid -o {}", "case.evid", "alias.txt"),
    ],
)
def test_an_input_is_kept_however_it_is_spelled(line, source, alias, link, refuse):
    link(source, alias)
    assert "is an input" in refuse(line.format(alias))
    for path in source, f"sub/../{source}", f"{source}/", Path(source).absolute():
        refuse(line.format(path))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("query course.bif -o other.bif", "holds a model"),
        ("query course.bif -o other.bif --format csv", "holds a model"),
        ("query course.bif -o other.json", "holds a model"),
        ("query course.bif -o other.json.gz", "holds a model"),
        ("query course.bif -o link.csv", "holds a model"),
        ("query course.bif -o new.dne", "a name for a model"),
        ("query course.bif -o old.png", "holds a picture"),
        ("query course.bif -o book.xlsx --format csv", "another format"),
        ("query course.bif -o sub", "is a folder"),
        ("convert course.bif answers.json", "holds no model"),
        ("convert course.bif page.xml", "other XML"),
        ("plot course.bif -o link.svg", "holds a model"),
    ],
)
def test_a_file_of_another_kind_is_kept(line, cause, refuse):
    os.symlink("other.bif", "link.csv")
    os.symlink("other.bif", "link.svg")
    assert cause in refuse(line)


@pytest.mark.parametrize(
    "line",
    [
        *[f"convert course.bif out.{suffix}" for suffix in ("json", "xml", "json.gz", "dne")],
        *[f"query course.bif -o out.{suffix}" for suffix in ("json", "csv", "txt", "log")],
    ],
)
def test_a_command_can_be_run_again(line, succeed):
    succeed(line)
    succeed(line)


def test_a_write_protected_file_is_kept(refuse, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "other.bif")
    assert "Permission denied" in refuse("convert course.bif other.bif")
