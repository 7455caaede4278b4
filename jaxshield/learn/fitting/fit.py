"""Fitting a network's tables to data."""

from typing import Any, Unpack

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.errors import EvidenceError, ModelError, OptionError, check_choice, listing
from jaxshield.evidence.reading import take_reading
from jaxshield.evidence.sequence_encoding import take_sequence_reading
from jaxshield.inference.advice import EXACT_SHIELDS, advises
from jaxshield.inference.options import SequenceOptions
from jaxshield.inference.query import check_network
from jaxshield.learn.fitting import memory
from jaxshield.learn.fitting.data import Data
from jaxshield.learn.fitting.experience import with_fitted_experience
from jaxshield.learn.fitting.iteration import iterate
from jaxshield.learn.fitting.optimisers.objective import Run
from jaxshield.learn.fitting.parameters import NEGLIGIBLE, Parameters
from jaxshield.learn.fitting.problem import FitProblem
from jaxshield.learn.fitting.result import Fit, Fitted
from jaxshield.learn.fitting.sequences.data import SequenceData
from jaxshield.learn.fitting.sequences.options import parameters_of
from jaxshield.learn.fitting.sequences.problem import SequenceProblem
from jaxshield.learn.fitting.settings import Settings
from jaxshield.learn.fitting.starts import starting_points
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.findings import refuse_unconfirmed
from jaxshield.model.network import Network, without_experience

_NO_DATA = 1e-9
"""A row of a table whose expected count is below this many cases counts as having no data."""
# The advice on `data` when exact inference is too large.
MORE_COLUMNS = "give the data a column for more nodes that have children, with fewer blanks"


@advises(data=MORE_COLUMNS, **EXACT_SHIELDS)
def fit(
    net: Fitted,
    data: Any,
    *,
    method: str = "auto",
    pseudocount: Any = 0,
    frozen: Any = (),
    seed: int = 0,
    weights: Any = None,
    tied: Any = (),
    keep_zeros: bool = True,
    learn_weights: bool | None = None,
    impossible: str = "error",
    loss: Any = "likelihood",
    targets: Any = (),
    optimizer: Any = None,
    batch_size: int | None = None,
    restarts: int | None = None,
    max_iterations: int = 1000,
    tolerance: float | None = None,
    **options: Unpack[SequenceOptions],
) -> Fit[Fitted]:
    """Learn a network's tables from data, through blanks, hidden nodes and constraints.

    The likelihood is that of the shielded model, given the network's findings. Tables that the
    network has are the starting point. The zeros that you wrote in them stay, and those that an
    earlier fit produced may move. Each row of a table gets the cases and pseudo-counts behind it as
    its `Node.experience`, for `update` and `uncertainty`.

    Args:
        net: the nodes and arcs, with or without tables. A node without a column is hidden.
        data: a data frame, a list of dictionaries, the path of a CSV file, or `Cases`. For a
            `DynamicNetwork`, such a table with a row for each step, or `Sequences`; what is said
            of rows below then holds for sequences.
        method: "counts" needs complete data; "em" takes blanks, hidden nodes and noisy tables;
            "gradient" also takes constraints, findings and other losses. "auto" takes the first of
            these that is right.
        pseudocount: imagined observations of each entry: a number, or `{name: number or array}`.
            A Series, frame or dictionary in place of the array is read by its labels.
        frozen: names of nodes, and constraints, whose numbers stay as they are.
        seed: for random starts and the order of mini-batches.
        weights: what each row counts for: an array (rows,), or the name of a column.
        tied: lists of names. The nodes of a list share one table.
        keep_zeros: False lets the zeros that you wrote move too, except in noisy tables.
        learn_weights: whether the weights of a `Constraint` are fitted. By default they are,
            unless the constraint only allows and forbids.
        impossible: "error" raises `ImpossibleEvidence` for rows that break a constraint, finding
            or zero. "drop" leaves them out, and lists them in the result.
        loss: "likelihood"; "conditional", the likelihood of `targets` given the other columns;
            "squared", the squared error of their posteriors; or a function that JAX can trace:
            `loss(net)`, `loss(net, cases)` or `loss(net, cases, weights)`.
        targets: a name or a list of names.
        optimizer: any optax optimiser, for softmax parameters. By default L-BFGS.
        batch_size: rows for each step, by default of Adam. An iteration is then one pass.
        restarts: the number of starts. By default 8 where a hidden node needs a random one, else 1.
        max_iterations: the most iterations.
        tolerance: converged means that no step gains more than this, even one that raises entries
            from near 0. By default 1e-6 nats, and 0.01 with mini-batches.
        options: `ignore`, a list of columns to skip; `blanks`, `encoding`, `separator`,
            `header`, `sequence`, `time` and `every`, as in `encode`; and the fields of `Options`.

    Returns:
        A `Fit`. In its `.network`, each table is (*the parents' states, the node's states).

    Example:
        >>> yn = ["yes", "no"]
        >>> net = js.Network([js.Node("Rain", yn), js.Node("Wet", yn, ["Rain"])])
        >>> days = [("yes", "yes"), ("yes", "yes"), ("no", "no"), ("no", "no"), ("no", "yes")]
        >>> result = js.fit(net, [{"Rain": r, "Wet": w} for r, w in days], pseudocount=1)
        >>> result.method
        'counts'
        >>> result.network["Wet"].table
        array([[0.75, 0.25],
               [0.4 , 0.6 ]])
    """
    dynamic = net.checked() if isinstance(net, DynamicNetwork) else None
    plain = concrete_network(dynamic.template if dynamic else net, "fit")
    check_choice("impossible", impossible, ("error", "drop"))
    chosen = tuple(dict.fromkeys(net.variables.select(targets)))
    settings = Settings.checked(
        method, loss, chosen, optimizer, batch_size, restarts, max_iterations, tolerance, seed
    )
    reading: Any = take_sequence_reading(options) if dynamic else take_reading(options)
    ignore, limits = options.pop("ignore", ()), Options.of(options)
    left, drop = memory.reserve(plain, memory.COUNTING, limits), impossible == "drop"
    if dynamic:
        parameters = parameters_of(dynamic, frozen, tied, pseudocount, learn_weights, keep_zeros)
        sequences = SequenceData.of(dynamic, data, weights, ignore, reading)
        problem: FitProblem = SequenceProblem(parameters, sequences, drop, left)
    else:
        parameters = Parameters(plain, frozen, tied, pseudocount, learn_weights, keep_zeros)
        rows = Data.read(plain.variables, data, weights, ignore, reading)
        problem = FitProblem(parameters, rows, drop, left)
    _check_data(problem, settings)
    method, fitted = _choose_method(problem, settings), parameters.free

    # Tables that counting gives exactly are fixed beforehand, also in a gradient fit of the
    # likelihood. If that is all of them, the caller asked for gradients and gets them.
    by_counts = method == "counts" or (
        method == "gradient"
        and not settings.needs_gradient
        and bool(problem.names_to_fit(problem.needs_iteration(True)))
    )
    closed_form = np.zeros_like(fitted) if callable(loss) else problem.fix_closed_form(by_counts)
    counts = problem.counts if by_counts else np.zeros(len(fitted))
    if parameters.free.any():

        def reserve(starts: int) -> None:
            problem.options = memory.reserve(plain, memory.vectors(method, starts), limits)

        starts = starting_points(
            parameters, problem.cases, settings.restarts, settings.seed, reserve
        )
        run = iterate(problem, method, starts, settings)
        counts = np.where(closed_form, counts, run.counts)
    else:
        run = Run(parameters.given, [], True, counts)
    # The entries of rows without data. Counted rows need a count of exactly 0 for that.
    empty = fitted & (parameters.sums(counts) <= _NO_DATA * problem.data.unit * ~closed_form)
    values = _tidy(problem, run.values, empty) if loss == "likelihood" else run.values

    log_prior = parameters.log_prior(run.values)
    # EM's last objective still holds, unless tidying reset a row that had some count.
    known = method == "em" and run.history and not (counts[empty] > NEGLIGIBLE).any()
    log_likelihood = run.history[-1] - log_prior if known else problem.log_likelihood(values)
    history = np.array(run.history or [log_likelihood + log_prior])
    tables, unseen = parameters.result(values), problem.unseen(empty)
    expected = counts if method == "em" else None
    if dynamic:
        changed = set(range(dynamic.table_count)).difference(parameters.frozen)
        network: Any = dynamic.with_template(without_experience(tables, changed))
    else:
        network = with_fitted_experience(tables, problem, expected)
    converged = bool(run.converged)
    return Fit(network, float(log_likelihood), history, converged, method, unseen, problem.dropped)


