"""Updating a network's tables with cases, which add to the experience that the tables have."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Unpack

import numpy as np

from jaxshield.display import MOST_ITEMS, Bar, Sheet, some
from jaxshield.engine.options import Options
from jaxshield.errors import check_whole
from jaxshield.inference.advice import EXACT_SHIELDS, advises
from jaxshield.inference.options import QueryOptions
from jaxshield.learn.fitting import memory
from jaxshield.learn.fitting.experience import TableExperience
from jaxshield.learn.fitting.fit import MORE_COLUMNS, concrete_network, fit
from jaxshield.learn.fitting.node_options import tied_sets
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.learn.fitting.result import Fit
from jaxshield.model.entry_names import entry_name, largest_by_row, table_rows
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax

_ROUNDING = 1e-12  # A relative change of an entry below this is not reported.


class Change(NamedTuple):
    """One entry of a node's table, such as "P(Wet=yes | Rain=no)", before and after an update."""

    node: str
    entry: str
    before: float
    after: float


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Update(Fit[Network]):
    """What `update` returns: a `Fit` that knows what it changed.

    Attributes:
        network: the updated network, with its new experience.
        source: the network before the update.
        kept: the names of the nodes whose tables stayed as they were, for lack of experience.
        log_likelihood, history, iterations, converged, method, unseen, dropped: as in `Fit`.
    """

    source: Network
    kept: tuple[str, ...]

    def changes(self, top: int = 15, nodes: Any = None) -> list[Change]:
        """The `top` rows of tables that moved most, each as the `Change` of its most moved entry.

        A `Change` has `node`, `entry`, `before` and `after`. `nodes` limits the list to some nodes.
        """
        top = check_whole("top", top, 1)
        net, pairs, gaps = self.network, {}, {}
        for node in range(len(net)) if nodes is None else net.variables.select(nodes):
            if self.source.tables[node] is not None:
                before, after = pairs[node] = table_rows(self.source, node), table_rows(net, node)
                gaps[node] = (after - before) * (abs(after - before) > _ROUNDING * before)
                # Two states move by the same amount. If one is rare, it shows the change better.
                if before.shape[1] == 2:
                    gaps[node] *= np.minimum(before, after) < 0.99
        return [
            Change(net.names[n], entry_name(net, n, *at), *(float(x[*at]) for x in pairs[n]))
            for n, *at in largest_by_row(gaps, top)
        ]

    def sheet(self) -> Sheet:
        # Rows without data are worth a note only in new tables. Others keep the numbers they had.
        unseen = {name: x for name, x in self._unseen.items() if self.source[name].table is None}
        title, _, _, notes = Fit.sheet(replace(self, _unseen=unseen))
        rows = [[x.entry, Bar(x.before), Bar(x.after)] for x in self.changes(MOST_ITEMS)]
        kept = [f"Kept as they were, having no experience: {some(self.kept)}"] * bool(self.kept)
        header = ["moved most", "before", "after"] * bool(rows)
        return Sheet(title.replace("Fit", "Update", 1), header, rows, [*kept, *notes])


@advises(data=MORE_COLUMNS, **EXACT_SHIELDS)
def update(
    net: Network,
    data: Any,
    experience: Any = None,
    *,
    frozen: Any = (),
    tied: Any = (),
    weights: Any = None,
    keep_zeros: bool = True,
    impossible: str = "error",
    seed: int = 0,
    max_iterations: int = 1000,
    tolerance: float | None = None,
    **options: Unpack[QueryOptions],
) -> Update:
    """Move a network's tables towards new cases, as far as those outweigh its experience.

    A row with the probabilities p and the experience n becomes (n p + counts) / (n + cases), and
    has the experience n + cases. Two batches give what one does, unless there are blanks, hidden
    nodes, noisy tables or constraints. Those are handled as in `fit`, but constraints keep their
    weights.

    Args:
        net: the network so far. A node without a table has the experience 0.
        data: a data frame, a list of dictionaries, the path of a file, or `Cases`.
        experience: the cases that each row of a table counts as: a number, or `{name: number or
            array}` with an axis for each parent. By default, and for the nodes that it leaves out,
            `Node.experience`. A node that has neither keeps its table, and is listed in `.kept`.
            If no node has any, that is an error.

    The other arguments are those of `fit`.

    Example:
        >>> net = js.Network([js.Node("Rain", ["yes", "no"], table=[0.2, 0.8], experience=40)])
        >>> rain = js.update(net, [{"Rain": "yes"}] * 10).network["Rain"]
        >>> rain.table.round(3), float(rain.experience)
        (array([0.36, 0.64]), 50.0)
    """
    net = concrete_network(net, "update")
    memory.reserve(net, memory.COUNTING, Options(memory_limit=options.get("memory_limit")))
    tied = tied_sets(tied)
    parameters = Parameters(net, frozen, tied, keep_zeros=keep_zeros)
    experienced = TableExperience(parameters, experience, "update")
    prior = {}
    for node in experienced.counts:
        counts, noisy = experienced.prior(node), isinstance(net.tables[node], NoisyMax)
        prior[net.names[node]] = (
            counts if noisy else counts.reshape(parameters.of_node[node][0].shape)
        )
    held = [name for name in net.names if name not in prior]
    result = fit(
        net,
        data,
        pseudocount=prior,
        frozen=held,
        tied=[names for names in tied if _moves(net, names, prior)],
        weights=weights,
        keep_zeros=keep_zeros,
        learn_weights=False,
        impossible=impossible,
        seed=seed,
        max_iterations=max_iterations,
        tolerance=tolerance,
        **options,
    )
    fields: dict[str, Any] = {"network": _with_unmoved_tables(result.network, net)}
    return Update(**vars(result) | fields, source=net, kept=tuple(experienced.kept))


def _with_unmoved_tables(net: Network, source: Network) -> Network:
    """The network with the source's own table wherever the two differ by rounding alone."""
    tables = list(net.tables)
    for node, table in enumerate(source.tables):
        if table is not None and table is not tables[node]:
            before, after = table_rows(source, node), table_rows(net, node)
            tables[node] = tables[node] if (abs(after - before) > 1e-14 * before).any() else table
    return Network.tree_unflatten(net.structure, (tuple(tables), net.constraints)).checked()


def _moves(net: Network, names: list[str], prior: dict[str, np.ndarray]) -> bool:
    """Whether any of some tied nodes is updated. The others are frozen, and cannot be tied too."""
    return any(net.names[node] in prior for node in net.variables.select(names))
