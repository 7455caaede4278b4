"""The factors of one case, in a network whose noisy leaves have been taken out.

A leaf that is *off*, that is observed in its lowest state, gives a factor on each cause alone. One
that is *on*, observed higher, gives a chain over its causes, whose state says whether any cause has
reached the observed rank so far. Unlike Quickscore, this subtracts no term. A blank leaf gives
nothing.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.types import Factor, Result, RowFactors, Rows, Scope, Task
from jaxshield.errors import Intractable
from jaxshield.lowering.noisy.leaves import NoisyLeaves
from jaxshield.lowering.noisy.links import Lowest, chain_tables, end_to_end, sum_by
from jaxshield.lowering.noisy.reuse import Reused
from jaxshield.lowering.noisy.sweep import FindingChain, SweepOrder, lay_out
from jaxshield.lowering.parts import HOPELESS, Ancestry, Subgraph, solve_by_nodes
from jaxshield.segments import ranges
from jaxshield.tracing import Array, Packed, Part, Table, concrete, constant, is_traced, namespace

_MOST_ISOLATED_STATES = 16
"""The most states of a cause in `IsolatedCauses`, which pads all causes to the same number."""
_MOST_CARRIED = 10
"""The most variables to maximise over in a sweep's order. Each stays in the state to the end."""
_DENSE_A_FACTOR = 1e4
"""Multiply-adds for each factor past which a sweep is mostly matrix products, and runs on NumPy."""
_MANY_ON = 10
"""Past this many leaves that are on, a refusal names them as the cause."""
_LAYOUT_BYTES = 400
"""The approximate memory of a `SweepLayout`, for each variable."""


class Rest:
    """What all cases share: the graph of the network without its leaves, and the leaves' entries.

    Args:
        reused: keeps the cases' layouts and plans. By default none is kept here.

    Attributes:
        roots: for each node, whether it is in no factor of the graph but its own prior. The last,
            for the leak, is True.
        priors: those priors, for each state as `Links` numbers them; 0 for other nodes.
    """

    def __init__(
        self, leaves: NoisyLeaves, graph: FactorGraph, entries: Array, reused: Reused | None = None
    ) -> None:
        self.reused = reused or Reused(0)
        self.leaves, self.links, self.graph, self.entries = leaves, leaves.links, graph, entries
        links, structure = leaves.links, graph.structure
        self.ancestry = Ancestry(structure)
        scopes, tables = structure.scopes, self.ancestry.table_of
        parents = {variable for scope in scopes for variable in scope[:-1]}
        roots = [
            node
            for node in np.flatnonzero(~leaves.holds[:-1]).tolist()
            if node in tables and node not in parents and len(scopes[tables[node]]) == 1
            if graph.sizes[node] <= _MOST_ISOLATED_STATES
        ]
        self.roots = np.zeros(len(links.sizes), bool)
        self.roots[[*roots, -1]] = True
        priors = end_to_end([*[graph.factors[tables[node]].table for node in roots], np.ones(1)])
        self.priors = sum_by(links.states_of(np.flatnonzero(self.roots)), priors, links.states)

    def codes(self, row: Rows) -> tuple[np.ndarray, bool]:
        """A state or -1 for each node, with the findings entered; and whether the row agrees with
        them.
        """
        codes = np.full(len(self.links.sizes), -1)
        codes[list(row.columns)] = row.codes[0]
        findings = {n: state for n, state in self.graph.fixed.items() if n < len(codes) - 1}
        findings |= self.leaves.fixed
        agrees = all(codes[node] in (-1, state) for node, state in findings.items())
        codes[list(findings)] = list(findings.values())
        return codes, agrees


class IsolatedCauses:
    """Root causes that a case joins to no other, as all their observed leaves are off.

    They stay out of the graph: each contributes the sum over its states of prior times likelihood.

    Attributes:
        marks: for each node and the leak, whether it is one of them.
        log_mass: ln of the product of those sums.
        likelihood: for each state as `Links` numbers them, exp(`lowest.logs`) over its cause's sum;
            0 for other nodes.
        posterior: for each state likewise, its probability given the case.
    """

    def __init__(self, rest: Rest, marks: np.ndarray, lowest: Lowest) -> None:
        links, xp = rest.links, namespace(rest.priors, lowest.logs)
        self.marks, causes = marks, np.flatnonzero(marks)
        real = np.arange(links.sizes[causes].max()) < links.sizes[causes, None]
        states = links.offsets[causes, None] + real * np.arange(real.shape[1])
        weights, logs = (rest.priors * lowest.gate)[states] * real, lowest.logs[states]
        top = constant(xp.where(weights > 0, logs, logs.min()).max(axis=1, keepdims=True))
        scaled = xp.exp(xp.minimum(logs - top, math.log(np.finfo(logs.dtype).max) / 2))
        sums = (weights * scaled).sum(axis=1, keepdims=True)
        safe = xp.where(sums == 0, 1, sums)
        self.log_mass = xp.where(sums == 0, -np.inf, xp.log(safe) + top).sum()
        self.likelihood = sum_by(states[real], (scaled / safe)[real], links.states)
        self.posterior = self.likelihood * rest.priors * lowest.gate


