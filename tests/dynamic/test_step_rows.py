import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxshield as js
from tests.dynamic.models import chain

NET = chain()
LOG = pd.DataFrame(
    {
        "unit": [10, 2, 10, 2, 10],
        "day": [7, 1, 4, 0, 5],
        "Sign": ["rattle", "hum", "quiet", None, "hum"],
    },
    index=list("abcde"),
)
KEYS = {"sequence": "unit", "time": "day"}


def codes(data, **options):
    found = js.encode(NET, data, **options)
    return [one[:n, 0].tolist() for one, n in zip(found.codes, found.lengths, strict=True)]


def signs(times):
    return pd.DataFrame({"time": times, "Sign": ["quiet", "hum", "rattle"]})


def test_every_kind_of_table_gives_sorted_sequences_with_blank_gaps(tmp_path):
    LOG.to_csv(tmp_path / "log.csv", sep=";", index=False)
    forms = [LOG, LOG[::-1], LOG.set_index(["day", "unit"]), LOG.to_dict("records")]
    forms += [LOG.to_dict("list"), LOG.astype({"day": float, "unit": "category"})]
    for data in [*forms, tmp_path / "log.csv"]:
        assert codes(data, **KEYS) == [[-1, 1], [0, 1, -1, 2]]
        assert js.encode(NET, data, **KEYS).index.tolist() == [2, 10]


@given(
    st.lists(
        st.tuples(st.integers(-2, 2), st.integers(-6, 6), st.integers(0, 2)),
        min_size=1,
        unique_by=lambda row: row[:2],
    ),
    st.integers(1, 3),
)
def test_rows_in_any_order_land_on_their_steps(rows, every):
    labels = NET["Sign"].states
    table = [{"unit": unit, "day": every * day, "Sign": labels[code]} for unit, day, code in rows]
    expected = []
    for unit in sorted({row[0] for row in rows}):
        by_day = {day: code for other, day, code in rows if other == unit}
        expected.append([by_day.get(day, -1) for day in range(min(by_day), max(by_day) + 1)])
    assert codes(table, **KEYS, every=every) == expected


def test_a_label_as_people_type_it_is_one_sequence(caplog):
    def labels(*units, **options):
        return js.encode(NET, {"unit": units}, sequence="unit", **options).index.tolist()

    assert labels("North", " NORTH", "Caf\u00e9", "Cafe\u0301") == ["Caf\u00e9", "North"]
    assert labels("10", "2.0", "2") == [2, 10]
    assert labels("NA", "EU", blanks=[]) == ["EU", "NA"]
    assert labels("007", "7", "aB", "Ab") == ["007", "7", "Ab", "aB"]
    assert "'007', '7' are taken as different" in caplog.text
    assert len(labels("North", "North.")) == 2 and "'North.' are taken" in caplog.text
    with pytest.raises(js.EvidenceError, match="row 0, the sequence 'unit' is blank"):
        labels("n/a", "EU")


def test_frames_come_back_with_their_times():
    data = js.encode(NET, LOG, **KEYS)
    assert data.to_frame()["day"].tolist() == [0, 1, 4, 5, 6, 7]
    assert data[1:, 2:].to_frame()["day"].tolist() == [6, 7]
    rows = data.timeline.rows(data.lengths)
    assert rows.labels.equals(LOG.index)
    assert data.codes[rows.sequences, rows.steps, 0].tolist() == [2, 1, 0, -1, 1]
    plain = js.Sequences(["Sign"], data.codes, data.lengths, states=NET.variables)
    assert codes(plain.to_frame()) == codes(data)


def test_without_times_rows_stay_in_their_order():
    assert codes(LOG, sequence="unit", ignore="day") == [[1, -1], [2, 0, 1]]
    assert codes({"Sign": ["hum", None]}) == codes(LOG[["Sign"]][1::2]) == [[1, -1]]
    assert codes(LOG[:0], **KEYS) == []


