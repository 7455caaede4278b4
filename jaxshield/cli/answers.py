"""Marginals as belief bars, CSV or JSON."""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from itertools import starmap
from typing import IO, Any, NamedTuple

import numpy as np
import orjson

from jaxshield.cli.cells import number_rows, text_cell
from jaxshield.cli.output import open_output
from jaxshield.display import aligned, probability_text
from jaxshield.evidence.frames import Column
from jaxshield.inference.results.beliefs import Marginals
from jaxshield.inference.results.moments import is_measured, is_numeric, moments_text
from jaxshield.model.findings import given_findings
from jaxshield.model.labels import check_distinct

_BAR = 30
"""The characters in a bar of probability 1."""
_BLOCK = 2**15
"""Numbers are turned into text this many at a time, which keeps it in the processor's cache."""
_MOMENTS = ("mean", "std")

TextColumns = list[tuple[str, Column]]
"""Named columns of text, such as the ids that are copied from a file of cases."""


class Columns(NamedTuple):
    """Some rows of a CSV file: columns of text, then the columns of `numbers`, (rows, columns)."""

    header: list[str]
    numbers: np.ndarray
    texts: TextColumns

    def preceded_by(self, texts: TextColumns) -> "Columns":
        """The same rows, with more columns of text in front."""
        return self._replace(texts=texts + self.texts)


class Answers(NamedTuple):
    """The marginals of some rows, and the named columns that are copied beside them."""

    beliefs: Marginals
    carried: TextColumns


def bars(beliefs: Marginals, notes: Mapping[str, str], decimals: int, encoding: str) -> str:
    """The beliefs of one case as text, with a bar a state. `notes` go beside nodes' names."""
    full, half = ("█", "▌") if encoding.lower().startswith("utf") else ("#", "")
    rows, footers, errors = [], {}, getattr(beliefs, "stderr", None)
    for name in beliefs:
        title = f"{name} ({notes[name]})" if name in notes else name
        for code, (label, p) in enumerate(zip(beliefs.states(name), beliefs[name], strict=True)):
            whole, rest = divmod(round(2 * _BAR * float(np.nan_to_num(p))), 2)
            number = probability_text(p, decimals) + (
                f" +- {errors[name][code]:.1g}" if errors else ""
            )
            rows.append(["" if code else title, str(label), number, full * whole + half * rest])
        if is_numeric(beliefs.states(name)):
            footers[len(rows)] = moments_text(beliefs, name)
    lines, indent = [], max((len(row[0]) for row in rows), default=0) + 2
    for count, line in enumerate(aligned(rows), 1):
        lines += [line, " " * indent + footers[count]] if count in footers else [line]
    lines += given_findings(beliefs.selection.findings)
    if "observed" in notes.values():
        lines.append(f"ln P(evidence) = {beliefs.log_evidence:z.6g}")
    return "\n".join(lines)


def write_rows(
    chunks: Iterable[Answers], kind: str, args: Namespace, shared: dict[str, Any]
) -> None:
    """Write each case's beliefs as a row of CSV or, if `kind` is "json", as an object."""
    with open_output(args.output) as file:
        if kind == "json":
            write_json_rows(file, chunks, args.decimals, shared)
        else:
            write_csv(file, chunks, args.decimals)


def write_csv(file: IO[bytes], chunks: Iterable[Answers], decimals: int | None) -> None:
    """A row for each case: the carried cells, NAME=STATE for each state, and log_evidence."""

    def columns(beliefs: Marginals, carried: TextColumns) -> Columns:
        parts, measured = _numbers(beliefs, decimals), _measured(beliefs)
        states = [f"{name}={label}" for name in beliefs for label in beliefs.states(name)]
        titles = {"marginals": states, "stderr": [f"{state} stderr" for state in states]}
        titles |= {key: [f"{name} {key}" for name in measured] for key in _MOMENTS}
        header = [name for key in parts for name in titles.get(key, [key])]
        return Columns(header, np.column_stack(list(parts.values())), carried)

    write_columns(file, starmap(columns, chunks))