class CaseGraph:
    """The factor graph of one row: the needed part of the rest, and the factors of its leaves.

    Args:
        codes: a state or -1 for each node.
        soft: the row's factors, none of which is on a leaf.
        asked: the variables that must be in the graph.
        blank: leaves whose posteriors are wanted. One more chain, the *probe*, is added over the
            causes of them all. Its tables come with the rows that are run (see `noisy.blanks`).

    Attributes:
        on: the leaves that are observed above their lowest state.
        lowest: the factors of the leaves that are off.
        isolated: the causes that are summed outside the graph.
        part: the factors, and the graph's numbering of the variables.
        order: the sweep's elimination order, or None to let the engine search.
        cost: about how many multiply-adds the mass takes.
        probe: the scope and the cause of each factor of the probe, first the leak's.
        probe_states: the number of states of its variables.
    """

    def __init__(
        self,
        rest: Rest,
        codes: np.ndarray,
        soft: Sequence[RowFactors],
        asked: Collection[int],
        blank: np.ndarray | None = None,
    ) -> None:
        self.rest, self.codes, self.soft, links = rest, codes, soft, rest.links
        seen = np.flatnonzero((codes >= 0) & rest.leaves.holds)
        ranks = links.rank[links.offsets[seen] + codes[seen]]
        self.on, self.lowest = seen[ranks > 0], Lowest(links, seen[ranks == 0], rest.entries)
        on_links = links.of_nodes(self.on)
        on_ranks = ranks[ranks > 0].repeat(links.link_count[self.on])
        self._thresholds = links.thresholds(on_links, on_ranks)

        # Take the factors of the rest that the evidence and the asked variables depend on.
        needed = (codes >= 0) & ~rest.leaves.holds
        needed[links.cause[on_links]] = True
        needed |= self.lowest.causes & ~rest.roots
        variables = set(np.flatnonzero(needed[:-1]).tolist()).union(asked)
        variables.update(*[scope for block in soft for scope in block.scopes])
        probed, self.probe_states = None, 2
        if blank is not None:
            probed = np.unique(links.cause[links.of_nodes(blank)])[:-1]
            self.probe_states = min(int(links.sizes[blank].max()), 3)
            variables.update(probed[~rest.roots[probed]].tolist())
        self._chosen = rest.ancestry.factors(variables)
        self.part = part = Subgraph(rest.graph, self._chosen)
        inside = np.zeros(len(codes), bool)
        inside[[node for node in part.place if node < len(codes) - 1]] = True
        self.isolated = IsolatedCauses(rest, rest.roots & ~inside, self.lowest)
        for node in np.flatnonzero(inside & (codes >= 0)).tolist():
            part.fixed[part.place[node]] = int(codes[node])

        # The tables that are added are parts of one vector: the gates, then the chains' tables.
        chains = chain_tables(*self._thresholds.chances(rest.entries)).ravel()
        self._vector = namespace(chains).concatenate([self.lowest.gate, chains])
        self._packed, self._starts = Packed(self._vector), list[int]()
        self._gated = np.flatnonzero(inside & self.lowest.causes)
        for node in self._gated.tolist():
            self._add((part.place[node],), links.offsets[node])
        causes = [list(rest.leaves.parents[node]) for node in self.on.tolist()]
        if probed is not None:
            causes.append(probed[inside[probed]].tolist())
        self.probe: list[tuple[Scope, int]] = []
        self.order, self.cost = self._add_chains(causes) if causes else (None, 0.0)

    def _add(self, scope: Scope, start: int) -> None:
        """Add a factor whose table lies at `start` in the vector of added tables."""
        shape = tuple([self.part.sizes[variable] for variable in scope])
        table: Table = Part(self._packed, int(start), shape)
        if not is_traced(self._vector):
            table = self._vector[start : start + table.size].reshape(shape)
        self.part.factors.append(Factor(scope, table))
        self._starts.append(start)

    def _add_chains(self, causes: list[list[int]]) -> tuple[SweepOrder | None, float]:
        """Add a chain over each list of causes. Returns the sweep's order and its cost."""
        part, chains = self.part, list[FindingChain]()
        for number, chain_causes in enumerate(causes):
            chains.append(chain := FindingChain(part.scope(chain_causes), len(part.sizes)))
            part.sizes += [2 if number < len(self.on) else self.probe_states] * (
                len(chain_causes) + 1
            )
            if number < len(self.on):
                part.fixed[chain.first + len(chain_causes)] = 1
        given = [scope for block in self.soft for scope in map(part.scope, block.scopes)]
        given += [factor.scope for factor in part.factors]
        problem = tuple(chains), tuple(given), tuple(part.sizes), frozenset(part.fixed)
        layout = self.rest.reused.fetch(
            problem, lambda: lay_out(*problem), lambda _: _LAYOUT_BYTES * len(part.sizes)
        )
        if layout is None:
            raise Intractable(
                f"Exact inference needs over {2.0**HOPELESS:.0e} multiply-adds a case."
                + self._refusal_detail
            )
        start = self.rest.links.states
        for number, (chain_causes, chain, places) in enumerate(
            zip(causes, chains, layout.places, strict=True)
        ):
            scopes = [(chain.first,), *chain.scopes(places)]
            if number == len(self.on):
                self.probe = list(
                    zip(scopes, [-1, *[chain_causes[place] for place in places]], strict=True)
                )
                continue
            # Each state of a cause has a 2 x 2 table in the vector, and the leak comes last.
            starts = start + 4 * np.cumsum([0, *self.rest.links.sizes[chain_causes]])
            for scope, place in zip(scopes, [-1, *places], strict=True):
                self._add(scope, starts[place])
            start = starts[-1] + 4
        return layout.order, layout.cost

    @cached_property
    def graph(self) -> FactorGraph:
        return self.part.graph()

    def call(
        self, row: Rows, task: Task, options: Options, more: Rows | None = None
    ) -> tuple[FactorGraph, Rows, Task, Options]:
        """The arguments of `engine.solve`, for a task in this graph's numbering.

        Args:
            more: rows of soft factors in that numbering, each to be run with the case.
        """
        links, graph = self.rest.links, self.graph
        rows = self.part.rows(row._replace(columns=(), codes=row.codes[:, :0], weights=None))
        # The logarithms of `lowest` go in as soft evidence, and so cannot underflow.
        soft = list(rows.soft)
        for size in np.unique(links.sizes[self._gated]):
            nodes = self._gated[links.sizes[self._gated] == size]
            logs = self.lowest.logs[links.states_of(nodes)].reshape(1, -1, size)
            soft.append(RowFactors(tuple(zip(self.part.scope(nodes.tolist()))), logs, True))
        rows = rows._replace(soft=tuple(soft))
        if more is not None:
            rows = rows.take(np.zeros(more.length, int))
            rows = rows._replace(soft=rows.soft + more.soft)
        carried = len({*task.outputs} - {*zip(graph.fixed)}) if task.kind == "max" else 0
        if options.optimize is None and self.order is not None and carried <= _MOST_CARRIED:
            options = replace(options, optimize=self.order)
            if options.backend == "auto" and self.cost > _DENSE_A_FACTOR * len(self.part.factors):
                options = replace(options, backend="numpy")  # No circuit beats its matrix products.
        return graph, rows, task, options

    def solve(self, row: Rows, task: Task, options: Options, more: Rows | None = None) -> Result:
        """Run the engine on `call(...)`. The log masses leave out `isolated.log_mass`."""
        graph, rows, task, options = self.call(row, task, options, more)
        self.rest.reused.lend_solver(graph, task, options.optimize)
        try:
            return solve_by_nodes(graph, rows, task, options)
        except Intractable as error:
            error.cause += self._refusal_detail
            raise

    @property
    def _refusal_detail(self) -> str:
        if len(self.on) <= _MANY_ON:
            return ""
        return f" {len(self.on)} noisy nodes are observed on, and each can double the work."

    def gradient(self, slopes: np.ndarray) -> np.ndarray:
        """Derivatives by the values of the rest's graph and then by the leaves' entries.

        `slopes` are the engine's derivatives by this graph's values.
        """
        rest, links, isolated = self.rest, self.rest.links, self.isolated
        structure = rest.graph.structure
        starts = [structure.starts[factor] for factor in self._chosen]
        starts += [structure.length + start for start in self._starts]
        lengths = [factor.table.size for factor in self.part.factors[: len(starts)]]
        places = ranges(np.array(starts, int), np.array(lengths, int))
        total = concrete(
            sum_by(places, slopes[: len(places)], structure.length + len(self._vector))
        )
        values, gates, chains = np.split(total, structure.length + np.array([0, links.states]))

        # The isolated causes are not in the graph, so their derivatives are added here.
        roots = np.flatnonzero(isolated.marks[:-1] & self.lowest.causes[:-1])
        firsts = [structure.starts[rest.ancestry.table_of[node]] for node in roots.tolist()]
        by_prior = (isolated.likelihood * self.lowest.gate)[links.states_of(roots)]
        np.add.at(values, ranges(np.array(firsts, int), links.sizes[roots]), by_prior)
        entries = np.zeros(len(rest.entries))
        by_gates = gates + concrete(isolated.likelihood * rest.priors)
        entries[self.lowest.places] = self.lowest.gradient(by_gates)
        self._thresholds.add_gradient(entries, chains.reshape(-1, 2, 2))
        return np.concatenate([values, entries])
