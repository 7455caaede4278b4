"""The most probable state of one case, in a network whose noisy leaves have been taken out.

Dead-end elimination settles most causes, and the others are called *open*. Each leaf that is not
off then becomes a table over its open causes, for the engine. Where those tables are too wide, an
integer program takes the engine's place.
"""

import math
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import compress

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.solve import solve
from jaxshield.engine.types import Result, RowFactors, Rows, Scope, Task
from jaxshield.errors import Intractable
from jaxshield.inference.diagnosis.covering import LeafOn, best_cover, log_on
from jaxshield.inference.diagnosis.dominance import CERTAIN, Dominance, LogFactor
from jaxshield.inference.maximising import max_task
from jaxshield.lowering.noisy.case import Rest
from jaxshield.lowering.noisy.links import Lowest, push_of
from jaxshield.lowering.noisy.solving import solve_cases
from jaxshield.lowering.parts import HOPELESS, Subgraph, quick_cost, wider_than
from jaxshield.segments import ranges, split, starts_of
from jaxshield.tracing import concrete

_MOST_ENTRIES = 2**23
"""The most entries of the leaves' tables together, for the engine."""
_MOST_IN_A_PROGRAM = 2**16
"""The most table entries that an integer program takes, each as a variable."""
_QUICK = 1e8
"""Multiply-adds that the engine does in the time that an integer program takes at best."""


