import csv
import gzip
import os
import random
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxshield as js
from jaxshield.evidence.files import csv_rows
from jaxshield.evidence.files.reader import read_chunks, read_file

STATES = {"Rain": ["yes", "no"], "Count": [1, 0], "Drink": ["café", "None", "NA", "a, b"]}
NET = js.Network([js.Node(name, states) for name, states in STATES.items()])
CLEAN = 'Rain,Count,Drink\nyes,1,café\nno,,None\n,0,NA\nyes,0,"a, b"\n'
CODES = [[0, 0, 0], [1, -1, 1], [-1, 1, 2], [0, 1, 3]]


@pytest.fixture
def file(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def cells(table):
    columns = {name: read() for name, read in table.columns}
    return {name: [c.values[p] for p in c.positions] for name, c in columns.items()}


def learned(path, **options):
    frame = js.learn.read_cases(path, **options).to_frame().astype(object)
    return frame.where(frame.notna(), None).to_dict("list")


def separated(by):
    return CLEAN.replace(",", by).replace(f"a{by} b", "a, b")


FORMS = {
    "clean": CLEAN,
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "bars": separated("|"),
    "spaces": separated(", "),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16": separated("\t").encode("utf-16"),
    "sep line": "sep=;\n" + separated(";"),
    "title": "Rain\n\n" + CLEAN,
    "padded title": "Survey of March,,\n,,\n" + CLEAN,
    "title with commas": "Made on Monday, 3 March, at noon\n" + separated(";"),
    "empty rows": CLEAN.replace("\n", "\n\n") + "  \n,,\n,,\n",
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "empty first column": "," + CLEAN.replace("\n", "\n,"),
    "index": ',Rain,Count,Drink\n0,yes,1,café\n1,no,,None\n2,,0,NA\n3,yes,0,"a, b"',
    "floats": CLEAN.replace("0", "0.0").replace("1", "1.0"),
    "padded cells": CLEAN.replace("Rain", "Rain ").replace("yes", " yes "),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(form, file):
    clean = learned(file(CLEAN))
    path = file(FORMS[form])
    assert js.encode(NET, path).codes.tolist() == CODES
    assert learned(path) == clean


def test_letter_case_numbers_and_blanks(file):
    path = file('RAIN,count,Drink\nYES,1.0,Café\nNo,?,none\nN/A,0e0,NA\nyes,0,"A,B"\n*,NA,?\n')
    assert js.encode(NET, path).codes.tolist() == [*CODES, [-1, -1, -1]]


def test_spellings_are_made_one_for_learning(file, caplog):
    table = learned(file("A,N,Gene\nYES,1.0,AA\nyes,1,Aa\nno,1,aa\nyes ,2,?\nyes,2,AA\n"))
    assert table == {
        "A": ["yes", "yes", "no", "yes", "yes"],
        "N": ["1", "1", "1", "2", "2"],
        "Gene": ["AA", "Aa", "aa", None, "AA"],
    }
    assert "'YES'" in caplog.text


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Rain,Count\n,\nyes,1\n?,\n,\n", [[-1, -1], [0, 0], [-1, -1]]),
        ('Rain\nyes\n\n""\nno\n\n', [[0], [-1], [-1], [1]]),
        ('Rain\nyes\n""\n', [[0], [-1]]),
        ("Rain,Count\n", []),
    ],
)
def test_cases_with_nothing_observed_keep_their_place(text, wanted, file):
    assert js.encode(NET, file(text)).codes.tolist() == wanted


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("states", [["ясно", "дождь"], ["晴れ", "曇り"], ["słońce", "mgła"]])
def test_any_script_in_unicode(encoding, states, file):
    path = file("\n".join(["Sky", *states]).encode(encoding))
    assert js.encode(js.Network([js.Node("Sky", states)]), path).codes.tolist() == [[0], [1]]


def test_a_quote_after_a_space_late_in_a_long_file(file):
    path = file("Rain, Drink\n" + "no, NA\n" * 5000 + 'yes, "a, b"\n')
    assert js.encode(NET, path).codes[-1].tolist() == [0, 3]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("pad", range(3))
def test_accents_late_in_a_long_file(encoding, pad, file):
    text = " " * pad + "Rain,Drink\n" + "no,NA\n" * 12000 + "no,café\n" * 9000
    codes = js.encode(NET, file(text.encode(encoding))).codes
    assert np.bincount(codes[:, 1]).tolist() == [9000, 0, 12000]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('Title\n\nRain,Drink\nyes,"a,\nb"\n\nmaybe,NA\n', "line 7 of .*'maybe'.*'Rain'"),
        (CLEAN + "yes,1,a, b\n", "line 6 .* 4 cells"),
        (CLEAN + "yes,1\n", "line 6 .* 2 cells"),
        (CLEAN.replace("None", '"None').replace('"a, b"', "NA"), "line 3 .* never closed"),
        ("Rain,,Count\nyes,,1\nno,x,0\n", "line 3 .* column 2"),
        ("Rain,rain\nyes,no\n", "twice"),
        ("Rain\n" + "x" * 200_000, "too long"),
        ("\n \n", "empty"),
        (b"PK\x03\x04\x14\x00\x9c", "workbook"),
        (b"\x00\x01\x02", "not text"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_faults_name_their_line_and_cause(content, message, file):
    with pytest.raises(js.EvidenceError, match=message):
        js.encode(NET, file(content))


def test_a_row_of_totals_is_not_learned_from(file):
    with pytest.raises(js.EvidenceError, match=r"line 6 .* totals"):
        learned(file(CLEAN + "Total,1,\n"))


def test_a_second_header_is_not_learned_from(file):
    with pytest.raises(js.EvidenceError, match=r"line 6 .* repeats the header"):
        learned(file(CLEAN + CLEAN))
    assert learned(file("A,B\nA,x\ny,B\n"))["A"] == ["A", "y"]


CELLS = st.text('ab1é€,;|\t"\n ', max_size=5).map(lambda text: f"x{text}")


@given(
    st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1),
    st.sampled_from(",;|\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "Survey\n", "Survey of March\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, rows, separator, end, title, encoding):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding=encoding, newline="") as stream:
        stream.write(title)
        csv.writer(stream, delimiter=separator, lineterminator=end).writerows([STATES, *rows])
    found = cells(read_file(path, NET.variables))
    assert list(found) == list(STATES)
    assert list(zip(*found.values(), strict=True)) == rows


