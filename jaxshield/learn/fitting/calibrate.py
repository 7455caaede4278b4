"""Moving tables as little as possible, so that a network has stated marginals."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import isnan
from typing import Any, Unpack

import numpy as np

from jaxshield.engine.options import Options, RunOptions
from jaxshield.engine.types import Rows
from jaxshield.errors import ModelError, OptionError, listing
from jaxshield.inference.advice import EXACT_SHIELDS, advises
from jaxshield.inference.marginals import marginals
from jaxshield.learn.fitting import memory
from jaxshield.learn.fitting.fit import concrete_network
from jaxshield.learn.fitting.losses import BuiltInLoss
from jaxshield.learn.fitting.node_options import tied_sets
from jaxshield.learn.fitting.optimisers.boundary import run_to_end
from jaxshield.learn.fitting.optimisers.lbfgs import run_lbfgs
from jaxshield.learn.fitting.optimisers.objective import Objective, Stopping, ValueAndGrad
from jaxshield.learn.fitting.parameters import NEGLIGIBLE, Parameters, axes_of
from jaxshield.learn.fitting.settings import check_tolerance
from jaxshield.model.alignment import align, is_labelled
from jaxshield.model.arrays import ROUNDING, check_rows, check_weights
from jaxshield.model.findings import given_findings, shown_findings
from jaxshield.model.labels import Label
from jaxshield.model.network import Network
from jaxshield.progress import progress_bar
from jaxshield.reductions import log_of
from jaxshield.text import notify

_ROUNDS = 40  # The most updates of the multipliers.
_MOST_PENALTY = 1e12  # The weight of the quadratic penalty at which the targets are given up.


@dataclass(frozen=True, repr=False, eq=False)
class Calibration:
    """What `calibrate` returns.

    Attributes:
        network: the network with the moved tables.
        converged: whether every target is met within the tolerance.
        unmet: `{name: {label: (wanted, reached)}}` for the targets that are not.
        distance: KL(new row || old row) in nats, summed over all rows of all tables.
        history: the largest miss of a target, at the start and after each round, (rounds + 1,).
        log_likelihood: as if the targets were the frequencies of one observation of each node: the
            sum of wanted times ln(reached).
    """

    network: Network
    converged: bool
    unmet: dict[str, dict[Label, tuple[float, float]]]
    distance: float
    history: np.ndarray
    log_likelihood: float

    def __repr__(self) -> str:
        ending = "all targets met" if self.converged else "targets NOT met"
        misses = [
            f"P({name} = {label}) is {reached:.6g}, not {wanted:.6g}"
            for name, states in self.unmet.items()
            for label, (wanted, reached) in states.items()
        ]
        title = f"Calibration: {ending}, tables moved {self.distance:.4g} nats"
        return "\n  ".join([title, *misses, *given_findings(shown_findings(self.network))])


class _TargetPenalty(BuiltInLoss):
    """The terms of the augmented Lagrangian for the targets: Σ λ c + μ c² / 2.

    For each target c = √reached - √wanted. The square roots make a miss of a small probability
    count too. λ is its entry of `multipliers`, and μ is `penalty`.

    Each of the rows observes the state of one target, and a last row is blank. A marginal is then
    the mass of its row over that of the last, and the gradient is that of a weighted sum of log
    masses.
    """

    def __init__(
        self, parameters: Parameters, wanted: np.ndarray, rows: Rows, options: Options
    ) -> None:
        super().__init__(parameters, parameters.given, rows, options)
        self.roots, self.multipliers, self.penalty = np.sqrt(wanted), np.zeros(len(wanted)), 100.0
        self.reached = wanted

    def __call__(self, values: np.ndarray, rows: Rows) -> ValueAndGrad:
        logs, _ = self.masses(values, rows._replace(weights=np.zeros(rows.length)))
        self.reached = np.exp(logs[:-1] - logs[-1])
        roots = np.sqrt(self.reached)
        misses = roots - self.roots
        row_weights = (self.multipliers + self.penalty * misses) * roots / 2
        weighted = rows._replace(weights=np.append(row_weights, -row_weights.sum()))
        gradient = self.masses(values, weighted)[1].gradient
        return ValueAndGrad(
            float(misses @ (self.multipliers + self.penalty * misses / 2)), gradient, 0 * values
        )

    def tighten(self, stalled: bool) -> None:
        """Update the multipliers, and raise the penalty tenfold if the misses shrink too slowly."""
        # A target of 0 gets no multiplier: its term λ √reached would have an infinite slope at the
        # very point that is sought.
        self.multipliers += self.penalty * (np.sqrt(self.reached) - self.roots) * (self.roots > 0)
        self.penalty *= 10 if stalled else 1


@advises(targets="state targets for fewer nodes", **EXACT_SHIELDS)
def calibrate(
    net: Network,
    targets: Mapping[str, Any],
    *,
    frozen: Any = (),
    tied: Any = (),
    tolerance: float = 1e-8,
    **options: Unpack[RunOptions],
) -> Calibration:
    """Move a network's tables as little as possible, so that it has the stated marginals.

    The marginals are those of the shielded model, given its findings. The distance is KL(new row ||
    old row), summed over all rows. The zeros that you wrote and the weights of constraints stay.
    Zeros that a fit produced count as 1e-100, so they move only if they must. Where the targets
    cannot all be met, the result comes close to them, lists the misses in `.unmet`, and a warning
    is logged.

    Args:
        net: a network with all its tables.
        targets: `{name: probabilities}`, each an array (states,), or a dictionary or Series
            with the labels of some of the states.
        frozen: names of nodes whose tables stay as they are.
        tied: lists of names. The nodes of a list share one table.
        tolerance: how far from its target a probability may end.
        options: the fields of `Options`.

    Example:
        >>> rain = js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])
        >>> wet = js.Node("Wet", ["yes", "no"], ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> result = js.calibrate(js.Network([rain, wet]), {"Wet": {"yes": 0.5}}, frozen=["Wet"])
        >>> result.converged, result.network["Rain"].table.round(3)
        (True, array([0.5, 0.5]))
    """
    net = concrete_network(net, "calibrate")
    check_tolerance(tolerance)
    stated = _read_targets(net, targets)
    names = [net.names[node] for node, _ in stated]
    limits = memory.reserve(net, memory.vectors("gradient", 1), Options.of(options))

    def measure(candidate: Network) -> np.ndarray:
        found = marginals(candidate, nodes=names, **options)
        return np.array([found[net.names[node]][state] for node, state in stated])

    wanted, reached = np.array(list(stated.values())), measure(net)
    history, distance = [abs(reached - wanted).max(initial=0)], 0.0
    tied = tied_sets(tied)
    parameters = Parameters(net, frozen, tied, learn_weights=False)
    raised = parameters.free & (parameters.given == 0)
    parameters.given = parameters.lifted(parameters.given)
    if (history[0] > tolerance or tied) and parameters.free.any():
        values = _solve(parameters, stated, tolerance, limits, history)
        distance = _distance(parameters, values)[0]
        net = parameters.result(np.where(raised & (values < NEGLIGIBLE), 0.0, values))
        reached = measure(net)
    unmet: dict[str, dict[Label, tuple[float, float]]] = {}
    for name, (_, state), goal, got in zip(names, stated, wanted, reached, strict=True):
        if not abs(got - goal) <= tolerance:
            unmet.setdefault(name, {})[net.variables[name][state]] = float(goal), float(got)
    if unmet:
        notify(
            f"calibrate did not meet the targets of {listing(unmet)}: see .unmet. They may "
            "conflict with each other, or with constraints, findings, zeros or frozen tables."
        )
    log_likelihood = float(wanted[wanted > 0] @ log_of(reached[wanted > 0]))
    return Calibration(net, not unmet, unmet, distance, np.array(history), log_likelihood)


def _solve(
    parameters: Parameters,
    stated: dict[tuple[int, int], float],
    tolerance: float,
    options: Options,
    history: list[float],
) -> np.ndarray:
    """The values nearest to the given ones that meet the targets, by the method of multipliers.

    Each round minimises the distance plus `_TargetPenalty` by L-BFGS, and adds its largest miss to
    `history`.
    """
    columns = {node: place for place, node in enumerate(dict.fromkeys(n for n, _ in stated))}
    codes = np.full((len(stated) + 1, len(columns)), -1, np.int32)
    for row, (node, state) in zip(codes, stated, strict=False):
        row[columns[node]] = state
    rows, wanted = Rows(tuple(columns), codes), np.array(list(stated.values()))
    misses = _TargetPenalty(parameters, wanted, rows, replace(options, progress=False))

    def lagrangian(values: np.ndarray) -> ValueAndGrad:
        distance, distance_gradient = _distance(parameters, values)
        value, gradient, counts = misses(values, rows)
        # The optimiser takes the rounding error to be relative to the value. This value may be near
        # 0, yet is a sum of terms near 1 that cancel, so 1 is added.
        return ValueAndGrad(1 + distance + value, gradient + distance_gradient, counts)

    objective, values = Objective(parameters, lagrangian), parameters.given
    descend = partial(run_lbfgs, objective)
    with progress_bar(None, options.progress, unit="iteration") as advance:
        for _ in range(_ROUNDS):
            values = run_to_end(descend, objective, values, Stopping(200, 1e-13), advance).values
            misses(values, rows)
            history.append(abs(misses.reached - wanted).max(initial=0))
            stalled_for_good = misses.penalty >= 1e6 and history[-1] > 0.99 * history[-2]
            if history[-1] <= tolerance / 2 or stalled_for_good or misses.penalty >= _MOST_PENALTY:
                break
            misses.tighten(stalled=history[-1] > history[-2] / 20)
    return values


def _distance(parameters: Parameters, values: np.ndarray) -> tuple[float, np.ndarray]:
    """The summed KL divergence from the given rows, and its gradient along the simplex."""
    ratios = np.divide(values, parameters.given, out=np.ones(len(values)), where=parameters.free)
    return max(float((values * np.log(ratios)).sum()), 0.0), np.log(ratios)


def _read_targets(net: Network, targets: Any) -> dict[tuple[int, int], float]:
    """The caller's targets, checked, as `{(node, state): probability}`."""
    if not isinstance(targets, Mapping) or not targets:
        raise OptionError("Give the targets as {name: probabilities}, such as {'A': [0.2, 0.8]}.")
    variables, stated = net.variables, {}
    for name, given in targets.items():
        node = variables.number(name)
        size, what = variables.sizes[node], f"The target of {name!r}"
        if is_labelled(given):
            axes = axes_of(net, [net.names[node]])
            chances = check_weights(align(given, axes, what, fill=0.0), what)
            row = align(given, axes, what, fill=np.nan)
            if chances.sum() > 1 + ROUNDING or chances.max(initial=0) > 1:
                raise ModelError(f"{what} sums to {chances.sum():.6g}. Give probabilities.")
            # The states that are left out follow if there is one, or if nothing is left for them.
            if np.isnan(row).sum() <= 1 or chances.sum() >= 1:
                row = check_rows(np.nan_to_num(row, nan=max(1 - float(chances.sum()), 0)), what)
        else:
            row = check_rows(given, what)
        if row.shape != (size,):
            raise ModelError(f"{what} has shape {row.shape}. Give one for each of {size} states.")
        stated.update({(node, state): p for state, p in enumerate(row.tolist()) if not isnan(p)})
    return stated
