"""The *experience* of a network's tables: the number of cases that each row counts as.

`update` and `uncertainty` read it as a Dirichlet prior, and `fit` records it in its result.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from jaxshield.engine.runtime.machine import default_limit
from jaxshield.engine.types import Rows, Scope, Task
from jaxshield.errors import ModelError, OptionError, listing
from jaxshield.inference.omission import findings_by_node
from jaxshield.learn.counting import Counter
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.learn.fitting.problem import FitProblem
from jaxshield.lowering.graphs import solve_model
from jaxshield.model.alignment import is_pandas
from jaxshield.model.experience import by_link, check_experience
from jaxshield.model.network import Network, with_experience
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.sharing import seal
from jaxshield.model.structure import reach
from jaxshield.segments import chunk_slices, split
from jaxshield.shielding.groups.membership import dependencies_of
from jaxshield.text import notify
from jaxshield.tracing import concrete

_ENTRIES_AT_ONCE = 1 << 22  # Numbers in the posteriors of one batch of cases.


class _Array(NamedTuple):
    """An ordinary table, or one link or the leak of a noisy table."""

    node: int
    rows: slice
    """Its rows among all the rows of the parameters."""
    parents: Scope
    """The variables whose states select the row."""


class TableExperience:
    """The experience of each table, from the caller's `experience` or else from the nodes.

    Args:
        what: the name of the call, for messages.

    Attributes:
        counts: for each node whose numbers may move, the cases that each row counts as, (rows,).
            The rows of a noisy table are those of each link in turn, and then the leak.
        kept: the names of the nodes that have no experience, and are therefore left as they are.
    """

    def __init__(self, parameters: Parameters, experience: Any, what: str) -> None:
        net, self.parameters = parameters.net, parameters
        given = dict(net.structure.experience) | _by_node(net, experience)
        self.counts: dict[int, np.ndarray] = {}
        self.kept: list[str] = []
        for node, blocks in enumerate(parameters.of_node):
            if node in parameters.frozen or not blocks:
                continue
            default = 0 if net.tables[node] is None else None
            if (own := given.get(node, default)) is not None:
                self.counts[node] = _for_rows(net, node, own)
            elif parameters.has_choice(node):
                self.kept.append(net.names[node])
        if self.kept and not any(parameters.has_choice(node) for node in self.counts):
            raise OptionError(
                f"{what} needs to know how many cases the tables count as, and none has any "
                "experience. Pass a number such as experience=10, for each row of each table."
            )
        if self.kept:
            notify("%s keeps the tables of %s: they have no experience.", what, listing(self.kept))
        self._check_ties()

    def prior(self, node: int) -> np.ndarray:
        """The Dirichlet parameters of a node, experience times probability: (rows, states)."""
        return self.counts[node][:, None] * self.parameters.rows_of(self.parameters.given, node)

    def _check_ties(self) -> None:
        net, first = self.parameters.net, dict[int, int]()
        for node, blocks in enumerate(self.parameters.of_node):
            if not blocks or (first_tied := first.setdefault(blocks[0].span.start, node)) == node:
                continue
            tables = [net.tables[first_tied], net.tables[node]]
            leaves = [[*x.links, x.leak] if isinstance(x, NoisyMax) else [x] for x in tables]
            counts: list[Any] = [self.counts.get(first_tied), self.counts.get(node)]
            if not (all(map(np.array_equal, *leaves)) and np.array_equal(*counts)):
                raise OptionError(
                    f"{net.names[first_tied]!r} and {net.names[node]!r} are tied, but differ in "
                    "their tables or their experience. Give them the same."
                )


def _by_node(net: Network, experience: Any) -> dict[int, Any]:
    """The argument `experience` as `{node: number or array}`."""
    if is_pandas(experience) and experience.ndim == 1:
        experience = dict(experience.items())
    if isinstance(experience, Mapping):
        return {net.variables.number(name): own for name, own in experience.items()}
    if np.ndim(experience):
        raise OptionError("experience takes one number, or {name: number or array}.")
    return {} if experience is None else dict.fromkeys(range(len(net)), experience)


def _for_rows(net: Network, node: int, given: Any) -> np.ndarray:
    """One node's experience, checked, with a number for each row of its table: (rows,)."""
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
    # Given for each joint state of the parents. A link's row has the cases with its parent's state.
    links = [np.einsum(counts, range(counts.ndim), [axis]) for axis in range(counts.ndim)]
    return np.hstack([*links, counts.sum()])


