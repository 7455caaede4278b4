"""What a query would cost, and its junction tree."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, Unpack

import numpy as np

from jaxshield.display import MOST_ITEMS, Sheet, more, some
from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.plan.memory import peak_bytes
from jaxshield.engine.plan.tree import Tree
from jaxshield.engine.solve import explain
from jaxshield.errors import Intractable
from jaxshield.inference.advice import OBSERVE, advises, fewer_nodes
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.query import Query, check_model
from jaxshield.inference.results.beliefs import Selection
from jaxshield.lowering.chunks import PASSES, for_a_chunk, in_first_chunk
from jaxshield.lowering.graphs import Model
from jaxshield.lowering.noisy.solving import case_for, dearest_first
from jaxshield.lowering.parts import is_crowded, node_parts


@dataclass(frozen=True, repr=False)
class Plan:
    """How `marginals` would be computed on dense tables. Zeros can make the real run cheaper.

    Attributes:
        cost: multiply-adds for one case.
        peak_bytes: working memory for one case, if `memory_limit` does not force slicing.
        cliques: the names in each clique of the junction tree. Nodes that are observed in every
            row, have one possible state or do not affect the answer are in none. The variables that
            stand for constraints and noisy tables are called "<helper 1>" and so on.
        edges: pairs of positions in `cliques`. Parts that share nothing are not joined.
        sizes: the number of joint states of each clique.
        route: a sentence on how the call would run now, and why. Earlier calls count: code that
            they compiled is used, and the time that they took counts towards the decision to
            compile.
    """

    cost: int
    peak_bytes: int
    cliques: tuple[tuple[str, ...], ...]
    edges: tuple[tuple[int, int], ...]
    sizes: tuple[int, ...]
    route: str

    def __repr__(self) -> str:
        widest = max(map(len, self.cliques), default=0)
        return (
            f"Plan(multiply-adds a case: {self.cost:.3g}, peak bytes: {self.peak_bytes:.3g}, "
            f"cliques: {len(self.cliques)}, nodes in the widest: {widest})"
        )

    def _sheet(self) -> Sheet:
        largest = sorted(zip(self.sizes, self.cliques, strict=True), reverse=True)[:MOST_ITEMS]
        rows = [[f"{size:,}", some(clique)] for size, clique in largest]
        notes = [*more(len(self.cliques), "cliques", len(rows)), f"Route: {self.route}"]
        return Sheet(repr(self), ["states", "largest cliques"] * bool(rows), rows, notes)

    def __str__(self) -> str:
        return self._sheet().text()

    def _repr_html_(self) -> str:
        return self._sheet().html()


@advises(nodes=fewer_nodes, evidence=OBSERVE)
def plan(
    net: Model, evidence: Any = None, *, nodes: Any = None, **options: Unpack[QueryOptions]
) -> Plan:
    """The cost, memory and junction tree of a call to `marginals`, as a `Plan`, without running it.

    The arguments are those of `marginals`.

    Example:
        >>> yn = ["yes", "no"]
        >>> flu = js.Node("Flu", yn, table=[0.1, 0.9])
        >>> fever = js.Node("Fever", yn, ["Flu"], [[0.9, 0.1], [0.05, 0.95]])
        >>> cough = js.Node("Cough", yn, ["Flu"], [[0.8, 0.2], [0.3, 0.7]])
        >>> net = js.Network([flu, fever, cough])
        >>> sorted(js.plan(net).cliques)
        [('Flu', 'Cough'), ('Flu', 'Fever')]
    """
    model = check_model(net)
    selection = Selection.of(model, nodes)
    query = Query(model, evidence, selection.numbers, options).hardest_part()
    graph, rows, task, settings = query.graph, query.rows, selection.task, query.options
    names, notes, link_cost = _named(dict(enumerate(model.names)), graph), [], 0
    # The steps below narrow the graph, rows and task to the costliest piece of the call.
    if (leaves := query.lowered.leaves) is not None and rows.length:
        rest = query.lowered.rest(leaves)
        row = rows.take(dearest_first(rest, rows)[0])
        with np.errstate(all="ignore"):
            case, task = case_for(rest, row, task)
        used = np.union1d(np.flatnonzero(case.codes >= 0), np.array(selection.numbers, int))
        link_cost = len(rest.links.lines(rest.links.of_nodes(used)))
        graph, rows, task, settings = case.call(row, task, settings)
        node_names = {
            place: model.names[v] for v, place in case.part.place.items() if v < len(model.names)
        }
        names = _named(node_names, graph)
        notes.append(
            "each case has a graph of its own, and this is for the one with most noisy nodes on; "
            "each blank noisy node that is asked for takes up to one more pass"
        )
    passes = 1
    if (chunks := query.lowered.chunks) is not None:
        rows, settings = in_first_chunk(rows, chunks), for_a_chunk(settings)
        passes = PASSES * (count := chunks.count(graph))
        notes.append(f"the shield is made in {count} chunks, and the cliques are those of one")
    found, route, refusal = None, "", None
    if not is_crowded(graph, rows, task):
        try:
            found, route = explain(graph, rows, task, settings)
        except Intractable as error:
            refusal = error
    too_large = found is None or found.work.cost > settings.work_limit
    if too_large and (parts := node_parts(graph, rows, task, settings.work_limit)):
        part, rows, task = max(parts, key=lambda x: x.cost).of(graph, rows, task)
        graph, names, found = part.graph(), [names[variable] for variable in part.place], None
        notes.append(f"the nodes are answered in {len(parts)} parts, and this is the dearest")
    elif refusal is not None:
        raise refusal
    if found is None:
        found, route = explain(graph, rows, task, settings)
    if query.lowered.stars_for(query.rows, selection.task, settings):
        route = "matrix products on NumPy: a wide count forms a star, and needs no junction tree"
    cliques, edges = _junction_tree(found.tree)
    names += [f"<choice {number + 1}>" for number in range(len(found.sizes) - len(names))]
    return Plan(
        passes * found.work.cost + link_cost,
        peak_bytes(found, wide=False),
        tuple(tuple(names[variable] for variable in sorted(clique)) for clique in cliques),
        tuple(edges),
        tuple(map(found.tree.volume, cliques)),
        "; ".join([route, *notes]),
    )


def _named(nodes: Mapping[int, str], graph: FactorGraph) -> list[str]:
    """A name for each variable of a graph, given those of its nodes."""
    helpers = count(1)
    return [nodes.get(v) or f"<helper {next(helpers)}>" for v in range(len(graph.sizes))]


def _junction_tree(tree: Tree) -> tuple[list[frozenset[int]], list[tuple[int, int]]]:
    """The cliques and edges of the junction tree that a contraction tree amounts to.

    Each step's variables are a clique, which is merged with its parent's if either holds the other.
    """
    cliques: list[frozenset[int]] = []
    edges: list[tuple[int, int]] = []
    above: dict[int, int | None] = {}
    for step in reversed(tree.steps):
        clique = tree.scopes[step.result] | step.dropped
        place = above.get(step.result) if tree.scopes[step.result] else None
        if place is not None and (clique <= cliques[place] or cliques[place] <= clique):
            cliques[place] |= clique
        elif clique:
            if place is not None:
                edges.append((place, len(cliques)))
            place = len(cliques)
            cliques.append(clique)
        above[step.left] = above[step.right] = place
    return cliques, edges
