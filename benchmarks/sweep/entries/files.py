"""Tables of data, files of models, other libraries and pictures."""

import numpy as np

import jaxshield as js
from benchmarks.sweep import inputs
from benchmarks.sweep.entry import entry
from benchmarks.sweep.inputs import (
    band,
    case,
    cases_file,
    diagram,
    large_table,
    measurements,
    model_file,
    names,
    table,
)

SUFFIXES = "bif", "xmlbif", "net", "xdsl", "dne", "uai", "json"


def saving_and_loading(variant, suffix, usual, unit, make):
    return [
        entry(f"save .{suffix}{variant}", usual, unit, lambda n: (make(n), f"net.{suffix}")),
        entry(f"load .{suffix}{variant}", usual, unit, lambda n: [model_file(make(n), suffix)]),
    ]


def records(rows):
    return table(rows, 0).to_frame().to_dict("records")


TABLES = [
    entry("Cases", 10**5, "rows", lambda n: (names(20), np.zeros((n, 20), np.int8))),
    entry("Cases.to_frame", 50_000, "rows", lambda n: [table(n)]),
    entry("Cases.to_frame", 300, "columns", lambda n: [table(100, 0.5, n)]),
    entry("Likelihood", 10**5, "rows", lambda n: [np.ones((n, 3))]),
    entry("encode frame", 50_000, "rows", lambda n: (band(20), table(n).to_frame())),
    entry(
        "encode frame of text",
        20_000,
        "rows",
        lambda n: (band(20), table(n).to_frame().astype("str")),
    ),
    entry("encode frame", 300, "columns", lambda n: (band(n), table(100, 0.5, n).to_frame())),
    entry("encode records", 5000, "rows", lambda n: (band(20), records(n))),
    entry("encode numbers", 50_000, "rows", lambda n: (inputs.banded(), measurements(n))),
    entry("encode CSV", 10_000, "rows", lambda n: (band(20), cases_file(n))),
    entry(
        "encode CSV",
        300,
        "columns",
        lambda n: (band(n), inputs.data_file(table(100, 0.5, n).to_frame())),
    ),
    entry(
        "encode numbers in CSV",
        10_000,
        "rows",
        lambda n: (inputs.banded(), inputs.data_file(measurements(n))),
    ),
    entry("encode Parquet", 20_000, "rows", lambda n: (band(20), cases_file(n, "parquet"))),
    entry("encode workbook", 300, "rows", lambda n: (band(20), cases_file(n, "xlsx"))),
]

MODELS = [
    *(
        made
        for suffix in SUFFIXES
        for usual, unit, make in [(200, "nodes", band), (5000, "table rows", large_table)]
        for made in saving_and_loading("", suffix, usual, unit, make)
    ),
    *saving_and_loading(", diagram", "xdsl", 200, "nodes", diagram),
    *saving_and_loading(", dynamic", "json", 200, "nodes", inputs.dynamic),
    *saving_and_loading(", noisy-or", "xdsl", 200, "parents", inputs.noisy),
    entry("load_evidence", 10_000, "nodes", lambda n: [inputs.evidence_file(n)]),
    entry("to_pgmpy", 100, "nodes", lambda n: [band(n)]),
    entry("from_pgmpy", 100, "nodes", lambda n: [js.to_pgmpy(band(n))]),
    entry("to_pyagrum", 100, "nodes", lambda n: [band(n)]),
    entry("from_pyagrum", 100, "nodes", lambda n: [js.to_pyagrum(band(n))]),
]

PICTURES = [
    entry("plot", 8, "nodes", lambda n: [band(n)], path="net.svg"),
    entry("plot a part", 300, "nodes", lambda n: (band(n), case(n)), nodes="X1", path="net.svg"),
    entry(
        "plot sensitivity",
        100,
        "nodes",
        lambda n: [js.sensitivity(band(n), "X1", "high", case(n))],
        path="chart.svg",
    ),
    entry(
        "plot dependence",
        20,
        "columns",
        lambda n: [js.learn.dependence(table(200, 0, n))],
        path="chart.png",
    ),
]

ENTRIES = [*TABLES, *MODELS, *PICTURES]