def with_fitted_experience(
    net: Network, problem: FitProblem, expected: np.ndarray | None = None
) -> Network:
    """A fitted network, with the pseudo-counts and the cases behind each row as its experience.

    A table that has neither keeps the experience that it had.

    Args:
        expected: the expected count of each entry, if the fit has found those.
    """
    parameters, starts = problem.parameters, problem.parameters.rows.starts
    nodes = [n for n, blocks in enumerate(parameters.of_node) if blocks]
    nodes = [node for node in nodes if node not in parameters.frozen]
    ends = [(span.start, span.stop) for span in map(parameters.span_of, nodes)]
    spans = dict(zip(nodes, starmap(slice, starts.searchsorted(ends).tolist()), strict=True))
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
    net: Network, spans: dict[int, slice], problem: FitProblem, expected: np.ndarray | None
) -> np.ndarray:
    """For each row of tables that could not simply be counted, the weight of the cases behind it.

    A case informs a table if it observes the node or something below it. An informative case that
    observes the parents too counts for their row. Those with a blank parent are divided among the
    rows in the proportions that are expected of all cases with a blank parent.

    Args:
        spans: for each node that is wanted, its rows among all the rows of the parameters.
        expected: for each row, the expected weight of all cases in its parents' states, if known.
    """
    rows, sizes = problem.data.distinct, net.variables.sizes
    informative, weights = _informative_rows(net, rows), concrete(rows.weighting)
    column = dict.fromkeys(range(len(net)), np.full(rows.length, -1, np.int8))
    column.update(zip(rows.columns, concrete(rows.codes).T, strict=True))
    parts: list[_Array] = []
    for node, span in sorted(spans.items()):
        parents, start = net.structure.parents[node], span.start
        for scope in [*zip(parents), ()] if isinstance(net.tables[node], NoisyMax) else [parents]:
            stop = start + math.prod([sizes[variable] for variable in scope])
            parts.append(_Array(node, slice(start, start := stop), scope))
    # `shown` is the weight of the cases that observe a row's parent states, and `hidden` that of
    # the cases with a blank parent. Index 0 is over all cases, and 1 over the informative ones.
    shown, hidden = np.zeros((2, 2, len(problem.parameters.rows.starts)))
    for node, span, scope in parts:
        for kind, own in enumerate([weights, weights * informative.get(node, False)]):
            counts = Counter(column, sizes, rows.length, own).with_blanks(scope)
            shown[kind, span] += counts[:-1]
            hidden[kind, span] += counts[-1]
    if expected is None:
        wanted = [part for part in parts if hidden[1, part.rows.start]]
        expected = _expected_rows(net, wanted, problem)
    share = np.divide(hidden[1], hidden[0], out=np.zeros_like(expected), where=hidden[0] > 0)
    return shown[1] + share * (expected - shown[0]).clip(min=0)


def _expected_rows(net: Network, parts: list[_Array], problem: FitProblem) -> np.ndarray:
    """For the rows of some arrays, P(the row's parent states | case), summed over the cases."""
    rows, options = problem.data.distinct, replace(problem.options, progress=False)
    task = Task("marginals", tuple(dict.fromkeys([scope for _, _, scope in parts if scope])))
    lengths = [math.prod([net.variables.sizes[v] for v in scope]) for scope in task.outputs]
    sums, found = np.zeros(sum(lengths)), np.zeros(len(problem.parameters.rows.starts))
    room = min(_ENTRIES_AT_ONCE, (options.memory_limit or default_limit()) / 32)
    for span in chunk_slices(rows.length if lengths else 0, int(room // (len(sums) + 1)) + 1):
        own = rows.take(span)
        log_mass, values = solve_model(net, own._replace(weights=None), task, options)
        sums += np.where(log_mass > -np.inf, values, 0) @ own.weighting
    by_scope = dict(zip(task.outputs, split(sums, lengths), strict=True))
    for _, span, scope in parts:
        found[span] += by_scope.get(scope, 0)
    return found


def _informative_rows(net: Network, rows: Rows) -> dict[int, np.ndarray]:
    """`{node: mask of the cases that inform its table}`, for the nodes that any case informs.

    Each node's mask of findings is passed up to the nodes that it depends on, children first. The
    members of a group depend on each other, so a node is visited again whenever its mask grows.
    """
    above = dependencies_of(net)
    found = findings_by_node(rows)
    needed = reach(found, above)
    pending = dict.fromkeys([node for node in net.structure.order if node in needed])
    while pending:
        node, _ = pending.popitem()
        if (own := found.get(node)) is None:
            continue
        for parent in above[node]:
            if parent not in found or (own > found[parent]).any():
                found[parent] = own | found[parent] if parent in found else own
                pending.setdefault(parent)
    return {node: own for node, own in found.items() if own.any()}
