"""What a search for a better network returns."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxshield.model.network import Network

_STEPS_SHOWN = 40  # Steps that a printed result lists.


class Step(NamedTuple):
    """One change that was tried.

    Attributes:
        action: "delete", "add", "hide", "prune", "unlink", "merge" or "refit".
        nodes: the nodes concerned. A hidden node comes first.
        gain: the change of the held-out score in nats a row, or None if it was not measured.
        kept: whether the change is part of the result.
        note: the reason, or the details, in a few words.
    """

    action: str
    nodes: tuple[str, ...]
    gain: float | None
    kept: bool
    note: str = ""

    def __str__(self) -> str:
        gain = "" if self.gain is None else f"{self.gain:+.4f}"
        ending = (f" ({self.note})" if self.note else "") + ("" if self.kept else ": not kept")
        return f"{gain:>8}  {self.action} {', '.join(self.nodes)}".rstrip() + ending


@dataclass(frozen=True, repr=False, eq=False)
class Revision:
    """A network, and how the search came to it.

    Attributes:
        network: the result, fitted to all the rows.
        steps: what was tried and what it gained, in order.
        before: the held-out score at the start: a mean log-likelihood, in nats a row.
        after: the same at the end.
        dropped: columns of the data that the network lacks. Pass them to a query as `ignore=`.
        hidden: the hidden nodes that were made.
    """

    network: Network
    steps: tuple[Step, ...]
    before: float
    after: float
    dropped: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()

    def __repr__(self) -> str:
        title = f"{self.network!r}: held-out score from {self.before:.4f} to {self.after:.4f}"
        more = ["     ...  see .steps"] * (len(self.steps) > _STEPS_SHOWN)
        return "\n".join([title, *map(str, self.steps[:_STEPS_SHOWN]), *more])
