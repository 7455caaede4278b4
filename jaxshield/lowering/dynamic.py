"""A dynamic network as the slices that `engine.scan` runs, with its constraints shielded.

`step_graphs` makes the factor graphs of step 0 and of a later step. For a query, `components_of`
prunes them and splits them into independent parts. A *carried* node is one that the next step has
as a parent.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.plan.pruning import needed_factors
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.scan.types import ABSENT, Slice, SliceRoles
from jaxshield.engine.types import Scope
from jaxshield.lowering.parts import Subgraph
from jaxshield.lowering.reachable import checked_initial, checked_transition
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.shielding.groups.membership import component_labels


class SliceQuery(NamedTuple):
    """All about a query that its slices depend on. Nodes are given by their numbers.

    Attributes:
        columns: the nodes that have a column of codes.
        sliced: those among them without blanks or a likelihood, whose states before the first step
            are known too if the query continues an earlier one.
        soft: the node of each likelihood.
        logs: for each likelihood, whether it comes as logarithms.
        asked: the nodes to answer for.
        whole: keep all nodes, even those that nothing asked or observed depends on.
        tied: sets of carried nodes that depend on each other in the state being continued.
    """

    columns: Scope
    sliced: frozenset[int]
    soft: Scope
    logs: tuple[bool, ...]
    asked: Scope
    whole: bool = False
    tied: tuple[Scope, ...] = ()


class Component(NamedTuple):
    """A part of the network that is independent of the others, given the sliced nodes.

    Each is scanned alone. So k separate binary chains have k messages of 2 entries, and not one of
    2 ** k.

    Attributes:
        slices: that of step 0, and that of the later steps.
        places: for each slice, `{a variable of the step's whole graph: its number in the slice}`.
        factors: for each slice, the numbers that its factors have in the step's whole graph.
        hidden: the carried nodes that its messages are over.
        columns: the codes that it reads, as (node, 0 for this step or 1 for the step before).
        soft: the positions of its likelihoods in `SliceQuery.soft`.
        asked: the nodes that it answers for.
    """

    slices: tuple[Slice, Slice]
    places: tuple[dict[int, int], dict[int, int]]
    factors: tuple[list[int], list[int]]
    hidden: Scope
    columns: tuple[tuple[int, int], ...]
    soft: Scope
    asked: Scope


def step_graphs(net: DynamicNetwork, options: Options) -> tuple[FactorGraph, FactorGraph]:
    """The factor graphs of step 0 and of a later step, kept with the network unless it is traced.

    Variable i is node i. In the later graph, the carried nodes of the step before come next.
    """
    if (graphs := net.memo.get("graphs")) is None:
        first = checked_initial(net, options)
        later = checked_transition(net, first, options)
        graphs = (first, later) if net.traced else net.memo.setdefault("graphs", (first, later))
    return graphs


def with_graphs(net: DynamicNetwork, first: FactorGraph, later: FactorGraph) -> DynamicNetwork:
    """A copy of the network whose queries run on these graphs, which a fit has given new values."""
    copy = net.with_template(net.template)
    copy.memo["graphs"] = first, later
    return copy


def components_of(
    net: DynamicNetwork, graphs: tuple[FactorGraph, FactorGraph], query: SliceQuery
) -> list[Component]:
    """The independent parts of the graphs that a query needs, cached unless the net is traced."""
    if net.traced:
        return _components(net, graphs, query)
    kept = net.memo.setdefault("components", Cache[list[Component]](16))
    return kept.fetch(query, _components, net, graphs, query)


def _components(
    net: DynamicNetwork, graphs: tuple[FactorGraph, FactorGraph], query: SliceQuery
) -> list[Component]:
    """The connected components of both slices, once the sliced nodes are taken out."""
    count, sliced = len(net), query.sliced
    before = {node: count + place for place, node in enumerate(net.carried)}
    factors, carried = _needed(
        graphs, query._replace(asked=tuple(range(count))) if query.whole else query, before
    )
    hidden = [n for n in carried if n not in sliced and net.variables.sizes[n] > 1]
    known = sliced.union([before[node] for node in carried if node in sliced])

    # The components are found on one graph over both slices. A node has the same number in both,
    # and any other variable of step 0, such as a shield's helper, gets a new number.
    def shared(variable: int, step: int) -> int:
        return variable if step or variable < count else variable + len(graphs[1].sizes)

    scopes = [
        [[shared(v, step) for v in graph.factors[f].scope] for f in numbers]
        for step, (graph, numbers) in enumerate(zip(graphs, factors, strict=True))
    ]
    scopes = [
        [tuple([v for v in scope if v not in known]) for scope in of_step] for of_step in scopes
    ]
    links = [*scopes[0], *scopes[1], *[(n, before[n]) for n in hidden], *query.tied]
    labels = component_labels(sum(len(graph.sizes) for graph in graphs), links)
    chains = {label: n for n, label in enumerate(dict.fromkeys([labels[n] for n in hidden]))}

    def owner(variables: Sequence[int]) -> int:
        """The component of a factor's hidden variables. If it has no hidden chain, the first."""
        return chains.get(labels[variables[0]], 0) if variables else 0

    # For each component, its factors in both slices.
    owned: list[tuple[list[int], list[int]]] = [([], []) for _ in range(max(len(chains), 1))]
    for step in (0, 1):
        for factor, scope in zip(factors[step], scopes[step], strict=True):
            owned[owner(scope)][step].append(factor)
    found = []
    for number, its_factors in enumerate(owned):
        parts = Subgraph(graphs[0], its_factors[0]), Subgraph(graphs[1], its_factors[1])
        read = parts[0].place.keys() | parts[1].place.keys()
        columns = [(n, 0) for n in query.columns if n in read]
        columns += [(n, 1) for n in carried if n in sliced and before[n] in parts[1].place]
        soft = [place for place, n in enumerate(query.soft) if owner([n]) == number]
        asked = tuple([n for n in query.asked if n not in sliced and owner([n]) == number])
        future = tuple([n for n in hidden if owner([n]) == number])
        slices = []
        for step, part in enumerate(parts):
            # Step 0 has no variable for a column of the step before.
            variables = [(before[n] if step else None) if back else n for n, back in columns]
            places = tuple(
                [part.place.get(v, ABSENT) if v is not None else ABSENT for v in variables]
            )
            roles = SliceRoles(
                places,
                frozenset([p for p, (n, _) in zip(places, columns, strict=True) if n in sliced]),
                part.scope([query.soft[place] for place in soft]),
                tuple([query.logs[place] for place in soft]),
                part.scope([before[n] for n in future] * step),
                part.scope(future),
                part.scope(asked),
            )
            slices.append(Slice(part.graph(), roles))
        places = parts[0].place, parts[1].place
        pair = slices[0], slices[1]
        found.append(Component(pair, places, its_factors, future, (*columns,), (*soft,), asked))
    return found


