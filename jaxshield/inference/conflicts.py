"""Which findings of an impossible case conflict.

Leaving a finding out never makes a possible case impossible. So each question of the search is a
case with some findings left out, and many are asked at once as the rows of one call.
"""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jaxshield.display import clip
from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.plan.pruning import needed_factors
from jaxshield.engine.seen import always_seen
from jaxshield.engine.types import Result, Rows, Task
from jaxshield.errors import ImpossibleEvidence, JaxShieldError, TooLarge, listing
from jaxshield.inference.omission import omitting
from jaxshield.lowering.graphs import Model, lower_apart
from jaxshield.lowering.parts import quick_cost
from jaxshield.model.findings import blame_findings
from jaxshield.model.labels import Label
from jaxshield.model.network import Network
from jaxshield.tracing import concrete

# The budget of the search, which stops at whichever of these it meets first.
_MOST_CALLS = 32
"""Calls to the engine."""
_MOST_WORK = 1e9
"""Multiply-adds, over all calls."""
_NODE_ROWS_A_CALL = 200_000
"""Nodes of the model times rows, in one call."""
_CASES_APART = 400
"""Rows over all calls, where each row needs a graph of its own."""

_CUTS = 8
"""How many prefixes of a list of findings one call tests, where bisection would test one."""
_MOST_SHOWN = 50
"""The most findings that a message names."""


class Conflict(NamedTuple):
    """Findings that cannot hold together, as `ImpossibleEvidence.conflict` gives them.

    Attributes:
        evidence: `{name: label}` for those of the evidence, with None for a likelihood or `one_of`.
        findings: `{name: label}` for those of the network's own findings that take part.
        minimal: it is proved that without any one of them, the others are possible.
        smallest: it is proved that no smaller set of the case's findings conflicts.
    """

    evidence: dict[str, Label | None]
    findings: dict[str, Label]
    minimal: bool
    smallest: bool

    def __str__(self) -> str:
        parts = [
            f"the likelihoods of {clip(name)}" if label is None else f"{clip(name)}={clip(label)}"
            for name, label in [*self.evidence.items(), *self.findings.items()]
        ]
        shown = ", ".join(parts[:_MOST_SHOWN])
        shown += f" and {len(parts) - _MOST_SHOWN:,} more" * (len(parts) > _MOST_SHOWN)
        if self.evidence.keys() & self.findings.keys():
            return f"The evidence ({parts[0]}) contradicts the network's finding {parts[1]}."
        if len(parts) == 1:
            return f"This finding is impossible on its own: {shown}."
        if self.smallest:
            return f"A smallest set of findings that conflict is {shown}."
        if self.minimal:
            return f"These findings conflict, and each of them is needed for that: {shown}."
        return f"These findings conflict, though fewer of them may: {shown}."


def impossible_error(
    model: Model,
    case: Rows,
    options: Options,
    cause: str,
    remedy: str,
    rows: Sequence[int] = (),
) -> ImpossibleEvidence:
    """The error for an impossible `case`, of one row. Its conflict stands between the two texts."""
    return with_conflict(model, find_conflict(model, case, options), cause, remedy, rows)


def impossible_rows_error(
    model: Model, rows: Rows, options: Options, refused: list[int], single: bool
) -> ImpossibleEvidence:
    """The error of a query whose `refused` rows, or whose `single` case, have probability 0."""
    cause = f"The evidence{which_rows(rows, refused, single)} has probability 0 in this model."
    cause += " Take the first." * (len(refused) > 1)
    remedy = 'Correct the evidence, or pass impossible="nan" to get NaN for such cases.'
    return impossible_error(model, rows.take(refused[:1]), options, cause, remedy, refused)


def counted_rows(positions: Sequence[int], total: int | None = None, unit: str = "rows") -> str:
    """For a message: "2 rows (counted from 0: 3, 7)", or given a `total`, "2 of 9 rows (...)"."""
    count = len(positions) if total is None else f"{len(positions)} of {total}"
    return f"{count} {unit} (counted from 0: {listing(positions)})"


def which_rows(rows: Rows, some: Sequence[int], single: bool) -> str:
    """For a message: " in 2 of 9 rows (...)", or nothing if the evidence was a `single` case."""
    return "" if single else f" in {counted_rows(some, rows.length)}"


def with_conflict(
    model: Model, conflict: Conflict | None, cause: str, remedy: str, rows: Sequence[int] = ()
) -> ImpossibleEvidence:
    """The error that names a conflict, and says which of its findings are the network's."""
    blame = blame_findings(model, conflict.findings) if conflict else ""
    message = " ".join([cause, *([str(conflict)] if conflict else []), remedy])
    return ImpossibleEvidence(message + blame, rows, conflict)


