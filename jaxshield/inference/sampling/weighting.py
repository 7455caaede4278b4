"""Marginals estimated by likelihood weighting, for models beyond exact inference."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import field, replace
from typing import Any, Unpack, cast

import numpy as np

from jaxshield.engine.options import DEFAULTS, Options
from jaxshield.engine.solve import solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, Rows
from jaxshield.errors import TooLarge, check_choice, check_whole, listing
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.query import Query, refuse_traced
from jaxshield.inference.results.beliefs import Marginals, Selection
from jaxshield.inference.results.pytree import has_values, result
from jaxshield.inference.sampling.batch import LogLikelihoods, generator
from jaxshield.inference.sampling.estimate import Estimate, estimate
from jaxshield.lowering.graphs import Model, lower_apart, solve_model
from jaxshield.model.network import Network
from jaxshield.progress import progress_bar
from jaxshield.reductions import log_of
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.room import room
from jaxshield.text import notify
from jaxshield.tracing import Array, concrete

_FEW_SAMPLES = 50
"""Below this effective sample size, a notice says that the estimates are rough."""
_SECONDS_A_DRAW = 2e-8
"""About what one node of one weighted sample takes, for the progress bar."""


@result
class SampledMarginals(Marginals):
    """`Marginals` that were estimated from weighted samples, by `method="sampling"`.

    Attributes:
        stderr: the standard error of each probability, indexed like the marginals themselves.
        effective_samples: how many unweighted samples these are worth: a number, or (rows,). Where
            it is small, the standard errors are rough too.
        log_evidence: an estimate of ln P(evidence given the findings): a number, or (rows,).
        exact: always False.
        packed, selection: as in `Marginals`.
    """

    exact: bool = field(default=False, init=False)
    stderr: Marginals
    effective_samples: Array

    def _facts(self) -> dict[str, Any]:
        if not has_values(self.effective_samples):
            return super()._facts()
        least = np.min(self.effective_samples, initial=np.inf)
        return {**super()._facts(), "effective samples": f"{least:.0f}"}


def sampled_marginals(
    model: Model,
    evidence: Any,
    selection: Selection,
    impossible: str,
    *,
    samples: int = 50_000,
    seed: int = 0,
    **options: Unpack[QueryOptions],
) -> SampledMarginals:
    """`marginals(method="sampling")`. Each row of evidence gets `samples` of its own."""
    samples, seed = check_whole("samples", samples, least=1), check_whole("seed", seed)
    check_choice("impossible", impossible, ("error", "nan"))
    query = Query(model, evidence, None, options)
    rows, settings = query.rows, query.options
    refuse_traced('method="sampling"', model, rows)
    entries = selection.task.entries(model.variables.sizes)
    query.check_room(2 * entries)
    with suppress(TooLarge):
        lower_apart(model, NO_EVIDENCE, (), DEFAULTS)  # For its checks of tables and constraints.
    quiet, count = replace(settings, progress=False, distributed=False), rows.length

    def weigh(rows: Rows, row: int, nodes: Sequence[int]) -> Estimate:
        logs = _log_likelihoods(model, rows, row)
        return estimate(model, logs, nodes, samples, generator(seed, row), quiet)

    packed, stderr = np.empty((2, count, entries), settings.dtype)
    log_mass, effective = np.empty((2, count))
    seconds = _SECONDS_A_DRAW * count * samples * len(model.names)
    with progress_bar(count, settings.progress, seconds) as advance:
        for row in range(count):
            packed[row], stderr[row], log_mass[row], effective[row] = weigh(
                rows, row, selection.numbers
            )
            advance(1)
    normalised = (
        isinstance(model, Network) and not model.findings and model.unsatisfiable == "error"
    )
    log_total = 0.0 if normalised else weigh(NO_EVIDENCE, 0, ()).log_mass
    with np.errstate(invalid="ignore"):
        log_evidence = log_mass - log_total
    if len(missed := np.flatnonzero(~np.isfinite(log_evidence))):
        exact = _answer_exactly(query, missed, selection, impossible, log_total)
        packed[missed], log_evidence[missed] = exact
        stderr[missed] = 0 * packed[missed]  # NaN in an impossible row.
    if len(few := np.flatnonzero((effective > 0) & (effective < min(_FEW_SAMPLES, samples / 10)))):
        notify(
            f"The samples of {len(few)} of {count} cases are worth fewer than {_FEW_SAMPLES} "
            "unweighted ones, so their estimates and standard errors are rough. Raise samples=."
        )
    selection, unbatch = selection.for_rows(query.index), query.unbatch
    errors = Marginals(selection, unbatch(stderr), cast(Array, None), exact=False)
    return SampledMarginals(
        selection, unbatch(packed), unbatch(log_evidence), errors, unbatch(effective)
    )


def _answer_exactly(
    query: Query,
    missed: np.ndarray,
    selection: Selection,
    impossible: str,
    log_total: Array | float,
) -> tuple[np.ndarray, np.ndarray]:
    """The marginals and log evidence of the `missed` rows, whose samples all had a weight of 0.

    Sampling cannot tell rare evidence from impossible evidence, so this takes exact inference.

    Args:
        log_total: the samples' estimate of ln of the mass without evidence.
    """
    rows = query.rows.take(missed)
    try:
        found, values = solve_model(query.model, rows, selection.task, query.options)
        query.prepare(())
        log_total = query.log_total
    except TooLarge as error:
        known = _ruled_out(query.model, rows, query.options) & bool(log_total > -np.inf)
        if len(unsure := missed[~known]):
            raise TooLarge(
                f"No sample fits the evidence (rows counted from 0: {listing(unsure.tolist())}). "
                "It is very rare or impossible, and the model is too large to tell which exactly. "
                'Raise samples=, or try method="loopy".'
            ) from error
        found, values = np.full(len(missed), -np.inf), np.full((1, 1), np.nan)
        query.log_total = log_total
    log_mass = np.zeros(query.rows.length)
    log_mass[missed] = found
    query.impossible_rows(log_mass, impossible)
    return np.where(found > -np.inf, values, np.nan).T, concrete(found - log_total)


def _ruled_out(model: Model, rows: Rows, options: Options) -> np.ndarray:
    """Which rows are impossible with the constraints as plain conditions, and so if shielded."""
    if isinstance(model, Network) and model.constraints:
        with suppress(TooLarge), room(options.memory_limit, options.work_limit):
            graph = Base.of(model).conditioned()
            return concrete(solve(graph, rows, MASS, options).log_mass) == -np.inf
    return np.zeros(rows.length, bool)


def _log_likelihoods(model: Model, rows: Rows, row: int) -> LogLikelihoods:
    """One row of evidence and the model's findings, as a log weight for each state of each node."""
    variables = model.variables
    seen = {
        node: np.asarray(weights if log else log_of(weights))
        for scopes, table, log in rows.soft
        for (node,), weights in zip(scopes, table[row], strict=True)
    }
    cells = zip(rows.columns, rows.codes[row].tolist(), strict=True)
    hard = [(node, code) for node, code in cells if code >= 0]
    for name, label in model.findings.items() if isinstance(model, Network) else ():
        hard.append((number := variables.numbers[name], variables.code(number, label)))
    for node, code in hard:
        observed = np.arange(variables.sizes[node]) == code
        seen[node] = np.where(observed, seen.get(node, 0.0), -np.inf)
    return seen
