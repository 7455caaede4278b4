"""The picture of an influence diagram, with its numbers under the best policy."""

from typing import Any

import numpy as np

from jaxshield.formats.common.diagrams import CHANCE, UTILITY, as_network, kind_of
from jaxshield.inference.decisions.queries import decide
from jaxshield.inference.joint import joint
from jaxshield.inference.query import refuse_traced
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.pictures.scene import Scene, compose

_SHAPES = {"decision": "rectangle", "utility": "diamond"}


def compose_diagram(
    model: InfluenceDiagram,
    evidence: Any,
    nodes: Any,
    depth: int,
    bars: bool,
    memory: str,
    options: Any,
) -> Scene:
    """The scene of a checked diagram. The arguments are those of `plot`."""
    refuse_traced("plot", model)
    net, roles = as_network(model)
    scene = compose(net, evidence, nodes, depth, options, bars=False)
    cards = {card.name: card for card in scene.cards if card.name}
    if bars and all(node.table is not None for node in model.chance):
        scene = _solved(scene, model, evidence, memory, options)
    for name, card in cards.items():
        if (kind := kind_of(name, roles)) != CHANCE:
            card.shape = _SHAPES[kind]
            card.kind = kind if card.kind == "node" or kind == UTILITY else card.kind
        elif not card.rows:
            card.shape = "ellipse"
    return scene


def _solved(
    scene: Scene, model: InfluenceDiagram, evidence: Any, memory: str, options: Any
) -> Scene:
    """The scene with beliefs and expected utilities under the best policy. Changes its cards."""
    strategy = decide(model, evidence, memory=memory, **options)
    net, cards = strategy.network, {card.name: card for card in scene.cards}
    if shown := [name for name in model.variables if name in cards]:
        for card in compose(net, evidence, shown, 0, options, bars=True).cards:
            if card.name:
                cards[card.name].rows, cards[card.name].footer = card.rows, card.footer
    for utility in model.utilities:
        if utility.name in cards and not scene.overview:
            chances = joint(net, utility.parents, evidence, **options) if utility.parents else 1
            cards[utility.name].footer = f"{np.sum(np.asarray(chances) * utility.table):z.6g}"
    policy = "the best policy" if strategy.exact else "a policy that may not be the best"
    total = f"expected utility {strategy.expected_utility:z.6g}, under {policy}"
    return scene.with_caption(total)