def find_conflict(model: Model, case: Rows, options: Options) -> Conflict | None:
    """A small set of conflicting findings. None if the model is impossible without any."""
    variables, allowed = model.variables, _allowed_states(model, case)
    codes = dict(zip(case.columns, case.codes[0].tolist(), strict=True))
    stored = {}
    if isinstance(model, Network):
        named = {k: label for k, label in model.findings.items() if k not in model.helpers}
        stored = {
            (n := variables.number(k)): variables.code(n, label) for k, label in named.items()
        }

    def conflict(
        given: Sequence[int], held: Sequence[int], minimal: bool, smallest: bool
    ) -> Conflict:
        def labelled(nodes: Sequence[int], states: dict[int, int]) -> dict:
            pairs = [(variables.names[node], states.get(node, -1)) for node in nodes]
            return {name: variables[name][code] if code >= 0 else None for name, code in pairs}

        return Conflict(labelled(given, codes), labelled(held, stored), minimal, smallest)

    for node, state in stored.items():
        if node in allowed and not allowed[node][state]:
            return conflict([node], [node], minimal=False, smallest=False)
        allowed[node] = np.arange(variables.sizes[node]) == state
    search = _ConflictSearch(_conflict_by_zeros(model, allowed) or list(allowed), options)
    with suppress(JaxShieldError):  # What has been found so far still conflicts.
        search.run(_without_findings(model) if stored else model, case, codes | stored, allowed)
    if not (found := [node for node in allowed if node in search.found]):
        return None
    given, held = [n for n in found if n not in stored], [n for n in found if n in stored]
    return conflict(given, held, search.minimal, search.smallest)


def _allowed_states(model: Model, case: Rows) -> dict[int, np.ndarray]:
    """For each node of which the case rules out a state, the states that are left."""
    pairs = zip(case.columns, case.codes[0].tolist(), strict=True)
    found = {v: np.arange(model.variables.sizes[v]) == code for v, code in pairs if code >= 0}
    for scopes, table, log in case.soft:
        for (node,), positive in zip(
            scopes, concrete(table)[0] > (-np.inf if log else 0), strict=True
        ):
            if not positive.all():
                found[node] = found.get(node, True) & positive
    return found


def _without_findings(net: Model) -> Network:
    """The network without the user's findings, which the search then treats as evidence."""
    assert isinstance(net, Network)
    kept = {name: label for name, label in net.findings.items() if name in net.helpers}
    # The findings may have been what ruled out the states for which no shield exists.
    return net.replace(findings=kept, unsatisfiable="exclude").checked()


def _conflict_by_zeros(model: Model, allowed: dict[int, np.ndarray]) -> list[int]:
    """Findings that conflict by the zeros of one table after another, or none if none do so.

    This is arc consistency, which needs no inference and so suits a network of any treewidth.
    """
    if isinstance(model, Network):
        tables = zip(model.structure.parents, model.tables, strict=True)
        factors = [((*above, node), table) for node, (above, table) in enumerate(tables)]
    else:
        factors = [(model.variables.select(names), table) for names, table in model.factors]
    factors = [(v, x > 0) for v, x in factors if isinstance(x, np.ndarray) and not x.all()]
    users: dict[int, list[int]] = {}
    for number, (scope, _) in enumerate(factors):
        for node in scope:
            users.setdefault(node, []).append(number)
    # `left` has each node's remaining states, and `reasons` the findings that narrowed it, as bits.
    left, reasons = dict(allowed), {node: 1 << bit for bit, node in enumerate(allowed)}
    pending, waiting = deque(range(len(factors))), set(range(len(factors)))
    while pending:
        waiting.remove(number := pending.popleft())
        (scope, support), why = factors[number], 0
        for axis, node in enumerate(scope):
            if node in left:
                support = support & left[node].reshape(-1, *[1] * (len(scope) - axis - 1))
                why |= reasons[node]
        if not support.any():
            return [node for bit, node in enumerate(allowed) if why >> bit & 1]
        for axis, node in enumerate(scope):
            kept = support.swapaxes(0, axis).reshape(support.shape[axis], -1).sum(axis=1) > 0
            if kept.sum() < (left[node].sum() if node in left else len(kept)):
                left[node], reasons[node] = kept, why
                pending += [user for user in users[node] if user not in waiting]
                waiting.update(users[node])
    return []