@pytest.mark.parametrize(
    "times",
    [
        [0.5, -2.25, 10],
        ["10", " 9 ", "11.0"],
        ["1,5", "0,25", "10"],
        ["2024-02-01", "2024-01-31 12:00", "2024-02-01T09:00:30"],
        ["2024-01-01T10:00+01:00", "2024-01-01T10:00+02:00", "2024-01-01T10:00Z"],
        ["1/2/2024", "31/1/2024", "2/2/2024"],
        ["2/1/2024", "1/31/2024", "2/2/2024"],
        ["01.03.2024", "02.02.2024", "01.04.2024"],
        ["1 Feb 2024", "2 Jan 2024", "1 Mar 2024"],
        ["10:00", "9:30", "10:30:05"],
        [datetime.date(2024, month, 1) for month in (2, 1, 3)],
        pd.to_datetime([2, 1, 3], unit="D", utc=True),
        pd.PeriodIndex(["2024-01", "2023-12", "2024-02"], freq="M"),
    ],
)
def test_times_of_any_kind_order_the_rows(times):
    assert codes(signs(times)) == [[1, 0, 2]]


def test_every_gives_the_size_of_a_step(caplog):
    dates = signs(pd.to_datetime(["2024-01-01 00:00", "2024-01-02 00:10", "2024-01-04 00:00"]))
    assert codes(dates, every="1D") == codes(signs([0, 5, 15]), every=5) == [[0, 1, -1, 2]]
    assert codes(signs([0.1, 0.2, 0.4]), every=0.1) == [[0, 1, -1, 2]]
    assert js.encode(NET, dates, every="1D").to_frame()["time"].dt.day.tolist() == [1, 2, 3, 4]
    assert not caplog.text
    assert codes(dates.set_index("time")[::-1]) == [[0, 1, 2]]
    assert "each row is taken as the next step" in caplog.text
    assert len(codes(signs([0, 5, 15]))[0]) == 16
    assert "at least 5 apart" in caplog.text


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (LOG.assign(day=[4, 1, 4, 0, 5]), KEYS, "time 4 is repeated in the sequence 10: row 0 and"),
        (signs(["3", "1", "3.0"]), {}, "time 3 is repeated.*sequence="),
        (signs(["2024-01-02", "2024-01-02 00:00", "2024-01-03"]), {}, "2024-01-02 is repeated"),
        (signs([0, 1, 10]), {"every": 5}, "0 and 1 fall on one step"),
        (signs([0, None, 1]), {}, "row 1, the time 'time' is blank"),
        (signs([0, np.inf, 1]), {}, "row 1, 'inf' is not a time"),
        (signs(["Mon", "Tue", "Wed"]), {}, "'Mon' is not a time"),
        (signs(["1", "2", "3rd"]), {}, "row 2, '3rd' is not a time"),
        (signs(["999", "1.000", "1.001"]), {}, "row 1, .1.000. "),
        (signs(["1/1/2024", "1/2/2024", "1/3/2024"]), {}, "day or the month first"),
        (signs(["2024-01-01T10:00Z", "2024-01-02", "2024-01-03"]), {}, "no time zone"),
        (signs([0, 1, 10**15]), {}, "widest is from 1 to 1000000000000000, in row 2"),
        (signs([-(2**63), 0, 2**63 - 1]), {}, "blank steps"),
        (signs([0, 1, 2]), {"every": "1D"}, "a number above 0"),
        (signs(pd.to_datetime([1, 2, 3], unit="D")), {"every": 1}, "a duration"),
        (LOG, {}, "'unit', which is not a node.*sequence= or time="),
        (LOG, {"sequence": "units"}, "no column 'units'.*Did you mean 'unit'"),
        (LOG, {"sequence": "day", "time": "day"}, "both"),
        (LOG.set_index(["unit", "day"]), {}, "levels 'unit', 'day'"),
        ({"Sign": "hum"}, {}, "how many steps"),
        (js.Cases(["Sign"], [[0]]), {}, "evidence over time"),
        (js.Sequences(["Sign"], [[0]]), KEYS, "is for a table"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(js.JaxShieldError, match=message):
        js.encode(NET, data, **options)


def test_padding_has_a_limit():
    units = np.r_[0, np.arange(1000)]
    frame = pd.DataFrame({"sequence": units, "time": np.r_[10**6, units[1:]], "Sign": "hum"})
    with pytest.raises(js.TooLarge, match="separate tables"):
        js.encode(NET, frame)


@pytest.mark.parametrize(
    ("times", "every"),
    [
        ([20240201, 20240129, 20240130], "1D"),
        (["20240201", "20240129", "20240130"], "D"),
        ([202502, 202411, 202412], "1M"),
        (["2024-05-01", "2024-02-29", "2024-03-31"], "month"),
        (["2024-10", "2024-01", "2024-04"], "3M"),
        (["2027-01-01", "2024-12-31", "2025-06-01"], "1Y"),
        (pd.PeriodIndex(["2024-07", "2024-01", "2024-03"], freq="2M"), None),
        (["1/13/2024 2:00 PM", "1/13/2024 11:00 AM", "1/13/2024 12:00 PM"], "1h"),
        (["3:30 am", "12:30 am", "1:30 am"], "1h"),
        (["1 days 01:00:00", "0 days 22:00:00", "0 days 23:00:00"], "1h"),
        (["1 May 2024", "28 Apr 2024", "29 Apr 2024"], "1D"),
    ],
)
def test_gaps_follow_the_calendar_and_the_clock(times, every):
    data = js.encode(NET, signs(times), every=every)
    assert codes(data) == [[1, 2, -1, 0]]
    steps = pd.Index(data.to_frame()["time"])
    assert steps.is_unique and steps.is_monotonic_increasing


def test_numbers_that_may_be_dates_are_refused_where_it_matters():
    with pytest.raises(js.EvidenceError, match=r'20240130 may be a date .* every="1D"'):
        codes(signs([20240130, 20240131, 20240201]))
    assert len(codes(signs([20240130, 20240131, 20240201]), every=1)[0]) == 72
    assert codes(signs([20240104, 20240101, 20240102])) == [[1, 2, -1, 0]]


@pytest.mark.parametrize("times", [["10:00", "10:75", "9:00"], ["2024-01-01", "now", "2024-01-02"]])
def test_what_pandas_alone_would_read_is_no_time(times):
    with pytest.raises(js.EvidenceError, match=r"row 1, .* is not a time"):
        codes(signs(times))


def test_dates_order_the_steps_wherever_they_are():
    dated = LOG.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(LOG["day"], "D"))
    assert codes(dated.set_index(["unit", "day"]), sequence="unit") == [[-1, 1], [0, 1, 2]]
    assert codes({"Sign": dated.set_index("day")["Sign"]}) == [[-1, 1, 0, 1, 2]]
    assert codes(signs([3, 0, 1]).to_dict("list")) == [[1, 2, -1, 0]]
    with pytest.raises(js.EvidenceError, match="levels 'unit', 'day'"):
        codes(LOG.set_index(["unit", "day"]), sequence="unit")
    with pytest.raises(js.EvidenceError, match="list of one length"):
        codes({"time": [1, 2], "Sign": ["hum"]})


def test_a_gap_of_months_between_two_calls_is_blank_steps():
    log = signs(["2024-01-31", "2024-02-01", "2024-05-15"])
    options = {"filtered": True, "every": "1M"}
    now = js.marginals(NET, log[2:], after=js.marginals(NET, log[:2], **options), **options)
    whole = js.marginals(NET, {"Sign": ["quiet", "hum", None, None, "rattle"]})
    np.testing.assert_allclose(now["State"][0, -1], whole["State"][0, -1])
