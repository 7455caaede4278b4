"""The options of `fit` that name nodes, translated for a dynamic network's template.

A node with a parent in the previous step has two tables: its own, for the later steps, and
that of its *stand-in*, for step 0. Its name means both, `"name[0]"` that of step 0 alone, and
`"name[t]"` that of the later steps alone.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxshield.learn.fitting.node_options import frozen_items, has_one_level, tied_sets
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.model.alignment import is_labelled, is_pandas
from jaxshield.model.constraints import AnyConstraint
from jaxshield.model.dynamic import LATER, DynamicNetwork


def parameters_of(
    net: DynamicNetwork, frozen: Any, tied: Any, pseudocount: Any, *others: Any
) -> Parameters:
    """The parameters of the template. The other arguments are those of `Parameters`.

    The template's roots, which stand for the previous step, have no tables to fit and are frozen.
    """
    held: list[Any] = list(net.template.names[net.table_count :])
    for item in frozen_items(frozen):
        own, *stand_ins = [item] if isinstance(item, AnyConstraint) else _tables(net, item)
        held += [own, *[name for name in stand_ins if net.template[str(name)].table is not None]]
    return Parameters(
        net.template, held, _tied(net, tied, held), _counts(net, pseudocount), *others
    )


def _tables(net: DynamicNetwork, name: Any) -> list[str]:
    """The nodes of the template that a name means: one, or a node and then its stand-in."""
    names = net.template.names
    if name not in net and name in names[len(net) : net.table_count]:
        return [name]
    if name not in net and isinstance(name, str) and name.endswith(LATER):
        return [net[name.removesuffix(LATER)].name]
    node = net.variables.number(name)
    return list(dict.fromkeys([names[node], names[net.initial_sources[node]]]))


def _tied(net: DynamicNetwork, tied: Any, frozen: list[Any]) -> list[list[str]]:
    """The tied sets by the template's names.

    If all nodes of a set have stand-ins, those are tied too, unless one of them is frozen or is
    named in a set itself.
    """
    found = [[_tables(net, name) for name in names] for names in tied_sets(tied)]
    named = [*frozen, *[own[0] for tables in found for own in tables]]
    stand_ins = [
        [own[1] for own in tables]
        for tables in found
        if all(len(own) == 2 and own[1] not in named for own in tables)
    ]
    return [[own[0] for own in tables] for tables in found] + stand_ins


def _counts(net: DynamicNetwork, pseudocount: Any) -> Any:
    """`pseudocount` by the template's names.

    A stand-in inherits its node's pseudo-count if that is one number, or one for each state.
    """
    flat = is_pandas(pseudocount) and has_one_level(pseudocount)
    by_node = flat and all(name in net for name in pseudocount.index[:1])
    if not (by_node or isinstance(pseudocount, Mapping)):
        return pseudocount
    found = [(_tables(net, name), counts) for name, counts in pseudocount.items()]
    inherited = {
        names[-1]: counts
        for names, counts in found
        if (has_one_level(counts) if is_labelled(counts) else np.ndim(counts) < 2)
    }
    return inherited | {names[0]: counts for names, counts in found}
