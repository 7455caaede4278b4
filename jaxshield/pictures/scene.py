"""What the picture of a network holds, apart from where and how it is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxshield.display import clip
from jaxshield.errors import EvidenceError, ModelError, OptionError, TooLarge
from jaxshield.evidence.encoding import observe
from jaxshield.evidence.reading import take_reading
from jaxshield.formats.writing.layout import downward_sign
from jaxshield.inference.marginals import marginals
from jaxshield.inference.options import MarginalsOptions
from jaxshield.inference.query import refuse_traced
from jaxshield.inference.results.beliefs import Marginals
from jaxshield.inference.results.moments import is_numeric, moments_text
from jaxshield.inference.rows import rows_of
from jaxshield.lowering.graphs import Model
from jaxshield.model.bands import bands_of, number_text
from jaxshield.model.constraints import AnyConstraint, Comparison, Count
from jaxshield.model.details import details_of
from jaxshield.model.labels import Label
from jaxshield.model.network import Network
from jaxshield.shielding.export.conditioning import condition

MOST_NODES, MOST_LINKS = 1500, 10_000
MOST_DETAILED = 80
"""A picture of more nodes than this is an overview. Neighbours are added up to this number."""

_MOST_STATES, _MOST_NUMBERS = 15, 24
"""The most states that all get a row: of any node, and of one whose states are numbers."""
_MOST_PEERS = 8
"""How many of a constraint's nodes count as neighbours of the others."""


class StateRow(NamedTuple):
    """A state of a node, with its probability under each distribution that is shown."""

    label: str
    values: tuple[float, ...]


@dataclass
class Card:
    """One box of the picture: a node, a constraint or a factor.

    Its `kind` is a key of `drawing.STYLES`. In its `position`, y grows down the page.
    """

    kind: str
    title: str
    rows: list[StateRow] = field(default_factory=list)
    position: tuple[float, float] | None = None
    hidden: int = 0
    """How many of its neighbours are not in the picture."""
    chosen: bool = False
    """Whether it is one of the nodes that the picture is drawn around, and so is outlined."""
    footer: str = ""
    """The mean and deviation of a numeric node, or the expected value of a utility."""
    name: str = ""
    shape: str = "box"
    """A box has round corners. In an influence diagram: ellipse, rectangle or diamond."""


class Scene(NamedTuple):
    """The cards, and the links between them as pairs of indices into `cards`.

    An `overview` has too many nodes for a bar a state, and shows one strip for each node.
    """

    cards: list[Card]
    links: list[tuple[int, int]]
    directed: bool
    overview: bool
    caption: str

    def with_caption(self, text: str) -> "Scene":
        """The scene with `text` added to its caption."""
        return self._replace(caption=f"{self.caption}, {text}" if self.caption else text)


def compose(
    model: Model,
    evidence: Any,
    nodes: Any,
    depth: int,
    options: MarginalsOptions,
    *,
    bars: bool,
    conditioned: bool = False,
) -> Scene:
    """The scene of a checked model. The arguments are those of `plot`."""
    count = len(model.names)
    arcs, rules = _connections(model)
    # A constraint or factor is a vertex too, numbered after the nodes.
    links = arcs + [(node, count + n) for n, (_, scope) in enumerate(rules) for node in scope]
    neighbours: list[list[int]] = [[] for _ in range(count + len(rules))]
    for tail, head in links:
        neighbours[tail].append(head)
        neighbours[head].append(tail)
    chosen = () if nodes is None else model.variables.select(nodes)
    kept = range(len(neighbours)) if nodes is None else _around(chosen, neighbours, count, depth)
    places = {vertex: place for place, vertex in enumerate(kept)}
    links = [(places[tail], places[head]) for tail, head in links if {tail, head} <= places.keys()]
    shown = [vertex for vertex in kept if vertex < count]
    _check_size(len(shown), len(kept), len(links))

    kinds, beliefs = _kinds(model, evidence, options), []
    if bars and not (isinstance(model, Network) and any(t is None for t in model.tables)):
        beliefs = _beliefs(model, evidence, [model.names[n] for n in shown], conditioned, options)
    cards = [_card(model, number, kinds.get(number, "node"), beliefs) for number in shown]
    cards += [rules[vertex - count][0] for vertex in kept if vertex >= count]
    if _y_points_up(model):
        for card in cards:
            card.position = card.position and (card.position[0], -card.position[1])
    for vertex, card in zip(kept, cards, strict=True):
        card.hidden = sum(other not in places for other in neighbours[vertex])
        card.chosen = vertex in chosen and len(shown) > len(chosen)
    facts = []
    if len(shown) < count:
        facts.append(f"{len(shown):,} of {count:,} nodes")
    if unseen := kinds.keys() - places.keys() - _helpers(model):
        facts.append(f"evidence on {len(unseen)} not shown")
    if not all(belief.exact for belief in beliefs):
        facts.append("approximate beliefs")
    caption = ", ".join(facts)
    return Scene(cards, links, isinstance(model, Network), len(shown) > MOST_DETAILED, caption)


