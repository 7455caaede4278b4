"""Marginals as belief bars, CSV or JSON."""

from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
import orjson

from jaxshield.cli.cells import number_rows, text_cell
from jaxshield.display import aligned
from jaxshield.evidence.frames import Column
from jaxshield.inference.results.beliefs import Marginals
from jaxshield.model.findings import given_findings
from jaxshield.model.labels import check_distinct

_BAR = 30
_BLOCK = 2**15
"""Numbers are turned into text this many at a time, which keeps it in the processor's cache."""


class Answers(NamedTuple):
    """The marginals of some rows, and the named columns that are copied beside them."""

    beliefs: Marginals
    carried: list[tuple[str, Column]]


def bars(beliefs: Marginals, notes: Mapping[str, str], decimals: int, encoding: str) -> str:
    """One case for people, with a note beside some nodes."""
    full, half = ("█", "▌") if encoding.lower().startswith("utf") else ("#", "")
    rows, errors = [], getattr(beliefs, "stderr", None)
    for name in beliefs:
        title = f"{name} ({notes[name]})" if name in notes else name
        for code, (label, p) in enumerate(zip(beliefs.states(name), beliefs[name], strict=True)):
            whole, rest = divmod(round(2 * _BAR * float(np.nan_to_num(p))), 2)
            number = _shown(float(p), decimals) + (
                f" +- {errors[name][code]:.1g}" if errors else ""
            )
            rows.append(["" if code else title, str(label), number, full * whole + half * rest])
    lines = aligned(rows) + given_findings(beliefs.selection.findings)
    if "observed" in notes.values():
        lines.append(f"ln P(evidence) = {beliefs.log_evidence:z.6g}")
    return "\n".join(lines)


def _shown(p: float, decimals: int) -> str:
    """What is merely rare must not look impossible."""
    return f"{p:.0e}" if 0 < p < 0.5 * 10.0**-decimals else f"{p:.{decimals}f}"


def write_csv(file: IO[bytes], chunks: Iterable[Answers], decimals: int | None) -> None:
    """A row for each case: the carried cells, NAME=STATE for each state, and log_evidence."""
    for number, (beliefs, carried) in enumerate(chunks):
        parts = _numbers(beliefs, decimals)
        if number == 0:
            states = [f"{name}={label}" for name in beliefs for label in beliefs.states(name)]
            spread = {"marginals": states, "stderr": [f"{state} stderr" for state in states]}
            header = [name for name, _ in carried]
            header += [name for key in parts for name in spread.get(key, [key])]
            file.write(b",".join(map(text_cell, header)) + b"\n")
        cells = [
            np.array([text_cell(value) for value in column.values], object)[column.positions]
            for _, column in carried
        ]
        step = _BLOCK // (beliefs.packed.shape[-1] + 1) + 1
        for start in range(0, len(parts["marginals"]), step):
            rows = slice(start, start + step)
            lines = number_rows(np.column_stack([part[rows] for part in parts.values()]))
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
    parts = _numbers(beliefs, decimals)
    for row in range(len(parts["marginals"])):
        cells = {name: column.values[column.positions[row]] for name, column in carried}
        record: dict[str, Any] = {"columns": cells} if cells else {}
        for key, part in parts.items():
            record[key] = numbers = part[row].tolist()
            if part.ndim == 2:
                record[key] = {n: dict(zip(s, numbers[at], strict=True)) for n, s, at in layout}
        yield record | {"exact": bool(beliefs.exact)}


def _numbers(beliefs: Any, decimals: int | None) -> dict[str, np.ndarray]:
    """What is written of each case, by name: arrays of (rows, states) or (rows,)."""
    parts = {"marginals": np.atleast_2d(beliefs.packed)}
    if hasattr(beliefs, "stderr"):
        parts["stderr"] = np.atleast_2d(beliefs.stderr.packed)
    parts["log_evidence"] = np.atleast_1d(beliefs.log_evidence)
    if decimals is not None:
        # Adding 0 turns -0.0 into 0.0.
        parts = {key: part.round(decimals) + 0.0 for key, part in parts.items()}
    if hasattr(beliefs, "converged"):
        parts["converged"] = np.atleast_1d(beliefs.converged)
    return parts
