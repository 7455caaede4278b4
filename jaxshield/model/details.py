"""What a model file says beside the numbers. No query reads it, and `save` writes it back."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from jaxshield.errors import ModelError
from jaxshield.model.labels import Label

REMARK = "// remark"
"""The key of a `Part` that holds a comment in the file's syntax. No real field has this key."""

TABLE_REMARK = "// table"
"""As `REMARK`, for a comment in a node's second block: its table, or in XDSL its drawing."""

ROW_LABELS = "/ rows"
"""The key of a `Part` which says that comments labelled the rows of the node's table."""


class Part(NamedTuple):
    """A field, block or XML element of a model file that the library keeps but does not use."""

    key: str
    text: str | None = None
    """A field's value as the file spells it, or an element's text. None for a block."""
    attributes: tuple[tuple[str, str], ...] = ()
    """(name, value) for each attribute of an XML element."""
    parts: tuple["Part", ...] = ()
    """What a block or an element contains."""

    @property
    def kind(self) -> str:
        """The first word of the key, in lower case."""
        return self.key.split(None, 1)[0].lower() if self.key else ""


class Source(NamedTuple):
    """The unused `Part`s of a node or network in its file, and how the file described that node.

    Parts may refer to names, states and tables as the file had them. `save` compares this record
    with the network that it is given to see which parts still apply, so edits can ignore them.
    """

    format: str
    parts: tuple[Part, ...] = ()
    name: str = ""
    states: tuple[Label, ...] = ()
    parents: tuple[str, ...] = ()
    position: tuple[float, float] | None = None
    checksum: str = ""
    """A checksum of the table and of the states on its axes, if a part depends on them."""


ByState = Mapping[Label, str] | tuple[tuple[Label, str], ...]


@dataclass(frozen=True, slots=True)
class Details:
    """The text that goes with a node or a network, as its `details=`.

    Args:
        comment: a description, of any length.
        name: the name of a network.
        title: the title of a network. That of a node is `Node.title`.
        state_titles: for a node, `{label: a longer name to show}`.
        state_comments: for a node, `{label: a description}`.
        source: set by `load`: all else that the file held, for saving in the same format.

    Attributes:
        comment, name, title: text, or None.
        state_titles, state_comments: tuples of `(label, text)` pairs.
        source: what `load` has kept, or None.

    Example:
        >>> details = js.Details("Read at noon", state_titles={"hi": "Above 30 degrees"})
        >>> node = js.Node("Heat", ["hi", "lo"], details=details)
        >>> dict(node.details.state_titles)
        {'hi': 'Above 30 degrees'}
    """

    comment: str | None = None
    _: KW_ONLY
    name: str | None = None
    title: str | None = None
    state_titles: ByState = ()
    state_comments: ByState = ()
    source: Source | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        texts = [self.comment, self.name, self.title]
        for key in "state_titles", "state_comments":
            if (given := getattr(self, key)) != ():
                try:
                    pairs = given.items() if isinstance(given, Mapping) else given
                    pairs = tuple([(label, text) for label, text in pairs])
                except (TypeError, ValueError):
                    raise ModelError(f"{key} must be {{label: text}}, not {given!r}.") from None
                object.__setattr__(self, key, pairs)
                texts += [text for _, text in pairs]
        for text in texts:
            if text is not None and not isinstance(text, str):
                raise ModelError(f"Details hold text, not {text!r}.")


NO_DETAILS = Details()


def details_of(owner: object) -> Details:
    """The details of a node or a network, which are empty if it has none."""
    details = getattr(owner, "details", None)
    if isinstance(details, Details | None):
        return details or NO_DETAILS
    raise ModelError(f"details= takes a Details, such as Details(comment=...), not {details!r}.")