def _y_points_up(model: Model) -> bool:
    """Whether the positions come from a NET file whose y grows up the page, as Hugin's does."""
    source = details_of(model).source
    if not (isinstance(model, Network) and source and source.format == "net"):
        return False
    placed = {number: node.position for number, node in enumerate(model.nodes) if node.position}
    return downward_sign(model, placed, y_upwards=True) < 0


def _check_size(nodes: int, cards: int, links: int) -> None:
    if not nodes:
        raise ModelError("There are no nodes to draw. Give at least one.")
    if cards > MOST_NODES or links > MOST_LINKS:
        raise TooLarge(
            f"A picture of {cards:,} boxes and {links:,} arcs is past the limit of {MOST_NODES:,} "
            f"and {MOST_LINKS:,}. Name a few nodes to draw it around, with nodes=[...]."
        )


def _connections(model: Model) -> tuple[list[tuple[int, int]], list[tuple[Card, Sequence[int]]]]:
    """The arcs, and a card with its nodes for each constraint or factor that is no plain link."""
    select = model.variables.select
    if isinstance(model, Network):
        parents = enumerate(model.structure.parents)
        arcs = [(parent, child) for child, above in parents for parent in above]
        return arcs, [
            (Card("constraint", _constraint_title(c)), select(c.nodes)) for c in model.constraints
        ]
    scopes = dict.fromkeys(tuple(sorted(select(names))) for names, _ in model.factors)
    arcs = [(scope[0], scope[1]) for scope in scopes if len(scope) == 2]
    return arcs, [(Card("factor", ""), scope) for scope in scopes if len(scope) > 2]


def _constraint_title(rule: AnyConstraint) -> str:
    if isinstance(rule, Comparison):
        return "all equal" if rule.equal else "all different"
    if not isinstance(rule, Count):
        return "constraint"
    if rule.low == rule.high:
        bounds = f"exactly {rule.low}"
    elif rule.high == len(rule.nodes):
        bounds = f"at least {rule.low}"
    else:
        bounds = f"{rule.low} to {rule.high}" if rule.low else f"at most {rule.high}"
    if len(set(rule.labels)) > 1:
        return bounds
    return f"{bounds}: {clip(' or '.join(map(str, rule.labels[0])), 24)}"


def _around(
    chosen: Sequence[int], neighbours: list[list[int]], count: int, depth: int
) -> list[int]:
    """The vertices to draw: the `chosen` nodes, their neighbours, and their constraints or factors.

    Neighbours up to `depth` arcs away are added, nearest first, while there is room for detail. The
    first `count` vertices are nodes, and the others are constraints or factors.
    """
    kept = dict.fromkeys(chosen)
    crossed: set[int] = set()
    for _ in range(min(depth, MOST_DETAILED)):
        adjacent = dict.fromkeys(other for node in kept for other in neighbours[node])
        rules = sorted(vertex for vertex in adjacent.keys() - crossed if vertex >= count)
        crossed.update(rules)
        for node in [
            *adjacent,
            *(node for rule in rules for node in neighbours[rule][:_MOST_PEERS]),
        ]:
            if node < count and len(kept) < MOST_DETAILED:
                kept[node] = None
    return sorted({*kept, *(rule for node in kept for rule in neighbours[node] if rule >= count)})


