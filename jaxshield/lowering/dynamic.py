"""A dynamic network as slices of factors, with its constraints shielded."""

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
from jaxshield.shielding.groups.membership import components, tied


class Question(NamedTuple):
    """All about a query that its slices depend on. Nodes are given by their numbers.

    Attributes:
        sliced: the columns that have no blank and no likelihood, and whose past is known too.
        soft: the node of each likelihood. `logs` tells which come as logarithms.
        whole: all nodes stay, even those that nothing asked or observed depends on.
        tied: sets of carried nodes that depend on each other before step 0.
    """

    columns: Scope
    sliced: frozenset[int]
    soft: Scope
    logs: tuple[bool, ...]
    asked: Scope
    whole: bool = False
    tied: tuple[Scope, ...] = ()


class Strand(NamedTuple):
    """A part of the network that is independent of the others, given the sliced nodes.

    Each is scanned alone, so the messages of many separate chains do not multiply.

    Attributes:
        slices: that of step 0, and the later one.
        places: for each slice, its number for each variable of the whole step.
        factors: for each slice, the numbers that its factors have in the whole step.
        hidden: the carried nodes that its messages are over.
        columns: pairs of a node that it reads, and how many steps back.
        soft: the positions of its likelihoods.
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
    """Step 0 and a later step. Variable i is node i, and in the latter the carried nodes follow."""
    if (graphs := net.memo.get("graphs")) is None:
        first = checked_initial(net, options)
        later = checked_transition(net, first, options)
        graphs = (first, later) if net.traced else net.memo.setdefault("graphs", (first, later))
    return graphs


def with_graphs(net: DynamicNetwork, first: FactorGraph, later: FactorGraph) -> DynamicNetwork:
    """A twin of the network whose queries run on these graphs, as a fit has filled them."""
    twin = net.with_template(net.template)
    twin.memo["graphs"] = first, later
    return twin


def strands_of(
    net: DynamicNetwork, graphs: tuple[FactorGraph, FactorGraph], question: Question
) -> list[Strand]:
    if net.traced:
        return _strands(net, graphs, question)
    kept = net.memo.setdefault("strands", Cache[list[Strand]](16))
    return kept.fetch(question, _strands, net, graphs, question)


def _strands(
    net: DynamicNetwork, graphs: tuple[FactorGraph, FactorGraph], question: Question
) -> list[Strand]:
    count, sliced = len(net), question.sliced
    before = {node: count + place for place, node in enumerate(net.carried)}
    factors, carried = _needed(
        graphs, question._replace(asked=tuple(range(count))) if question.whole else question, before
    )
    hidden = [n for n in carried if n not in sliced and net.variables.sizes[n] > 1]
    known = sliced.union([before[node] for node in carried if node in sliced])

    # Both slices share the numbers of the nodes. Any other variable of step 0 gets a new one.
    def shared(variable: int, step: int) -> int:
        return variable if step or variable < count else variable + len(graphs[1].sizes)

    scopes = [
        [[shared(v, step) for v in graph.factors[f].scope] for f in own]
        for step, (graph, own) in enumerate(zip(graphs, factors, strict=True))
    ]
    scopes = [[tuple([v for v in scope if v not in known]) for scope in own] for own in scopes]
    links = [*scopes[0], *scopes[1], *[(n, before[n]) for n in hidden], *question.tied]
    labels = components(tied([()] * sum(len(graph.sizes) for graph in graphs), links))
    chains = {label: n for n, label in enumerate(dict.fromkeys([labels[n] for n in hidden]))}

    def owner(variables: Sequence[int]) -> int:
        """What reaches no hidden chain goes with the first."""
        return chains.get(labels[variables[0]], 0) if variables else 0

    owned: list[tuple[list[int], list[int]]] = [([], []) for _ in range(max(len(chains), 1))]
    for step in (0, 1):
        for factor, scope in zip(factors[step], scopes[step], strict=True):
            owned[owner(scope)][step].append(factor)
    strands = []
    for number, own in enumerate(owned):
        parts = Subgraph(graphs[0], own[0]), Subgraph(graphs[1], own[1])
        read = parts[0].place.keys() | parts[1].place.keys()
        columns = [(n, 0) for n in question.columns if n in read]
        columns += [(n, 1) for n in carried if n in sliced and before[n] in parts[1].place]
        soft = [place for place, n in enumerate(question.soft) if owner([n]) == number]
        asked = tuple([n for n in question.asked if n not in sliced and owner([n]) == number])
        future = tuple([n for n in hidden if owner([n]) == number])
        slices = []
        for step, part in enumerate(parts):
            variables = [(before[n] if step else None) if back else n for n, back in columns]
            places = tuple(
                [part.place.get(v, ABSENT) if v is not None else ABSENT for v in variables]
            )
            roles = SliceRoles(
                places,
                frozenset([p for p, (n, _) in zip(places, columns, strict=True) if n in sliced]),
                part.scope([question.soft[place] for place in soft]),
                tuple([question.logs[place] for place in soft]),
                part.scope([before[n] for n in future] * step),
                part.scope(future),
                part.scope(asked),
            )
            slices.append(Slice(part.graph(), roles))
        places = parts[0].place, parts[1].place
        strands.append(
            Strand((slices[0], slices[1]), places, own, future, tuple(columns), tuple(soft), asked)
        )
    return strands


def _needed(
    graphs: tuple[FactorGraph, FactorGraph], question: Question, before: dict[int, int]
) -> tuple[list[list[int]], list[int]]:
    """The factors of each slice that bear on a query at any step, and the carried nodes that do."""
    nodes, roots = (
        {*question.columns, *question.soft, *question.asked},
        set(before.values()),
    )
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
    """The slices for drawing each step given the one before, and the order of their outputs."""
    count = len(net)
    order, roots = (
        tuple(dict.fromkeys([*net.carried, *range(count)])),
        range(count, len(net.transition)),
    )
    slices = []
    for graph, given in zip(graphs, ((), roots), strict=True):
        part = Subgraph(graph, [f for f in range(len(graph.factors)) if f not in given])
        columns = part.scope(given)
        slices.append(
            Slice(
                part.graph(),
                SliceRoles(columns, frozenset(columns), (), (), (), (), part.scope(order)),
            )
        )
    return tuple(slices), order