class _ConflictSearch:
    """Narrows a set of findings that conflict, within a budget.

    `run` raises `TooLarge` when the budget ends. The attributes then say what has been proved.

    Attributes:
        found: the nodes of the smallest conflict so far.
        minimal, smallest: as in `Conflict`.
    """

    def __init__(self, found: list[int], options: Options) -> None:
        self.found, self.minimal, self.smallest = set(found), False, False
        self._options, self._calls, self._rows_apart, self._work_left = options, 0, 0, _MOST_WORK

    def run(
        self, model: Model, case: Rows, codes: dict[int, int], allowed: dict[int, np.ndarray]
    ) -> None:
        """Shrink `found` to a minimal conflict, and then look for a smaller one among all findings.

        Args:
            codes: the observed state of each node, or -1.
            allowed: for each node with a finding, a mask of the states that it leaves.
        """
        self._model, self._most_rows = model, max(_NODE_ROWS_A_CALL // len(model.names), _CUTS + 1)
        self._codes, self._soft = codes, case.soft
        self._shrink([node for node in allowed if node in self.found])
        self.minimal = True
        self._seek_fewer(allowed)

    def _shrink(self, undecided: list[int]) -> None:
        """Drop from `found` each finding without which the others still conflict."""
        needed: list[int] = []
        while undecided:
            with suppress(TooLarge):
                more = self._needed([*needed, *undecided], undecided)
                needed, undecided = needed + more, [node for node in undecided if node not in more]
            if not undecided:
                break
            # Find the shortest prefix of the undecided findings that conflicts together with the
            # needed ones. Its last finding is needed, and those after it are not.
            low, high = -1, len(undecided)
            while high - low > 1:
                cuts = np.unique(np.linspace(low + 1, high - 1, _CUTS).astype(int)).tolist()
                possible = sum(self._possible([needed + undecided[:cut] for cut in cuts]))
                low, high = [low, *cuts, high][possible : possible + 2]
                self.found = {*needed, *undecided[:high]}
            needed, undecided = needed + undecided[:high][-1:], undecided[:high][:-1]

    def _seek_fewer(self, allowed: dict[int, np.ndarray]) -> None:
        """Try all sets smaller than `found` that hold the findings which every conflict needs.

        The marginals given a set show at once which one further finding would conflict with it.
        """
        findings, always = list(allowed), []
        if len(self.found) in (1, len(findings)):
            always = list(self.found)
        else:
            with suppress(TooLarge):
                always = self._needed(findings, sorted(self.found))
        others = [node for node in findings if node not in always]
        # `always` alone is possible, being part of a minimal set, so a smaller conflict needs at
        # least one of the others. Each round tries `more` of them, and one further by marginals.
        for more in range(len(self.found) - len(always) - 1):
            if math.comb(len(others), more) > self._most_rows:
                raise TooLarge
            sets = [[*always, *added] for added in combinations(others, more)]
            values = self._solve(sets, others).values
            masks = [allowed[node] for node in others]
            starts = np.cumsum([0, *map(len, masks[:-1])])
            chances = np.add.reduceat(values * np.hstack(masks)[:, None], starts)
            suspects = [[*sets[row], others[node]] for node, row in np.argwhere(chances == 0)]
            # A marginal that is merely tiny can come out as 0, and a mass cannot.
            if not all(possible := self._possible(suspects[:_CUTS])):
                self.found = set(suspects[possible.index(False)])
                break
            if suspects[_CUTS:]:
                raise TooLarge
        self.smallest = True

    def _needed(self, findings: list[int], among: list[int]) -> list[int]:
        """Those `among` the conflicting `findings` without which the rest are possible."""
        if len(among) > self._most_rows:
            raise TooLarge
        possible = self._possible([[x for x in findings if x != node] for node in among])
        return [node for node, without in zip(among, possible, strict=True) if without]

    def _possible(self, sets: list[list[int]]) -> list[bool]:
        """For each set of findings, whether its probability is above 0."""
        return (self._solve(sets).log_mass > -np.inf).tolist() if sets else []

    def _solve(self, sets: list[list[int]], asked: Sequence[int] = ()) -> Result:
        """The log mass of each set of findings, and the marginals of `asked` given it."""
        self._calls, used = self._calls + 1, set[int]().union(*sets)
        if self._calls > _MOST_CALLS:
            raise TooLarge
        columns = tuple([node for node in sorted(used) if self._codes.get(node, -1) >= 0])
        codes = np.array([[self._codes[node] for node in columns]], np.int32)
        rows = Rows(columns, codes, self._soft).take(np.zeros(len(sets), int))
        omitted = np.ones((len(sets), len(self._model.names)), bool)
        for row, kept in zip(omitted, sets, strict=True):
            row[kept] = False
        rows = omitting(rows, range(omitted.shape[1]), omitted)
        work = min(self._work_left / 2 / len(sets), self._options.work_limit)
        memory = self._options.memory_limit
        options = Options("numpy", memory_limit=memory, work_limit=work, progress=False)
        lowered = lower_apart(self._model, rows, asked, options)
        if lowered.leaves:
            if self._rows_apart + len(sets) > _CASES_APART:
                raise TooLarge
            self._rows_apart += len(sets)
        rows = rows._replace(soft=rows.soft + lowered.row_factors)
        # Refuse on a quick estimate, since the engine would first search long for a good plan.
        if (cost := _rough_cost(lowered.graph, rows, asked)) > work:
            raise TooLarge
        self._work_left -= cost * len(sets)
        return lowered.solve(rows, Task("marginals", tuple(zip(asked))), options)


def _rough_cost(graph: FactorGraph, rows: Rows, asked: Sequence[int]) -> float:
    """Multiply-adds for the mass of each row."""
    structure, known = graph.structure, always_seen(rows).union(graph.fixed)
    needed = needed_factors(
        structure, {*asked, *rows.columns, *graph.fixed}.union(*rows.soft_scopes)
    )
    scopes = [tuple([v for v in structure.scopes[factor] if v not in known]) for factor in needed]
    return quick_cost(scopes, structure.sizes)
