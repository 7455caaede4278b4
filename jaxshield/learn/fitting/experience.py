"""How many cases the rows of a network's tables count as, before and after they meet data."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any

import numpy as np

from jaxshield.engine.runtime.machine import default_limit
from jaxshield.engine.types import Rows, Scope, Task
from jaxshield.errors import ModelError, OptionError, listing
from jaxshield.inference.omission import findings_by_node
from jaxshield.learn.counting import Counter
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.learn.fitting.problem import Problem
from jaxshield.lowering.graphs import solve_model
from jaxshield.model.alignment import is_pandas
from jaxshield.model.experience import by_link, check_experience
from jaxshield.model.network import Network, reach, with_experience
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.sharing import seal
from jaxshield.segments import chunk_slices
from jaxshield.shielding.groups.membership import groups_of, tied
from jaxshield.text import tell
from jaxshield.tracing import concrete

_ENTRIES_AT_ONCE = 1 << 22


class Experienced:
    """The experience of a network's tables, for a call `what` with the other arguments.

    Attributes:
        counts: for each node whose numbers may move, the cases that each row counts as, (rows,).
            The rows of a noisy table are those of each link in turn, and then the leak.
        kept: the names of the nodes that have no experience, but numbers that could move.
    """

    def __init__(self, parameters: Parameters, experience: Any, what: str) -> None:
        net, self.parameters = parameters.net, parameters
        given = dict(net.structure.experience) | _by_node(net, experience)
        self.counts: dict[int, np.ndarray] = {}
        self.kept: list[str] = []
        for node, blocks in enumerate(parameters.of_node):
            if node in parameters.frozen or not blocks:
                continue
            if (own := given.get(node, 0 if net.tables[node] is None else None)) is not None:
                self.counts[node] = _for_rows(net, node, own)
            elif uncertain_rows(parameters, node).any():
                self.kept.append(net.names[node])
        if self.kept and not any(uncertain_rows(parameters, node).any() for node in self.counts):
            raise OptionError(
                f"{what} needs to know how many cases the tables count as, and none has any "
                "experience. Pass a number such as experience=10, for each row of each table."
            )
        if self.kept:
            tell("%s keeps the tables of %s: they have no experience.", what, listing(self.kept))
        self._check_ties()

    def prior(self, node: int) -> np.ndarray:
        """The cases behind each entry of a node, (rows, states)."""
        return self.counts[node][:, None] * rows_of(self.parameters, self.parameters.given, node)

    def _check_ties(self) -> None:
        net, first = self.parameters.net, dict[int, int]()
        for node, blocks in enumerate(self.parameters.of_node):
            if not blocks or (leader := first.setdefault(blocks[0].span.start, node)) == node:
                continue
            tables = [net.tables[leader], net.tables[node]]
            leaves = [[*x.links, x.leak] if isinstance(x, NoisyMax) else [x] for x in tables]
            counts: list[Any] = [self.counts.get(leader), self.counts.get(node)]
            if not (all(map(np.array_equal, *leaves)) and np.array_equal(*counts)):
                raise OptionError(
                    f"{net.names[leader]!r} and {net.names[node]!r} are tied, but differ in their "
                    "tables or their experience. Give them the same."
                )


def rows_of(parameters: Parameters, vector: np.ndarray, node: int) -> np.ndarray:
    """A node's part of a vector, as (rows, states)."""
    blocks = parameters.of_node[node]
    return vector[blocks[0].span.start : blocks[-1].span.stop].reshape(-1, blocks[0].shape[-1])


def uncertain_rows(parameters: Parameters, node: int) -> np.ndarray:
    """Which rows of a node leave a choice of states."""
    return rows_of(parameters, parameters.allowed, node).sum(axis=1) > 1


def _by_node(net: Network, experience: Any) -> dict[int, Any]:
    if is_pandas(experience) and experience.ndim == 1:
        experience = dict(experience.items())
    if isinstance(experience, Mapping):
        return {net.variables.number(name): own for name, own in experience.items()}
    if np.ndim(experience):
        raise OptionError("experience takes one number, or {name: number or array}.")
    return {} if experience is None else dict.fromkeys(range(len(net)), experience)


def _for_rows(net: Network, node: int, given: Any) -> np.ndarray:
    name, table = net.names[node], net.tables[node]
    parents = {net.names[p]: net.variables[net.names[p]] for p in net.structure.parents[node]}
    sizes = list(map(len, parents.values()))
    try:
        counts = check_experience(given, name, list(parents), table).bound(name, parents, table)
    except ModelError as error:
        raise OptionError(str(error)) from None
    if not isinstance(table, NoisyMax):
        return np.broadcast_to(counts, sizes).ravel()
    if by_link(counts, table):
        return counts
    if not counts.ndim:
        return np.full(sum(sizes) + 1, counts)
    links = [np.einsum(counts, range(counts.ndim), [axis]) for axis in range(counts.ndim)]
    return np.hstack([*links, counts.sum()])


