"""x"""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from jaxshield.formats.common.levels import Levels
from jaxshield.model.node import Node


class FormatRules(NamedTuple):
    """What a format can hold."""

    is_name: Callable[[str], Any]
    is_state: Callable[[str], Any]
    is_title: Callable[[str], Any] = lambda title: True
    keeps_title_verbatim: Callable[[str], Any] = lambda title: False
    """Whether a node from a file of this format keeps the title with its line breaks."""
    holds_findings: bool = False
    """Whether the format has a field for findings."""
    holds_decisions: bool = False
    """Whether it has decisions and utilities."""
    parents_first: bool = False
    integer_positions: bool = True
    needs_positions: bool = False
    """Whether a network without positions is laid out. One with some always gets the rest."""
    holds_positions: bool = True
    """Whether there is a drawing at all."""
    y_upwards: bool = False
    holds_noisy: Callable[[Node], bool] = lambda node: False
    """Whether the format has a form of its own for this noisy node."""
    format: str = ""
    """The name under which the reader keeps what only this format holds."""
    fields: Container[str] = ()
    """Which of "experience" and the fields of `Details` it has."""
    comment: Callable[[str], str] = lambda text: text
    """A comment from elsewhere, as other readers of the format can take it."""
    numbers: Callable[[Node], Levels] = lambda node: (None, None)
    """The edges and values that it gives back for a node."""
    implied_labels: Callable[[Node], Sequence[str] | None] = lambda node: None
    """The labels that it makes up for a node's states, if they are better written without names."""
