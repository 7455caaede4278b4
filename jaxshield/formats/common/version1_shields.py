"""Checking the shield in a file of version 1, whose record has no checksums of the tables.

A shield makes the probability of its findings the same in every state of the causes, and the record
has that probability. So it is computed again, and an edit within a group shows as a change. A
clique or chain has no such findings, and the file lacks its rule, so it cannot be checked.
"""

import math

import jax
import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.solve import solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, Factor
from jaxshield.errors import TooLarge
from jaxshield.model.binding import Cover, bind
from jaxshield.model.expansion import expand_noisy
from jaxshield.model.network import Network
from jaxshield.model.records import Binding, ShieldRecord
from jaxshield.model.structure import reach
from jaxshield.text import notify

_SHIELD_PREFIXES = ("shield_", "clone_", "worth_", "forced_", "satisfiable_")
"""How the names of the helpers start that have shield nodes among their parents."""
_HELPER_PREFIXES = (*_SHIELD_PREFIXES, "constraint_", "count_", "state_")
"""How the names of all the helpers that `shield` adds start."""

_ROUNDING = 1e-5
"""The error in the log probability of the findings that rounding one table may cause."""
_OPTIONS = Options(backend="numpy", work_limit=1e9, progress=False)
"""Loading must stay quick: nothing is compiled, and a costly check is given up."""


def check_and_bind(net: Network, record: ShieldRecord) -> ShieldRecord:
    """The record with checksums of the tables, if these still give the recorded probability.

    If they do not, it is marked as stale. If that cannot be decided, it loses its certificate.
    """
    parents, select = net.structure.parents, net.variables.select
    found = {
        (node := net.variables.numbers[name]): net.variables.code(node, label)
        for name, label in net.findings.items()
        if name in net.helpers
    }
    marked = set(select(net.helpers))
    helpers = reach(found, [[p for p in above if p in marked] for above in parents])
    served = {p for helper in helpers for p in parents[helper]} - marked
    # The nodes that the constraints name. The effects are those, and the nodes between them.
    named = {
        parent
        for helper in helpers
        if not net.names[helper].startswith(_SHIELD_PREFIXES)
        for parent in parents[helper]
    } - marked
    effects = reach(named, parents) & reach(named, net.structure.children)
    effects = reach(effects, [[p for p in above if p in marked] for above in parents])
    if any(table is None for table in net.tables):
        return record._replace(certified=False)
    if record.certified:
        try:
            holds = _holds(net, record, found, effects | helpers)
        except TooLarge:
            holds = None
        # Where some causes have no helper, the findings may include those of `condition`.
        whole = {p for node in effects for p in parents[node]} <= effects | served
        if holds is False and whole:
            return record.bound(Binding(fault="a table or a finding that it covers has changed"))
        if not holds or all(net.names[node].startswith("satisfiable_") for node in found):
            notify(
                "The file's shield cannot be confirmed from its tables, so it is not certified. "
                "Shield its source again, and save the result, to renew it."
            )
            return ShieldRecord(math.inf, False, record.log_findings)
    # Which group a node is in is not known, so each counts as one.
    return record.bound(bind(net, Cover({node: node for node in effects | helpers}, helpers)))


def _holds(net: Network, record: ShieldRecord, found: dict[int, int], covered: set[int]) -> bool:
    """Whether the findings have the probability that the record states, within its error.

    Args:
        found: the observed state of each helper node that has one.
        covered: the effect nodes and helpers, which are those that the shield depends on.
    """
    plain = expand_noisy(net)
    slack = math.log1p(record.error) + _ROUNDING * math.sqrt(1 + len(covered))

    def matches(tables: list[np.ndarray]) -> bool:
        factors = [
            Factor((*parents, node), tables[node], True)
            for node, parents in enumerate(plain.structure.parents)
        ]
        graph = FactorGraph(plain.variables.sizes, factors, found)
        log_mass = solve(graph, NO_EVIDENCE, MASS, _OPTIONS).log_mass[0]
        return bool(abs(log_mass - record.log_findings) <= slack)

    tables = list(plain.tables)
    if not matches(tables):
        return False
    # A zero may make a constraint exclude states, whose probability is then part of the record.
    effects = [node for node in covered if not net.names[node].startswith(_HELPER_PREFIXES)]
    excludes = any(name.startswith("satisfiable_") for name in net.helpers)
    if excludes or not all(
        leaf.all() for leaf in jax.tree.leaves([net.tables[n] for n in effects])
    ):
        return True
    # With uniform causes, an edit shows even in a row that is rarely used.
    for node in set(range(len(net))) - covered:
        tables[node] = np.full_like(tables[node], 1 / tables[node].shape[-1])
    return matches(tables)
