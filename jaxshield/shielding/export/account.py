"""What `shield` returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from jaxshield.display import MOST_ITEMS, Sheet, more
from jaxshield.engine.plan.tree import plan_cost
from jaxshield.errors import listing
from jaxshield.model.binding import bind
from jaxshield.model.expansion import expand_noisy, has_compact
from jaxshield.model.findings import shown_findings
from jaxshield.model.frozen import Frozen
from jaxshield.model.network import Network
from jaxshield.model.records import ShieldRecord
from jaxshield.model.structure import reach
from jaxshield.shielding.exact.shields import Shields
from jaxshield.shielding.export.cover import cover
from jaxshield.shielding.export.nodes import NetworkBuilder, with_record
from jaxshield.shielding.groups.gadget import ShieldForm
from jaxshield.shielding.groups.room import reserve, room


@dataclass(frozen=True, eq=False)
class GroupAccount:
    """How one group of constraints was shielded.

    f is the probability that the constraints hold, given the shield nodes, and g stands in for 1/f.

    Attributes:
        nodes: the names of the effect nodes.
        absorbed: those that no constraint names. They lie between two that one does, so they are
            not shielded.
        shield: the effect nodes' parents outside the group.
        helpers: the nodes that were added.
        method: the method used, as `shield` names it.
        error: max(f g) / min(f g) - 1 over the states of the shield nodes.
        certified: whether the error was enumerated or bounded, not estimated from samples.
        excludes: whether the group rules out states of its parents.
        note: more on the method, such as the number of hidden states.
        cost_before: the multiply-adds of a query on the group, with no constraint.
        cost_after: the same in the shielded network.
    """

    nodes: tuple[str, ...]
    absorbed: tuple[str, ...]
    shield: tuple[str, ...]
    helpers: tuple[str, ...]
    method: str
    error: float
    certified: bool
    excludes: bool
    note: str
    _source: Network = field(repr=False)
    _network: Network = field(repr=False)

    @cached_property
    def cost_before(self) -> float:
        """Multiply-adds to sum out the effect nodes and their ancestors, with no constraint."""
        return _cost(self._source, self.nodes)

    @cached_property
    def cost_after(self) -> float:
        """The same as `cost_before` in the shielded network, with this group's helpers."""
        return _cost(self._network, self.nodes + self.helpers)

    def _rows(self) -> list[tuple[str, str]]:
        lines = {
            "effect nodes": _counted(self.nodes),
            "absorbed": self.absorbed and f"{_counted(self.absorbed)}, not shielded",
            "shield nodes": _counted(self.shield),
            "method": self.method + (f" ({self.note})" if self.note else ""),
            "helper nodes": str(len(self.helpers)),
            "error": _error(self.error, self.certified),
            "excludes": self.excludes and "states of the shield nodes where it cannot hold",
            "plan cost": f"{self.cost_before:,} before, {self.cost_after:,} after",
        }
        return [(what, str(text)) for what, text in lines.items() if text]

    def __repr__(self) -> str:
        return Sheet("", rows=self._rows()).text()


class _Solution(NamedTuple):
    """All that a `Shielded` is built from."""

    shields: Shields
    forms: Sequence[ShieldForm]
    record: ShieldRecord
    excluded: float


class _Exported(NamedTuple):
    """The attributes of a `Shielded` that are built when the first of them is read."""

    network: Network
    groups: tuple[GroupAccount, ...]
    log_findings: float


