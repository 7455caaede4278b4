"""The description of a format that `prepare` works from."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from jaxshield.formats.common.levels import Levels
from jaxshield.model.node import Node


class FormatRules(NamedTuple):
    """What a format, or another library's model, can hold.

    Attributes:
        is_name: whether a text is allowed as the name of a node.
        is_state: the same for the label of a state.
        is_title: the same for a title.
        keeps_title_verbatim: whether a title that came from this format is written back unchanged,
            with its line breaks and quotes.
        holds_findings: whether there is a field for findings.
        holds_decisions: whether there are decisions and utilities.
        parents_first: whether a node must come after its parents.
        integer_positions: whether coordinates are rounded.
        needs_positions: whether a network without any positions is laid out. One that has some
            always gets the rest.
        holds_positions: whether there is a drawing at all.
        y_upwards: whether y grows towards the top of the page.
        holds_noisy: whether a node's noisy table can be written as such, without expanding it.
        format: the name under which the format's reader keeps extras.
        fields: which it has of "experience" and the fields of `Details`.
        placeholder_name: the name written for a network that has none, and read back as none.
        title_defaults_to_name: whether a network without a title has its name written as one.
        comment: makes a comment from another format safe for the readers of this one.
        numbers: the levels that a reader will get back for a numeric node.
        implied_labels: the labels that a reader makes up for a node's states, if these are best
            written without names.
    """

    is_name: Callable[[str], Any]
    is_state: Callable[[str], Any]
    is_title: Callable[[str], Any] = lambda title: True
    keeps_title_verbatim: Callable[[str], Any] = lambda title: False
    holds_findings: bool = False
    holds_decisions: bool = False
    parents_first: bool = False
    integer_positions: bool = True
    needs_positions: bool = False
    holds_positions: bool = True
    y_upwards: bool = False
    holds_noisy: Callable[[Node], bool] = lambda node: False
    format: str = ""
    fields: Container[str] = ()
    placeholder_name: str = ""
    title_defaults_to_name: bool = False
    comment: Callable[[str], str] = lambda text: text
    numbers: Callable[[Node], Levels] = lambda node: (None, None)
    implied_labels: Callable[[Node], Sequence[str] | None] = lambda node: None