def write_columns(file: IO[bytes], chunks: Iterable[Columns]) -> None:
    """CSV, from chunks of rows. The header is that of the first."""
    for number, (header, numbers, carried) in enumerate(chunks):
        if number == 0:
            file.write(b",".join(map(text_cell, [*(name for name, _ in carried), *header])) + b"\n")
        cells = [
            np.array([text_cell(value) for value in column.values], object)[column.positions]
            for _, column in carried
        ]
        step = _BLOCK // len(header) + 1
        for start in range(0, len(numbers), step):
            rows = slice(start, start + step)
            lines = number_rows(numbers[rows])
            if cells:
                lines = list(map(b",".join, zip(*[c[rows] for c in cells], lines, strict=True)))
            file.write(b"\n".join([*lines, b""]))


def write_json_rows(
    file: IO[bytes], chunks: Iterable[Answers], decimals: int | None, shared: dict[str, Any]
) -> None:
    """An array with an object for each case, one to a line. Each has the entries of `shared`."""
    opening = b"[\n"
    for answers in chunks:
        for record in records(answers, decimals):
            file.write(opening + orjson.dumps(record | shared))
            opening = b",\n"
    file.write(b"[]\n" if opening == b"[\n" else b"\n]\n")


def records(answers: Answers, decimals: int | None) -> Iterator[dict[str, Any]]:
    """Each case as plain values."""
    beliefs, carried = answers
    check_distinct([name for name, _ in carried], "The columns to keep")
    layout = []
    for name, span in beliefs.selection.spans.items():
        labels = [str(label) for label in beliefs.states(name)]
        check_distinct(labels, f"As text, the states of {name!r}")
        layout.append((name, labels, span))
    parts, measured = _numbers(beliefs, decimals), _measured(beliefs)
    for row in range(len(parts["marginals"])):
        cells = {name: column.values[column.positions[row]] for name, column in carried}
        record: dict[str, Any] = {"columns": cells} if cells else {}
        for key, part in parts.items():
            record[key] = numbers = part[row].tolist()
            if key in _MOMENTS:
                record[key] = dict(zip(measured, numbers, strict=True))
            elif part.ndim == 2:
                record[key] = {n: dict(zip(s, numbers[at], strict=True)) for n, s, at in layout}
        yield record | {"exact": bool(beliefs.exact)}


def _numbers(beliefs: Any, decimals: int | None) -> dict[str, np.ndarray]:
    """What is written of each case, by name: arrays of (rows, states) or (rows,)."""
    parts = {"marginals": np.atleast_2d(beliefs.packed)}
    if hasattr(beliefs, "stderr"):
        parts["stderr"] = np.atleast_2d(beliefs.stderr.packed)
    parts["log_evidence"] = np.atleast_1d(beliefs.log_evidence)
    for key in _MOMENTS if (measured := _measured(beliefs)) else ():
        parts[key] = np.column_stack([getattr(beliefs, key)(name) for name in measured])
    if decimals is not None:
        parts = {
            key: _rounded(x, decimals, key in ("marginals", "stderr")) for key, x in parts.items()
        }
    if hasattr(beliefs, "converged"):
        parts["converged"] = np.atleast_1d(beliefs.converged)
    return parts


def _measured(beliefs: Marginals) -> list[str]:
    return [name for name in beliefs if is_measured(beliefs.states(name))]


def _rounded(numbers: np.ndarray, decimals: int, keep_rare: bool) -> np.ndarray:
    """With `keep_rare`, what would round to 0 keeps two digits: it must not look impossible."""
    rounded = numbers.round(decimals) + 0.0  # Adding 0 turns -0.0 into 0.0.
    if keep_rare and (lost := (rounded == 0) & (numbers > 0)).any():
        logs = np.log10(numbers[lost])
        powers = np.floor(logs) - 1
        # Only parsing, as of "25e-9", gives the nearest float. Each distinct pair of digits and
        # power is parsed once.
        pairs = 1000 * powers + np.rint(10 ** (logs - powers))
        kinds, places = np.unique(pairs.astype(int), return_inverse=True)
        rounded[lost] = np.array([float(f"{x % 1000}e{x // 1000}") for x in kinds.tolist()])[places]
    return rounded
