"""Tables that have observed variables, stacked so that a step looks up many at once.

Indexing a table by the codes of its observed variables leaves a smaller table over its hidden ones,
here called a *line*. All tables that leave the same hidden variables are stacked into one matrix of
lines. A step takes one line of each table and multiplies them. So a thousand observed children of a
node take a few array operations, and the planner sees one factor.

A *sensor* is an observed variable that may be blank, and is in no factor but its own table. Its
table is looked up too: a blank takes a line of ones, which is the sum over the sensor's states.
Where the sensor's most probable state is asked for, a blank takes the maximum over them instead.
"""

import math
from collections import Counter
from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import GraphStructure
from jaxshield.engine.scan.types import PATHS, ScanKind, SliceRoles
from jaxshield.engine.types import Scope


class IndexedTable(NamedTuple):
    """One table of a `Lookup`.

    Attributes:
        factor: its number in the graph.
        observed: the variables whose codes choose its line.
        sensor: whether the last of those is a sensor.
    """

    factor: int
    observed: Scope
    sensor: bool


class Lookup:
    """The tables that leave the hidden variables `scope`, as one matrix of lines.

    At a step, member m takes the line `first_lines[m] + sum(codes[columns[m]] * strides[m])`. The
    members are padded to a power of two, so that their lines can be multiplied in pairs. The matrix
    ends with two lines of ones: the padding takes the first, and nothing takes the second.

    Attributes:
        positions: (lines, *sizes of `scope`): where each entry lies among the graph's values.
        blanks: (lines,): the line that a blank sensor takes in place of this one. For a table
            without a sensor it is the matrix's last line.
        first_lines: (members,): each table's line where all its codes are 0.
        columns: (members, axes): the column of the codes for each observed variable.
        strides: (members, axes): how many lines apart that variable's states are. 0 for padding.
        logs: (members,): which tables come as logarithms.
        sensors: `{sensor: the number of its table among the members}`.
        choices: 0, unless all members are tables of sensors that are maximised. Then it is their
            number of states, and the lines come in runs: one for a blank, and one for each state.
    """

    def __init__(
        self,
        structure: GraphStructure,
        columns: Scope,
        scope: Scope,
        choices: int,
        members: list[IndexedTable],
    ) -> None:
        self.scope, self.choices, one = scope, choices, structure.length - 1
        shape = [structure.sizes[variable] for variable in scope]
        column = {variable: place for place, variable in enumerate(columns)}
        size = 1 << (len(members) - 1).bit_length(), max(len(x.observed) for x in members)
        self.columns, self.strides = np.zeros((2, *size), np.int32)
        self.first_lines, self.logs = np.zeros(size[0], np.int32), np.zeros(size[0], bool)
        self.sensors = {x.observed[-1]: number for number, x in enumerate(members) if x.sensor}
        parts, blanks, lines = [], [], 0
        for number, (factor, observed, sensor) in enumerate(members):
            (span, sizes), axes = structure.span(factor), structure.scopes[factor]
            order = sorted(
                range(len(axes)), key=lambda a: (axes[a] not in observed) * (1 + axes[a])
            )
            counts = [structure.sizes[variable] for variable in observed]
            part = np.arange(span.start, span.stop).reshape(sizes).transpose(order)
            part = part.reshape(-1, counts[-1], *shape)
            if sensor:  # The line of ones goes before state 0, where the code -1 finds it.
                part, counts[-1] = np.insert(part, 0, one, axis=1), counts[-1] + 1
            parts.append(part.reshape(math.prod(counts), *shape))
            blank = lines + np.arange(len(part)) * counts[-1] if sensor else np.full(len(part), -1)
            blanks.append(blank.repeat(counts[-1]))
            self.columns[number, : len(counts)] = [column[variable] for variable in observed]
            self.strides[number, : len(counts)] = np.cumprod([1, *counts[:0:-1]])[::-1]
            self.first_lines[number] = lines + sensor
            self.logs[number] = span.start < structure.logs
            lines += len(parts[-1])
        self.first_lines[len(members) :] = lines
        self.positions = np.concatenate([*parts, np.full((2, *shape), one)], dtype=np.int32)
        self.blanks = np.concatenate([*blanks, [-1, -1]], dtype=np.int32)

    @property
    def entries(self) -> int:
        """How many numbers one row looks up at one step."""
        return len(self.first_lines) * self.positions[0].size


def lookups_of(
    structure: GraphStructure, roles: SliceRoles, kind: ScanKind
) -> tuple[list[Lookup], list[int]]:
    """A slice's lookups, and the numbers of the factors that are in none.

    A variable whose state is to be chosen can only be a sensor if it is maximised, and so are its
    hidden parents: a maximum cannot be taken before a sum that it encloses.
    """
    holders = Counter(chain(*structure.scopes, roles.soft, roles.future))
    masked = set(roles.columns) - roles.sliced
    chosen = set(roles.maximised or roles.outputs if kind in PATHS else ())
    members: dict[tuple[Scope, int], list[IndexedTable]] = {}
    others = []
    for factor, (axes, conditional) in enumerate(
        zip(structure.scopes, structure.conditional, strict=True)
    ):
        hidden = [v for v in axes if v not in roles.sliced and structure.sizes[v] > 1]
        sensor = conditional and axes[-1] in masked and holders[axes[-1]] == 1
        choices = 0
        if sensor and axes[-1] in chosen:
            sensor = kind == "max" and chosen.issuperset(hidden)
            choices = sensor * structure.sizes[axes[-1]]
        if observed := (*[v for v in axes if v in roles.sliced], *axes[-1:] * sensor):
            scope = tuple(sorted([v for v in hidden if v not in observed]))
            members.setdefault((scope, choices), []).append(IndexedTable(factor, observed, sensor))
        else:
            others.append(factor)
    lookups = [Lookup(structure, roles.columns, *key, tables) for key, tables in members.items()]
    return lookups, others
