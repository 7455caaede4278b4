"""Which of a file's extras still hold, now that its network may have been edited.

Extras, such as equations, speak of names, states and tables as the file had them. Each node's
`Source` records those, and a writer compares them with the node as it is now.
"""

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
"""For each present state or parent, its index in the file, or None if it is new."""

POLICY = "policy"
"""The key of a part with the table that another tool stored for a decision. No query uses it."""


def file_values(states: Sequence[Label]) -> tuple[float, ...] | None:
    """The values to write for some states: those given, or the labels if all are integers."""
    if (values := given_values(states)) or type(states[0]) is not int or bands_of(states):
        return values
    whole = all(type(x) is int and abs(x) < 2**53 for x in states)
    return tuple(map(float, states)) if whole else None


def checksum(table: Any, family: Iterable[tuple[Sequence[Label], Sequence[Label]]]) -> str:
    """A checksum of a table, to seven digits, and of the states along its axes.

    Args:
        table: a noisy table or gate has no checksum.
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
    """`{name in the file: name now}` for a network that was read from a file of this format.

    A node without a record of that file, such as one built anew, takes the place of the file's node
    of the same name. Of several copies of one node, the one that kept the name wins, or else the
    first.
    """
    sources = {node.name: details_of(node).source for node in net.nodes}
    known = {n: source.name for n, source in sources.items() if source and source.format == format}
    names = {name: name for name in sources if name not in known}
    names |= {former: name for name, former in reversed(known.items())}
    return names | {name: name for name, former in known.items() if name == former}


def state_places(node: Node) -> Places:
    """Each state's index in the file: found by its label, or its position if it was renamed."""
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
    """A node's extras in the format that is being written, and how it has changed since reading.

    Attributes:
        parts: the extras.
        name: the node's name in the file.
        states: the index in the file of each present state.
        parents: the same for the parents.
        former_parents: the names of its parents in the file.
        same_states: whether no state was added, removed or moved. They may have been renamed.
        same_parents: the same for the parents.
        same_table: whether the table, the parents and the states of all are unchanged too. It is
            known only for a node with extras that depend on the table, and is otherwise False.
        moved: whether its position has changed.
    """

    parts: tuple[Part, ...] = ()
    name: str = ""
    states: Places = ()
    parents: Places = ()
    former_parents: tuple[str, ...] = ()
    same_states: bool = False
    same_parents: bool = False
    same_table: bool = False
    moved: bool = True

    @property
    def labelled_rows(self) -> bool:
        """Whether comments in the file labelled the rows of the table."""
        return any(part.key == ROW_LABELS for part in self.parts)

    def comments(self, key: str = REMARK) -> list[Part]:
        """The comments of one of the node's blocks."""
        return [Part(REMARK, part.text) for part in self.parts if part.key == key]

    def policy(self) -> list[Part]:
        """The fields of a decision's stored policy, unless its states or parents have changed."""
        found = [part for block in self.parts if block.key == POLICY for part in block.parts]
        return found if self.same_table else []

    @classmethod
    def of(
        cls, node: Node, source: Source, names: Mapping[str, str], checksum: Callable[[], str]
    ) -> "NodeExtras":
        """Compare a node with its `source`, given `present_names` and its table's checksum now."""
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
    """An equation with its words replaced by `names`, or None if that would be ambiguous.

    It is ambiguous if a new name is already a word of the equation, or if an old or new name is
    also one of the `states`. `tokens` matches the words.
    """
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
    # These get no notice: bookkeeping, and other spellings of what the model holds.
    "": "chance|functable|probs|data|deterministic|probabilities|title|label|position|value|"
    "whenchanged|eqndirty|model_nodes|samples_per_interval|elimorder|class|subtype|id|fast|/|"
    "unweighted|measure",
    "properties": ".*",
}
"""What notices call each kind of extra, with a pattern for its keys. The first match counts."""
_CONTAINERS = ("potential", "definition", "state", "icon", "genie")
"""The parts that only group others."""


def describe_parts(parts: Iterable[Part]) -> Iterator[str]:
    """What some extras are, in words for a notice."""
    for part in parts:
        if part.kind in _CONTAINERS:
            if part.attributes:
                yield "properties"
            yield from describe_parts(part.parts)
        elif kind := next(k for k, keys in _KINDS.items() if re.fullmatch(keys, part.kind)):
            yield kind
