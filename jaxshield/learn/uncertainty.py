"""How sure a posterior is, given that the tables rest on a limited number of cases."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from jaxshield.display import MOST_ITEMS, Bar, Sheet, clip, first, more, probability_text, some
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.errors import TooLarge, check_share, check_whole, listing
from jaxshield.inference.advice import EXACT_SHIELDS, OBSERVE, advises, fewer_nodes
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.query import Query, check_network, refuse_traced
from jaxshield.inference.results.beliefs import Marginals, Selection
from jaxshield.inference.results.shown import Shown
from jaxshield.inference.variants import Tables, bearing_on, marginals_of_variants
from jaxshield.learn.fitting.experience import TableExperience
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.model.findings import given_findings
from jaxshield.model.network import Network
from jaxshield.text import notify
from jaxshield.tracing import concrete

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Uncertainty(Shown):
    """What `uncertainty` returns. Print it for 90% intervals.

    Attributes:
        beliefs: the `Marginals` at the network's own tables.
        samples: the posteriors under each draw of the tables. `samples[name]` is (draws, states)
            for one case, and (draws, rows, states) for a table.
        kept: the names of the nodes whose tables count as exact, for lack of experience.
    """

    beliefs: Marginals
    samples: Marginals
    kept: tuple[str, ...]

    def interval(self, name: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """`(low, high)` around the central share `level` of the draws.

        Each is (states,), or (rows, states) for a table. `(name, label)` selects one state.
        """
        return _bounds(self.samples[name], level)

    @property
    def index(self) -> "pd.Index | None":
        """The index of the evidence if that was a pandas frame, or else None."""
        return self.beliefs.index

    def packed(self, level: float = 0.9) -> np.ndarray:
        """Probability, low and high for the states of all nodes, end to end.

        The shape is (states, 3) for one case, and (rows, states, 3) for a table.
        """
        return np.stack([self.beliefs.packed, *_bounds(self.samples.packed, level)], axis=-1)

    def to_frame(self, level: float = 0.9) -> "pd.DataFrame":
        """A pandas table with a row for each case, and columns (node, state, value).

        The values are `probability`, `low` and `high`.
        """
        import pandas as pd

        pairs = [(name, label) for name in self.beliefs for label in self.beliefs.states(name)]
        columns = [(*pair, what) for pair in pairs for what in ("probability", "low", "high")]
        names = pd.MultiIndex.from_tuples(columns, names=["node", "state", "value"])
        return pd.DataFrame(self.packed(level).reshape(-1, len(columns)), self.index, names)

    def sheet(self, level: float = 0.9, whole: bool = False) -> Sheet:
        beliefs, rows, most = self.beliefs, [], sys.maxsize if whole else MOST_ITEMS
        title = f"Uncertainty over {len(self.samples.packed):,} draws of the tables"
        notes = [f"Taken as exact, having no experience: {some(self.kept)}"] * bool(self.kept)
        notes += given_findings(beliefs.selection.findings)
        if beliefs.packed.ndim > 1:
            return Sheet(f"{title}, for {len(beliefs.packed):,} rows: see .to_frame()", notes=notes)
        for name in beliefs if whole else first(beliefs):
            states = beliefs.states(name)
            lines = zip(states[:most], beliefs[name], *self.interval(name, level), strict=False)
            for place, (state, belief, *ends) in enumerate(lines):
                span = " to ".join(map(probability_text, ends))
                rows.append([clip(name) * (not place), clip(state), Bar(belief), span])
            rows += [["", text, "", ""] for text in more(len(states), "", most)]
        header = ["node", "state", "probability", f"{100 * level:g}% interval"]
        return Sheet(title, header, rows, more(len(beliefs), "nodes") * (not whole) + notes)


def _bounds(samples: Any, level: float) -> tuple[np.ndarray, np.ndarray]:
    check_share("level", level, 0.9)
    low, high = np.quantile(samples, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return low, high


@advises(nodes=fewer_nodes, evidence=OBSERVE, **EXACT_SHIELDS)
def uncertainty(
    net: Network,
    evidence: Any = None,
    *,
    nodes: Any = None,
    experience: Any = None,
    draws: int = 1000,
    seed: int = 0,
    tied: Any = None,
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> Uncertainty:
    """Credible intervals for posteriors, given that the tables rest on a limited number of cases.

    The query is answered exactly under each of many random sets of tables. A row with the
    probabilities p and the experience n is drawn from Dirichlet(n p), so its zeros stay. A row with
    the experience 0 is drawn uniformly. Shields are worked out anew for each draw, and constraints
    keep their weights.

    Args:
        experience: as for `update`. A node that has none counts as exact, and is listed in `.kept`.
        draws: the number of sets of tables. All rows of the evidence get the same ones.
        seed: for the draws.
        tied: lists of names. The nodes of a list have one table, which is drawn once for them all.

    The other arguments are those of `marginals`.

    Returns:
        An `Uncertainty`. Its `.samples[name]` is (draws, states) for one case, and (draws, rows,
        states) for a table.

    Example:
        >>> rain = js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])
        >>> wet = js.Node("Wet", ["yes", "no"], ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> spread = js.uncertainty(js.Network([rain, wet]), {"Wet": "yes"}, experience=200)
        >>> round(float(spread.beliefs["Rain", "yes"]), 2)
        0.69
        >>> np.round(spread.interval(("Rain", "yes")), 1)
        array([0.6, 0.8])
    """
    net = check_network(net, "uncertainty")
    draws, seed = check_whole("draws", draws, 1), check_whole("seed", seed)
    selection = Selection.of(net, nodes)
    query = Query(net, evidence, None, options)
    rows, asked = query.rows, selection.numbers
    refuse_traced("uncertainty", net, rows)
    entries = selection.task.entries(net.variables.sizes)
    # 8 bytes for each number of the samples, and as much again for sorting them.
    if (needed := 16 * draws * rows.length * entries) > this_machine().free:
        raise TooLarge(
            f"{draws:,} draws for {rows.length:,} rows take {needed:.3g} bytes, more than is free. "
            "Lower draws=, pass fewer rows at a time, or ask for fewer nodes with nodes=."
        )
    query.prepare(asked)
    parameters = Parameters(net, tied=tied)
    experienced = TableExperience(parameters, experience, "uncertainty")
    result = query.run(selection.task)
    packed = concrete(query.possible_values(result, impossible)).T

    varying = bearing_on(net, rows, asked) & experienced.counts.keys()
    sampler = _TableSampler(experienced, varying, seed)
    if tied is None:
        _report_shared_arrays(net, sampler.nodes)
    possible = np.flatnonzero(result.log_mass > -np.inf)
    arguments = rows.take(possible), asked, query.options, draws, sampler.blocks, sampler.draw
    samples = marginals_of_variants(net, *arguments)
    if len(possible) < rows.length:
        found, samples = samples, np.full((draws, rows.length, entries), np.nan, samples.dtype)
        samples[:, possible] = found
    log_evidence, exact = query.log_evidence(result.log_mass), query.lowered.exact
    return Uncertainty(
        Marginals(selection.for_rows(query.index), query.unbatch(packed), log_evidence, exact),
        Marginals(selection, samples[:, 0] if query.single else samples, log_evidence, exact),
        tuple(experienced.kept),
    )


def _report_shared_arrays(net: Network, nodes: list[int]) -> None:
    """Give notice of nodes that share one array but are drawn independently.

    They may share it because `fit` tied them, or merely to save typing. Only the caller knows.
    """
    sharing: dict[int, list[str]] = {}
    for node in nodes:
        table = net.tables[node]
        sharing.setdefault(id(getattr(table, "leak", table)), []).append(net.names[node])
    if len(names := max(sharing.values(), key=len, default=[])) > 1:
        notify(
            "%s share one array, but their tables are drawn apart. If they are one table, list "
            "them in tied=; tied=[] confirms that they are not.",
            listing(names, 4),
        )


class _TableSampler:
    """Draws the tables of some nodes from their Dirichlet distributions.

    Each table has its own stream of random numbers, so its draws depend on neither the query nor
    the size of the batches. Tied nodes share a stream, which is keyed by the start of their span.

    Attributes:
        nodes: those of the given nodes whose tables can vary.
        blocks: their arrays, by position among the leaves of the network.
    """

    def __init__(self, experienced: TableExperience, nodes: set[int], seed: int) -> None:
        parameters = self._parameters = experienced.parameters
        self.nodes = [node for node in sorted(nodes) if parameters.has_choice(node)]
        self._streams: dict[int, tuple[np.ndarray, np.random.Generator]] = {}
        for node in self.nodes:
            if (start := parameters.span_of(node).start) not in self._streams:
                positive = parameters.rows_of(parameters.given, node) > 0
                prior = np.maximum(experienced.prior(node), 1e-290)
                alphas = np.where(experienced.counts[node][:, None] > 0, prior, 1) * positive
                self._streams[start] = alphas, np.random.default_rng([seed, start])
        chosen = set(self.nodes)
        self.blocks = {n: x for n, x in enumerate(parameters.blocks) if x.node in chosen}

    def draw(self, span: slice) -> Tables:
        """The next draws, as many as `span` is long: `{block: (draws, *its shape)}`."""
        count, tables = span.stop - span.start, {}
        drawn = {start: _dirichlet(*stream, count) for start, stream in self._streams.items()}
        for number, (node, place, shape) in self.blocks.items():
            assert node is not None
            start = self._parameters.span_of(node).start
            part = drawn[start].reshape(count, -1)[:, place.start - start : place.stop - start]
            tables[number] = part.reshape(count, *shape)
        return tables


def _dirichlet(alphas: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
    """Draws from Dirichlet(row) for each row of `alphas`: (count, rows, states).

    An entry is 0 exactly where its alpha is. For a rare event the alpha a is tiny, and a plain
    Gamma(a) variate underflows. So it is taken in logarithms, from the identity ln Gamma(a) = ln
    Gamma(a + 1) - Gamma(1) / a between independent variates.
    """
    used = alphas[positive := alphas > 0]
    gammas = rng.standard_gamma([used + 1, np.ones_like(used)], (count, 2, len(used)))
    logs = np.full((*alphas.shape[::-1], count), -np.inf).T
    logs[:, positive] = np.log(gammas[:, 0]) - gammas[:, 1] / used
    logs -= logs.max(axis=2, keepdims=True)
    # Entries below 1e-130 are squeezed into the range of floats. They keep their order.
    if (tiny := (logs < -300) & positive).any():
        logs[tiny] = np.maximum(-300 - 20 * np.log1p((-300 - logs[tiny]) / 20), -690)
    table = np.exp(logs, out=logs)
    return np.ascontiguousarray(table / table.sum(axis=2, keepdims=True))