def _needed(
    graphs: tuple[FactorGraph, FactorGraph], query: SliceQuery, before: dict[int, int]
) -> tuple[list[list[int]], list[int]]:
    """The factors of each slice that a query depends on, and the carried nodes that it does.

    A carried node that one step needs is needed in the step before, with its own ancestors. So the
    set grows until it no longer changes.

    Args:
        before: `{carried node: its variable for the step before, in the later graph}`.
    """
    nodes, roots = {*query.columns, *query.soft, *query.asked}, set(before.values())
    while True:
        later = [f for f in needed_factors(graphs[1].structure, nodes) if f not in roots]
        read = set[int]().union(*[graphs[1].factors[factor].scope for factor in later])
        carried = [node for node, earlier in before.items() if earlier in read]
        if nodes.issuperset(carried):
            return [needed_factors(graphs[0].structure, nodes), later], carried
        nodes.update(carried)


def simulation(
    net: DynamicNetwork, graphs: tuple[FactorGraph, FactorGraph]
) -> tuple[tuple[Slice, ...], Scope]:
    """The slices for drawing each step given the one before, and the order of their outputs.

    The carried nodes are the first outputs, and the later slice reads them as its columns.
    """
    count = len(net)
    order = tuple(dict.fromkeys([*net.carried, *range(count)]))
    roots = range(count, len(net.transition))
    slices = []
    for graph, given in zip(graphs, ((), roots), strict=True):
        part = Subgraph(graph, [f for f in range(len(graph.factors)) if f not in given])
        columns = part.scope(given)
        roles = SliceRoles(columns, frozenset(columns), (), (), (), (), outputs=part.scope(order))
        slices.append(Slice(part.graph(), roles))
    return tuple(slices), order
