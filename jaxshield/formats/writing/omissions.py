"""Notices of what a file, or another library's model, does not get."""

from collections import defaultdict

from jaxshield.errors import listing
from jaxshield.formats.common.extras import describe_parts
from jaxshield.model.details import details_of
from jaxshield.model.diagram import Decision, InfluenceDiagram
from jaxshield.model.network import Network
from jaxshield.text import notify

_Owners = dict[str, dict[str, None]]
"""For each kind of thing, the names of the nodes that have it, in order. The network is ""."""


class Omissions:
    """What is left out as a network is written, collected for one notice of each sort."""

    def __init__(self) -> None:
        self._in_note: _Owners = defaultdict(dict)
        self._unsupported: _Owners = defaultdict(dict)
        self._outdated: _Owners = defaultdict(dict)

    def only_in_note(self, kind: str, node: str = "") -> None:
        """Record something that only the note holds, so that other tools will not see it."""
        self._in_note[kind][node] = None

    def unsupported(self, kind: str, node: str = "") -> None:
        """Record something that the target has no place for."""
        self._unsupported[kind][node] = None

    def outdated(self, kind: str, node: str = "") -> None:
        """Record an extra that an edit has made wrong."""
        self._outdated[kind][node] = None

    def add_extras(self, net: Network, format: str) -> None:
        """Record as unsupported the extras that came from any format but this one."""
        for name, owner in [("", net), *zip(net.names, net.nodes, strict=True)]:
            if (source := details_of(owner).source) and source.format != format:
                for kind in describe_parts(source.parts):
                    self.unsupported(kind, name)

    def warn(self, target: object) -> None:
        """Give the notices. `target` is the file or model that they speak of."""
        if self._outdated:
            what = _listed(self._outdated, most=None)
            notify("%s leaves out what edits have made out of date: %s.", target, what)
        if self._unsupported:
            what = _listed(self._unsupported)
            notify("%s cannot hold, and leaves out: %s. A .json file holds all.", target, what)
        if self._in_note:
            what = _listed(self._in_note)
            notify("%s holds in a note, which other tools do not read: %s.", target, what)


def warn_of_missing_memory_arcs(diagram: InfluenceDiagram, target: object) -> None:
    """Name the decisions that lack arcs from earlier decisions, or from what those knew.

    Tools differ in whether they assume such arcs, and so would solve the diagram differently.
    """
    known, forgetful = set[str](), []
    for name in map(diagram.skeleton.names.__getitem__, diagram.skeleton.structure.order):
        if isinstance(decision := diagram[name], Decision):
            if not known.issubset(decision.parents):
                forgetful.append(name)
            known.update([name, *decision.parents])
    if forgetful:
        notify(
            "%s has no arcs to %s from all that other decisions chose and knew. Netica and GeNIe "
            "assume that the past is remembered, but Hugin and pyAgrum do not.",
            target,
            listing(forgetful),
        )


def _listed(found: _Owners, most: int | None = 3) -> str:
    """Each kind with at `most` so many of its nodes. Equations name all, as they are real work."""
    phrases = []
    for kind, owners in found.items():
        names = [name for name in owners if name]
        shown = len(names) if most is None or kind == "equations" else most
        rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
        network = "the network, " if "" in owners else ""
        phrases.append(
            f"{kind} of {network}{listing(names[:shown], shown)}{rest}" if names else kind
        )
    return "; ".join(phrases)
