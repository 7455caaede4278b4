"""Choosing the bands of a table's measurements."""

from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from jaxshield.errors import check_whole
from jaxshield.evidence.reading import Reading
from jaxshield.learn.structure.reading.measurements import classify_column, cut
from jaxshield.learn.structure.reading.states import OpenTable
from jaxshield.model.bands import Bands


def discretize(
    data: Any,
    bins: int | Mapping[str, int] | None = None,
    target: str | None = None,
    *,
    weights: Any = None,
    ignore: Any = (),
    **reading: Unpack[Reading],
) -> dict[str, Bands]:
    """`{column: Bands}` for the columns of measurements, which every learner takes as `bands=`.

    The bands of a column hold about equal shares of its cases. The outer two are open, so that
    they hold any later value. `Bands.edges` is (bands + 1,).

    Args:
        data: a data frame, a list of dictionaries, or the path of a file.
        bins: the number of bands; by default 5, or fewer for under 90 cases. A column gets no more
            than it has values. `{column: number}` also cuts columns that would count as states.
        target: a column to predict. The others are then cut to minimise its entropy within the
            bands, for as long as a cut passes Fayyad and Irani's test of description length, and
            into at most `bins`. A column in which no cut passes is cut as without a target.
        weights: how many cases each row counts for: an array (rows,), or the name of a column.
        ignore: columns to leave out.
        reading: the options for reading a table, as in `encode`.

    Example:
        >>> rows = [{"Pulse": 60.5 + i, "Ill": i >= 30} for i in range(40)]
        >>> js.learn.discretize(rows, bins=2)
        {'Pulse': Bands([-inf, 80, inf])}
        >>> js.learn.discretize(rows, target="Ill")
        {'Pulse': Bands([-inf, 90, inf])}
    """
    source = OpenTable(data, ignore, weights, reading)
    own = source.by_position("bins", bins, "a number") if isinstance(bins, Mapping) else {}
    usual = None if isinstance(bins, Mapping) else bins
    own = {position: check_whole("bins", count, 1) for position, count in own.items()}
    usual = None if usual is None else check_whole("bins", usual, 1)
    aim, classes, found = None, None, {}
    if target is not None:
        (aim,) = source.by_position("target", {target: None}, "")
        name, _ = source.columns.setdefault(aim, source.table.columns[aim])
        known = source.known.get(name)
        coded = source.declared(aim, known) if known else source.found(aim, own.get(aim))
        classes = coded and coded[1]
    for position, (name, read) in source.columns.items():
        if position in own or not source.known.get(name):
            numbers = classify_column(
                source.table, name, read, source.weights, banded=position in own
            )
            if isinstance(numbers, np.ndarray):
                by = None if position == aim else classes
                found[str(name)] = cut(numbers, source.weights, own.get(position, usual), by)
    return found