def with_cases(net: Network, problem: Problem, expected: np.ndarray | None = None) -> Network:
    """A fitted network, with the pseudo-counts and the cases behind each row as its experience.

    A table that has neither keeps the experience that it had.

    Args:
        expected: the expected count of each entry, if the fit has found those.
    """
    parameters, starts = problem.parameters, problem.parameters.rows.starts
    ends = {
        node: (own[0].span.start, own[-1].span.stop)
        for node, own in enumerate(parameters.of_node)
        if own and node not in parameters.frozen
    }
    places = starts.searchsorted(list(ends.values())).tolist()
    spans = dict(zip(ends, starmap(slice, places), strict=True))
    totals = np.add.reduceat(parameters.prior + problem.counts, starts)
    if uncounted := {node: spans[node] for node in spans.keys() - problem.complete}:
        by_row = None if expected is None else np.add.reduceat(expected, starts)
        totals += _uncounted_cases(net, uncounted, problem, by_row)
    found, totals = {}, seal(totals)
    for node, span in spans.items():
        if not (totals[span].any() or parameters.net.tables[node] is None):
            continue
        table = net.tables[node]
        found[node] = totals[span].reshape(-1 if isinstance(table, NoisyMax) else table.shape[:-1])
    return with_experience(net, found)


def _uncounted_cases(
    net: Network, spans: dict[int, slice], problem: Problem, expected: np.ndarray | None
) -> np.ndarray:
    """For each row of the parameters, the weight of the cases that bear on it.

    A case bears on a table if it shows the node or anything below it. Those that show the parents
    too are counted. The others are shared out as all cases with a blank parent are expected to be.

    Args:
        spans: the rows of each node that is wanted.
        expected: the weight of all cases that is expected to pass through each row.
    """
    rows, sizes = problem.data.distinct, net.variables.sizes
    bearing, weights = _bearing(net, rows), concrete(rows.weighting)
    column = dict.fromkeys(range(len(net)), np.full(rows.length, -1, np.int8))
    column.update(zip(rows.columns, concrete(rows.codes).T, strict=True))
    parts: list[tuple[int, slice, Scope]] = []
    for node, span in sorted(spans.items()):
        parents, start = net.structure.parents[node], span.start
        for scope in [*zip(parents), ()] if isinstance(net.tables[node], NoisyMax) else [parents]:
            stop = start + math.prod([sizes[variable] for variable in scope])
            parts.append((node, slice(start, start := stop), scope))
    # Of all cases, and of those that bear on the table.
    shown, hidden = np.zeros((2, 2, len(problem.parameters.rows.starts)))
    for node, span, scope in parts:
        for kind, own in enumerate([weights, weights * bearing.get(node, False)]):
            counts = Counter(column, sizes, rows.length, own).with_blanks(scope)
            shown[kind, span] += counts[:-1]
            hidden[kind, span] += counts[-1]
    if expected is None:
        wanted = [part for part in parts if hidden[1, part[1].start]]
        expected = _expected_rows(net, wanted, problem)
    share = np.divide(hidden[1], hidden[0], out=np.zeros_like(expected), where=hidden[0] > 0)
    return shown[1] + share * (expected - shown[0]).clip(min=0)


def _expected_rows(
    net: Network, parts: list[tuple[int, slice, Scope]], problem: Problem
) -> np.ndarray:
    """For some stretches of rows, the posterior of their parents' states summed over the cases."""
    rows, options = problem.data.distinct, replace(problem.options, progress=False)
    task = Task("marginals", tuple(dict.fromkeys([scope for _, _, scope in parts if scope])))
    lengths = [math.prod([net.variables.sizes[v] for v in scope]) for scope in task.outputs]
    sums, found = np.zeros(sum(lengths)), np.zeros(len(problem.parameters.rows.starts))
    room = min(_ENTRIES_AT_ONCE, (options.memory_limit or default_limit()) / 32)
    for span in chunk_slices(rows.length if lengths else 0, int(room // (len(sums) + 1)) + 1):
        own = rows.take(span)
        log_mass, values = solve_model(net, own._replace(weights=None), task, options)
        sums += np.where(log_mass > -np.inf, values, 0) @ own.weighting
    by_scope = dict(zip(task.outputs, np.split(sums, np.cumsum(lengths)[:-1]), strict=False))
    for _, span, scope in parts:
        found[span] += by_scope.get(scope, 0)
    return found


def _bearing(net: Network, rows: Rows) -> dict[int, np.ndarray]:
    """For each node that any row bears on, which rows do."""
    above = tied(net.structure.parents, [group.members for group in groups_of(net)])
    found = findings_by_node(rows)
    needed = reach(found, above)
    pending = dict.fromkeys([node for node in net.structure.order if node in needed])
    while pending:
        if (own := found.get(node := pending.popitem()[0])) is None:
            continue
        for parent in above[node]:
            if parent not in found or (own > found[parent]).any():
                found[parent] = own | found[parent] if parent in found else own
                pending.setdefault(parent)
    return {node: own for node, own in found.items() if own.any()}
