"""What an expert knows about the arcs, checked against the columns and against itself."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from jaxshield.errors import ModelError, OptionError, check_whole, listing
from jaxshield.evidence.cases import Cases
from jaxshield.learn.structure.builders import check_size
from jaxshield.learn.structure.columns import column_numbers, states_of
from jaxshield.learn.structure.searching.scores import members


class StatedKnowledge(NamedTuple):
    """The arguments of `search` that restrict the arcs, as the caller gave them."""

    required: Any
    forbidden: Any
    tiers: Any
    max_parents: int | None


class Knowledge(NamedTuple):
    """The arcs that a graph must and may have.

    Attributes:
        required: for each node, the set of the parents that it must have, as bits.
        allowed: likewise those that it may have.
        max_parents: the most parents of a node.
    """

    required: list[int]
    allowed: list[int]
    max_parents: int


def read_knowledge(cases: Cases, stated: StatedKnowledge) -> Knowledge:
    """The arguments of `search` by column number. An error names what contradicts what."""
    names, sizes = cases.names, states_of(cases).sizes
    required, forbidden, tiers, max_parents = stated
    most = len(names) if max_parents is None else check_whole("max_parents", max_parents)
    tier, banned = _tier_of(cases, tiers), set(_arcs(cases, forbidden, "forbidden"))
    # A column in no tier has NaN, which is neither earlier nor later than any.
    bits = np.packbits(~(tier > tier[:, None]), axis=1, bitorder="little")
    allowed = [int.from_bytes(row, "little") & ~(1 << child) for child, row in enumerate(bits)]
    for parent, child in banned:
        allowed[child] &= ~(1 << parent)
    parents = [0] * len(names)
    for parent, child in _arcs(cases, required, "required"):
        arc = f"The arc {names[parent]!r} -> {names[child]!r} is required"
        if parent == child:
            raise ModelError(f"{arc}, but is a cycle. Remove it.")
        if (parent, child) in banned:
            raise ModelError(f"{arc} and forbidden. Remove it from one of the two.")
        if tier[parent] > tier[child]:
            raise ModelError(
                f"{arc}, but goes from tier {tier[parent]:.0f} back to tier {tier[child]:.0f}. "
                "Turn or remove the arc, or move one of its ends to another tier."
            )
        parents[child] |= 1 << parent
    listed = {child: members(own) for child, own in enumerate(parents) if own}
    try:
        TopologicalSorter(listed).prepare()
    except CycleError as error:
        cycle = " -> ".join(repr(names[node]) for node in error.args[1])
        raise ModelError(f"The required arcs form a cycle: {cycle}. Remove one of them.") from None
    for child, own in listed.items():
        if len(own) > most:
            raise ModelError(
                f"{names[child]!r} has the required parents {listing(names[p] for p in own)}, but "
                f"max_parents={most}. Raise that, or require fewer."
            )
        check_size(names[child], [sizes[n] for n in (*own, child)], "Require fewer parents.")
    return Knowledge(parents, allowed, most)


def _items(value: Any, option: str, form: str) -> list[Any]:
    """An option that must be a list of `form`, or None, as a list."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable | None):
        raise OptionError(f"{option} must be a list of {form}, not {value!r}.")
    return [] if value is None else list(value)


def _numbers(cases: Cases, names: Any, option: str) -> list[int]:
    try:
        return column_numbers(cases, names)
    except ModelError as error:
        raise ModelError(f"In {option}: {error} Ids and ignored columns do not count.") from None


def _arcs(cases: Cases, arcs: Any, option: str) -> list[tuple[int, int]]:
    """An option that lists arcs by names, as (parent, child) by position."""
    found = []
    for arc in _items(arcs, option, "pairs (parent, child)"):
        if not isinstance(arc, tuple | list | np.ndarray) or len(arc) != 2:
            raise OptionError(
                f"{option} must be a list of pairs, as in [(parent, child)], but holds {arc!r}."
            )
        (parent,), (child,) = (_numbers(cases, [end], option) for end in arc)
        found.append((parent, child))
    return found


def _tier_of(cases: Cases, tiers: Any) -> np.ndarray:
    """The tier of each column, counted from 1, or NaN."""
    found = np.full(len(cases.names), np.nan)
    if isinstance(tiers, set | frozenset):
        raise OptionError("tiers must be in order, which a set is not. Give a list.")
    for tier, names in enumerate(_items(tiers, "tiers", "lists of names"), 1):
        for column in _numbers(cases, names, "tiers"):
            if found[column] < tier:
                raise ModelError(
                    f"{cases.names[column]!r} is in tiers {found[column]:.0f} and {tier}. "
                    "Keep it in one."
                )
            found[column] = tier
    return found
