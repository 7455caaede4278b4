"""What `fit` returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, product
from typing import Generic, TypeVar

import numpy as np

from jaxshield.display import Sheet, clip, more, some
from jaxshield.errors import listing, spelled
from jaxshield.inference.results.shown import Shown
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.findings import given_findings, shown_findings
from jaxshield.model.labels import Label
from jaxshield.model.network import Network

Fitted = TypeVar("Fitted", bound=Network | DynamicNetwork)

_MOST_NOTES = 12  # Nodes with unseen rows that a printed result lists.


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Shown, Generic[Fitted]):
    """What `fit` returns.

    Attributes:
        network: the fitted network.
        log_likelihood: ln P(row) under it, summed over the rows with their weights.
        history: the objective at the start and after each iteration, (iterations + 1,). Higher is
            better: it is minus the loss, plus the sum of pseudo-count times ln(entry).
        iterations: the number of iterations, which is 0 for counting.
        converged: whether the fit stopped because it no longer gained.
        method: "counts", "em" or "gradient".
        unseen: `{name: [parents' labels, ...]}`, the rows of tables that had no data. They
            hold their pseudo-counts' shares, or else the given values, or else equal shares.
        dropped: the positions of the rows that `impossible="drop"` left out.
    """

    network: Fitted
    log_likelihood: float
    history: np.ndarray
    converged: bool
    method: str
    _unseen: dict[str, np.ndarray]
    dropped: tuple[int, ...] = ()

    @cached_property
    def unseen(self) -> dict[str, list[tuple[Label, ...]]]:
        """`{name: [parents' labels, ...]}` for the rows of tables that had no data."""
        # Listed on demand: the labels of a wide table's rows take many times its memory.
        return {name: list(self._unseen_rows(name)) for name in self._unseen}

    @property
    def _tables(self) -> Network:
        """The network that holds the tables: the template, for a dynamic one."""
        net = self.network
        return net.template if isinstance(net, DynamicNetwork) else net

    def _unseen_rows(self, name: str) -> Iterator[tuple[Label, ...]]:
        rows = product(*[self._tables.variables[parent] for parent in self._tables[name].parents])
        return compress(rows, self._unseen[name].flat)

    @property
    def iterations(self) -> int:
        """The number of iterations."""
        return len(self.history) - 1

    def sheet(self) -> Sheet:
        ending = "converged" if self.converged else "NOT converged"
        steps = "" if self.method == "counts" else f", {ending} after {self.iterations} iterations"
        title, notes = f"Fit by {self.method}: log-likelihood {self.log_likelihood:.8g}{steps}", []
        for name in list(self._unseen)[:_MOST_NOTES]:
            parents, rows = self._tables[name].parents, self._unseen_rows(name)
            given = f" given ({some(parents)}) = {listing(rows, 4)}" if parents else ""
            notes.append(f"no data for {clip(name)}{given}")
        where = spelled(".unseen", "--format json")
        notes += more(len(self._unseen), f"nodes with such rows: see {where}", _MOST_NOTES)
        if self.dropped:
            rows = "rows" if self._tables is self.network else "sequences"
            notes.append(f"{len(self.dropped)} impossible {rows} left out: {listing(self.dropped)}")
        return Sheet(title, notes=notes + given_findings(shown_findings(self._tables)))
