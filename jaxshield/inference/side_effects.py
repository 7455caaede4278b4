"""What modelling the constraints as plain observed nodes would do to each node."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Unpack, overload

import numpy as np

from jaxshield.display import Bar, Sheet, clip, first, more, probability_text
from jaxshield.errors import ModelError, OptionError, listing
from jaxshield.inference.advice import OBSERVE, advises, approximate, fewer_nodes
from jaxshield.inference.decisions.queries import DecisionEffects, decision_effects
from jaxshield.inference.marginals import marginals
from jaxshield.inference.options import EffectOptions, MarginalsOptions, QueryOptions
from jaxshield.inference.query import own_nodes
from jaxshield.inference.results.beliefs import Marginals
from jaxshield.inference.results.shown import Shown
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.findings import given_findings
from jaxshield.model.labels import Label
from jaxshield.model.network import Network
from jaxshield.shielding.exact.shields import Shields
from jaxshield.shielding.export.conditioning import condition
from jaxshield.shielding.export.nodes import network_of
from jaxshield.tracing import is_traced


class Gap(NamedTuple):
    """Where a node's shielded and conditioned distributions differ most.

    Attributes:
        state: the label of that state.
        row: the position of that row in a table, or None if the evidence was one case.
        shielded, conditioned: the state's probability in each.
    """

    state: Label
    row: int | None
    shielded: float
    conditioned: float


@dataclass(frozen=True, eq=False, repr=False)
class SideEffects(Shown):
    """The marginals of a network with its constraints shielded, and with them merely observed.

    Printing it lists the nodes, those that shift most first.

    Attributes:
        shielded: the `Marginals` that queries give.
        conditioned: those of `condition(net)`.
        protected: the names of the nodes neither in a group nor below one, which shielding leaves
            alone.
        absorbed: the names of the nodes that a group took in because they lie between two of its
            nodes.
        excluded: the probability of the parent states that `unsatisfiable="exclude"` ruled out.
    """

    shielded: Marginals
    conditioned: Marginals
    protected: frozenset[str]
    absorbed: tuple[str, ...]
    excluded: float

    @cached_property
    def shifts(self) -> dict[str, float]:
        """For each node the largest difference of a probability, over all rows. Largest first."""
        shifts = {name: float(self._gaps(name).max(initial=0)) for name in self.shielded}
        return dict(sorted(shifts.items(), key=lambda pair: -pair[1]))

    @property
    def largest(self) -> float:
        """The largest shift of any probability."""
        return max(self.shifts.values(), default=0.0)

    def _gaps(self, name: str) -> np.ndarray:
        return np.nan_to_num(abs(self.conditioned[name] - self.shielded[name]))

    def widest(self, name: str) -> Gap:
        """Where the two distributions of a node differ most."""
        # Rounding keeps the last bit from choosing between the two states of a binary node.
        gaps = self._gaps(name).round(12)
        where = np.unravel_index(gaps.argmax(), gaps.shape)
        return Gap(
            self.shielded.states(name)[where[-1]],
            int(where[0]) if len(where) > 1 else None,
            float(self.shielded[name][where]),
            float(self.conditioned[name][where]),
        )

    def sheet(self) -> Sheet:
        """The table that printing shows."""
        rows: list[list[str | Bar]] = []
        for name in first(self.shifts) if self.shielded.packed.size else []:
            state, row, shielded, conditioned = self.widest(name)
            remarks = [f"row {row}"] * (row is not None) + ["protected"] * (name in self.protected)
            bars = Bar(shielded, 6), Bar(conditioned, 6)
            moved = not math.isclose(conditioned, shielded, rel_tol=1e-13)
            shift = probability_text((conditioned - shielded) * moved, 6, signed=True)
            rows.append([clip(name), clip(state), *bars, shift, ", ".join(remarks)])
        notes = more(len(self.shifts), "nodes", len(rows))
        if self.absorbed:
            notes.append(f"Absorbed into a group, and so not shielded: {listing(self.absorbed)}")
        if self.excluded:
            notes.append(f"Excluded parent states have a probability of {self.excluded:.6g}")
        notes += given_findings(self.shielded.selection.findings)
        return Sheet("", ["node", "state", "shielded", "conditioned", "shift", ""], rows, notes)


@overload
def side_effects(
    net: Network, evidence: Any = None, *, nodes: Any = None, **options: Unpack[MarginalsOptions]
) -> SideEffects: ...
@overload
def side_effects(
    net: InfluenceDiagram,
    evidence: Any = None,
    *,
    memory: str = "full",
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> DecisionEffects: ...
@advises(nodes=fewer_nodes, evidence=OBSERVE, method=approximate)
def side_effects(
    net: Any, evidence: Any = None, *, nodes: Any = None, **options: Unpack[EffectOptions]
) -> SideEffects | DecisionEffects:
    """The marginals with the constraints shielded, beside those with them as observed nodes.

    The difference is what modelling a constraint as a plain observed node does to the other nodes.
    The arguments are those of `marginals`. For an `InfluenceDiagram` they are those of `decide`.

    Returns:
        `SideEffects`, with both `Marginals`, or for a diagram `DecisionEffects`, with both
        strategies.

    Example:
        >>> yn = ["yes", "no"]
        >>> signs = [js.Node(name, yn, ["Flu"], [[0.8, 0.2], [0.1, 0.9]]) for name in "AB"]
        >>> flu = js.Node("Flu", yn, table=[0.1, 0.9])
        >>> net = js.Network([flu, *signs], [js.at_least_one(["A", "B"], "yes")])
        >>> effects = js.side_effects(net)
        >>> effects.shielded["Flu"].round(2), effects.conditioned["Flu"].round(2)
        (array([0.1, 0.9]), array([0.36, 0.64]))
    """
    given: dict[str, Any] = {**options}
    if isinstance(net, InfluenceDiagram):
        if nodes is not None:
            raise OptionError("nodes= is for a network. A diagram gives strategies, so remove it.")
        return decision_effects(net, evidence, **given)
    net = network_of(net, "side_effects")
    nodes = [net.names[number] for number in own_nodes(net)] if nodes is None else nodes
    shielded = marginals(net, evidence, nodes=nodes, **given)
    if net.traced or is_traced(shielded.packed):
        raise ModelError(
            "side_effects needs ordinary values, not tracers. Under a JAX transformation, call "
            "marginals on the network and on condition(net)."
        )
    conditioned = marginals(condition(net), evidence, nodes=list(shielded), **given)
    shields = Shields.of(net)
    base = shields.base
    exposed = base.below([node for group in base.groups for node in group.members])
    return SideEffects(
        shielded,
        conditioned,
        frozenset(net.names).difference(base.names(exposed)),
        base.names([node for group in base.groups for node in group.absorbed]),
        abs(math.expm1(shields.log_kept())),
    )
