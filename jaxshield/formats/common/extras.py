"""Which of the parts that a file gave a network still hold, now that it may have been edited."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshield.model.bands import bands_of, given_values
from jaxshield.model.details import REMARK, ROW_LABELS, ByState, Part, Source, details_of
from jaxshield.model.labels import Label
from jaxshield.model.network import Network
from jaxshield.model.node import Node

Places = tuple[int | None, ...]

POLICY = "policy"
"""The key of a part with the table that a tool last had for a decision. It is not computed with."""


def file_values(states: Sequence[Label]) -> tuple[float, ...] | None:
    """The values that a file should state: those given, or else labels that are all integers."""
    whole = bands_of(states) is None and all(type(x) is int and abs(x) < 2**53 for x in states)
    return given_values(states) or (tuple(map(float, states)) if whole else None)


def checksum(table: Any, family: Iterable[tuple[Sequence[Label], Sequence[Label]]]) -> str:
    """A checksum of a table to seven digits, and of what it is over.

    Args:
        family: for each parent and then the node, its states as the file spells them, and as the
            network has them.
    """
    if not isinstance(table, np.ndarray):
        return "none"
    axes = [
        (tuple(words), bands.edges if (bands := bands_of(states)) else file_values(states))
        for words, states in family
    ]
    numbers = (table + 0.0).astype("<f4").tobytes()
    return f"{zlib.crc32(numbers, zlib.crc32(ascii(axes).encode())):08x}"


def present_names(net: Network, format: str) -> dict[str, str]:
    """For each name in the file that the network came from, the name of that node now.

    A node that was built anew stands for the one of its name. A copy does not displace its source.
    """
    sources = {node.name: details_of(node).source for node in net.nodes}
    known = {n: source.name for n, source in sources.items() if source and source.format == format}
    names = {name: name for name in sources if name not in known}
    names |= {former: name for name, former in reversed(known.items())}
    return names | {name: name for name, former in known.items() if name == former}


def state_places(node: Node) -> Places:
    """Where each state was in the file: found by label, or by place if it was renamed."""
    former = source.states if (source := details_of(node).source) else ()
    places, now = {label: place for place, label in enumerate(former)}, set(node.states)
    renamed = [len(former) == len(node.states) and label not in now for label in former]
    return tuple(
        places.get(label, place if place < len(former) and renamed[place] else None)
        for place, label in enumerate(node.states)
    )


def texts_by_state(node: Node, texts: ByState) -> tuple[str, ...]:
    """A title or comment for each of the node's present states, or nothing if none has one."""
    if not (known := dict(texts)):
        return ()
    former = source.states if (source := details_of(node).source) else ()
    for label, place in zip(node.states, state_places(node), strict=True):
        # A text follows a state that was renamed, unless it only repeated the old label.
        if place is not None and known.get(old := former[place], str(old)) != str(old):
            known.setdefault(label, known[old])
    found = list(map(known.get, node.states))
    return tuple(text or "" for text in found) if set(found) != {None} else ()


class NodeExtras(NamedTuple):
    """A node's parts in the format that is being written, and how it has changed since."""

    parts: tuple[Part, ...] = ()
    name: str = ""
    states: Places = ()
    parents: Places = ()
    """Where each present parent was among those in the file."""
    former_parents: tuple[str, ...] = ()
    same_states: bool = False
    same_parents: bool = False
    same_table: bool = False
    """Whether the table, the parents and the states of all are as they were, but for names."""
    moved: bool = True

    @property
    def labelled_rows(self) -> bool:
        return any(part.key == ROW_LABELS for part in self.parts)

    def comments(self, key: str = REMARK) -> list[Part]:
        """The comments of one of the node's blocks."""
        return [Part(REMARK, part.text) for part in self.parts if part.key == key]

    def policy(self) -> list[Part]:
        """The fields of a decision's stored policy, unless what it is over has changed."""
        found = [part for block in self.parts if block.key == POLICY for part in block.parts]
        return found * self.same_table

    @classmethod
    def of(
        cls, node: Node, source: Source, names: Mapping[str, str], checksum: Callable[[], str]
    ) -> "NodeExtras":
        places = {names.get(parent): place for place, parent in enumerate(source.parents)}
        parents, states = tuple(map(places.get, node.parents)), state_places(node)
        same_parents = parents == tuple(range(len(source.parents)))
        return cls(
            source.parts,
            source.name,
            states,
            parents,
            source.parents,
            states == tuple(range(len(source.states))),
            same_parents,
            same_parents and bool(source.checksum) and source.checksum == checksum(),
            node.position != source.position,
        )


def renamed_in(
    equation: str, names: Mapping[str, str], tokens: re.Pattern[str], states: Iterable[str] = ()
) -> str | None:
    """An equation with new `names`, or None if a word could then mean something else."""
    names = {old: new for old, new in names.items() if old != new}
    others = set(tokens.findall(equation)) - names.keys()
    if others.intersection(names.values()) or {*names, *names.values()}.intersection(states):
        return None
    return tokens.sub(lambda match: names.get(match[0], match[0]), equation)


_KINDS = {
    "equations": "equation|model_data",
    "node sets": "nodeset",
    "constants": "node|param",
    "units": "units",
    "link names": "inputs",
    "fading": "fading",
    "saved cases": "cases",
    "text boxes": "textbox",
    "weighted sums (the utilities have the weights in them)": "mau",
    "stored policies": POLICY,
    "submodels": "submodel",
    "comments on arcs and tables": "arccomment|defcomment|costcomment",
    "comments in the file's syntax": "//",
    "visual settings": r"visual|interior|outline|font|barchart|node_size|hr(untime)?_\w+",
    # Bookkeeping, and other spellings of what a network holds.
    "": "chance|functable|probs|data|deterministic|probabilities|title|label|position|value|"
    "whenchanged|eqndirty|model_nodes|samples_per_interval|elimorder|class|subtype|id|fast|/|"
    "unweighted|measure",
    "properties": ".*",
}
_CONTAINERS = ("potential", "definition", "state", "icon", "genie")


def describe_parts(parts: Iterable[Part]) -> Iterator[str]:
    """What some parts are, in words for a notice."""
    for part in parts:
        if part.kind in _CONTAINERS:
            yield from ["properties"] * bool(part.attributes)
            yield from describe_parts(part.parts)
        elif kind := next(k for k, keys in _KINDS.items() if re.fullmatch(keys, part.kind)):
            yield kind