class Shielded(Frozen):
    """An ordinary network with the shielded distribution. Print it for an account of each group.

    Attributes:
        network: the original nodes under their names, helper nodes and findings; no constraints.
            It is put together when it is first read.
        error: the largest relative error of any posterior, under any evidence. It is a bound only
            if `certified`.
        certified: whether that was enumerated or bounded, not estimated from samples.
        groups: a `GroupAccount` for each group.
        excluded: the probability of the parent states that `unsatisfiable="exclude"` ruled out.
            It is estimated from samples where they are too many to go through.
        log_findings: ln of the probability of the helpers' findings.
    """

    error: float
    certified: bool
    _make: "Callable[[], Shielded]"

    def __init__(
        self, shields: Shields, forms: Sequence[ShieldForm], record: ShieldRecord, excluded: float
    ) -> None:
        vars(self).update(error=record.error, certified=record.certified)
        vars(self).update(_solution=_Solution(shields, forms, record, excluded))

    @classmethod
    def later(cls, make: "Callable[[], Shielded]", error: float) -> "Shielded":
        """Internal: a result that calls `make` once more than its certified `error` is read."""
        return cls._trusted(error=error, certified=True, _make=make)

    @cached_property
    def _solution(self) -> _Solution:
        return self._make()._solution

    @cached_property
    def excluded(self) -> float:
        """The probability of the parent states that `unsatisfiable="exclude"` ruled out."""
        return self._solution.excluded

    @cached_property
    def _built(self) -> _Exported:
        return _build(self._solution)

    @property
    def network(self) -> Network:
        """The ordinary network: the original nodes, helper nodes and findings."""
        return self._built.network

    @property
    def groups(self) -> tuple[GroupAccount, ...]:
        """A `GroupAccount` for each group, in the order of their first constraints."""
        return self._built.groups

    @property
    def log_findings(self) -> float:
        """ln of the probability of the helpers' findings."""
        return self._built.log_findings

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("error", "certified", "excluded", "_built")}

    def _sheets(self) -> list[Sheet]:
        rows = [
            ("error", _error(self.error, self.certified)),
            ("P(findings)", _power_of_ten(self.log_findings)),
        ]
        if findings := shown_findings(self.network):
            rows.append(("given the findings", findings))
        if any(group.excludes for group in self.groups):
            rows.append(("excluded", f"a probability of {self.excluded:.6g}"))
        groups = enumerate(self.groups[:MOST_ITEMS], 1)
        return [
            Sheet(f"Shielded {self.network!r}", rows=rows),
            *(Sheet(f"Group {number}", rows=group._rows()) for number, group in groups),
            *map(Sheet, more(len(self.groups), "groups: see .groups", MOST_ITEMS)),
        ]

    def __repr__(self) -> str:
        return "\n".join(sheet.text() for sheet in self._sheets())

    def _repr_html_(self) -> str:
        return "".join(sheet.html() for sheet in self._sheets())


@room()
def _build(solution: _Solution) -> _Exported:
    """Add each group's constraints and shield as nodes, and bind the shield's record to them.

    The `log_findings` of the solution's record still lacks the scales of the new helpers.
    """
    shields, forms, record, _ = solution
    base, log_findings = shields.base, record.log_findings
    export, added = NetworkBuilder(base), []
    for number, (problem, form) in enumerate(zip(base.problems, forms, strict=True)):
        if form.tables is None:
            before = [problem.constraint]
        else:
            before = [obstacle.avoided() for obstacle in shields.excluding.get(number, ())]
        names = [name for gadget in before for name in export.add(problem, gadget)]
        added.append((*names, *export.add(problem, form.gadget, form.tables)))
        log_findings -= float(sum(gadget.log_scale for gadget in (*before, form.gadget)))
    record = record._replace(log_findings=min(log_findings, 0.0))
    network = base.net
    if forms:
        network = export.network(None)
        sealed = sum(export.nodes[name].table.size for names in added for name in names)
        reserve(sealed, "the exported shield", "Query the network with its constraints instead.")
        binding = bind(network, cover(shields, forms, network, added))
        network = with_record(network, record.bound(binding))
    accounts = [
        GroupAccount(
            base.names(g.members),
            base.names(g.absorbed),
            base.names(g.shield),
            helpers,
            form.method,
            float(form.error),
            bool(form.certified),
            number in shields.excluding,
            form.note,
            base.net,
            network,
        )
        for number, (g, form, helpers) in enumerate(zip(base.groups, forms, added, strict=True))
    ]
    return _Exported(network, tuple(accounts), record.log_findings)


def _cost(net: Network, names: Sequence[str]) -> float:
    """Multiply-adds to sum out some nodes and their ancestors, given the helpers' findings."""
    net = expand_noisy(net) if has_compact(net) else net
    parents = net.structure.parents
    nodes = sorted(reach([net.variables.numbers[name] for name in names], parents))
    seen = {net.variables.numbers[name] for name in net.helpers.intersection(net.findings)}
    scopes = [tuple([v for v in (*parents[node], node) if v not in seen]) for node in nodes]
    return plan_cost((net.variables.sizes, tuple(scopes)))


def _counted(names: Sequence[str]) -> str:
    return listing(names, 8) + (f" ({len(names):,} in all)" if len(names) > 8 else "") or "none"


def _error(error: float, certified: bool) -> str:
    kind = "certified" if certified else "estimated" if error < math.inf else "not bounded"
    return f"{error:.2g}, {kind}"


def _power_of_ten(log: float) -> str:
    """exp(`log`) as text, also where it is too small for a float."""
    return f"{math.exp(log):.3g}" if not -math.inf < log < -690 else f"1e{log / math.log(10):.0f}"
