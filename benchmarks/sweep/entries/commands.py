"""The command line, called in this process: the start of Python and the imports are not timed."""

import io
from contextlib import redirect_stderr

from benchmarks.sweep import inputs
from benchmarks.sweep.entry import Entry
from benchmarks.sweep.inputs import band, data_file, diagram, model_file, table
from jaxshield.cli import main


def command(line, usual, unit, write_files, variant=""):
    """An entry for `jaxshield line`, on the files that `write_files(size)` leaves."""

    def run():
        with redirect_stderr(io.StringIO()) as errors:
            if main(line.split()):
                raise RuntimeError(errors.getvalue())

    def prepare(size):
        write_files(size)
        return run

    return Entry(f"jaxshield {line.split()[0]}", variant, unit, usual, prepare)


def network(count):
    model_file(band(count), "bif")


def cases(rows):
    network(20)
    data_file(table(rows, 0).to_frame())


def cases_without_target(rows):
    network(20)
    data_file(table(rows, 0).to_frame().drop(columns="X5"))


def decision_cases(rows):
    model_file(diagram(), "json")
    data_file(table(rows).to_frame())


def steps(count):
    model_file(inputs.dynamic(), "json")
    data_file(inputs.step_table(count, 50))


ENTRIES = [
    command("info net.bif", 300, "nodes", network),
    command("query net.bif X3=high", 300, "nodes", network),
    command("query net.bif cases.csv -o out.csv", 5000, "rows", cases_without_target),
    command("query net.bif cases.csv -o out.json", 2000, "rows", cases_without_target, "to JSON"),
    command("query net.json cases.csv -o out.csv", 100, "sequences", steps, "dynamic"),
    command("decide net.json", 100, "nodes", lambda n: model_file(diagram(n), "json")),
    command("decide net.json cases.csv -o out.csv", 2000, "rows", decision_cases),
    command("shield net.bif --at-least-one X2,X3=high -o out.dne", 200, "nodes", network),
    command("fit net.bif cases.csv -o out.bif", 5000, "rows", cases),
    command("update net.bif cases.csv --experience 50 -o out.json", 5000, "rows", cases),
    command("uncertainty net.bif X3=high --experience 50", 30, "nodes", network),
    command(
        "uncertainty net.bif cases.csv --experience 50 --nodes X5 -o out.csv",
        20,
        "rows",
        cases_without_target,
    ),
    command("impact net.bif cases.csv --target X5 -o out.csv", 1000, "rows", cases_without_target),
    command("evaluate net.bif cases.csv --target X5", 5000, "rows", cases),
    command("learn cases.csv --target X5 -o out.bif", 5000, "rows", cases),
    command("convert net.bif out.xdsl", 300, "nodes", network),
    command("plot net.bif -o out.png", 8, "nodes", network),
]
