"""Which core of a plan a device should run as contractions, and what that costs for given rows."""

import math
from graphlib import TopologicalSorter

import numpy as np

from jaxshield.engine.kernels.rowwise import TERMS_AN_ENTRY
from jaxshield.engine.plan.core import Core
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.types import Rows

_HEAVY_STEP = 1000
"""The multiply-adds from which a contraction repays its start."""
_HEAVY_CORE = 1e5
"""The multiply-adds below which a core is not worth having."""
_CIRCUIT_SHARE, _CIRCUIT_TERMS, _FEW_STEPS = 0.1, 6e6, 100
"""On a GPU each step of a core is compiled, so light steps are better left in the circuit. It keeps
`_CIRCUIT_SHARE` of the work, or more if the core would have over `_FEW_STEPS` steps, but never over
`_CIRCUIT_TERMS` forward terms.
"""
_SAMPLED_ROWS = 8
"""The rows from which `Cores.share` is estimated."""
_UNSEEN_EVIDENCE = 0.2
"""A traced row is assumed to observe this share of the variables that may be blank."""


class Cores:
    """The cores of one task's plans."""

    def __init__(self) -> None:
        self._cores: Cache[Core] = Cache(8)
        self._shares: Cache[list[float]] = Cache(64)
        self._made_up: Cache[Rows] = Cache(8)

    def of(self, plan: Plan, on_cpu: bool, entries: float, cost: float) -> Core | None:
        """A plan's core, or None if it has none worth having within the limits.

        Args:
            entries: the most numbers that one row may need at a time. A GPU's core is cut to fit.
            cost: the most multiply-adds that cutting may lead to.
        """
        if plan.tree.cost <= _HEAVY_CORE:
            return None
        core = self._cores.fetch((plan, on_cpu), _core, plan, on_cpu)
        if not core.inner or core.cost < _HEAVY_CORE:
            return None
        if on_cpu:
            # Steps with many terms for each entry are products of matrices, which NumPy gives to
            # BLAS. And positions in the workspace have 32 bits.
            largest = max(map(plan.tree.volume, core.step_scopes))
            fits = largest / TERMS_AN_ENTRY <= core.entries <= min(entries, 2**31)
            return core if fits else None
        return core.cut_down(entries, cost)

    def share(self, core: Core | None, rows: Rows | None) -> float:
        """The share of a core's terms that such rows need on a CPU, where it skips the others.

        It is estimated from a few rows, and kept for others that have about as many observations.
        None stands for traced rows.
        """
        if core is None or not core.plan.pattern.masked:
            return 1.0
        if rows is None:
            return self.share(core, self._made_up.fetch(core, _made_up_rows, core.plan))
        codes = np.asarray(rows.codes[:: math.ceil(rows.length / _SAMPLED_ROWS)])
        seen = np.count_nonzero(rows.codes[:: rows.length // 256 + 1] >= 0, axis=1).mean()
        shares = self._shares.fetch((core, round(3 * math.log1p(seen))), list)
        for row in codes[: _SAMPLED_ROWS - len(shares)].tolist():
            case = {v: code for v, code in zip(rows.columns, row, strict=True) if code >= 0}
            shares.append(core.cost_given(case) / core.cost)
        return sum(shares) / len(shares)


def _made_up_rows(plan: Plan) -> Rows:
    """Random rows that the conditional tables' zeros allow, to stand in for traced rows."""
    structure, random = plan.structure, np.random.default_rng(0)
    tables = {structure.scopes[f][-1]: f for f in plan.factors if structure.conditional[f]}
    parents = {variable: structure.scopes[f][:-1] for variable, f in tables.items()}
    states = np.zeros((len(plan.sizes), _SAMPLED_ROWS // 2), int)
    for variable in filter(tables.__contains__, TopologicalSorter(parents).static_order()):
        nonzero = structure.part(structure.nonzero, tables[variable])
        allowed = nonzero[tuple(states[list(parents[variable])])]
        draws = random.random((states.shape[1], nonzero.shape[-1]))
        states[variable] = (allowed * draws).argmax(axis=1)
    codes = states[list(masked := tuple(sorted(plan.pattern.masked)))].T
    return Rows(masked, np.where(random.random(codes.shape) < _UNSEEN_EVIDENCE, codes, -1))


def _core(plan: Plan, on_cpu: bool) -> Core:
    """A plan's core, with the threshold for a heavy step that suits the device."""
    if on_cpu:
        return Core(plan, _HEAVY_STEP)
    costs = np.sort(np.array(plan.tree.step_costs, float))
    totals, least = costs.cumsum(), min(_CIRCUIT_SHARE * costs.sum(), _CIRCUIT_TERMS)
    places = totals[:-1].searchsorted(np.geomspace(least, _CIRCUIT_TERMS, 6))
    cores = [Core(plan, max(_HEAVY_STEP, float(lightest))) for lightest in costs[places]]
    return next((core for core in cores if len(core.inner) <= _FEW_STEPS), cores[-1])
