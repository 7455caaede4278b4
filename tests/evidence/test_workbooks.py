import sys

import openpyxl
import pandas as pd
import pytest

import jaxshield as js
from jaxshield.evidence.files.reader import read_chunks
from tests.evidence.test_numbers import meter

ROWS = [["id", "X", "Ill"], [1, 1.234, "yes"], [2, 950, None], [3, "110 to 120", "no"]]
CODES = [[1, 0], [3, -1], [2, 1]]


def book(folder, **sheets):
    made = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = made.create_sheet(name)
        for row in rows:
            sheet.append(row)
    made.save(path := folder / "cases.XLSX")
    return path


def codes(path, **reading):
    return js.encode(meter(), path, ignore="id", **reading).codes.tolist()


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [["Ward 3, v1.2"], [], *ROWS[:2], [], *ROWS[2:], [], [""]],
        [[], *[[None, None, *row] for row in ROWS]],
        [["id", " x\n", "ILL"], [1, "1,5", "Yes "], [2, 950.0, "#N/A"], [3, 115.5, "no"]],
    ],
)
def test_layouts(tmp_path, rows):
    assert codes(book(tmp_path, Cases=rows)) == CODES


def test_a_frame_keeps_its_blank_rows(tmp_path):
    frame = pd.DataFrame({"X": [1.234, None, 115], "Ill": ["yes", None, "no"]})
    frame.to_excel(path := tmp_path / "frame.xlsx", index=False)
    assert codes(path) == codes(frame)


def test_sheets(tmp_path):
    path = book(tmp_path, Notes=[["X", "pressure"], ["Ill", "diagnosis"]], Cases=ROWS)
    assert codes(path) == CODES
    with pytest.raises(js.EvidenceError, match=r"'Notes', 'Cases'.*sheet="):
        js.learn.read_cases(path)
    path = book(tmp_path, Train=ROWS, Test=ROWS[:2])
    with pytest.raises(js.EvidenceError, match=r"'Train', 'Test'.*sheet="):
        codes(path)
    assert codes(path, sheet="test") == CODES[:1]
    with pytest.raises(js.OptionError, match="no sheet named 0"):
        codes(path, sheet=0)


def test_faults_name_the_row(tmp_path):
    for last, fault in [(["Total", 1066.2], "totals"), ([4, 6000, "no"], "6000.* is outside")]:
        with pytest.raises(js.EvidenceError, match=f"row 6 of the sheet 'S' .*{fault}"):
            codes(book(tmp_path, S=[["Title"], *ROWS, last]))


def test_numbers_stored_as_text(tmp_path):
    path = book(tmp_path, S=[["X"], ["1,234"], [950]])
    with pytest.raises(js.EvidenceError, match="may be"):
        codes(path)
    path = book(tmp_path, S=[["X"], ["1,234"], [115.125]])
    assert codes(path, decimal=",") == [[1], [2]]


def test_a_stray_cell_is_refused(tmp_path):
    made = openpyxl.Workbook()
    made.active["A1"], made.active["XFD9000"] = "X", 1
    made.save(path := tmp_path / "stray.xlsx")
    with pytest.raises(js.EvidenceError, match="stray cell"):
        codes(path)


@pytest.mark.parametrize(
    ("name", "fault"), [("a.xlsx", "as a workbook"), ("a.xls", ".xlsx"), ("a.parquet", "Parquet")]
)
def test_other_files(tmp_path, name, fault):
    (tmp_path / name).write_bytes(b"\xd0\xcf\x11\xe0\x00\x00")
    with pytest.raises(js.EvidenceError, match=fault):
        codes(tmp_path / name)


@pytest.mark.parametrize(("name", "module"), [("a.xlsx", "openpyxl"), ("a.parquet", "pyarrow")])
def test_missing_package(monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(js.MissingPackage, match=f"pip install {module}"):
        codes(name)


def test_parquet(tmp_path):
    frame = pd.DataFrame({"X": [1.234, 950, 115], "Ill": ["yes", None, "no"]}, index=[7, 3, 5])
    frame.to_parquet(path := tmp_path / "cases.parquet")
    assert codes(path) == CODES
    assert js.marginals(meter(), path).index.tolist() == [7, 3, 5]
    first, second = read_chunks(path, meter().variables, rows=2)
    assert codes(first) + codes(second) == CODES
    assert second.describe_row(0) == f"row 2 of {path}"
    with pytest.raises(js.OptionError, match="sheet="):
        codes(path, sheet="A")