@pytest.mark.parametrize("start", [2**16 - 1, 2**16 - 20, 2**17 + 5])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_encoding_may_show_late_and_at_the_end_of_a_block(start, encoding, file):
    def up_to(size, data):
        return data + b"a\n" * ((size - len(data)) // 2) + b"a" * ((size - len(data)) % 2)

    euro = "€\n".encode(encoding)
    data = up_to((start // 2**16 + 2) * 2**16 - 1, up_to(start, b"Drink\n") + euro) + euro
    assert "".join(cells(read_file(file(data)))["Drink"]).replace("a", "") == "€€"


def test_a_whole_float_names_the_line_of_the_header(file):
    assert js.encode(NET, file("Title\n" + CLEAN), header=2.0).codes.tolist() == CODES


def test_an_endless_line_is_refused(file, monkeypatch):
    monkeypatch.setattr(csv_rows, "MAX_LINE", 2**16)
    with pytest.raises(js.EvidenceError, match="characters"):
        read_file(file(gzip.compress(b"a," * 2**19) * 1000, "data.csv.gz"))


def test_compressed_files_and_pipes(file, tmp_path):
    assert js.encode(NET, file(gzip.compress(CLEAN.encode()), "a.csv.gz")).codes.tolist() == CODES
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[CLEAN.encode()], daemon=True).start()
    assert js.encode(NET, pipe).codes.tolist() == CODES


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5])
def test_chunks_keep_exact_text_and_lines(rows, file):
    ids = ["007", "1.10 ", "NA", "=A1"]
    path = file("Title\n\nid,Rain\n" + "".join(f"{id_},yes\n\n" for id_ in ids))
    tables = list(read_chunks(path, NET.variables, rows=rows))
    assert len(tables) == -(-4 // rows)
    assert [cell for table in tables for cell in cells(table)["id"]] == ids
    lines = [table.describe_row(row).split()[1] for table in tables for row in range(table.rows)]
    assert lines == ["4", "6", "8", "10"]


def test_chunks_take_no_more_memory_for_a_longer_file(file):
    peaks = []
    for rows in 10, 10_000, 60_000:
        path = file("id,Rain\n" + "".join(f"{i},yes\n" for i in range(rows)))
        tracemalloc.start()
        assert sum(table.rows for table in read_chunks(path, rows=2000)) == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_mutated_files_give_cases_or_an_evidence_error(file):
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        data = bytearray(CLEAN.encode())
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.choice(b'",;\t\n\r \0\xff\\').to_bytes()
        try:
            outcomes.add(type(js.encode(NET, file(bytes(data)))))
        except js.EvidenceError as error:
            outcomes.add(type(error))
    assert outcomes == {js.Cases, js.EvidenceError}


def test_states_that_look_like_blanks_or_booleans(data_dir, tmp_path):
    net, rng = js.load(data_dir / "networks" / "insurance.bif.gz"), random.Random(0)
    rows = [{node.name: rng.choice([*node.states, None]) for node in net.nodes} for _ in range(99)]
    with open(tmp_path / "data.csv", "w", newline="") as out:
        csv.writer(out).writerows([net.names, *[row.values() for row in rows]])
    found = js.encode(net, tmp_path / "data.csv")
    np.testing.assert_array_equal(found.codes, js.encode(net, rows).codes)


def test_public_tables(data_dir):
    for path in (data_dir / "tables").glob("*.csv"):
        with open(path, newline="") as source:
            names, *rows = csv.reader(source)
        wanted = {name: [row[i].strip() for row in rows] for i, name in enumerate(names)}
        assert cells(read_file(path)) == wanted


def test_plain_lines_read_as_the_csv_module_reads_them(file, monkeypatch):
    net = js.Network([js.Node("X", js.Bands([0, 1, 9])), js.Node("Y", ["é", "no"])])
    usual = ["0.5,no", '"2",é', ',"no"', "8,"]
    odd = [
        ",",
        "",
        '"",""',
        " 1, no",
        '1,"n\no"',
        '"1""",no',
        "1,no,",
        "1",
        "10,no",
        '1,"',
        "NA,no",
    ]

    def outcome(path):
        try:
            tables = list(read_chunks(path, net.variables, rows=3, separator=","))
            lines = [table.describe_row(row) for table in tables for row in range(table.rows)]
            return lines, list(map(cells, tables)), js.encode(net, path).codes.tolist()
        except js.EvidenceError as error:
            return str(error)

    rng = random.Random(0)
    monkeypatch.setattr(csv_rows, "MAX_LINE", 64)  # Blocks of a few lines.
    for _ in range(100):
        rows = ["X,Y", *rng.choices(usual * 12 + odd, k=12), ""]
        path = file(rng.choice(["\n", "\r\n", "\r"]).join(rows))
        with monkeypatch.context() as patch:
            patch.setattr(csv_rows, "plain_cells", lambda *_: None)
            wanted = outcome(path)
        assert outcome(path) == wanted