def _helpers(model: Model) -> set[int]:
    return set(model.variables.select(model.helpers)) if isinstance(model, Network) else set()


def _kinds(model: Model, evidence: Any, options: MarginalsOptions) -> dict[int, str]:
    """The kind of card of each node that has evidence or a finding, or is a helper."""
    seen = observe(
        model.variables, evidence, options.get("ignore", ()), take_reading(options.copy())
    )
    refuse_traced("plot", model, rows_of(seen))
    if len(seen.codes) != 1:
        raise EvidenceError(
            f"A picture shows one case, but the evidence has {len(seen.codes):,} rows. Pick one."
        )
    observed = [node for node, code in zip(seen.columns, seen.codes[0], strict=True) if code >= 0]
    kinds = dict.fromkeys(observed + seen.uncertain, "evidence")
    if isinstance(model, Network):
        kinds |= dict.fromkeys(model.variables.select(model.findings), "finding")
    return kinds | dict.fromkeys(_helpers(model), "helper")


def _beliefs(
    model: Model, evidence: Any, names: list[str], conditioned: bool, options: MarginalsOptions
) -> list[Marginals]:
    """The marginals to show: the model's, and with `conditioned` also those of `condition`."""
    refuse_traced("plot", model)
    models = [model]
    if conditioned:
        if not (isinstance(model, Network) and model.constraints):
            raise OptionError("conditioned=True needs a network with constraints. Leave it out.")
        models.append(condition(model))
    return [marginals(each, evidence, nodes=names, **options) for each in models]


def _card(model: Model, number: int, kind: str, beliefs: list[Marginals]) -> Card:
    name = model.names[number]
    node = model.nodes[number] if isinstance(model, Network) else None
    title, position = (node.title, node.position) if node else (None, None)
    card = Card(kind, clip(title or name, 32), position=position, name=name)
    if beliefs:
        values = np.column_stack([belief[name].ravel() for belief in beliefs])
        card.rows = _rows(model.variables[name], values)
        if is_numeric(model.variables[name]):
            card.footer = moments_text(beliefs[0], name)
    return card


def _rows(states: tuple[Label, ...], values: np.ndarray) -> list[StateRow]:
    """A row for each state, from `values` of shape (states, distributions).

    Of very many states, runs of neighbours share a row, which has their total.
    """
    count, numeric = len(states), is_numeric(states) or bands_of(states) is not None
    largest = values.max(axis=1)
    if count <= (_MOST_NUMBERS if numeric else _MOST_STATES):
        cuts = range(count)
    elif numeric:
        # Equal stretches keep the shape of the distribution. Each thin tail is one more row.
        low, *_, high = np.flatnonzero(~(largest < 1e-3 * largest.max())).repeat(2).tolist()
        step = (high - low) // (_MOST_NUMBERS - 2) + 1
        cuts = range(low, high + step + 1, step)
    else:
        most = np.argsort(-largest, kind="stable")[: _MOST_STATES // 2]
        cuts = [cut for state in most.tolist() if largest[state] for cut in (state, state + 1)]
    edges = sorted({0, count}.union(cut for cut in cuts if cut < count))
    return [
        StateRow(_run_label(states, start, stop, numeric), tuple(values[start:stop].sum(axis=0)))
        for start, stop in pairwise(edges)
    ]


def _run_label(states: tuple[Label, ...], start: int, stop: int, numeric: bool) -> str:
    """The label of the row for the states from `start` up to `stop`."""
    if stop - start == 1:
        return clip(states[start], 20)
    if (bands := bands_of(states)) is not None:
        return " to ".join(map(number_text, sorted([bands.edges[start], bands.edges[stop]])))
    ends = f"{clip(states[start], 10)} … {clip(states[stop - 1], 10)}"
    return ends if numeric else f"{ends} ({stop - start:,})"
