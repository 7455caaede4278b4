"""How sure the data is of each arc, by searching bootstrap resamples of its rows."""

from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from jaxshield.errors import OptionError, check_whole
from jaxshield.evidence.cases import Cases
from jaxshield.learn.structure.columns import states_of, take_rows
from jaxshield.learn.structure.measures import pair_places
from jaxshield.learn.structure.reading.states import LearnerOptions, read_cases
from jaxshield.learn.structure.searching.climbing import has_ancestor
from jaxshield.learn.structure.searching.knowledge import StatedKnowledge
from jaxshield.learn.structure.searching.scores import Criterion, members
from jaxshield.learn.structure.searching.search import Searcher
from jaxshield.model.network import Network
from jaxshield.progress import progress_bar

if TYPE_CHECKING:
    import pandas as pd

_SWEEPS = 20  # Reversals that are tried for each arc, to draw a graph from an equivalence class.


@dataclass(frozen=True, repr=False, eq=False)
class ArcStrength:
    """What `arc_strength` returns. `s[parent, child]` is the strength of one arc, by names.

    Attributes:
        names: the columns.
        values: the share of the resamples with each arc, (parents, children). `values + values.T`
            is the share in which two columns are joined either way.
        resamples: the number of resamples.
    """

    names: tuple[str, ...]
    values: np.ndarray
    resamples: int
    _searcher: Searcher

    def __getitem__(self, arc: tuple[str, str]) -> float:
        return float(self.values[pair_places(self.names, arc)])

    def strongest(self, count: int | None = 10) -> list[tuple[str, str, float, float]]:
        """The `count` most often joined pairs, as (parent, child, share joined, share that way).

        Each pair is listed once, in its commoner direction. None lists them all.
        """
        count = None if count is None else check_whole("count", count)
        names, found = self.names, []
        for parent, child in np.argwhere(self.values).tolist():
            own, other = self.values[parent, child].item(), self.values[child, parent].item()
            if (own, names[child]) > (other, names[parent]):
                found.append((names[parent], names[child], round(own + other, 12), own))
        return sorted(found, key=lambda arc: (-arc[2], -arc[3], arc))[:count]

    def network(self, threshold: float = 0.5, *, pseudocount: Any = 1) -> Network:
        """The fitted network of the pairs that are joined in at least a share of the resamples.

        The strongest come first, each in its commoner direction. One that would close a cycle or
        exceed `max_parents` is reversed if some resample had it so, and is otherwise left out.
        """
        if not (isinstance(threshold, Real) and 0 <= float(threshold) <= 1):
            raise OptionError(f"threshold must be a share from 0 to 1, not {threshold!r}.")
        number, knowledge = states_of(self._searcher.cases).numbers, self._searcher.knowledge
        graph = list(knowledge.required)
        for first, second, joined, forward in self.strongest(None):
            a, b = number[first], number[second]
            if joined < threshold or graph[b] >> a & 1:
                continue
            for parent, child in [(a, b), (b, a)][: 1 + (joined - forward > 1e-9)]:
                room = graph[child].bit_count() < knowledge.max_parents
                if room and not has_ancestor(graph, graph[parent], child):
                    graph[child] |= 1 << parent
                    break
        return self._searcher.network(graph, pseudocount)

    def to_frame(self) -> "pd.DataFrame":
        """`values` as a pandas table, with a row for each parent."""
        import pandas as pd

        return pd.DataFrame(self.values, index=list(self.names), columns=list(self.names))

    def __repr__(self) -> str:
        title = f"Arcs of {len(self.names)} columns in {self.resamples} resamples"
        arcs = [f"  {x:6.2f}  {y:8.2f}  {a} -> {b}" for a, b, x, y in self.strongest(21)]
        more = ["     ...  see .strongest(None)"] * (len(arcs) > 20)
        return "\n".join([title, "  joined  this way", *arcs[:20], *more])


def arc_strength(
    data: Any,
    resamples: int = 200,
    *,
    score: str = "bic",
    required: Any = (),
    forbidden: Any = (),
    tiers: Any = (),
    max_parents: int | None = None,
    effort: int = 1,
    seed: int = 0,
    equivalent_sample_size: float = 1,
    ignore: Any = (),
    progress: bool | None = None,
    **reading: Unpack[LearnerOptions],
) -> ArcStrength:
    """The share of bootstrap resamples of the cases in which `search` finds each arc.

    Where neither the data nor the knowledge settles an arc's direction, each resample takes one at
    random, so the two directions share the strength.

    Args:
        resamples: how many to draw. Each takes as long as one search.

    The other arguments are those of `search`.

    Returns:
        An `ArcStrength`, whose `.values` is (columns, columns), with a row for each parent.

    Example:
        >>> cells = ["000", "111"] * 30 + ["011", "100", "001", "110"] * 5
        >>> rows = [dict(zip("ABC", row)) for row in cells]
        >>> strength = js.learn.arc_strength(rows, resamples=20, tiers=["A", "B", "C"])
        >>> strength["A", "B"], strength["B", "A"]
        (1.0, 0.0)
    """
    resamples = check_whole("resamples", resamples, 1)
    criterion = Criterion.of(score, equivalent_sample_size)
    cases = read_cases(data, ignore=ignore, **reading)
    knowledge = StatedKnowledge(required, forbidden, tiers, max_parents)
    searcher = Searcher(cases, criterion, knowledge, effort, seed)
    rng, times = np.random.default_rng(searcher.seed), np.zeros((len(cases.names),) * 2)
    with progress_bar(resamples, progress, unit="resample") as advance:
        for _ in range(resamples):
            graph = searcher.find(_resample(searcher.cases, rng), lambda _: None)
            for child, parents in enumerate(_random_equivalent(graph, searcher)):
                times[members(parents), child] += 1
            advance(1)
    places = [states_of(searcher.cases).numbers[name] for name in cases.names]
    return ArcStrength(cases.names, times[np.ix_(places, places)] / resamples, resamples, searcher)


def _resample(cases: Cases, rng: np.random.Generator) -> Cases:
    """A bootstrap resample of the cases. A row with a weight stands for that many of them."""
    if cases.weights is None:
        return take_rows(cases, np.sort(rng.integers(len(cases), size=len(cases))))
    total = float(cases.weights.sum())
    weights = rng.multinomial(round(total), np.asarray(cases.weights) / total)
    return Cases(cases.names, cases.codes, cases.states, weights=weights)


def _random_equivalent(graph: list[int], searcher: Searcher) -> list[int]:
    """A random graph of the same equivalence class that the knowledge allows.

    It is a random walk by reversals of covered arcs, those whose ends have the same other parents.
    Such reversals connect all graphs of a class (Chickering, 1995).
    """
    graph, (required, allowed, _) = list(graph), searcher.knowledge
    arcs = [(parent, child) for child, parents in enumerate(graph) for parent in members(parents)]
    for place in searcher.random.choices(range(len(arcs)), k=_SWEEPS * len(arcs)):
        parent, child = arcs[place]
        free = allowed[parent] >> child & 1 and not required[child] >> parent & 1
        if free and graph[child] == graph[parent] | 1 << parent and searcher.random.random() < 0.5:
            graph[child] ^= 1 << parent
            graph[parent] ^= 1 << child
            arcs[place] = child, parent
    return graph