class _LeafTerms:
    """The probabilities of some leaves, with the settled causes multiplied in.

    A *term* is a leaf at one rank: an observed leaf has one, and a blank leaf one for each rank.
    Its log probability is `log_at_most + log_on(push)`, once the open causes are added to both.

    Attributes:
        nodes, counts, firsts: the leaves, and the number and the first of each one's terms.
        owners, ranks: the leaf and the rank of each term.
        log_at_most: for each term, ln P(neither the leak nor a settled cause passes the rank).
        push: for each term, that of the leak and the settled causes.
    """

    def __init__(self, rest: Rest, codes: np.ndarray, nodes: np.ndarray) -> None:
        self.links, self.codes, self.nodes, links = rest.links, codes, nodes, rest.links
        self.counts = np.where(codes[nodes] < 0, links.sizes[nodes], 1)
        self.firsts = starts_of(self.counts)
        given = links.rank[links.offsets[nodes] + codes[nodes].clip(min=0)] * (codes[nodes] >= 0)
        self.owners, self.ranks = nodes.repeat(self.counts), ranges(given, self.counts)
        self.entries = concrete(rest.entries)
        numbers = links.of_nodes(self.owners)
        term = np.arange(len(self.owners)).repeat(links.link_count[self.owners])
        # Each link's cause is in its settled state, and a leak in its only one.
        states = np.append(codes[:-1], 0)[links.cause[numbers]]
        numbers, term, states = numbers[states >= 0], term[states >= 0], states[states >= 0]
        thresholds = links.thresholds(numbers, self.ranks[term])
        heights = links.sizes[links.cause[numbers]]
        less, equal = (x[starts_of(heights) + states] for x in thresholds.chances(self.entries))
        self.log_at_most = np.bincount(term, np.log(less + equal), len(self.owners))
        self.push = np.bincount(term, push_of(less, equal), len(self.owners))

    def open_links(self, node: int) -> np.ndarray:
        """A leaf's links from its open causes."""
        numbers = self.links.of_nodes(np.array([node]))[:-1]
        return numbers[self.codes[self.links.cause[numbers]] < 0]

    def causes(self, node: int) -> Scope:
        """A leaf's open causes."""
        return tuple(self.links.cause[self.open_links(node)].tolist())

    def by_cause(self, term: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each open cause, what its states add to `log_at_most` and to `push`."""
        if not len(numbers := self.open_links(self.owners[term])):
            return []
        thresholds = self.links.thresholds(numbers, self.ranks[[term]].repeat(len(numbers)))
        less, equal = thresholds.chances(self.entries)
        both = np.log(less + equal), push_of(less, equal)
        sizes = self.links.sizes[self.links.cause[numbers]]
        return list(zip(*[split(x, sizes) for x in both], strict=True))

    def table(self, number: int) -> LogFactor:
        """ln P(`nodes[number]`), over that leaf's open causes and, if it is blank, its states."""
        node, tables = int(self.nodes[number]), []
        for term in range(self.firsts[number], self.firsts[number] + self.counts[number]):
            both = (self.log_at_most[term], self.push[term]), *self.by_cause(term)
            logs, push = (reduce(np.add.outer, parts) for parts in zip(*both, strict=True))
            tables.append(logs + log_on(push))
        if self.codes[node] >= 0:
            return self.causes(node), np.asarray(tables[0])
        ranks = self.links.rank[self.links.states_of(np.array([node]))]
        return (*self.causes(node), node), np.stack(tables, axis=-1)[..., ranks]


def best_case(
    rest: Rest, row: Rows, maximised: Sequence[int], model_nodes: Collection[int], options: Options
) -> Result:
    """One row's log mass and best states, (maximised, 1). The nodes are as in `max_task`."""
    with np.errstate(all="ignore"):
        found = _CaseSearch(rest, row, maximised, model_nodes, options)
        log_mass = found.run() if found.agrees else -np.inf
    return Result(np.array([log_mass]), found.codes[list(maximised), None].astype(np.int32))


class _CaseSearch:
    """The search for one case.

    Attributes:
        codes: a state or -1 for each node, filled in as the search goes.
        agrees: whether the row agrees with the network's findings.
        chosen: the numbers of the graph's factors that the answer depends on.
    """

    def __init__(
        self,
        rest: Rest,
        row: Rows,
        maximised: Sequence[int],
        model_nodes: Collection[int],
        options: Options,
    ) -> None:
        self.rest, self.row, self.maximised = rest, row, maximised
        self.model_nodes, self.options = model_nodes, options
        self.codes, self.agrees = rest.codes(row)
        holds, seen = rest.leaves.holds, np.flatnonzero(self.codes >= 0).tolist()
        needed = set(rest.leaves.needed(row, [*maximised, *seen])).union(*row.soft_scopes)
        self.chosen = rest.ancestry.factors([v for v in needed if not holds[v]])

    def factors(self) -> list[LogFactor]:
        """All but the leaves' factors, at the states that are known so far."""
        graph = self.rest.graph
        logs = [
            (f.scope, np.log(concrete(f.table)))
            for f in map(graph.factors.__getitem__, self.chosen)
        ]
        for scopes, tables, log in self.row.soft:
            logs += zip(scopes, concrete(tables[0]) if log else np.log(tables[0]), strict=True)
        known = graph.fixed | {n: code for n, code in enumerate(self.codes.tolist()) if code >= 0}
        return [
            (
                tuple([v for v in scope if v not in known]),
                table[*[known.get(v, slice(None)) for v in scope], ...],
            )
            for scope, table in logs
        ]

    def run(self) -> float:
        """Fill in the maximised nodes. Returns the log mass, or -inf if the case is impossible."""
        rest, codes, links = self.rest, self.codes, self.rest.links
        dominance = Dominance(rest, codes, self.factors(), self.maximised)
        dominance.settle()
        wanted, holds = dominance.wanted, rest.leaves.holds
        # Leaves that are off give each cause a factor of its own. The others tie their causes.
        off = holds & (codes == links.by_rank[links.offsets])
        nodes = np.flatnonzero(holds & ~off & (wanted | (codes >= 0)))
        lowest, terms = (
            Lowest(links, np.flatnonzero(off), rest.entries),
            _LeafTerms(rest, codes, nodes),
        )
        logs = concrete(lowest.logs) + np.log(lowest.gate * dominance.alive)
        causes = np.flatnonzero(lowest.causes[:-1]).tolist()
        from_off = [((v,), logs[links.offsets[v] : links.offsets[v + 1]]) for v in causes]

        scopes = [terms.causes(node) for node in nodes.tolist()]
        blank, others = (codes[nodes] < 0).tolist(), self.factors()
        given = [scope for scope, _ in others]
        # Whether any open variable is summed: a helper, or a node that is not asked for.
        summed = any(v >= len(wanted) - 1 or not wanted[v] for scope in given for v in scope)
        wide = self.entries(scopes) > _MOST_ENTRIES
        if wide and summed and not any(blank):
            return self.by_chains()
        cost = math.inf if wide else quick_cost([*scopes, *given], rest.graph.sizes)
        on = [scope for scope, is_blank in zip(scopes, blank, strict=True) if not is_blank]
        if (
            cost > _QUICK
            and any(given)
            and not summed
            and self.entries([*compress(scopes, blank), *given]) <= _MOST_IN_A_PROGRAM
            and not wider_than(on, HOPELESS)
        ):
            try:
                if not self.by_program(terms, others + [x for x in from_off if codes[x[0][0]] < 0]):
                    return -np.inf
            except Intractable:
                if cost > self.options.work_limit:
                    raise
            terms = _LeafTerms(rest, codes, nodes)
        elif cost == math.inf:
            asked = f", and {sum(blank)} unobserved ones whose states are asked for," * any(blank)
            raise Intractable(
                f"{len(on)} noisy nodes that are observed on{asked} tie their causes together "
                "past an exact search."
            )
        return logs[-1] + self.by_engine(from_off + [terms.table(n) for n in range(len(nodes))])

    def entries(self, scopes: Sequence[Scope]) -> int:
        """The entries of tables with these scopes together, leaving out those over one variable."""
        size_of = self.rest.graph.sizes.__getitem__
        return sum([math.prod(map(size_of, scope)) for scope in scopes if len(scope) > 1])

    def by_engine(self, added: list[LogFactor]) -> float:
        """Maximise over the open nodes, with these factors for the leaves. Returns the log mass."""
        rest, codes, log_mass, tables = self.rest, self.codes, 0.0, []
        # A factor with no open cause is a number, once a blank leaf has taken its best state.
        for scope, table in added:
            if not scope or (
                len(scope) == 1 and (codes[scope[0]] >= 0 or rest.leaves.holds[scope[0]])
            ):
                if scope and codes[scope[0]] < 0:
                    codes[scope[0]] = table.argmax()
                log_mass += table[*codes[list(scope)]]
            else:
                tables.append((scope, table))
        leaves = [scope[-1] for scope, _ in tables if rest.leaves.holds[scope[-1]]]
        part = Subgraph(rest.graph, [*self.chosen, *[rest.ancestry.table_of[v] for v in leaves]])
        log_mass += np.log(rest.links.sizes[leaves]).sum()  # Undo their uniform stand-in tables.
        nodes = [node for node in part.place if node < len(codes) - 1]
        part.fixed |= {part.place[node]: int(codes[node]) for node in nodes if codes[node] >= 0}
        unsettled = [node for node in self.maximised if codes[node] < 0]
        soft = (
            *self.row.soft,
            *[RowFactors.of(scope, table[None], True) for scope, table in tables],
        )
        graph, rows = part.graph(), part.rows(Rows((), self.row.codes[:, :0], soft))
        task = max_task(
            graph, part.scope(unsettled), part.scope(part.place.keys() & self.model_nodes), ()
        )
        found, states = solve(graph, rows, task, self.options)
        codes[unsettled] = states[: len(unsettled), 0]
        return log_mass + found[0]

    def by_chains(self) -> float:
        """Maximise with each leaf as a chain of helpers. That suits causes that are summed."""
        known = np.flatnonzero(self.codes >= 0)
        row = self.row._replace(columns=tuple(known.tolist()), codes=self.codes[None, known])
        task = Task("max", tuple(zip(self.maximised)))
        log_mass, states = solve_cases(self.rest, row, task, self.options)
        self.codes[list(self.maximised)] = states[:, 0]
        return float(log_mass[0])

    def by_program(self, terms: _LeafTerms, factors: list[LogFactor]) -> bool:
        """Settle all open causes by an integer program. Returns whether any state is possible."""
        leaves = []
        for number, node in enumerate(terms.nodes.tolist()):
            if not (causes := terms.causes(node)):
                continue
            if self.codes[node] < 0:
                factors.append((causes, terms.table(number)[1].max(axis=-1)))
                continue
            logs, pushes = zip(*terms.by_cause(term := terms.firsts[number]), strict=True)
            factors += zip(zip(causes), logs, strict=True)
            capped = {v: push.clip(max=CERTAIN) for v, push in zip(causes, pushes, strict=True)}
            leaves.append(LeafOn(min(float(terms.push[term]), CERTAIN), capped))
        sizes = {v: self.rest.graph.sizes[v] for scope, _ in factors for v in scope}
        if (states := best_cover(sizes, factors, leaves, self.options.work_limit)) is not None:
            self.codes[list(states)] = list(states.values())
        return states is not None
