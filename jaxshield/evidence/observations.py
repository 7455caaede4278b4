"""Evidence by variable number, and finding the variables that it names."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxshield.errors import EvidenceError, listing
from jaxshield.evidence.likelihood import Key, Likelihood, OneOf
from jaxshield.model.labels import text_key
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array

if TYPE_CHECKING:
    import pandas as pd

Nodes = int | tuple[int, ...]
"""A `Key` by number: one variable, or a tuple of them."""


class Observations(NamedTuple):
    """Checked evidence, with variables and states by number. Every form is turned into this."""

    columns: tuple[int, ...]
    """The variable of each column of `codes`."""
    codes: Array
    """(rows, columns), with -1 for a blank. Concrete codes are known to be in range."""
    single: bool
    """Whether it is one case, whose results have no axis of rows."""
    likelihoods: Mapping[Nodes, Likelihood] = MappingProxyType({})
    """Each is in the order of its nodes' states. One without an axis of rows holds for all."""
    index: "pd.Index | None" = None  # pyright: ignore[reportIncompatibleMethodOverride]
    """The labels of the rows, if they came from pandas."""
    complete: frozenset[int] | None = None
    """For traced codes: the columns without blanks, if that is known."""

    @property
    def uncertain(self) -> list[int]:
        """The variables that have a likelihood."""
        return [n for key in self.likelihoods for n in (key if isinstance(key, tuple) else [key])]


def bind_likelihoods(
    variables: Variables, likelihoods: Mapping[Key, Likelihood | OneOf], ignore: tuple[Any, ...]
) -> dict[Nodes, Likelihood]:
    """Likelihoods by variable number, checked, and without the nodes in `ignore`."""
    groups = [key if isinstance(key, tuple) else (key,) for key in likelihoods]
    names = [name for group in groups for name in group]
    numbers = dict(zip(*match_columns(variables, names, ignore), strict=True))
    bound: dict[Nodes, Likelihood] = {}
    start = 0
    for (key, value), group in zip(likelihoods.items(), groups, strict=True):
        kept = [place for place in range(len(group)) if start + place in numbers]
        nodes, start = tuple([numbers[start + place] for place in kept]), start + len(group)
        if not nodes:
            continue
        if len(nodes) < len(group) and isinstance(value, Likelihood):
            value = value.with_values(value.values[..., np.array(kept), :])
        bound[nodes if isinstance(key, tuple) else nodes[0]] = value.bind(key, variables, nodes)
    return bound


def by_name(variables: Variables, likelihoods: Mapping[Nodes, Likelihood]) -> dict[Key, Likelihood]:
    """Likelihoods under the names of their nodes."""
    name_of = variables.names.__getitem__
    return {
        tuple(map(name_of, key)) if isinstance(key, tuple) else name_of(key): likelihood
        for key, likelihood in likelihoods.items()
    }


def match_columns(
    variables: Variables, names: Collection[Any], ignore: tuple[Any, ...]
) -> tuple[list[int], tuple[int, ...]]:
    """The positions of the names that are not ignored, and the variable of each."""
    skipped = _ignored(variables, list(names), ignore) if ignore else ()
    found: dict[int, int] = {}
    for position, name in enumerate(names):
        if position in skipped:
            continue
        number = variables.name_index.find(name)
        if number is None:
            raise EvidenceError(
                f"The evidence names {name!r}, which is not a node. "
                f"{variables.name_index.advice(name)} To skip it, pass ignore=[{name!r}]."
            )
        if found.setdefault(number, position) != position:
            raise EvidenceError(f"The evidence gives {variables.names[number]!r} twice. Keep one.")
    return list(found.values()), tuple(found)


def _ignored(variables: Variables, names: list[Any], ignore: tuple[Any, ...]) -> set[int]:
    """The positions of the columns that `ignore` means. An exact match wins over a loose one."""
    alike: dict[Any, list[int]] = {}
    for position, name in enumerate(names):
        alike.setdefault(text_key(name), []).append(position)
    node_of, skipped = variables.name_index.find, set()
    for word in ignore:
        near = alike.get(text_key(word), [])
        if not (meant := [position for position in near if names[position] == word]):
            node = node_of(word)
            meant = [p for p in near if node is None or node_of(names[p]) == node]
            if len({node_of(names[position]) for position in meant}) > 1:
                choices = listing(names[position] for position in meant)
                raise EvidenceError(f"ignore={word!r} fits each of {choices}. Spell it exactly.")
        skipped.update(meant)
    return skipped