def concrete_network(net: Any, what: str) -> Network:
    """The network, checked for a call that iterates in Python. `what` names it in errors."""
    checked = check_network(net, what)
    if checked.traced:
        raise ModelError(f"{what} cannot run under jit, vmap or grad. Use from_logits there.")
    refuse_unconfirmed(checked, what)
    return checked


def _check_data(problem: FitProblem, settings: Settings) -> None:
    """Refuse data that has nothing to fit to, or never observes one of the targets."""
    data, names = problem.data, problem.net.names
    if not (data.seen or callable(settings.loss)):
        raise EvidenceError(
            "The data has no observation to fit to: every row is blank, impossible or of weight 0. "
            "Give a table with a column for some of the nodes."
        )
    if lacking := [n for n in settings.targets if n not in data.seen or n not in data.column]:
        raise EvidenceError(
            f"The data shows no state of the targets {listing(names[n] for n in lacking)}. "
            "Give each target a column."
        )


def _choose_method(problem: FitProblem, settings: Settings) -> str:
    """The simplest unbiased method for "auto", or else the caller's if it is unbiased."""
    method = settings.method
    coupled = problem.names_to_fit(problem.coupled & problem.informed)
    uncounted = problem.names_to_fit(problem.needs_iteration(True))
    if method == "auto":
        return "gradient" if coupled or settings.needs_gradient else "em" if uncounted else "counts"
    if method != "gradient" and coupled:
        raise OptionError(
            f"method={method!r} would be biased for {listing(coupled)}, as constraints or findings "
            'decide which rows can occur. Use method="auto" or "gradient", or freeze those.'
        )
    if method == "counts" and uncounted:
        raise OptionError(
            f'method="counts" cannot fit {listing(uncounted)}: they have a noisy table, or they or '
            'their parents are hidden or blank in some rows. Use method="auto" or "em".'
        )
    return method


def _tidy(problem: FitProblem, values: np.ndarray, empty: np.ndarray) -> np.ndarray:
    """Reset the `empty` rows, which may hold a random start, and round negligible entries to 0.

    Neither changes the likelihood, except in tables that enter a normaliser. Those are left alone.
    """
    parameters = problem.parameters
    plain = parameters.free & ~parameters.mask(problem.coupled)
    defaults = parameters.normalised(parameters.prior, parameters.given)
    return np.where(plain, np.where(empty, defaults, values * (values > NEGLIGIBLE)), values)
